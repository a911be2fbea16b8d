"""A rewrite, described without touching the graph."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.graph import nodes
from normfold.graph.facts.dims import Dim
from normfold.io.tensors import Tensor
from normfold.ops import onnxruntime


@dataclass(eq=False)
class Constant:
    """A tensor that a patch adds to the model."""

    tensor: Tensor


@dataclass(eq=False)
class Step:
    """A node to be made. A `twin` is the node that it is a changed copy of, with equal shapes."""

    op_type: str
    inputs: list["Operand | None"]
    attributes: dict[str, Any]
    outputs: int = 1
    twin: ir.Node | None = None
    domain: str = ""
    absent: Container[int] = ()  # The optional outputs that it leaves out.


class Made(NamedTuple):
    """An output of a step."""

    step: Step
    position: int = 0


Operand: TypeAlias = ir.Value | Constant | Made


class Probing(NamedTuple):
    """What a rule knows of a patch's inputs, so that its check can make up hard ones that run."""

    sums: Mapping[Dim, tuple[Dim, ...]] = {}  # Open sizes that are the sum of others, or of one.
    masks: Mapping[ir.Value, Sequence[float]] = {}  # With the values that can hide a place.
    may_be_empty: Dim | None = None


@dataclass
class Patch:
    """Each key of `results` is to be replaced by an operand that has the same value."""

    results: dict[ir.Value, Operand]
    # Sizes that the rule took unknown dimensions to have; its check uses them too.
    assumed: dict[Dim, int] = field(default_factory=dict)
    probing: Probing = field(default_factory=Probing)

    @property
    def anchor(self) -> ir.Value:
        return next(iter(self.results))

    def steps(self) -> list[Step]:
        return steps_behind(self.results.values())

    def inputs(self) -> list[ir.Value]:
        """The values of the graph that the patch reads."""
        read = [*(item for step in self.steps() for item in step.inputs), *self.results.values()]
        return list(dict.fromkeys(item for item in read if isinstance(item, ir.Value)))


def steps_behind(operands: Iterable[Operand | None]) -> list[Step]:
    """The steps that the operands need, in an order in which they can run."""
    ordered: dict[Step, None] = {}

    def visit(operand: Operand | None) -> None:
        if isinstance(operand, Made) and operand.step not in ordered:
            for item in operand.step.inputs:
                visit(item)
            ordered[operand.step] = None

    for operand in operands:
        visit(operand)
    return list(ordered)


def make(op_type: str, *inputs: Operand | None, **attributes: Any) -> Made:
    return Made(Step(op_type, list(inputs), attributes))


def make_own(op_type: str, *inputs: Operand | None, outputs: int = 1, **attributes: Any) -> Made:
    """One of onnxruntime's own ops."""
    return Made(Step(op_type, list(inputs), attributes, outputs, domain=onnxruntime.DOMAIN))


def copy_of(
    node: ir.Node, inputs: Mapping[int, Operand | None] | None = None, **attributes: Any
) -> Step:
    """The node with some inputs and attributes changed; None removes one."""
    changed = dict(enumerate(node.inputs)) | dict(inputs or {})
    listed: list[Operand | None] = [changed.get(i) for i in range(max(changed, default=-1) + 1)]
    while listed and listed[-1] is None:
        listed.pop()
    merged = {**node.attributes, **attributes}
    kept = {name: value for name, value in merged.items() if value is not None}
    return Step(node.op_type, listed, kept, len(node.outputs), node, node.domain)


def outputs_of(step: Step) -> dict[ir.Value, Operand]:
    """Results that put a copy in the place of its twin."""
    assert step.twin is not None
    pairs = enumerate(step.twin.outputs[: step.outputs])
    return {old: Made(step, i) for i, old in pairs if i == 0 or nodes.is_used(old)}


def constant(values: ArrayLike, dtype: ir.DataType) -> Constant:
    return Constant(ir.Tensor(np.asarray(values).astype(dtype.numpy(), order="C")))


def ints(values: ArrayLike) -> Constant:
    return constant(values, ir.DataType.INT64)


def mean_over(x: Operand, axes: Sequence[int], opset: int) -> Operand:
    """With the default spelled out, as onnxruntime's transformer optimizer looks for it."""
    if opset < 18:
        return make("ReduceMean", x, axes=list(axes), keepdims=1)
    return make("ReduceMean", x, ints(axes), keepdims=1)


class Lowering:
    """Turns a patch's steps into nodes. The editor and the rewrite check share it, so that the
    check runs the very nodes that are written.
    """

    def __init__(
        self, existing: Callable[[ir.Value], ir.Value], new_name: Callable[[str], str]
    ) -> None:
        """`existing` says what the nodes read in the place of a value of the graph."""
        self._existing, self._new_name = existing, new_name
        self.nodes: dict[Step, ir.Node] = {}

    def node(self, step: Step) -> ir.Node:
        """The steps that it reads must have been lowered."""
        stem = f"normfold/{step.op_type}"
        names = (
            "" if at in step.absent else self._new_name(f"{stem}_out") for at in range(step.outputs)
        )
        self.nodes[step] = ir.Node(
            step.domain,
            step.op_type,
            [None if item is None else self.value(item) for item in step.inputs],
            ir.convenience.convert_attributes(step.attributes),
            outputs=[ir.Value(name=name) for name in names],
            name=(step.twin and step.twin.name) or self._new_name(stem),
            doc_string=step.twin.doc_string if step.twin else None,
        )
        return self.nodes[step]

    def value(self, operand: Operand) -> ir.Value:
        """A `Constant` becomes a new value, which belongs to no graph yet."""
        if isinstance(operand, Made):
            return self.nodes[operand.step].outputs[operand.position]
        if isinstance(operand, Constant):
            return ir.Value(name=self._new_name("normfold/constant"), const_value=operand.tensor)
        return self._existing(operand)
