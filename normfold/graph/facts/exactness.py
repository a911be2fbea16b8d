"""Which values can be exact numbers, such as counts and pixels.

Behind a trained weight every value carries rounding noise, and a little more harms nothing. An
exact value can sit right on the edge of a Floor, or make an image perfectly flat.
"""

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import constants
from normfold.graph.facts.facts import Facts
from normfold.io import tensors

# These give whole numbers, or saturate at one, whatever comes in.
_EXACT_OUTPUT = frozenset(
    {"Floor", "Ceil", "Round", "Sign", "Clip", "Min", "Max", "Sigmoid", "HardSigmoid", "Tanh"}
)
# Here one inexact operand spoils the result. Other ops pick among their operands' elements.
_MIXING = nodes.ARITHMETIC | nodes.LINEAR_OPS | {"Sum", "Mean", "Pow", "Einsum"}
_MAX_ODD_NUMBERS = 4  # A person may write 1/9 or three reciprocals, but no more such numbers.
_SAMPLE = 256  # The elements of a weight that are looked at.


class Exactness:
    """Answers for one model, each worked out once. When in doubt, a value may be exact."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[ir.Value, bool] = {}

    def may_be_exact(self, value: ir.Value) -> bool:
        pending = [value]
        while pending:
            current, node = pending[-1], pending[-1].producer()
            if current in self._known:
                pending.pop()
            elif node is None or not self._is_float(current) or nodes.op(node) in _EXACT_OUTPUT:
                self._known[current] = True
            elif self.is_trained(node):
                self._known[current] = False
            else:
                inputs = list(filter(self._is_float, nodes.data_operands(node)))
                missing = [item for item in inputs if item not in self._known]
                pending += missing
                if not missing:
                    combine = all if node.op_type in _MIXING or not inputs else any
                    self._known[current] = combine(self._known[item] for item in inputs)
        return self._known[value]

    def is_trained(self, node: ir.Node) -> bool:
        """Whether the node's constants look learned, rather than written by a person."""
        odd: set[float] = set()
        for value in nodes.data_operands(node):
            source = value.producer()
            if source is not None and nodes.op(source) == "DequantizeLinear":
                if self._facts.is_constant(source.inputs[0]):
                    return True
            elif self._facts.is_constant(value) and self._facts.dtype(value) in tensors.FLOAT_TYPES:
                if (sample := self._sample(value)) is None:
                    return True
                odd.update(_odd_numbers(sample))
        return len(odd) > _MAX_ODD_NUMBERS

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts.dtype(value)
        return self._facts.is_activation(value) and dtype in (None, *tensors.FLOAT_TYPES)

    def _sample(self, value: ir.Value) -> tensors.Array | None:
        """Some of a constant's elements; None if it is large and computed, as weights can be."""
        array = self._facts.small(value)
        if array is None and (stored := constants.stored(value)) is not None:
            _, array = next(tensors.pieces(stored))
        return None if array is None else array.reshape(-1)[:: max(1, array.size // _SAMPLE)]


def _odd_numbers(array: tensors.Array) -> list[float]:
    """The magnitudes that are neither multiples of 1/256 nor decimals with four places."""
    with np.errstate(all="ignore"):
        wide = np.abs(array.astype(np.float64))
        is_round = wide * 256 == np.round(wide * 256)
        if array.itemsize > 2:  # Nearly every half-precision number is such a decimal.
            is_round |= np.round(wide, 4).astype(array.dtype) == np.abs(array)
    return list(wide[~is_round & np.isfinite(wide)])
