"""The pass for norms in primitives whose rows differ so much that no factor fits all their squares.

Each row is divided by its own largest element m first: norm(x, ε) == norm(x/m, ε/m²).
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from normfold.analysis.norms.find import Norm, find_norms
from normfold.graph import extract, nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, constant, copy_of, ints, make
from normfold.passes.half.ranges import Ranges, measured
from normfold.passes.jobs import Context, Job, Proposal
from normfold.records import Risk

_WIDEST = 2.0**30  # The largest square is brought to 2^12, and below 2^-18 few bits are left.
_ACTION = "each row is divided by its largest element"


def even_out_rows(context: Context) -> Iterator[Job]:
    if context.recipe.precision is None or context.recipe.converts:  # Then squares stay wide.
        return
    ranges = context.shared(measured)
    for norm in [item for item in find_norms(context.facts) if isinstance(item, Norm)]:
        if (peak := _largest_square(norm, ranges)) and (patch := _evened(norm, context.facts)):
            place = norm.heads[0].value.name or ""
            yield (job := Job(lambda patch=patch: Proposal([patch])))  # type: ignore[misc]
            if job.added:
                context.findings.report.float16.append(Risk(place, "squares", peak, _ACTION))
                context.forget(measured)


def _largest_square(norm: Norm, ranges: Ranges) -> float | None:
    """None unless it is too far above the least that the root is taken of."""
    if norm.anchor.op_type not in ("Sqrt", "Pow"):
        return None
    x, moments = ranges.get(norm.views[0].value), ranges.get(nodes.operand(norm.anchor))
    return x.peak**2 if x and moments and x.peak**2 > _WIDEST * moments.least else None


def _evened(norm: Norm, facts: Facts) -> Patch | None:
    """The norm's own nodes, on the evened input and with its ε."""
    layouts = {facts.current(view.value): view.layout for view in norm.views}
    inner, sources = extract.behind(
        [norm.heads[0].value],
        lambda value: None if value in layouts or facts.is_constant(value) else value.producer(),
        nodes.data_operands,
    )
    read = [value for value in sources if value in layouts]
    x, shift = read[0], nodes.operand(norm.anchor).producer()
    added = nodes.operands(shift) if shift is not None and nodes.op(shift) == "Add" else []
    epsilon = next((value for value in added if (facts.scalar(value) or 0) > 0), None)
    axes = [at for at, axis in enumerate(layouts[x]) if norm.is_reduced(axis)]
    rows = tuple(1 if at in axes else dim for at, dim in enumerate(facts.shape(x) or ()))
    is_one_view = len({(layouts[value], facts.dtype(value)) for value in read}) == 1
    if epsilon is None or not is_one_view or facts.shape(nodes.operand(norm.anchor)) != rows:
        return None
    root = constant(math.sqrt(facts.scalar(epsilon) or 0), facts.dtype(x) or ir.DataType.FLOAT)
    size = make("Abs", x)
    peak = (
        make("ReduceMax", size, ints(axes))
        if facts.opset >= 18
        else make("ReduceMax", size, axes=axes)
    )
    scale = make("Max", peak, root)
    share = make("Div", root, scale)
    new: dict[ir.Value | None, Operand] = dict.fromkeys(read, make("Div", x, scale))
    for node in inner:
        changed = {at: new[value] for at, value in enumerate(node.inputs) if value in new}
        if node is shift:
            changed[node.inputs.index(epsilon)] = make("Mul", share, share)
        if changed:
            step = copy_of(node, changed)
            step.twin = None  # All go in one place, as their inputs are made there.
            new |= {value: Made(step, at) for at, value in enumerate(node.outputs)}
    return Patch({norm.heads[0].value: new[norm.heads[0].value]})
