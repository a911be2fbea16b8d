"""Which nodes must stay in float32 when a model is converted, and why."""

import math
from functools import cache

import onnx

from normfold.graph import nodes
from normfold.io import protos
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half import constants
from normfold.passes.half.ranges import Ranges

_HEADROOM = 2  # Scaling has given more to all that it could.
_AFTER_EPSILON = nodes.LAYOUT_OPS | {"Sqrt", "Reciprocal", "Pow", "Expand"}
_OWN_TYPE = protos.RANDOM_OPS - {"Dropout"} | {
    "EyeLike",
    "Range",
    "QuantizeLinear",
    "DequantizeLinear",
}

RANGE, FAINT = "its values pass float16's range", "its values are too small for float16"
COUNTS = "it computes with sizes or positions, which float16 holds only up to 2,048"
EPSILON = "its ε is too small for float16"
NO_FORM = "the op has no float16 form that is sure to run"
SUBGRAPH = "the tensors inside this If, Loop or Scan could not be measured"


@cache
def half_ports(op_type: str, opset: int) -> tuple[list[bool], list[bool]]:
    """For each input and output, whether it may be float16; the last stands for further ones."""
    if not onnx.defs.has(op_type, opset) or "Sequence" in op_type or "Optional" in op_type:
        return [False], [False]
    schema = onnx.defs.get_schema(op_type, opset)
    inputs, outputs = (
        ["tensor(float16)" in p.types for p in side] for side in (schema.inputs, schema.outputs)
    )
    return inputs or [False], outputs


def reasons(ranges: Ranges, filled: set[str]) -> dict[int, str]:
    """By the node's index. An empty reason is for a constant, which the runtime computes once."""
    flow, found = ranges.flow, dict[int, str]()
    counts, guarded, angles = set[str](), set[str](), _angles(ranges)
    for index, (node, reads) in enumerate(zip(flow.nodes, flow.reads)):
        floats = [name for name in node.output if name in ranges.sizes]
        data = [n for n in reads if n in flow.dynamic and n in ranges.sizes]
        if not floats and not data:
            continue
        if not flow.dynamic.intersection(node.output):
            found[index] = ""
        elif reason := _by_op(node, flow.model.opset) or _by_size(node, ranges, filled):
            found[index] = reason
        elif index in angles or (floats and _is_count(node, data, counts, ranges)):
            found[index] = COUNTS
        elif guarded.intersection(reads):
            found[index] = EPSILON
        if floats and node.op_type not in ("Sin", "Cos") and _is_count(node, data, counts, ranges):
            counts.update(floats)
        passes_on = node.op_type in _AFTER_EPSILON or (
            node.op_type == "Div" and node.input[0] not in data
        )
        if found.get(index) == EPSILON and (passes_on or guarded.isdisjoint(reads)):
            guarded.update(floats)
    return found


def _angles(ranges: Ranges) -> set[int]:
    """The nodes up to each sine of mere inputs, such as a timestep, which may be large."""
    flow, found = ranges.flow, set[int]()
    learned, integers = set[str](), flow.dynamic - ranges.sizes.keys()
    for node, reads in zip(flow.nodes, flow.reads):
        # A product of positions and rates that were expanded to the batch has no weight.
        has_weight = flow.dynamic.intersection(reads) and not flow.dynamic.issuperset(reads)
        is_layer = Trait.LINEAR in table.of(node) and has_weight
        if is_layer or not learned.isdisjoint(reads[: nodes.DATA_OPERANDS.get(node.op_type)]):
            learned.update(node.output)
        elif node.op_type in ("Sin", "Cos"):
            found.update(flow.behind(node.output, integers)[0])
    return found


def _by_op(node: onnx.NodeProto, opset: int) -> str:
    if any(protos.subgraphs(node)):
        return SUBGRAPH
    inputs, outputs = half_ports(node.op_type, opset)
    is_plain = node.domain in protos.STANDARD_DOMAINS and node.op_type not in _OWN_TYPE
    return "" if is_plain and (any(inputs) or any(outputs)) else NO_FORM


def _by_size(node: onnx.NodeProto, ranges: Ranges, filled: set[str]) -> str:
    if node.op_type in ("Shape", "Size"):
        return ""
    is_bound = node.op_type in ("Clip", "Min", "Max")
    for at, name in enumerate(
        (*node.input[: 1 if node.op_type == "CastLike" else None], *node.output)
    ):
        size = ranges.sizes.get(name)
        if (
            size is None
            and name not in ranges.flow.dynamic
            and (found := constants.root(name, ranges.flow))
        ):
            size = ranges.of_stored(*found)
        if size is None:
            continue
        is_constant = name not in ranges.flow.dynamic
        peak = size.unfilled if name in filled and size.peak <= LARGEST_HALF else size.peak
        if peak * (1 if is_constant else _HEADROOM) > LARGEST_HALF and not (
            is_constant and is_bound
        ):
            return RANGE
        is_vector = (stored := ranges.flow.stored(name)) is not None and math.prod(stored.dims) > 1
        is_added = (at >= 2 and node.op_type != "Clip") or (node.op_type == "Add" and is_vector)
        is_bias = is_constant and is_added  # If that underflows, it was too small to matter.
        if 0 < size.peak < SMALLEST_HALF and not is_bias:
            return EPSILON if is_constant and (is_bound or node.op_type == "Add") else FAINT
    return ""


def _is_count(node: onnx.NodeProto, data: list[str], counts: set[str], ranges: Ranges) -> bool:
    if data:
        return counts.issuperset(data)
    size = ranges.sizes[next(name for name in node.output if name in ranges.sizes)]
    is_of_integers = node.op_type in nodes.CASTS or node.op_type == "Range"
    if not is_of_integers or size.peak <= 1:  # A mask.
        return False
    return not (node.input[0] in ranges.flow.varying and _is_bytes(node.input[0], ranges))


def _is_bytes(name: str, ranges: Ranges) -> bool:
    sources = ranges.flow.behind([name], ())[1]
    return all(getattr(ranges.feeds[0][source], "itemsize", 0) == 1 for source in sources)
