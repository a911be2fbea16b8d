"""The passes that keep a model's work on the device, so that it can be captured as a CUDA graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import onnx
import onnx_ir as ir

from normfold.analysis.calls import call_of
from normfold.analysis.placement import Placement
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import SLICE_END, Facts
from normfold.graph.patch import Made, Operand, Patch, constant, copy_of, ints, make, outputs_of
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.jobs import Context, Job, Proposal, alone
from normfold.targets.device import Device

_RANGE_OPSET = 11  # The first with Range.
_MOST_SIZES = 8  # In one list. Each takes a launch.
# Between these opsets, ops gained only types and attributes.
_ALIKE_OPSETS = range(21, 27)

_T = ir.DataType
# The types that hold every value of another.
_WIDER = {
    _T.FLOAT16: (_T.FLOAT,),
    _T.BFLOAT16: (_T.FLOAT,),
    _T.INT32: (_T.INT64, _T.DOUBLE),
    **dict.fromkeys((_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16), (_T.INT32, _T.FLOAT)),
}
# These compute no new numbers, so integers come out of them as they would in their own type.
_CHOOSING = table.standard_ops(Trait.MOVES | Trait.PICKS | Trait.COMPARISON).union(
    ("Max", "Min", "Clip", "Relu", "ReduceMin", "ArgMax", "ArgMin", "TopK")
)


def lower_opset(context: Context) -> Iterator[Job]:
    """Go back to an opset that has more kernels, if the model means the same there."""
    facts, device = context.facts, context.target.device
    if device is None or context.recipe.opset != "auto" or facts.opset not in _ALIKE_OPSETS:
        return
    stranded = _stranded(context, device)
    for opset in range(facts.opset - 1, _ALIKE_OPSETS.start - 1, -1):
        calls = {node: replace(call_of(node, facts), opset=opset) for node in stranded}
        if saved := [node for node, call in calls.items() if device.has_kernel(call)]:
            if all(_fits(node, facts, opset) for node in context.nodes()):
                patches = [Patch(outputs_of(copy_of(node))) for node in saved]
                yield Job(partial(Proposal, patches, opset=opset))
            return


def _stranded(context: Context, device: Device) -> list[ir.Node]:
    """The nodes that have no kernel, less those that only compute sizes."""
    facts = context.facts
    return [
        node
        for node in context.nodes()
        if any(map(facts.is_activation, nodes.data_operands(node)))
        and not device.has_kernel(call_of(node, facts))
    ]


def _fits(node: ir.Node, facts: Facts, opset: int) -> bool:
    """Whether the op had this node's attributes and types at that opset."""
    if node.domain or not onnx.defs.has(node.op_type, facts.opset):
        return True
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, at) for at in (opset, facts.opset))
    gained = _types(new) - _types(old)
    held = (facts.dtype(value) for value in (*nodes.operands(node), *node.outputs))
    return (
        node.attributes.keys() <= old.attributes.keys()
        and len(node.inputs) <= old.max_input
        and gained.isdisjoint(f"tensor({dtype.name.lower()})" for dtype in held if dtype)
    )


def _types(schema: onnx.defs.OpSchema) -> set[str]:
    return {name for item in schema.type_constraints for name in item.allowed_type_strs}


def find_kernels(context: Context) -> Iterator[Job]:
    """Write each node that has no kernel in ops, or in a type, that have one."""

    def plan(node: ir.Node, device: Device) -> Proposal | None:
        facts = context.facts
        return alone(_respelled(node, facts) or _widened(node, facts, device))

    if (device := context.target.device) is not None:
        for node in _stranded(context, device):
            yield Job(partial(plan, node, device))


def _respelled(node: ir.Node, facts: Facts) -> Patch | None:
    kind, dtype = nodes.op(node), facts.dtype(node.outputs[0])
    if dtype not in (_T.FLOAT, _T.FLOAT16):
        return None
    assert dtype is not None
    if kind == "Mean" and dtype is _T.FLOAT:  # In float16 the sum could overflow.
        count = constant(len(node.inputs), dtype)
        return Patch({node.outputs[0]: make("Div", make("Sum", *node.inputs), count)})
    if kind == "Clip":
        return _clipped(node, facts, dtype)
    return _cropped(node, facts) if kind == "ConvTranspose" else None


def _cropped(conv: ir.Node, facts: Facts) -> Patch | None:
    """A ConvTranspose's pads crop its result. A Slice can take what one end has more of."""
    if (pads := _pads(conv, facts)) is None or facts.opset < 10:  # Slice takes inputs from 10.
        return None
    before, after = pads
    even = list(map(min, before, after))
    result: Operand = Made(replace(copy_of(conv, pads=even * 2, auto_pad=None), twin=None))
    if before != after:
        starts = [first - both for first, both in zip(before, even)]
        ends = [both - last or SLICE_END for last, both in zip(after, even)]
        result = make("Slice", result, ints(starts), ints(ends), ints(range(2, 2 + len(even))))
    return Patch({conv.outputs[0]: result})


def _pads(conv: ir.Node, facts: Facts) -> tuple[list[int], list[int]] | None:
    """Before and after each axis. None if they depend on the input's size, or add to it."""
    weight, mode = (
        dims.static(facts.shape(nodes.operand(conv, 1))),
        nodes.attribute(conv, "auto_pad"),
    )
    if weight is None or "output_shape" in conv.attributes:
        return None
    rank = len(weight) - 2
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        pads = list(nodes.attribute(conv, "pads", ()))
        return (pads[:rank], pads[rank:]) if pads[:rank] != pads[rank:] else None
    defaults = {"strides": 1, "dilations": 1, "output_padding": 0}
    given = (nodes.attribute(conv, name, [usual] * rank) for name, usual in defaults.items())
    totals = [
        (size - 1) * dilation + 1 + extra - stride
        for size, stride, dilation, extra in zip(weight[2:], *given)
    ]
    if min(totals) < 0:
        return None
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _clipped(clip: ir.Node, facts: Facts, dtype: ir.DataType) -> Patch | None:
    """Clip(x, low, high) == Min(Max(x, low), high)."""
    result: Operand = nodes.operand(clip)
    for op_type, bound in zip(("Max", "Min"), facts.clip_bounds(clip)):
        if bound is None:
            return None
        if abs(bound) <= float(tensors.limits(dtype).max):
            result = make(op_type, result, constant(bound, dtype))
    return Patch({clip.outputs[0]: result}) if facts.opset >= 8 else None  # Max broadcasts from 8.


def _widened(node: ir.Node, facts: Facts, device: Device) -> Patch | None:
    """The node between Casts, in a type that holds all its values."""
    call = call_of(node, facts)
    lacking = device.lacking_inputs(call)
    if not lacking or not nodes.op(node) or Trait.QUANTIZED | Trait.RANDOM in table.of(node):
        return None
    narrow, *others = {facts.dtype(nodes.operand(node, index)) for index in lacking}
    if others or narrow not in _WIDER:
        return None
    if not (narrow in tensors.FLOAT_TYPES or node.op_type in _CHOOSING):
        return None
    assert narrow is not None
    schema = onnx.defs.get_schema(node.op_type, facts.opset)

    def parameter(slots: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
        return str(slots[min(index, len(slots) - 1)].type_str)  # The last may be variadic.

    shared = {parameter(schema.inputs, index) for index in lacking}
    tied = [i for i, v in enumerate(node.inputs) if v and parameter(schema.inputs, i) in shared]
    for wide in _WIDER[narrow]:
        inputs = [
            given._replace(dtype=wide.name.lower()) if given and index in tied else given
            for index, given in enumerate(call.inputs)
        ]
        is_valid = f"tensor({wide.name.lower()})" in schema.inputs[lacking[0]].types
        if is_valid and device.has_kernel(replace(call, inputs=inputs)):
            step = copy_of(node, {i: make("Cast", node.inputs[i], to=wide) for i in tied})
            results = outputs_of(step)
            for old, new in results.items():
                if parameter(schema.outputs, old.index() or 0) in shared:
                    results[old] = make("Cast", new, to=narrow)
            return Patch(results)
    return None


def send_sizes(context: Context) -> Iterator[Job]:
    """Where sizes meet data, have the device write them itself instead of copying them to it."""

    def plan(node: ir.Node, placement: Placement) -> Proposal | None:
        moved = _moved_operands(node, placement, context.facts)
        return alone(Patch(outputs_of(copy_of(node, moved))) if moved else None)

    device = context.target.device
    if device is None or context.facts.opset < _RANGE_OPSET:
        return
    placement = Placement(context.facts, device)
    for node, _ in list(placement.obstacles()):
        if placement.has_kernel(node) and not any(nodes.bodies(node)):
            yield Job(partial(plan, node, placement))


def _moved_operands(node: ir.Node, placement: Placement, facts: Facts) -> dict[int, Operand] | None:
    """All that it reads from the host, on the device. None unless each of them can be had there."""
    moved = {}
    for index, value in placement.host_operands(node).items():
        if (operand := _on_device(value, placement, facts)) is None:
            return None
        moved[index] = operand
    return moved


def _on_device(value: ir.Value, placement: Placement, facts: Facts) -> Operand | None:
    """Range(n, n + 1, 1) == [n], and its kernel takes n from the host as a plain argument.

    What is no short list of integers is computed anew on the device, from those that are.
    """
    dtype, shape = facts.dtype(value), dims.static(facts.shape(value)) or ()
    node = value.producer()
    assert node is not None
    if placement.reads_data(node):  # It is data, and on the host for want of a kernel.
        return None
    # The check of a patch can make up only sizes that the facts describe.
    is_described = value in facts.sizes and None not in facts.sizes[value].flat
    if dtype in (_T.INT32, _T.INT64) and is_described and 0 < math.prod(shape) <= _MOST_SIZES:
        assert dtype is not None
        flat = value if len(shape) <= 1 else make("Reshape", value, ints([-1]))
        sizes = (
            [make("Gather", flat, ints(i)) for i in range(math.prod(shape))] if shape else [flat]
        )
        ranges = [
            make("Range", size, make("Add", size, constant(1, dtype)), constant(1, dtype))
            for size in sizes
        ]
        listed = make("Concat", *ranges, axis=0) if len(ranges) > 1 else ranges[0]
        return listed if len(shape) == 1 else make("Reshape", listed, ints(shape))
    moved = _moved_operands(node, placement, facts) if placement.has_kernel(node) else None
    if not moved:
        return None
    return Made(replace(copy_of(node, moved), twin=None), value.index() or 0)


def note_capture(context: Context) -> Iterator[Job]:
    """It changes nothing, and must come last."""
    if (device := context.target.device) is not None:
        obstacles = list(Placement(context.facts, device).obstacles())
        if obstacles:
            (node, because), others = obstacles[0], len(obstacles) - 1
            more = f" It is the first of {others + 1} such nodes." if others else ""
            context.findings.note(
                f"The result cannot be captured as a CUDA graph: the {node.op_type} that gives "
                f"'{nodes.place(node)}' {because}.{more}"
            )
        else:
            context.findings.note(
                "Nothing was found that keeps the result from being captured as a CUDA graph "
                "(enable_cuda_graph)."
            )
    yield from ()
