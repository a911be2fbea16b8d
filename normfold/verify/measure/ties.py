"""Outputs that rounding may tip: levels, the indices of near ties, and the order of detections."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.io.tensors import MASKED, Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import metrics

_ROUNDINGS = ("Round", "Floor", "Ceil", "Cast")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
_SELECTIONS = ("NonMaxSuppression", "TopK")
_MAX_DETECTIONS = 4096  # Matching is quadratic in them.


class Ties:
    """Reads from the candidate's own scores how near each decision was, for one input."""

    def __init__(self, candidate: ModelRunner, flow: Dataflow, feeds: Feeds) -> None:
        self._candidate, self._flow, self._feeds = candidate, flow, feeds
        self._operands: Feeds = {}

    def settled(self, expected: Feeds, actual: Feeds) -> Feeds:
        """`actual`, with each near tie decided and each list ordered as in `expected`."""
        differing = [
            name
            for name, value in expected.items()
            if _are_alike(value, actual[name]) and not np.array_equal(value, actual[name])
        ]
        result = dict(actual)
        for name in differing:
            with suppress(RunError):
                if self._is_tipped(name, expected[name], actual[name]):
                    result[name] = expected[name]
        return self.in_order(expected, result) if differing else result

    def in_order(self, expected: Feeds, actual: Feeds) -> Feeds:
        rows = [name for name in self._lists if _are_alike(expected.get(name), actual.get(name))]
        return actual | _in_order({n: expected[n] for n in rows}, {n: actual[n] for n in rows})

    def _is_tipped(self, name: str, expected: Array, actual: Array) -> bool:
        is_in_order = True
        while True:
            node = self._flow.maker(name)
            if node.op_type in _RANKINGS:
                is_index = is_in_order and name == node.output[-1]
                return is_index and _ranks_alike(node, self._operand(node), expected, actual)
            if node.op_type in _ROUNDINGS and _rounds(node):
                operand = self._operand(node)
                if tensors.is_float(operand) and not _are_whole(operand):
                    return _is_one_level_off(node, operand, expected, actual)
            elif node.op_type not in nodes.LAYOUT_OPS | {"Cast", "Clip"}:
                return False
            is_in_order &= node.op_type != "Transpose"
            name = node.input[0]

    def _operand(self, node: onnx.NodeProto) -> Array:
        runner, name = self._candidate, node.input[0]
        if name not in self._operands:
            for found in stepwise.trace(
                runner.runtime, runner.provider, self._flow, self._feeds, {name}
            ):
                self._operands |= found
        return np.asarray(self._operands[name])

    @cached_property
    def _lists(self) -> list[str]:
        return sorted(lists(self._flow).intersection(self._flow.outputs))


def lists(flow: Dataflow) -> set[str]:
    """The tensors whose rows a selection picked, less a TopK's own, whose order counts."""
    selecting = [n for n in flow.nodes if any(i.op_type in _SELECTIONS for i in protos.walk([n]))]
    ranked = (name for node in selecting if node.op_type == "TopK" for name in node.output)
    kept = flow.reached(ranked, lambda node, _: Trait.LAYOUT | Trait.CAST in table.of(node))
    return set(flow.reached(name for node in selecting for name in node.output)).difference(kept)


def in_order(expected: Any, actual: Any) -> Any:
    """One such tensor, with its rows ordered as expected."""
    return _in_order({"": expected}, {"": actual})[""] if _are_alike(expected, actual) else actual


def _are_alike(a: object, b: object) -> bool:
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return False
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.dtype.kind in "fiu" and a.size > 0


def _rounds(node: onnx.NodeProto) -> bool:
    return all(a.i not in tensors.FLOAT_TYPES for a in node.attribute if a.name == "to")


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _nearness(operand: Array) -> float:
    """How far a whole model's rounding moves these numbers."""
    size = float(np.abs(operand).max(where=np.abs(operand) < MASKED, initial=0))
    return size * (
        limits.FLOAT16_ERROR if operand.dtype == np.float16 else metrics.WHOLE_MODEL_ERROR
    )


def _is_one_level_off(node: onnx.NodeProto, operand: Array, expected: Array, actual: Array) -> bool:
    """In no more places than there are values on the edge between two levels."""
    apart = np.abs(expected.astype(np.float64) - actual)
    shifted = operand.astype(np.float64) + 0.5 * (node.op_type == "Round")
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


def _in_order(expected: Feeds, actual: Feeds) -> Feeds:
    """Rows are matched in all the outputs together, so a box cannot take another's label."""
    choices = [actual]
    for rank in (1, 2):  # The rows may stand behind a batch axis.
        for lead in {value.shape[:rank] for value in expected.values() if value.ndim >= rank}:
            names = [name for name, value in expected.items() if value.shape[:rank] == lead]
            if 1 < lead[-1] <= _MAX_DETECTIONS and (
                rank == 1 or any(expected[n].ndim > 2 for n in names)
            ):
                choices.append(actual | _matched(names, lead, expected, actual))
    return min(choices, key=lambda own: metrics.gap([*expected.values()], [*own.values()]).error)


def _matched(names: list[str], lead: tuple[int, ...], expected: Feeds, actual: Feeds) -> Feeds:
    def rows(array: Array) -> Array:
        return array.reshape(-1, lead[-1], array.size // math.prod(lead))

    sizes = {name: float(np.abs(expected[name]).max()) or 1 for name in names}
    old, new = (
        np.concatenate(
            [rows(side[name])[..., : limits.MANY_NUMBERS] / sizes[name] for name in names], -1
        )
        for side in (expected, actual)
    )
    order = np.empty(old.shape[:2], np.intp)
    for batch in range(len(old)):
        taken = np.zeros(lead[-1])
        for index, row in enumerate(old[batch]):
            order[batch, index] = (np.abs(new[batch] - row).max(-1) + taken).argmin()
            taken[order[batch, index]] = np.inf
    return {
        name: np.take_along_axis(rows(actual[name]), order[..., None], 1).reshape(
            actual[name].shape
        )
        for name in names
    }
