"""The passes that give the projections of one tensor one MatMul or several, whichever is faster."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis.attention import views
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, Patch, Step, constant, ints, make
from normfold.io import tensors
from normfold.io.tensors import Array, Tensor
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import sums
from normfold.passes.lower.pricing import Pricing

_APART, _JOINED = "3 MatMuls", "3 as one MatMul, Split"
_SPLIT_INPUT_OPSET = 13  # Before it, the sizes of the parts are an attribute.


def part_projections(context: Context) -> Iterator[Job]:
    if context.target.own_ops:
        for node in context.walk("Lowering", lambda node: nodes.op(node) == "MatMul"):
            yield Job(partial(alone, _parted(node, context)))


def join_projections(context: Context) -> Iterator[Job]:
    if context.target.own_ops:
        for node in context.walk("Lowering", lambda node: nodes.op(node) == "MatMul"):
            yield Job(partial(alone, _joined(node, context)))


def _own_weight(node: ir.Node, facts: Facts) -> Tensor | None:
    """Of a MatMul, if it is a stored matrix that nothing else reads."""
    weight = nodes.operand(node, 1) if nodes.op(node) == "MatMul" else None
    if weight is None or not weight.is_initializer() or nodes.sole_reader(weight) is not node:
        return None
    is_plain = facts.is_constant(weight) and facts.rank(weight) == 2
    return facts.tensor(weight) if is_plain and facts.rank(nodes.operand(node)) else None


def _is_faster(form: str, other: str, x: ir.Value, columns: int, pricing: Pricing) -> bool:
    *rows, width = pricing.shape(x)
    axes = math.prod(rows), width, columns // 3 or 1  # The table has three parts.
    return pricing.time("product", form, x, *axes) < pricing.time("product", other, x, *axes)


def _joined(first: ir.Node, context: Context) -> Patch | None:
    """[x·A, x·B] == Split(x·[A B])."""
    facts, x = context.facts, nodes.operand(first)
    if _own_weight(first, facts) is None:
        return None
    siblings = (node for node in nodes.readers(x) if node.graph is first.graph)
    weights = {node: w for node in (first, *siblings) if (w := _own_weight(node, facts))}
    widths = [tensors.dims(weight)[1] for weight in weights.values()]
    if not weights.keys() - {first} or not _is_faster(
        _JOINED, _APART, x, sum(widths), context.shared(Pricing)
    ):
        return None
    shape = ir.Shape([tensors.dims(weights[first])[0], sum(widths)])
    whole = ir.LazyTensor(partial(_side_by_side, [*weights.values()]), weights[first].dtype, shape)
    split = Step("Split", [make("MatMul", x, Constant(whole))], {"axis": -1}, len(widths))
    if facts.opset < _SPLIT_INPUT_OPSET:
        split.attributes["split"] = widths
    else:
        split.inputs.append(ints(widths))
    return Patch({node.outputs[0]: Made(split, at) for at, node in enumerate(weights)})


def _side_by_side(weights: list[Tensor]) -> Tensor:
    return ir.Tensor(np.concatenate(list(map(tensors.read, weights)), 1))


def _parted(product: ir.Node, context: Context) -> Patch | None:
    """Split(x·[A B] + [a b]) == [x·A + a, x·B + b], with any Reshapes before the Split."""
    facts, x, y = context.facts, nodes.operand(product), product.outputs[0]
    if (weight := _own_weight(product, facts)) is None:
        return None
    bias, add, (rows, count) = None, nodes.sole_reader(y), tensors.dims(weight)
    if add is not None and (found := sums.biased(add.outputs[0], -1, facts)):
        y, bias = add.outputs[0], found[1]
    leading = (facts.shape(y) or ())[:-1]
    parts = _columns(y, np.arange(count), leading, facts)
    if parts is None or len(parts) < 2 or sum(own.size for own in parts.values()) > count:
        return None
    is_gated = any(node.op_type == "Gelu" for part in parts for node in nodes.readers(part))
    if is_gated and "BiasSplitGelu" in context.target.own_ops:
        return None
    if not _is_faster(_APART, _JOINED, x, count, context.shared(Pricing)):
        return None
    results: dict[ir.Value, Operand] = {}
    for part, columns in parts.items():
        flat, shape = columns.reshape(-1), ir.Shape([rows, columns.size])
        own = ir.LazyTensor(partial(_some_columns, weight, flat), weight.dtype, shape)
        new = make("MatMul", x, Constant(own))
        new = new if bias is None else make("Add", new, constant(bias[flat], weight.dtype))
        sizes = ints([*[0] * len(leading), *columns.shape])
        results[part] = new if columns.ndim == 1 else make("Reshape", new, sizes)
    assert product.graph is not None
    order = (value for node in product.graph for value in node.outputs)
    return Patch({value: results[value] for value in order if value in results})


def _some_columns(weight: Tensor, columns: Array) -> Tensor:
    return ir.Tensor(np.ascontiguousarray(tensors.read(weight)[:, columns]))


def _columns(
    value: ir.Value, held: Array, leading: dims.Shape, facts: Facts
) -> dict[ir.Value, Array] | None:
    """The parts that are cut from it, with their columns. None if anything needs it whole."""
    parts: dict[ir.Value, Array] = {}
    for node in nodes.readers(value):
        shapes = [facts.shape(output) or () for output in node.outputs]
        own = [dims.static(shape[len(leading) :]) for shape in shapes]
        sizes = list(filter(None, own))
        is_by_rows = all(shape[: len(leading)] == leading for shape in shapes)
        if node.graph is not value.graph or len(sizes) < len(own) or not is_by_rows:
            return None
        kind, cut = nodes.op(node), views.span(node, facts)
        axis = (cut[0] if cut else nodes.attribute(node, "axis", 0)) % len(shapes[0]) - len(leading)
        if kind == "Reshape" and math.prod(sizes[0]) == held.size:
            later = _columns(node.outputs[0], held.reshape(sizes[0]), leading, facts)
        elif kind == "Split" and axis >= 0:
            ends = np.cumsum([size[axis] for size in sizes[:-1]], dtype=int)
            later = dict(zip(node.outputs, np.split(held, ends, axis)))
        elif cut and axis >= 0:
            later = {node.outputs[0]: held.take(cut[1], axis)}
        else:
            return None
        if later is None:
            return None
        parts |= {part: columns for part, columns in later.items() if nodes.is_used(part)}
    return None if value.is_graph_output() else parts
