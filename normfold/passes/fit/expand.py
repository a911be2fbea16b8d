"""Write in primitives each fused norm that the target lacks.

The fuse pass then finds it like any other, and gives it the best form that the target has.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, constant, ints, make
from normfold.io import tensors
from normfold.passes.fuse.emit import mean_over
from normfold.passes.fuse.parameters import cast, wider
from normfold.passes.jobs import Context, Job, Proposal
from normfold.remarks import Reason, Refusal
from normfold.targets.target import FIRST_OPSET, Target


def expand_norms(context: Context) -> Iterator[Job]:
    def plan(node: ir.Node) -> Proposal:
        patch = Patch(_Expansion(node, context.facts).results())
        return Proposal([patch], "respelled", "primitives", is_required=True)

    wanted = partial(_is_beyond, facts=context.facts, target=context.target)
    for node in context.walk("Expanding", wanted):
        site = context.findings.native(node)
        site.outcome = "left"
        yield Job(partial(plan, node), [site])


def _is_beyond(node: ir.Node, facts: Facts, target: Target) -> bool:
    kind = nodes.op(node)
    if own := nodes.onnxruntime_norm(node):
        # EmbedLayerNormalization also makes the mask of onnxruntime's own Attention.
        return not target.takes_onnxruntime_ops and own != "EmbedLayerNormalization"
    if kind not in nodes.FUSED_NORMS or not facts.is_activation(node.outputs[0]):
        return False
    if kind == "LayerNormalization":
        lacks_bias = target.needs_layer_norm_bias and nodes.optional_operand(node, 2) is None
        gives_statistics = any(value.name for value in node.outputs[1:])
        is_onnxruntimes = facts.opset < FIRST_OPSET[kind]  # It had the op before the standard.
        if (
            lacks_bias
            or (gives_statistics and not target.gives_layer_norm_statistics)
            or (is_onnxruntimes and not target.takes_onnxruntime_ops)
            or (not target.broadcasts_layer_norm_scale and _broadcasts(node, facts))
        ):
            return True
    return kind in target.missing_ops or not target.allows(FIRST_OPSET[kind])


def _broadcasts(layer_norm: ir.Node, facts: Facts) -> bool:
    """Whether its scale or bias is known to have more or fewer elements than one of its sets."""
    shape, *others = map(facts.shape, nodes.operands(layer_norm))
    if shape is None:
        return False
    count = dims.product(shape[nodes.attribute(layer_norm, "axis", -1) :])
    sizes = (dims.product(own) for own in others if own is not None)
    return isinstance(count, int) and any(size != count for size in sizes)


class _Expansion:
    """The primitives for one node. Half precision is widened for the statistics, as the op does."""

    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self._node, self._facts, self._x = node, facts, nodes.operand(node)
        dtype = facts.dtype(self._x)
        if dtype is None or dtype not in tensors.FLOAT_TYPES:
            raise Refusal(
                Reason.SHAPE_UNKNOWN, f"the type of '{self._x.name}' cannot be worked out"
            )
        self._type, self._wide = dtype, wider(dtype, ir.DataType.FLOAT)

    def results(self) -> dict[ir.Value, Operand]:
        node = self._node
        outputs = self._group_norm() if "Group" in node.op_type else self._layer_norm()
        pairs = list(zip(node.outputs, outputs))
        if any(new is None and nodes.is_used(old) for old, new in pairs):
            raise Refusal(Reason.STATISTICS_IN_USE, "the model reads statistics that it gives out")
        return {
            old: new for old, new in pairs if new and (old is node.outputs[0] or nodes.is_used(old))
        }

    def _layer_norm(self) -> list[Operand | None]:
        node, x = self._node, self._x
        centred = node.op_type in ("LayerNormalization", "SkipLayerNormalization")
        given = [nodes.optional_operand(node, index) for index in range(1, 5)]
        if node.op_type.startswith("Skip"):
            skip, gain, shift, bias = given if centred else [*given[:2], None, given[2]]
            total = _plus(make("Add", x, skip), bias)
            y, _, _ = self._standardized(total, [-1], centred)
            return [self._affine(y, gain, shift), None, None, total]
        axis, rank = nodes.attribute(node, "axis", -1), self._facts.rank(x)
        if axis >= 0 and rank is None:
            raise self._unknown_shape()
        axes = range(axis if axis < 0 else axis - (rank or 0), 0)
        y, mean, deviation = self._standardized(x, axes, centred)
        statistics = (
            [mean, make("Reciprocal", deviation)] if centred else [make("Reciprocal", deviation)]
        )
        stash = ir.DataType(nodes.attribute(node, "stash_type", 1))
        return [
            self._affine(y, *given[:2]),
            *(item and cast(item, self._wide, stash) for item in statistics),
        ]

    def _group_norm(self) -> list[Operand | None]:
        node, x, rank = self._node, self._x, self._facts.rank(self._x)
        is_own = node.op_type != "GroupNormalization"
        rank = 4 if is_own else rank
        if rank is None:
            raise self._unknown_shape()
        groups = nodes.attribute(node, "groups" if is_own else "num_groups")
        is_last = is_own and bool(nodes.attribute(node, "channels_last", 1))
        total: Operand = x
        if node.op_type == "SkipGroupNorm":
            if not is_last or (skip_rank := self._facts.rank(nodes.operand(node, 3))) is None:
                raise self._unknown_shape()
            skip: Operand = nodes.operand(node, 3)
            skip = make("Reshape", skip, ints([0, 1, 1, -1])) if skip_rank == 2 else skip
            total = _plus(make("Add", x, skip), nodes.optional_operand(node, 4))
        first = make("Transpose", total, perm=[0, 3, 1, 2]) if is_last else total
        y, _, _ = self._standardized(make("Reshape", first, ints([0, groups, -1])), [-1], True)
        is_per_group = not is_own and self._facts.opset < 21
        sizes = ints([-1, *[1] * (1 if is_per_group else rank - 2)])
        gain, shift = (
            make("Reshape", cast(value, self._facts.dtype(value), self._wide), sizes)
            for value in (nodes.operand(node, 1), nodes.operand(node, 2))
        )
        y = y if is_per_group else make("Reshape", y, make("Shape", first))
        y = make("Add", make("Mul", y, gain), shift)
        y = make("Reshape", y, make("Shape", first)) if is_per_group else y
        y = cast(make("Transpose", y, perm=[0, 2, 3, 1]) if is_last else y, self._wide, self._type)
        if nodes.attribute(node, "activation"):
            y = make("Mul", y, make("Sigmoid", y))
        return [y, total]

    def _standardized(
        self, x: Operand, axes: Sequence[int], centred: bool
    ) -> tuple[Operand, Operand | None, Operand]:
        """The result, the mean and the deviation, in the spelling that runtimes fuse."""
        x = cast(x, self._type, self._wide)
        mean = mean_over(x, axes, self._facts.opset) if centred else None
        x = make("Sub", x, mean) if centred else x
        moment = mean_over(make("Pow", x, constant(2, self._wide)), axes, self._facts.opset)
        deviation = make(
            "Sqrt", make("Add", moment, constant(nodes.epsilon(self._node), self._wide))
        )
        return make("Div", x, deviation), mean, deviation

    def _affine(self, y: Operand, gain: ir.Value | None, shift: ir.Value | None) -> Operand:
        result = self._facts.dtype(self._node.outputs[0]) or self._type
        return _plus(make("Mul", cast(y, self._wide, result), gain), shift)

    def _unknown_shape(self) -> Refusal:
        return Refusal(Reason.SHAPE_UNKNOWN, f"the rank of '{self._x.name}' cannot be worked out")


def _plus(x: Operand, other: Operand | None) -> Operand:
    return x if other is None else make("Add", x, other)
