"""Decisions that rounding may tip: a level, a comparison, or the index of a near tie."""

from collections.abc import Callable, Hashable

import numpy as np
import onnx

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow, declared_like
from normfold.graph.signatures import Contents, Signatures
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import metrics
from normfold.verify.pair.side import Models, Side

_ROUNDINGS = ("Round", "Floor", "Ceil", "Cast")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
_GIVEN = ", as the reference has it"  # Ends the name of the input that holds a decision.
_DISCRETE = table.standard_ops(Trait.COMPARISON | Trait.BREAKS_TIES) | {"Sign", "NonMaxSuppression"}


def is_discrete(node: onnx.NodeProto) -> bool:
    to_integer = any(a.name == "to" and a.i not in tensors.FLOAT_TYPES for a in node.attribute)
    return node.op_type in _DISCRETE or (node.op_type == "Cast" and to_integer)


def is_tipped(
    name: str, expected: Array, actual: Array, flow: Dataflow, value_of: Callable[[str], Array]
) -> bool:
    """Whether an output differs only where the candidate's own scores were near a tie."""
    is_in_order = True
    while True:
        node = flow.maker(name)
        if node.op_type in _RANKINGS:
            is_index = is_in_order and name == node.output[-1]
            return is_index and _ranks_alike(node, value_of(node.input[0]), expected, actual)
        if node.op_type in _ROUNDINGS and is_discrete(node):
            operand = value_of(node.input[0])
            if tensors.is_float(operand) and (operand != np.rint(operand)).any():
                return _is_one_level_off(node, operand, expected, actual)
        elif node.op_type not in nodes.LAYOUT_OPS | {"Cast", "Clip"}:
            return False
        is_in_order &= node.op_type != "Transpose"
        name = node.input[0]


def _nearness(operand: Array) -> float:
    """How far a whole model's rounding moves these numbers."""
    share = limits.FLOAT16_ERROR if operand.dtype == np.float16 else metrics.WHOLE_MODEL_ERROR
    return share * float(np.abs(operand).max(where=np.abs(operand) < MASKED, initial=0))


def _is_one_level_off(node: onnx.NodeProto, operand: Array, expected: Array, actual: Array) -> bool:
    """In no more places than there are values on the edge between two levels."""
    apart = np.abs(expected.astype(np.float64) - actual)
    shifted = operand.astype(np.float64) + (0.5 if node.op_type == "Round" else 0)
    on_edge = np.abs(shifted - np.rint(shifted)) <= _nearness(operand)
    return bool(apart.max() <= 1 and np.count_nonzero(apart) <= on_edge.sum())


def _ranks_alike(node: onnx.NodeProto, scores: Array, expected: Array, actual: Array) -> bool:
    default = -1 if node.op_type == "TopK" else 0
    axis = next((a.i for a in node.attribute if a.name == "axis"), default) % scores.ndim
    if not 0 <= expected.min() <= expected.max() < scores.shape[axis]:
        return False
    shape = [-1 if index == axis else length for index, length in enumerate(scores.shape)]
    old, new = (
        np.take_along_axis(scores, indices.reshape(shape).astype(np.intp), axis).astype(np.float64)
        for indices in (expected, actual)
    )
    return bool(np.abs(old - new).max() <= _nearness(scores))


def with_same_decisions(models: Models, feeds: list[Feeds]) -> tuple[Models, list[Feeds]] | None:
    """Both models with each decision's result as an input and its operands as outputs.

    None if there are no decisions on computed floats, or not the same ones.
    """
    old, new = models.old, models.new
    before, values = _decisions(old, feeds)
    after, contents = _decisions(new, feeds[:1])[0] if before else [], Contents()
    if not before or _recipes(old, before, contents) != _recipes(new, after, contents):
        return None
    originals = [old.nodes[index] for index in before]
    results = [name for node in originals for name in node.output if name]
    fed = [own | {n + _GIVEN: found[n] for n in results} for own, found in zip(feeds, values)]
    reference = _opened(old, dict(zip(before, originals)), fed[0])
    candidate = _opened(new, dict(zip(after, originals)), fed[0])
    return Models(reference, candidate, fed[0], models.coarse), fed


def _decisions(side: Side, feeds: list[Feeds]) -> tuple[list[int], list[Feeds]]:
    """The discrete ops on computed floats, and for each input the tensors around them."""
    discrete = ((index, node) for index, node in enumerate(side.nodes) if is_discrete(node))
    if not (found := {index: node for index, node in discrete if node.output[0] in side.varying}):
        return [], []
    around = {name for node in found.values() for name in (*node.input, *node.output)}
    wanted = sorted(around & side.dynamic - side.inputs - side.outputs.keys())
    model = protos.copied(side.model.proto)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    values = side.runner.of(StoredModel(model, side.model.weights)).run(feeds)
    floats = (name for name, value in values[0].items() if tensors.is_float(value))
    rounded = {name for name in floats if not tensors.looks_exact(values[0][name])}
    return [index for index, node in found.items() if rounded.intersection(node.input)], values


def _recipes(flow: Dataflow, indices: list[int], contents: Contents) -> list[Hashable]:
    known = Signatures(flow, contents)
    return [(known.nodes[i], *map(known.constants.get, flow.nodes[i].input)) for i in indices]


def _opened(side: Side, originals: dict[int, onnx.NodeProto], like: Feeds) -> ModelRunner:
    """The new inputs and outputs are named after the reference's tensors."""
    model = protos.copied(side.model.proto)
    graph = model.graph
    del graph.node[:]
    for index, node in enumerate(side.nodes):
        if (original := originals.get(index)) is None:
            graph.node.append(node)
            continue
        for own, name in zip(node.input, original.input):
            if own in side.dynamic:
                graph.output.add(name=f"{name}, before {original.op_type} {original.output[0]}")
                graph.node.add(op_type="Identity", input=[own], output=[graph.output[-1].name])
        for own, name in zip(node.output, filter(None, original.output)):
            graph.input.append(declared_like(name + _GIVEN, like[name + _GIVEN]))
            graph.node.add(op_type="Identity", input=[name + _GIVEN], output=[own])
    return side.runner.of(StoredModel(model, side.model.weights))
