"""Which tensors need more than float16's resolution, as told by what becomes of them.

A need is followed upstream as far as the last heavy layer or norm. What comes out of those is an
estimate, which one more rounding does not spoil. This looks at no measured value.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from enum import IntEnum

import onnx_ir as ir

from normfold.graph import nodes
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow

_OF_SIGNALS = ("Abs", "Neg", "Sqrt", "Identity", "Clip")  # These are no activation functions.


class _Origin(IntEnum):
    """How much a tensor still has of the caller's units, in which any loudness may come."""

    RAW = 0
    FILTERED = 1  # Made by products with weights, or a square, as a spectrum is.
    LEARNED = 2


class Resolution:
    """`needed` has those tensors, and `inputs` those that hold the caller's own numbers."""

    def __init__(self, flow: Flow, filled: Set[ir.Value], *, has_half_ports: bool = False) -> None:
        self._flow = flow
        self._origins: dict[ir.Value, _Origin] = {}
        self.inputs = {v for graph in (flow.main, *flow.owners) for v in graph.inputs}
        self.inputs -= {value for value in self.inputs if value.is_initializer()}
        for node in flow.active:
            self._origins |= dict.fromkeys(node.outputs, self._origin(node))
            self.inputs.update(v for v in node.outputs if v not in filled and self._carries(v))
        self.saturated = self._saturated()
        self.needed: dict[ir.Value, Cause] = {}
        self._spread(Cause.EXACT, (v for n in flow.active for v in self.exact(n)), self._is_light)
        magnified = (value for node in flow.active for value in self.magnified(node))
        self._spread(Cause.FAINT, magnified, self._passes_faint_values)
        self._spread(Cause.INPUT, self._ends(has_half_ports), self.inputs.__contains__)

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
        """What a node reads the faintest values of: in a root, a divisor or a spectrum's square."""
        flow, kind = self._flow, nodes.op(node)
        if kind == "Div":
            return [nodes.operand(node, 1)] if node.inputs[1] in flow.floats(node) else []
        power = flow.power(node)
        is_root = Trait.MAGNIFIES in table.of(node) or (kind == "Pow" and (power or 0) < 1)
        is_spectrum = power == 2 and self._is_signal(nodes.operand(node))
        is_harmless = node.outputs[0] in self.saturated
        return flow.floats(node) if is_root or (is_spectrum and not is_harmless) else []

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
        node = value.producer()
        return node is None or not (self._flow.is_layer(node) or Trait.NORM in table.of(node))

    def _passes_faint_values(self, value: ir.Value) -> bool:
        return self._is_light(value) or self._is_signal(value)

    def _is_signal(self, value: ir.Value) -> bool:
        return self._origins.get(value, _Origin.RAW) is not _Origin.LEARNED

    def _origin(self, node: ir.Node) -> _Origin:
        flow, record = self._flow, table.of(node)
        if flow.is_lookup(node):
            return _Origin.LEARNED
        read = (source for value in node.outputs for source in flow.sources(value))
        floats = filter(flow.is_float, read)
        origin = max((self._origins.get(v, _Origin.RAW) for v in floats), default=_Origin.RAW)
        if Trait.RECURRENT | Trait.ATTENTION in record:
            return _Origin.LEARNED
        if flow.is_layer(node):
            return max(origin, _Origin.FILTERED)
        if flow.power(node) == 2:
            return min(origin, _Origin.FILTERED)
        is_activation = Trait.UNARY in record and node.op_type not in _OF_SIGNALS
        bends = is_activation or Trait.NORM in record or node.op_type in ("PRelu", "Softmax")
        divides = node.op_type == "Div" and not flow.is_fixed(node, 1)
        return _Origin.LEARNED if origin is _Origin.FILTERED and (bends or divides) else origin

    def _carries(self, value: ir.Value) -> bool:
        """Whether the caller's numbers are in it, at most scaled or with something added."""
        flow, node = self._flow, value.producer()
        assert node is not None
        if not flow.is_float(value):
            return False
        sources = [v for v in flow.sources(value) if flow.facts.dtype(v) != ir.DataType.BOOL]
        scaled = table.of(node).scaled
        if nodes.op(node) in ("Mul", "Div"):
            return self.inputs.issuperset(flow.floats(node))
        if scaled:
            sources = [v for i, v in enumerate(node.inputs) if i in scaled and v in sources]
        return (bool(scaled) or node.op_type == "If") and not self.inputs.isdisjoint(sources)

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
