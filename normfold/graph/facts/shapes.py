"""The type and symbolic shape of a node's outputs.

Ops that carry symbols through arithmetic are written out here; onnx infers all the others.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import constants, dims, onnx_shapes
from normfold.graph.facts.dims import Dim, Shape, Typed
from normfold.graph.facts.facts import SLICE_END, Facts
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait

_SAME_TYPED = nodes.ARITHMETIC | nodes.COMPARISONS | {"Max", "Min", "Sum", "Mean", "And", "Or"}
_BROADCASTING = _SAME_TYPED | {"Pow", "PRelu", "Where"}
_SHAPE_KEEPING = nodes.UNARY_OPS | nodes.CASTS | nodes.FUSED_NORMS | {"BatchNormalization"}
_TYPE_KEEPING = nodes.ARITHMETIC | nodes.UNARY_OPS | nodes.REDUCTIONS | nodes.LAYOUT_OPS | {"Pow"}
_MAX_RANK = 32  # A longer list of sizes is no shape.


def infer(node: ir.Node, facts: Facts) -> list[Typed]:
    kind = nodes.op(node)
    try:
        _learn_from_weights(node, facts)
        if kind == "If":
            then, otherwise = (body.outputs for body in nodes.bodies(node))
            found = [_either(a, b, facts) for a, b in zip(then, otherwise)]
        elif kind == "Constant" and (tensor := constants.stored(node.outputs[0])) is not None:
            found = [(tensor.dtype, tensors.dims(tensor))]
        elif nodes.onnxruntime_norm(node) not in ("", "EmbedLayerNormalization"):
            found = _onnxruntime_norm(node, facts)
        elif node.op_type == "MultiHeadAttention" and Trait.ATTENTION in table.of(node):
            found = _multi_head_attention(node, facts)
        elif Trait.KEEPS_SHAPE in table.of(node):
            found = [(facts.dtype(nodes.operand(node)), _first(node, facts))]
        elif Trait.LIKE_ITS_INPUT in table.of(node):
            x = nodes.operand(node)
            rank = facts.rank(x)
            found = [(facts.dtype(x), None if rank is None else dims.fresh_shape(rank))]
        elif node.domain and Trait.FLOAT16 in table.of(node):  # All its floats have one type.
            found = [(facts.dtype(nodes.operand(node)), None)] * len(node.outputs)
        elif (length := counts_up_to(node, facts)) is not None:
            found = [(ir.DataType.INT64, (length,))]
        elif kind in _RULES:
            found = [(_output_type(node, facts), _RULES[kind](node, facts))]
        else:
            found = onnx_shapes.infer(node, facts)
    except (ValueError, IndexError, TypeError):  # Inconsistent operands: nothing can be said.
        found = []
    pairs = zip_longest(node.outputs, found[: len(node.outputs)], fillvalue=(None, None))
    return [_with_declared(value, *typed) for value, typed in pairs]  # type: ignore[arg-type]


def of_input(value: ir.Value, index: int, owner: ir.Node | None, facts: Facts) -> Typed:
    """A graph input: what the model declares, or what a Loop or Scan passes to its body."""
    if not isinstance(value.type, ir.TensorType | None):
        return None, None
    dtype, shape = value.dtype or None, None
    if value.shape is not None:
        shape = tuple(d if isinstance(d, int) and d >= 0 else dims.fresh() for d in value.shape)
    outer = nodes.optional_operand(owner, index) if owner is not None else None
    if owner is None or outer is None or nodes.op(owner) not in ("Loop", "Scan"):
        return dtype, shape
    if owner.op_type == "Loop" and index < 2:  # The count of trips and the condition.
        return dtype or facts.dtype(outer), shape
    # The sizes that a body declares may be stale, and a Loop's may change from trip to trip.
    passed = facts.shape(outer)
    scanned = index - len(owner.inputs) + nodes.attribute(owner, "num_scan_inputs", 0)
    if passed and scanned >= 0:
        axis = [*nodes.attribute(owner, "scan_input_axes", ())[scanned:], 0][0] % len(passed)
        passed = passed[:axis] + passed[axis + 1 :]
    if owner.op_type == "Loop" or passed is None or facts.opset < 9:
        like = passed if shape is None else shape
        passed = None if like is None else dims.fresh_shape(len(like))
    return dtype or facts.dtype(outer), passed


def reduced_axes(node: ir.Node, rank: int, facts: Facts) -> list[int] | None:
    if node.op_type == "GlobalAveragePool":
        return list(range(2, rank))
    axes = facts.ints(node, "axes", 1)
    if axes is None or not all(-rank <= axis < rank for axis in axes):
        return None
    if not axes and not nodes.attribute(node, "noop_with_empty_axes"):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def broadcast(shapes: Sequence[Shape | None], facts: Facts) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            pairs = zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(facts.broadcast(a, b) for a, b in pairs)[::-1]
    return result


def reshaped(node: ir.Node, shape: Shape | None, facts: Facts) -> Shape | None:
    """What a Reshape, Flatten, Squeeze or Unsqueeze makes of an input with this shape."""
    if node.op_type == "Reshape":
        return _reshape(node, shape, facts)
    if shape is None:
        return None
    if node.op_type == "Flatten":
        axis = nodes.attribute(node, "axis", 1)
        return dims.product(shape[:axis]), dims.product(shape[axis:])
    axes = facts.ints(node, "axes", 1)
    rank = len(shape) + (len(axes or ()) if node.op_type == "Unsqueeze" else 0)
    if axes is None or not all(-rank <= axis < rank for axis in axes):
        return None
    chosen = {axis % rank for axis in axes}
    if len(chosen) < len(axes):
        return None
    if node.op_type == "Unsqueeze":
        rest = iter(shape)
        return tuple(1 if axis in chosen else next(rest) for axis in range(rank))
    if not axes:
        return None if dims.static(shape) is None else tuple(d for d in shape if d != 1)
    return tuple(dim for axis, dim in enumerate(shape) if axis not in chosen)


def _reshape(node: ir.Node, shape: Shape | None, facts: Facts) -> Shape | None:
    if (target := _sizes_in(nodes.optional_operand(node, 1), facts)) is None:
        return None
    result: list[Dim | None] = []
    for axis, dim in enumerate(target):
        if dim == 0 and not nodes.attribute(node, "allowzero"):
            result.append(shape[axis] if shape is not None and axis < len(shape) else None)
        else:
            result.append(None if dim is None or dims.parts(dim).coefficient < 0 else dim)
    if result.count(None) == 1 and shape is not None:
        others = dims.product(dim for dim in result if dim is not None)
        result[result.index(None)] = dims.quotient(dims.product(shape), others)
    return tuple(dims.fresh() if dim is None else dim for dim in result)


def _sizes_in(value: ir.Value | None, facts: Facts) -> list[Dim | None] | None:
    """The entries of a shape operand; None for each of which nothing is known."""
    if (entries := facts.entries(value)) is not None:
        return list(entries.flat)
    length = dims.static(facts.shape(value)) if value is not None else None
    return [None] * length[0] if length and length[0] <= _MAX_RANK else None


def _given_shape(value: ir.Value | None, facts: Facts) -> Shape | None:
    sizes = _sizes_in(value, facts)
    if sizes is None:
        return None
    return tuple(dims.fresh() if d is None or dims.parts(d).coefficient < 0 else d for d in sizes)


def _first(node: ir.Node, facts: Facts) -> Shape | None:
    return facts.shape(nodes.operand(node))


def _transpose(node: ir.Node, facts: Facts) -> Shape | None:
    if (shape := _first(node, facts)) is None:
        perm = nodes.attribute(node, "perm")
        return None if perm is None else dims.fresh_shape(len(perm))
    order = nodes.permutation(node, len(shape))
    return tuple(shape[a] for a in order) if sorted(order) == list(range(len(shape))) else None


def _reduce(node: ir.Node, facts: Facts) -> Shape | None:
    if (shape := _first(node, facts)) is None:
        return None
    keep = nodes.keeps_dims(node)
    if (axes := reduced_axes(node, len(shape), facts)) is None:
        return dims.fresh_shape(len(shape)) if keep else None
    return tuple(1 if a in axes else dim for a, dim in enumerate(shape) if keep or a not in axes)


def _slice(node: ir.Node, facts: Facts) -> Shape | None:
    if (shape := _first(node, facts)) is None:
        return None
    starts, ends = facts.ints(node, "starts", 1), facts.ints(node, "ends", 2)
    axes, steps = facts.ints(node, "axes", 3), facts.ints(node, "steps", 4)
    if axes is None or not (axes or starts):
        return dims.fresh_shape(len(shape))
    result = list(shape)
    for index, axis in enumerate(axes or range(len(starts or ()))):
        size, result[axis] = shape[axis], dims.fresh()
        if starts and ends and steps is not None:
            span = slice(starts[index], ends[index], steps[index] if steps else 1)
            if isinstance(size, int):
                # Going backward, runtimes clamp these ends in other ways than Python does.
                if span.step > 0 or (span.start >= -size and span.stop < SLICE_END):
                    result[axis] = len(range(size)[span])
            elif span.start == 0 and span.stop >= SLICE_END and span.step == 1:
                result[axis] = size
            else:
                result[axis] = facts.sliced(size, span)
    return tuple(result)


def counts_up_to(node: ir.Node, facts: Facts) -> Dim | None:
    """The length of a Range 0, 1, 2, … that ends at a size."""
    if nodes.op(node) != "Range" or facts.dtype(nodes.operand(node)) != ir.DataType.INT64:
        return None
    start, limit, step = node.inputs
    sizes = _sizes_in(limit, facts) if (facts.scalar(start), facts.scalar(step)) == (0, 1) else None
    length = sizes[0] if sizes else None
    return None if length is None or dims.parts(length).coefficient < 0 else length


def _resize(node: ir.Node, facts: Facts) -> Shape | None:
    shape, sizes = _first(node, facts), nodes.optional_operand(node, 3)
    if shape is None:
        return None
    if "axes" in node.attributes or "keep_aspect_ratio_policy" in node.attributes:
        ((_, inferred),) = onnx_shapes.infer(node, facts) or [(None, None)]
        if inferred is not None or "axes" in node.attributes:
            return inferred
    if (given := _given_shape(sizes, facts)) and len(given) == len(shape):
        return given
    scales = facts.small(nodes.optional_operand(node, 2 if facts.opset > 10 else 1))
    if scales is None or scales.shape != (len(shape),):
        return dims.fresh_shape(len(shape))
    whole = [int(s) if float(s).is_integer() and s > 0 else None for s in scales]
    return tuple(dims.product((d, s)) if s else dims.fresh() for d, s in zip(shape, whole))


def _expand(node: ir.Node, facts: Facts) -> Shape | None:
    return broadcast([_first(node, facts), _given_shape(node.inputs[1], facts)], facts)


def _tile(node: ir.Node, facts: Facts) -> Shape | None:
    shape, repeats = _first(node, facts), _given_shape(nodes.optional_operand(node, 1), facts)
    if shape is None or repeats is None or len(shape) != len(repeats):
        return None if shape is None else dims.fresh_shape(len(shape))
    return tuple(map(dims.product, zip(shape, repeats)))


_RULES: dict[str, Callable[[ir.Node, Facts], Shape | None]] = {
    **dict.fromkeys(_SHAPE_KEEPING, _first),
    **dict.fromkeys(
        _BROADCASTING,
        lambda n, facts: broadcast([facts.shape(v) for v in nodes.operands(n)], facts),
    ),
    **dict.fromkeys(nodes.RESHAPES, lambda n, facts: reshaped(n, _first(n, facts), facts)),
    **dict.fromkeys(nodes.REDUCTIONS | {"GlobalAveragePool"}, _reduce),
    "Transpose": _transpose,
    "Slice": _slice,
    "Resize": _resize,
    "Expand": _expand,
    "Tile": _tile,
    "ConstantOfShape": lambda node, facts: _given_shape(node.inputs[0], facts),
    "Shape": lambda node, facts: (dims.fresh(),),
}


def _output_type(node: ir.Node, facts: Facts) -> ir.DataType | None:
    kind, inputs = node.op_type, nodes.operands(node)
    if kind == "Cast":
        return ir.DataType(nodes.attribute(node, "to")) or None
    if kind == "Shape":
        return ir.DataType.INT64
    if kind == "ConstantOfShape":
        fill = nodes.attribute(node, "value")
        return ir.DataType.FLOAT if fill is None else fill.dtype
    if kind in nodes.COMPARISONS:
        return ir.DataType.BOOL
    return facts.dtype(inputs[1 if kind in ("CastLike", "Where", "RMSNormalization") else 0])


def _learn_from_weights(node: ir.Node, facts: Facts) -> None:
    """What a node's other operands say about an input whose producer told us nothing."""
    kind = nodes.op(node)
    if kind in nodes.FUSED_NORMS or kind == "BatchNormalization":
        _learn_from_scale(node, facts)
    if kind not in _SAME_TYPED and kind not in nodes.LINEAR_OPS:
        return
    inputs = nodes.operands(node)
    dtype = next(filter(None, map(facts.dtype, inputs)), None)
    untyped = [value for value in inputs if facts.dtype(value) is None] if dtype else []
    while untyped:
        facts.dtypes[value := untyped.pop()] = dtype
        if (source := value.producer()) is not None and nodes.op(source) in _TYPE_KEEPING:
            untyped += [
                item
                for item in nodes.operands(source)[: 2 if source.op_type in _SAME_TYPED else 1]
                if facts.dtype(item) is None
            ]
    if kind not in nodes.LINEAR_OPS or not (weight := facts.shape(inputs[1])):
        return
    if facts.shape(inputs[0]) is None and kind != "MatMul":
        facts.shapes[inputs[0]] = dims.fresh_shape(len(weight))
    if not (shape := facts.shape(inputs[0])):
        return
    if kind == "Conv":
        facts.require(shape[1], dims.product((weight[1], nodes.attribute(node, "group", 1))))
    elif kind == "ConvTranspose":
        facts.require(shape[1], weight[0])
    else:
        depth = weight[-1 if nodes.attribute(node, "transB") else max(-2, -len(weight))]
        width = shape[0 if nodes.attribute(node, "transA") else -1]
        facts.require(width, depth)
        facts.require(depth, width)


def _learn_from_scale(norm: ir.Node, facts: Facts) -> None:
    shape, scale = (facts.shape(nodes.operand(norm, index)) or () for index in (0, 1))
    if norm.op_type in ("LayerNormalization", "RMSNormalization"):
        shape, scale = shape[::-1], scale[::-1]
    else:
        shape = shape[1:] if norm.op_type != "GroupNormalization" or facts.opset > 20 else ()
    for dim, size in zip(shape, scale):
        if size != 1 or norm.op_type == "BatchNormalization":  # Other scales may broadcast.
            facts.require(dim, size)


def _onnxruntime_norm(node: ir.Node, facts: Facts) -> list[Typed]:
    """The result is like the input, as is the sum that the Skip ops give as their last output."""
    x, gain = (
        nodes.operand(node),
        nodes.operand(node, 2 if "Skip" in node.op_type and "Layer" in node.op_type else 1),
    )
    if "Layer" in node.op_type and facts.dtype(x) is None:  # Behind another op of onnxruntime's.
        facts.dtypes[x] = facts.dtype(gain)
    own: Typed = facts.dtype(x), facts.shape(x)
    unknown: Typed = None, None
    if node.op_type == "SimplifiedLayerNormalization":
        return [(facts.dtype(gain), own[1])]
    return [own, own] if "Group" in node.op_type else [own, unknown, unknown, own]


def _multi_head_attention(node: ir.Node, facts: Facts) -> list[Typed]:
    """The values have their heads in the last axis, or in the second of four."""
    queries, values = nodes.operand(node), nodes.optional_operand(node, 2)
    rows, shape = facts.shape(queries), None if values is None else facts.shape(values)
    if not rows or not shape:
        return [(facts.dtype(queries), None)]
    width = dims.product(shape[1::2]) if len(shape) == 4 else shape[-1]
    return [(facts.dtype(queries), (*rows[:2], width))]


def _either(first: ir.Value, second: ir.Value, facts: Facts) -> Typed:
    a, b = facts.shape(first), facts.shape(second)
    if a is None or b is None or len(a) != len(b):
        return facts.dtype(first), None
    return facts.dtype(first), tuple(x if x == y else dims.fresh() for x, y in zip(a, b))


def _with_declared(value: ir.Value, dtype: ir.DataType | None, shape: Shape | None) -> Typed:
    """Where nothing could be derived, the declared type and rank stand in; sizes never do."""
    if isinstance(value.type, ir.TensorType):
        dtype = dtype or value.dtype or None
        if shape is None and value.shape:
            shape = dims.fresh_shape(len(value.shape))
    return dtype, shape
