"""Which tensors need more than float16's resolution, as told by what becomes of them.

A need is followed upstream as far as the last heavy layer, norm or residual block. What comes out
of those is an estimate, which one more rounding does not spoil. This looks at no measured value.
"""

from collections.abc import Callable, Iterable, Iterator, Set

import onnx_ir as ir

from normfold.graph import nodes
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow
from normfold.passes.half.origins import Origin, Origins

_SPECTRAL = ("Abs", "ReduceL2", "Sin", "Cos")  # Of a filtered signal: its magnitude, or its phase.


class Resolution:
    """`needed` has those tensors, each with its cause."""

    def __init__(self, flow: Flow, filled: Set[ir.Value], *, has_half_ports: bool = False) -> None:
        self._flow, self.origins = flow, Origins(flow, filled)
        self.saturated = self._saturated()
        self.needed = {node.outputs[0]: Cause.OFFSET for node in self.origins.offsets()}
        scalers = list(self.origins.scalers())
        self.needed |= {node.outputs[0]: Cause.SCALER for node in scalers}
        is_input = self.origins.inputs.__contains__
        self._spread(Cause.SCALER, (v for node in scalers for v in flow.floats(node)), is_input)
        self._spread(Cause.EXACT, (v for n in flow.active for v in self.exact(n)), self._is_light)
        magnified = (value for node in flow.active for value in self.magnified(node))
        self._spread(Cause.FAINT, magnified, self._passes_faint_values)
        self._spread(Cause.INPUT, self._ends(has_half_ports), is_input)

    def exact(self, node: ir.Node) -> list[ir.Value]:
        """What a node rounds or compares, or takes as a position or a phase."""
        flow, record = self._flow, table.of(node)
        if Trait.COMPARISON in record:  # Rounding keeps a sign.
            is_exact = all(flow.facts.scalar(value) != 0 for value in node.inputs)
        else:
            result = flow.facts.dtype(node.outputs[0])
            is_exact = Trait.CAST in record and result is not None and result.is_integer()
        read = (v for i, v in enumerate(node.inputs) if is_exact or i in record.exact)
        return [value for value in read if value is not None and flow.is_float(value)]

    def magnified(self, node: ir.Node) -> list[ir.Value]:
        """What a node reads the faintest values of: in a root, a divisor or a signal's spectrum."""
        flow, kind = self._flow, nodes.op(node)
        if kind == "Div":
            return [nodes.operand(node, 1)] if node.inputs[1] in flow.floats(node) else []
        power, read = flow.power(node), flow.floats(node)
        if Trait.MAGNIFIES in table.of(node) or (kind == "Pow" and (power or 0) < 1):
            return read
        is_spectral = (power == 2 and node.outputs[0] not in self.saturated) or kind in _SPECTRAL
        return list(filter(self._is_signal, read)) if is_spectral else []

    def _spread(
        self, cause: Cause, starts: Iterable[ir.Value], passes: Callable[[ir.Value], bool]
    ) -> None:
        """A tensor that the need does not pass is made as any other, and then widened."""
        flow, pending, seen = self._flow, list(starts), set()
        while pending:
            value = pending.pop()
            if value in seen or value not in flow.dynamic or not flow.is_float(value):
                continue
            seen.add(value)
            maker = value.producer()
            is_last_square = cause is Cause.FAINT and maker is not None and flow.power(maker) == 2
            if passes(value):
                self.needed.setdefault(value, cause)
                sources = flow.sources(value)
                pending += filter(self._is_signal, sources) if is_last_square else sources

    def _is_light(self, value: ir.Value) -> bool:
        if (node := value.producer()) is None:
            return True
        is_estimate = self._flow.is_layer(node) or Trait.NORM in table.of(node)
        return not (is_estimate or self.origins.is_of_a_stream(node))

    def _passes_faint_values(self, value: ir.Value) -> bool:
        return self._is_light(value) or self._is_signal(value)

    def _is_signal(self, value: ir.Value) -> bool:
        return self.origins[value] is not Origin.LEARNED

    def _ends(self, has_half_ports: bool) -> Iterator[ir.Value]:
        """Where an input's own size and last digits show: in an output, or as a mask on scores."""
        flow = self._flow
        for body, owner in flow.owners.items():
            if owner.op_type != "If":
                yield from body.outputs
        if not has_half_ports:
            yield from flow.main.outputs
        yield from (nodes.operand(node) for node in flow.active if node.op_type == "Softmax")

    def _saturated(self) -> set[ir.Value]:
        """Powers on their way into a Tanh or the like, as in Gelu. Infinity does them no harm."""
        flow, found = self._flow, set[ir.Value]()

        def saturates(reader: ir.Node | ir.Graph) -> bool:
            return isinstance(reader, ir.Node) and (
                nodes.op(reader) in ("Tanh", "Sigmoid", "Erf")
                or (nodes.op(reader) in ("Add", "Mul") and reader.outputs[0] in found)
            )

        for node in reversed(flow.active):
            if nodes.op(node) in ("Add", "Mul", "Pow"):
                found.update(v for v in node.outputs if all(map(saturates, flow.readers(v))))
        return found
