"""Which values can be exact numbers, such as counts and pixels.

Behind a trained weight every value carries rounding noise, and a little more harms nothing. An
exact value can sit right on the edge of a Floor, or make an image perfectly flat.
"""

import math
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import constants
from normfold.graph.facts.facts import Facts
from normfold.io import tensors

# These give whole numbers, or saturate at one, whatever comes in.
_EXACT_OUTPUT = frozenset(
    {"Floor", "Ceil", "Round", "Sign", "Clip", "Min", "Max", "Sigmoid", "HardSigmoid", "Tanh"}
    | {"Erf", "Softmax", "Hardmax"}
)
# These can give zeros, whatever comes in.
_MAKES_ZEROS = frozenset(
    {"Relu", "ThresholdedRelu", "Shrink", "HardSwish", "Gelu", "Trilu", "MaxUnpool"}
    | {"CenterCropPad", "GridSample"}
)
# Here one inexact operand spoils the result. Elsewhere one exact operand may be enough.
_MIXING = nodes.ARITHMETIC | nodes.LINEAR_OPS | {"Sum", "Mean", "Pow", "Einsum"}
# These copy elements of any operand, constants included.
_PICKING = frozenset(
    {"Where", "Concat", "Pad", "Scatter", "ScatterElements", "ScatterND"}
    | {"SequenceConstruct", "SequenceInsert"}
)
_MOVES = nodes.LAYOUT_OPS | nodes.CASTS | {"Expand", "Tile", "Slice"}
# These give zero where their first operand is zero.
_KEEPS_ZERO = (_MOVES | _MAKES_ZEROS) | {
    *("Div", "Pow", "Neg", "Abs", "Sqrt", "LeakyRelu", "PRelu", "Dropout", "Split", "Gather"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "Upsample"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "DepthToSpace", "SpaceToDepth"),
}
_MAX_ODD_NUMBERS = 4  # A person may write 1/9 or three reciprocals, but no more such numbers.
_SAMPLE = 256  # The elements of a weight that are looked at.
_ALIKE = 1e-5  # A formula's two halves may differ by this much of their size, through rounding.


class _Level(IntEnum):
    """Which exact numbers a value can hold."""

    NOISY = 0
    # Exact only where it is zero, as behind a dead Relu. No factor disturbs that, but a number
    # added to it is exact.
    ZERO = 1
    EXACT = 2


class Exactness:
    """Answers for one model, each worked out once. When in doubt, a value may be exact."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[ir.Value, _Level] = {}

    def may_be_exact(self, value: ir.Value) -> bool:
        """Whether the value can hold an exact number other than zero."""
        pending = [value]
        while pending:
            current, node = pending[-1], pending[-1].producer()
            if current in self._known:
                pending.pop()
            elif node is None or not self._is_float(current) or nodes.op(node) in _EXACT_OUTPUT:
                self._known[current] = _Level.EXACT
            elif nodes.op(node) not in _PICKING and self._are_trained(nodes.data_operands(node)):
                self._known[current] = _Level.NOISY
            else:
                inputs = list(filter(self._is_float, nodes.data_operands(node)))
                missing = [item for item in inputs if item not in self._known]
                pending += missing
                if not missing:
                    self._known[current] = self._level(node, [self._known[v] for v in inputs])
        return self._known[value] is _Level.EXACT

    def _level(self, node: ir.Node, levels: list[_Level]) -> _Level:
        """The level of a node's result, given those of its float activations."""
        kind, operands = nodes.op(node), nodes.data_operands(node)
        if kind in _PICKING:
            return max(levels + self._fills(node), default=_Level.EXACT)
        level = (min if kind in _MIXING else max)(levels, default=_Level.EXACT)
        if kind in _MAKES_ZEROS or (kind == "Mul" and any(map(self._is_mask, operands))):
            return max(level, _Level.ZERO)
        if level is not _Level.ZERO:
            return level
        if kind in ("Add", "Sub", "Sum", "Mean") and len(levels) == len(operands):
            return max(levels)
        is_product = kind == "Mul" or (kind in nodes.LINEAR_OPS and not operands[2:])
        keeps = kind in _KEEPS_ZERO and self._known.get(operands[0]) is _Level.ZERO
        return _Level.ZERO if is_product or keeps else _Level.EXACT

    def _fills(self, node: ir.Node) -> list[_Level]:
        """The levels of the numbers that a picking op puts among its activations."""
        levels = []
        if nodes.op(node) == "Pad" and nodes.attribute(node, "mode", "constant") == "constant":
            levels.append(_Level.EXACT if nodes.attribute(node, "value") else _Level.ZERO)
        for value in nodes.data_operands(node):
            if self._facts.dtype(value) not in tensors.FLOAT_TYPES or self._is_float(value):
                continue
            if (array := self._facts.small(value)) is not None and not array.any():
                levels.append(_Level.ZERO)
            elif not self._are_trained([value]):
                levels.append(_Level.EXACT)
            else:
                levels.append(_Level.NOISY)
        return levels

    def _is_mask(self, value: ir.Value) -> bool:
        source = nodes.origin(value, _MOVES)
        return self._facts.is_activation(source) and not self._is_float(source)

    def _are_trained(self, values: list[ir.Value]) -> bool:
        """Whether the constants among these look learned, rather than written by a person."""
        odd: set[float] = set()
        for value in values:
            source = value.producer()
            if source is not None and nodes.op(source) == "DequantizeLinear":
                if self._facts.is_constant(source.inputs[0]):
                    return True
            elif self._facts.is_constant(value) and self._facts.dtype(value) in tensors.FLOAT_TYPES:
                if (rows := self._rows(value)) is None:
                    return True
                found = _odd_numbers(rows.reshape(-1)[:: max(1, rows.size // _SAMPLE)])
                if len(set(found)) <= _MAX_ODD_NUMBERS or not _is_patterned(rows):
                    odd.update(found)
        return len(odd) > _MAX_ODD_NUMBERS

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts.dtype(value)
        return self._facts.is_activation(value) and dtype in (None, *tensors.FLOAT_TYPES)

    def _rows(self, value: ir.Value) -> tensors.Array | None:
        """A constant's first rows; None if it is large and computed, as weights can be."""
        array = self._facts.small(value)
        if array is None and (stored := constants.stored(value)) is not None:
            _, array = next(tensors.pieces(stored))
        return array


def _odd_numbers(array: tensors.Array) -> list[float]:
    """The magnitudes that are neither multiples of 1/256 nor decimals with four places."""
    with np.errstate(all="ignore"):
        wide = np.abs(array.astype(np.float64))
        is_round = wide * 256 == np.round(wide * 256)
        if array.itemsize > 2:  # Nearly every half-precision number is such a decimal.
            is_round |= np.round(wide, 4).astype(array.dtype) == np.abs(array)
    return list(wide[~is_round & np.isfinite(wide)])


def _is_patterned(array: tensors.Array) -> bool:
    """Whether a formula made the kernel: it is symmetric, or every filter has the same numbers.

    Repeats alone say nothing, since a trained weight that was once quantized is full of them.
    """
    with np.errstate(all="ignore"):
        size = np.abs(array.astype(np.float64)).squeeze()
        if size.ndim > 1:
            filters = np.sort(size.reshape(len(size), -1))
            if np.allclose(filters, filters[0], rtol=_ALIKE, atol=0):
                return True
        # A periodic window is symmetric but for its first element.
        mirrors = [(size[..., 1:], 1), *((size, count + 1) for count in range(size.ndim))]
        return any(
            math.prod(part.shape[-count:]) > 1
            and np.allclose(part, np.flip(part, tuple(range(-count, 0))), rtol=_ALIKE, atol=0)
            for part, count in mirrors
        )
