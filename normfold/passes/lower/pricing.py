"""What the target's kernels take on a model's tensors, whose open sizes are taken to be typical."""

import math
from functools import cached_property

import onnx_ir as ir

from normfold.analysis import calls
from normfold.graph import nodes
from normfold.graph.facts import derive, dims
from normfold.graph.facts.dims import Dim, Shape
from normfold.ops import table
from normfold.ops.onnxruntime import DOMAIN
from normfold.ops.record import Trait
from normfold.passes.jobs import Context
from normfold.targets.rules import Call, TensorType

TRANSPOSE = "Transpose to the other layout"
_LENGTH = 256  # Large enough that kernels count, and not their launches.
_UNKNOWN = 32  # For a size that does not follow from the inputs'.
_STANDARD_OPS = ("Attention",)  # onnxruntime has an op of this name too, which is never written.


class Pricing:
    """Answers in microseconds. Get it with `context.shared`."""

    def __init__(self, context: Context) -> None:
        self._context, self._facts, self._target = context, context.facts, context.target
        self.is_before_conversion = False  # Then a float32 tensor is priced as float16.

    @cached_property
    def _sizes(self) -> dict[Dim, int]:
        facts = self._facts
        made = (value for node in facts.model.graph for value in node.outputs)
        values = [*facts.model.graph.inputs, *filter(facts.is_activation, made)]
        return derive.sizes_of(values, facts, self._typical_input)

    def _typical_input(self, shape: Shape) -> Shape:
        # Beside a cache, the ids are those of one step.
        length = 1 if len(shape) == 2 and self._has_a_cache else _LENGTH
        batch = self._target.timings.usual_batch if self._target.timings else 1
        open_sizes = (
            self._facts.implied.get(d, length if at else batch) for at, d in enumerate(shape)
        )
        return tuple(d if isinstance(d, int) else size for d, size in zip(shape, open_sizes))

    @cached_property
    def _has_a_cache(self) -> bool:
        """Whether the model gives out one of its inputs with more behind it."""
        return any(
            (nodes.op(node) == "Concat" or Trait.ATTENTION in table.of(node))
            and any(output.is_graph_output() for output in node.outputs)
            for value in self._facts.model.graph.inputs
            for node in nodes.readers(value)
        )

    def size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim in self._sizes:
            return self._sizes[dim]
        alone = map(dims.of_symbol, dim.symbols)
        return int(dim.coefficient * math.prod(self._sizes.get(d, _UNKNOWN) for d in alone)) or 1

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(map(self.size, self._facts.shape(value) or ()))

    def image(self, value: ir.Value, *, is_last: bool = False) -> tuple[int, int, int]:
        """The batch, the channels, and the side of a square with as many pixels."""
        batch, *rest = self.shape(value)
        channels = rest.pop(-1 if is_last else 0)
        return batch, channels, round(math.sqrt(math.prod(rest)))

    def rows(self, value: ir.Value) -> tuple[int, int, int]:
        """The batch, the length and the width, as a norm of the last axis sees them."""
        batch, *rest, width = (1, *shape) if len(shape := self.shape(value)) < 3 else shape
        return batch, math.prod(rest), width

    def dtype(self, value: ir.Value) -> str:
        dtype = calls.type_of(value, self._facts).dtype
        return "float16" if dtype == "float" and self.is_before_conversion else dtype

    def time(self, sites: str, form: str, like: ir.Value, *axes: int) -> float:
        """Of a form in the type of a value."""
        timings, dtype = self._target.timings, self.dtype(like)
        return math.inf if timings is None else timings.time(sites, form, dtype, *axes)

    def one_pass(self, value: ir.Value, form: str = "Add per channel") -> float:
        """Of an elementwise op, or of a Transpose."""
        count = math.prod(self.shape(value))
        side = round(math.sqrt(count / _LENGTH)) or 1
        return self.time("elementwise, movement", form, value, 1, _LENGTH, side)

    def launch(self, like: ir.Value) -> float:
        """What one more kernel costs a small input, however little it does."""
        return self.time("launch without a graph", "Add", like, 8)

    def kernel(self, value: ir.Value, form: str) -> float:
        """`one_pass` with its launch, for choices that change the number of kernels."""
        return self.one_pass(value, form) + self.launch(value)

    def allows(self, op_type: str, x: ir.Value | TensorType, **attributes: object) -> bool:
        return self.objection(op_type, x, **attributes) is None

    def objection(self, op_type: str, x: ir.Value | TensorType, **attributes: object) -> str | None:
        """Why a fused op may not be written with this first input, as a `Rule` says it."""
        first = calls.type_of(x, self._facts) if isinstance(x, ir.Value) else x
        domain = "" if op_type in _STANDARD_OPS else DOMAIN
        if domain and op_type not in self._target.own_ops:
            return f"has no {op_type}"
        if not domain and self._target.kernels_lost({op_type}, 0, self._facts.opset):
            return f"has no kernel for {op_type} in opset {self._facts.opset}"
        if first.dtype not in ("float", "float16"):
            return f"has no {op_type} for its type"
        call = Call(op_type, self._facts.opset, [first], attributes=attributes, domain=domain)
        rules = *self._target.rules, *self._target.risks
        return next((rule.because for rule in rules if rule.forbids(call)), None)
