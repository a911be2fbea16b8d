"""What the float16 passes tell the report."""

from collections.abc import Iterator, Mapping, Set

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.recoding import PLAIN, Recoding
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.passes.half import constants, fills
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import Region, Regions
from normfold.passes.jobs import Context
from normfold.records import Report, Risk

LEFT, FUSED, KEPT = "cannot be scaled", "fused into its norm", "stays in float32, as "
_FLOAT = ir.DataType.FLOAT
_VANISHING = 2.0**-25  # What float16 rounds to zero.


def record_scaling(
    context: Context, regions: Regions, plan: Recoding, masks: Mapping[ir.Value, fills.Fill]
) -> None:
    """What float16 would spoil in the model as it is, and what is scaled for headroom."""
    report, filled = context.findings.report, fills.reach(masks)
    found = list(_of_fused_norms(context, regions.ranges))
    found += (risk for region in regions.all for risk in _of_region(region, regions, plan, filled))
    found += (
        Risk(value.name or "", "mask fill", -fill.value, f"set to {fills.NEW_FILL:g}")
        for value, fill in masks.items()
        if fill.value < -LARGEST_HALF
    )
    found += _of_constants(regions, plan, masks.keys())
    report.notes.append(regions.ranges.basis)
    if context.recipe.converts:  # What is left then stays in float32, which is said there.
        found = [risk for risk in found if risk.action != LEFT]
    else:
        report.notes += _warnings(regions, found)
    report.float16 += found


def _warnings(regions: Regions, found: list[Risk]) -> Iterator[str]:
    cramped = (region for region in regions.all if region.is_cramped)
    rooms = ((LARGEST_HALF / (r.peak * 2.0**r.exponent), r.largest.name) for r in cramped)
    if least := min(rooms, default=None):
        yield (
            f"'{least[1]}' has room for only {least[0]:.0f} times its peak, "
            "as smaller numbers would underflow if it were scaled further."
        )
    if left := [risk for risk in found if risk.action == LEFT and risk.peak > LARGEST_HALF]:
        yield (
            f"'{left[0].tensor}' still passes float16's range; keep it in float32 in your runtime, "
            "or give --precision float16, which does."
        )


def _of_region(
    region: Region, regions: Regions, plan: Recoding, filled: Set[ir.Value]
) -> Iterator[Risk]:
    ranges = regions.ranges
    kind = "squares" if region.square_power else "stream" if region.normalized else "activation"

    def size(value: ir.Value) -> float:
        own = ranges[value].unfilled if value in filled else ranges[value].peak
        return own if value in regions.pinned else own * 2.0 ** plan.held.get(value, PLAIN).exponent

    if size(worst := max(region.members, key=size)) > LARGEST_HALF:
        is_end = worst.is_graph_output()
        yield Risk(worst.name or "", "output" if is_end else kind, ranges[worst].peak, LEFT)
    exponent = plan.held.get(region.largest, PLAIN).exponent
    is_left = size(region.largest) > LARGEST_HALF and region.square_power
    if exponent and not region.is_statistic and not is_left:
        peak = region.squared(region.peak)
        yield Risk(region.largest.name or "", kind, peak, f"scaled by 2^{exponent}")


def _of_constants(regions: Regions, plan: Recoding, masks: Set[ir.Value]) -> Iterator[Risk]:
    flow, seen = regions.flow, set(masks)
    for node in flow.active:
        region = regions.of.get(node.outputs[0])
        is_statistic = region is not None and (region.square_power or region.is_statistic)
        for index, value in enumerate(node.inputs):
            if value is None or (root := constants.root(value, flow)) is None or root in seen:
                continue
            seen.add(root)
            peak, exponent = (
                regions.ranges[root].peak,
                plan.wanted.get((node, index), PLAIN).exponent,
            )
            if peak > LARGEST_HALF and node.op_type not in ("Clip", "Min", "Max"):
                fits = peak * 2.0**exponent <= LARGEST_HALF
                yield Risk(
                    root.name or "", "weight", peak, f"scaled by 2^{exponent}" if fits else LEFT
                )
            elif is_statistic and 0 < peak < _VANISHING and node.op_type in ("Add", "Clip", "Max"):
                yield Risk(root.name or "", "ε", peak, LEFT)


def record_conversion(
    context: Context,
    flow: Flow,
    ranges: Ranges,
    causes: Mapping[ir.Node, Cause | None],
    plan: Recoding,
) -> None:
    """Each place that stays in float32, and how much of the model does not."""
    report = context.findings.report
    for node, cause in causes.items():
        if cause is not None:
            sizes = filter(None, map(ranges.get, (*node.outputs, *flow.floats(node))))
            peaks = [size.peak for size in sizes if size.peak]
            peak = min(peaks) if cause is Cause.SMALL else max(peaks, default=0)
            report.float16.append(Risk(nodes.place(node), cause.kind, peak, KEPT + cause.because))
    layers = [node for node in causes if flow.is_layer(node)]
    narrowed = sum(node.outputs[0] in plan.held for node in layers)
    held = (
        *flow.stored(),
        *(node.outputs[0] for node in flow.nodes if nodes.op(node) == "Constant"),
    )
    weights = {v: t.nbytes for v in held if (t := constants.held_by(v)) and t.dtype == _FLOAT}
    halved = (*plan.held, *(nodes.operand(*port) for port in plan.copies))
    share = sum(weights.get(value, 0) for value in set(halved)) / (sum(weights.values()) or 1)
    report.notes.append(
        f"{narrowed:,} of {len(layers):,} layers and {share:.1%} of the weights' bytes "
        "went from float32 to float16."
    )
    if any(value.is_initializer() and flow.is_float(value) for value in flow.main.inputs):
        report.notes.append(
            "The weights that callers can supply keep their type; --freeze-weights converts them."
        )
    ports = [(v, v in plan.held) for v in flow.main.inputs if not v.is_initializer()]
    ports += [(v, (flow.main, at) in plan.wanted) for at, v in enumerate(flow.main.outputs)]
    wide = [f"'{v.name}'" for v, is_half in ports if flow.facts.dtype(v) == _FLOAT and not is_half]
    if wide and context.recipe.float16_io:
        report.notes.append(
            f"In spite of --float16-io these stay float32, as float16 may not hold their values: "
            f"{', '.join(wide)}."
        )


def _of_fused_norms(context: Context, ranges: Ranges) -> Iterator[Risk]:
    """What float16 would have done to the primitives whose place these norms took."""
    for node in context.nodes():
        if node in context.model.editor.made and nodes.op(node) in nodes.FUSED_NORMS:
            size = ranges.get(nodes.operand(node))
            if size is not None and not SMALLEST_HALF <= size.peak**2 <= LARGEST_HALF:
                yield Risk(nodes.place(node), "squares", size.peak**2, FUSED)
            if 0 < (epsilon := nodes.epsilon(node)) < _VANISHING:
                yield Risk(nodes.place(node), "ε", epsilon, FUSED)


def verdict(report: Report) -> str:
    """For `inspect`: whether the model is safe as it is."""

    def kinds(risks: list[Risk]) -> str:
        return "; ".join(dict.fromkeys(risk.kind for risk in risks))

    def spoils(risk: Risk) -> bool:
        return risk.peak > LARGEST_HALF or 0 < risk.peak < SMALLEST_HALF

    if spoiled := list(filter(spoils, report.float16)):
        return f"It is not safe in float16 ({kinds(spoiled)}); see --precision."
    doubts = [risk for risk in report.float16 if risk.action.startswith(f"{KEPT}it may")]
    but = f", but some places may overflow or lose resolution ({kinds(doubts)})" if doubts else ""
    return f"Nothing in it passed float16's range{but}."
