"""How much each tensor still has of the caller's units, and where a model changes units.

The caller's floats may be of any size. Only the model's own constants say what to expect.
"""

import math
from collections.abc import Iterator, Set
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.graph import nodes
from normfold.io import tensors
from normfold.io.tensors import LARGEST_HALF
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.fold.forward import max_shift
from normfold.passes.half import constants
from normfold.passes.half.flow import HEADROOM, Flow

_OF_SIGNALS = ("Abs", "Neg", "Sqrt", "Identity", "Clip")  # These are no activation functions.
_LARGEST_BIAS = 64  # Beside this, float16 has steps of 1/16, and a trained layer's unit is 1.
_LARGEST_SHIFT = max_shift(ir.DataType.FLOAT16)


class Origin(IntEnum):
    """What a tensor is made from. Only a learned one's size does not follow the inputs'."""

    RAW = 0
    FILTERED = 1  # Made by products with weights, or a square, as a spectrum is.
    LEARNED = 2


class Origins:
    """`inputs` has the tensors that hold the caller's own numbers, at most scaled or added to."""

    def __init__(self, flow: Flow, filled: Set[ir.Value] = frozenset()) -> None:
        self._flow = flow
        self._origins: dict[ir.Value, Origin] = {}
        given = (value for graph in (flow.main, *flow.owners) for value in graph.inputs)
        self.inputs = {value for value in given if not value.is_initializer()}
        for node in flow.active:
            self._origins |= dict.fromkeys(node.outputs, self._origin(node))
            self.inputs.update(
                v for v in node.outputs if v not in filled and self._carries(v, node)
            )

    def __getitem__(self, value: ir.Value) -> Origin:
        return self._origins.get(value, Origin.RAW)

    def is_of_a_stream(self, node: ir.Node) -> bool:
        """Whether it is the sum x + f(x) of a residual block."""

        def feeds_a_block(value: ir.Value, reader: ir.Node) -> bool:
            is_layer = self[value] is Origin.LEARNED and self._flow.is_layer(reader)
            return is_layer or Trait.NORM in table.of(reader)

        terms = self._flow.floats(node) if nodes.op(node) == "Add" else []
        return len(terms) == 2 and any(feeds_a_block(v, r) for v in terms for r in nodes.readers(v))

    def scalers(self) -> Iterator[ir.Node]:
        """The nodes whose constants tell of inputs that are huge, or far from zero."""
        for chain in self._chains():
            scale, shift = np.abs(chain.affine.scale), np.abs(chain.affine.shift)
            is_telling = _is_too_much(shift.max(), _LARGEST_SHIFT, scale)
            if is_telling and {chain.input, chain.output} <= self.inputs:
                yield from (link.node for link in chain.links)
        for node in self._flow.active:
            if nodes.op(node) in nodes.LINEAR_OPS and node.inputs[0] in self.inputs:
                bias = self._flow.facts.small(self._flow.bias(node))
                offset = 0 if bias is None else np.abs(bias).max(initial=0)
                if _is_too_much(offset, _LARGEST_BIAS, _gains(node)):
                    yield node

    def offsets(self) -> Iterator[ir.Node]:
        """The nodes behind the last layers that move a result far from zero, as into degrees."""
        flow = self._flow
        read = (v for node in flow.active if flow.is_layer(node) for v in flow.floats(node))
        leading = flow.behind(read, flow.dynamic)
        for chain in self._chains():
            is_last = chain.output not in leading and self[chain.input] is not Origin.RAW
            is_far = np.abs(chain.affine.shift) > _LARGEST_SHIFT * np.abs(chain.affine.scale)
            if is_last and is_far.any() and chain.affine.scales and not chain.batch_norms:
                yield from (link.node for link in chain.links)

    def _chains(self) -> Iterator[chains.Chain]:
        facts, seen = self._flow.facts, set[ir.Node]()
        for node in self._flow.active:
            if node not in seen and (link := chains.quiet_link(node, facts)):
                yield (chain := chains.chain_from(link, facts, set()))
                seen.update(item.node for item in chain.links)

    def _origin(self, node: ir.Node) -> Origin:
        flow, record = self._flow, table.of(node)
        if flow.is_lookup(node) or Trait.RECURRENT | Trait.ATTENTION in record:
            return Origin.LEARNED
        read = (source for value in node.outputs for source in flow.sources(value))
        origin = max((self[value] for value in read if flow.is_float(value)), default=Origin.RAW)
        if flow.is_layer(node):
            return max(origin, Origin.FILTERED)
        if flow.power(node) == 2:
            return min(origin, Origin.FILTERED)
        is_activation = Trait.UNARY in record and node.op_type not in _OF_SIGNALS
        bends = is_activation or Trait.NORM in record or node.op_type in ("PRelu", "Softmax")
        divides = node.op_type == "Div" and not flow.is_fixed(node, 1)
        return Origin.LEARNED if origin is Origin.FILTERED and (bends or divides) else origin

    def _carries(self, value: ir.Value, node: ir.Node) -> bool:
        flow, scaled = self._flow, table.of(node).scaled
        if not flow.is_float(value) or self.is_of_a_stream(node):
            return False
        if nodes.op(node) in ("Mul", "Div", "BatchNormalization"):
            return self.inputs.issuperset(flow.floats(node))
        if nodes.op(node) == "If":
            return not self.inputs.isdisjoint(flow.sources(value))
        passed = (
            v for at, v in enumerate(node.inputs) if at in scaled and nodes.reads_data(node, at)
        )
        return any(
            v in self.inputs and flow.facts.dtype(v) != ir.DataType.BOOL for v in passed if v
        )


def _is_too_much(offset: float, largest: float, gains: tensors.Array) -> bool:
    """Whether an offset is too large, or the input that the least gain is meant for."""
    least = float(gains.astype(np.float64).min(where=gains > 0, initial=math.inf))
    return bool(offset > largest or float(offset) + HEADROOM > LARGEST_HALF * least)


def _gains(layer: ir.Node) -> tensors.Array:
    """The largest weight of each input channel."""
    tensor = constants.held_by(nodes.operand(layer, 1))
    if tensor is None or len(tensor.shape) < 2 or not tensor.size:
        return np.zeros(0)
    axis = 1 if layer.op_type == "Conv" or nodes.attribute(layer, "transB") else 0
    others = tuple(at for at in range(len(tensor.shape)) if at != axis)
    parts = [np.abs(piece).max(others) for _, piece in tensors.exact_pieces(tensor)]
    return np.asarray(np.max(parts, 0) if axis else np.concatenate(parts))
