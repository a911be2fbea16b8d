"""A constant scale and shift per channel, however the graph spells it."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import batch_norm
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.remarks import Reason, Refusal

_MAX_CHANNELS = 1 << 22  # Far above any vocabulary; bounds the constants that are read.
_MAX_CHAIN = 256  # Longer chains are folded in parts, which keeps the work linear.
_CANDIDATES = nodes.ARITHMETIC | {"Neg", "BatchNormalization"}
_ROUNDING_SHIFT = 1000.0  # A shift this many times the result is there to round, as 2²³ is.
_SWALLOWING_RATIO = 1e4  # Past this, a float32 sum keeps fewer than 3 digits of its small term.


@dataclass(frozen=True)
class ChannelAffine:
    """x·scale + shift along `axis`, which counts from the end; None if all channels are alike."""

    scale: Array
    shift: Array
    axis: int | None

    @classmethod
    def of(cls, scale: Array | float, shift: Array | float, axis: int | None) -> "ChannelAffine":
        a, b = np.broadcast_arrays(np.atleast_1d(scale), np.atleast_1d(shift))
        if (a == a[0]).all() and (b == b[0]).all():
            return cls(a[:1], b[:1], None)
        return cls(a, b, axis)

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def is_identity(self) -> bool:
        return not self.scales and not self.shifts

    def scale_only(self) -> "ChannelAffine":
        return ChannelAffine.of(self.scale, 0.0, self.axis)

    def shift_only(self) -> "ChannelAffine":
        return ChannelAffine.of(1.0, self.shift, self.axis)

    def runs_along(self, axis: int) -> bool:
        return self.axis in (None, axis)

    def fits(self, axis: int, channels: int) -> bool:
        return self.runs_along(axis) and self.scale.size in (1, channels)

    def picked(self, channels: Array | slice) -> "ChannelAffine":
        return ChannelAffine.of(self.scale[channels], self.shift[channels], self.axis)

    def unpicked(self, channels: Array, length: int) -> "ChannelAffine | None":
        """An affine of `length` channels from which `picked` gives this one, if there is any."""
        if channels.shape != self.scale.shape:
            return None
        scale, shift = np.ones(length), np.zeros(length)
        scale[channels], shift[channels] = self.scale, self.shift
        agrees = (scale[channels] == self.scale).all() and (shift[channels] == self.shift).all()
        return ChannelAffine.of(scale, shift, self.axis) if agrees else None

    def then(self, later: "ChannelAffine") -> "ChannelAffine | None":
        if None not in (self.axis, later.axis) and self.axis != later.axis:
            return None
        with np.errstate(all="ignore"):
            scale, shift = self.scale * later.scale, self.shift * later.scale + later.shift
        finite = np.isfinite(scale).all() and np.isfinite(shift).all()
        # Adding a huge number and taking it off again is an idiom for rounding.
        rounds = np.abs(later.shift) > _ROUNDING_SHIFT * (np.abs(scale) + np.abs(shift))
        if not finite or (rounds & (scale != 0)).any() or self._would_swallow(later):
            return None
        return ChannelAffine.of(scale, shift, self.axis or later.axis)

    def _would_swallow(self, later: "ChannelAffine") -> bool:
        """Whether the later shift would vanish beside this one, where the input cancels this."""
        own = np.abs(self.shift * later.scale).max()
        return bool(0 < np.abs(later.shift).max() * _SWALLOWING_RATIO < own)

    def broadcastable(self) -> tuple[Array, Array]:
        """The scale and the shift, shaped to broadcast over the tensor."""
        shape = () if self.axis is None else (-1, *[1] * (-self.axis - 1))
        return self.scale.reshape(shape), self.shift.reshape(shape)


IDENTITY = ChannelAffine.of(1.0, 0.0, None)


@dataclass(frozen=True)
class Link:
    """One node that computes an affine of `input`."""

    node: ir.Node
    input: ir.Value
    affine: ChannelAffine


@dataclass(frozen=True)
class Chain:
    """Affine nodes in a row, none of which is read by anything but the next."""

    links: list[Link]
    input: ir.Value
    output: ir.Value
    affine: ChannelAffine

    @classmethod
    def of(cls, links: list[Link]) -> "Chain | None":
        affines: list[ChannelAffine | None] = [link.affine for link in links]
        affine = reduce(lambda a, b: a and b and a.then(b), affines)
        return cls(links, links[0].input, links[-1].node.outputs[0], affine) if affine else None

    def scalar_end(self, *, first: bool) -> "Chain | None":
        """The links at its first or its last end that treat all channels alike."""
        step = 1 if first else -1
        links = list(takewhile(lambda link: link.affine.axis is None, self.links[::step]))
        return Chain.of(links[::step]) if links else None

    @property
    def is_like_a_norm(self) -> bool:
        affine = self.affine
        return bool(self.batch_norms or (affine.scales and affine.shifts and affine.axis))

    @property
    def batch_norms(self) -> list[ir.Node]:
        return [link.node for link in self.links if link.node.op_type == "BatchNormalization"]


def is_candidate(node: ir.Node) -> bool:
    return nodes.op(node) in _CANDIDATES


def link(node: ir.Node | None, facts: Facts) -> Link | None:
    """The affine that a node computes. Refuses a BatchNormalization that is none."""
    if node is None or not is_candidate(node) or not facts.is_activation(node.outputs[0]):
        return None
    if node.op_type == "BatchNormalization":
        return None if nodes.is_training(node) else _batch_norm(node, facts)
    if node.op_type == "Neg":
        negation = Link(node, nodes.operand(node), ChannelAffine.of(-1.0, 0.0, None))
        return negation if facts.dtype(node.outputs[0]) in tensors.FLOAT_TYPES else None
    first = nodes.operand(node)
    side = 0 if facts.is_constant(first) or facts.unexpanded(first) is not None else 1
    x, other = nodes.operand(node, 1 - side), nodes.operand(node, side)
    if facts.dtype(x) not in tensors.FLOAT_TYPES or not facts.is_activation(x):
        return None
    shape, array = facts.shape(x), None
    if facts.is_constant(other):
        own = dims.static(facts.shape(other))
    else:  # A constant that is expanded to a run-time shape counts, if x has that shape already.
        array = facts.unexpanded(other) if shape == facts.shape(node.outputs[0]) else None
        own = None if array is None or shape is None else array.shape
    if own is None or 0 in own or len(own) > (1 if shape is None else len(shape)):
        return None
    axes = [index - len(own) for index, size in enumerate(own) if size != 1]
    if axes and (axes[1:] or shape is None or shape[axes[0]] != own[axes[0]]):
        return None
    if (array := facts.unexpanded(other, _MAX_CHANNELS)) is None:
        return None
    vector = array.astype(np.float64).reshape(-1)
    if not np.isfinite(vector).all() or (node.op_type == "Div" and not (side and vector.all())):
        return None
    axis = axes[0] if axes else None
    match node.op_type:
        case "Add":
            affine = ChannelAffine.of(1.0, vector, axis)
        case "Sub" if side == 1:
            affine = ChannelAffine.of(1.0, -vector, axis)
        case "Sub":
            affine = ChannelAffine.of(-1.0, vector, axis)
        case "Mul":
            affine = ChannelAffine.of(vector, 0.0, axis)
        case _:
            affine = ChannelAffine.of(1 / vector, 0.0, axis)
    return Link(node, x, affine)


def quiet_link(node: ir.Node | None, facts: Facts) -> Link | None:
    """Like `link`, with None in the place of a refusal."""
    try:
        return link(node, facts)
    except Refusal:
        return None


def chain_from(first: Link, facts: Facts, barriers: set[ir.Node]) -> Chain:
    links, total = [first], first.affine
    while len(links) < _MAX_CHAIN:
        following = quiet_link(nodes.sole_reader(links[-1].node.outputs[0]), facts)
        if following is None or following.node in barriers:
            break
        if (longer := total.then(following.affine)) is None:
            break
        links.append(following)
        total = longer
    return Chain(links, first.input, links[-1].node.outputs[0], total)


def as_shift(chain: Chain, facts: Facts) -> Chain | None:
    """The chain without its scale, if it has factors that undo each other but for their rounding.

    Each of the two is worked out in four operations at most, as γ · (1/√(σ² + ε)) is, in float32
    or wider. It is stored as two numbers at most, as γ and σ² are. Each rounding costs half a step.
    """
    dtype = facts.dtype(chain.input)
    if dtype is None or len([link for link in chain.links if link.affine.scales]) < 2:
        return None
    stored = float(tensors.limits(dtype).eps)
    worked_out = min(stored, float(np.finfo(np.float32).eps))
    allowance = 2 * (4 * worked_out + 2 * stored) / 2
    is_one = (np.abs(chain.affine.scale - 1) <= allowance).all()
    return replace(chain, affine=chain.affine.shift_only()) if is_one else None


def chain_after(value: ir.Value, facts: Facts, barriers: set[ir.Node]) -> Chain | None:
    """The chain that is the only reader of a value, if there is one."""
    first = quiet_link(nodes.sole_reader(value), facts)
    return chain_from(first, facts, barriers) if first and first.node not in barriers else None


def chain_before(value: ir.Value, facts: Facts, barriers: set[ir.Node]) -> Chain | None:
    """The chain that ends in a value which has only one reader, if there is one."""
    links: list[Link] = []
    while len(links) < _MAX_CHAIN and nodes.sole_reader(value) is not None:
        found = quiet_link(value.producer(), facts)
        if found is None or found.node in barriers:
            break
        links.insert(0, found)
        value = found.input
    return Chain.of(links) if links else None


def _batch_norm(node: ir.Node, facts: Facts) -> Link:
    x = nodes.operand(node)
    if not facts.is_constant(node.inputs[3]) and batch_norm.is_fed_its_own_statistics(node):
        raise batch_norm.untracked(node, facts)
    scale, bias, mean, variance = (
        facts.array(nodes.operand(node, index)).astype(np.float64) for index in range(1, 5)
    )
    if not (shape := facts.shape(x)) or facts.dtype(x) not in tensors.FLOAT_TYPES:
        raise Refusal(
            Reason.SHAPE_UNKNOWN,
            f"the rank or type of '{x.name}' cannot be worked out",
            "declare that tensor's shape in the model",
        )
    channels = shape[1] if len(shape) > 1 else 1
    lengths = {vector.shape for vector in (scale, bias, mean, variance)}
    fits = not isinstance(channels, int) or channels == scale.size
    if lengths != {(scale.size,)} or not scale.size or not fits:
        raise Refusal(Reason.NOT_PER_CHANNEL, "its statistics are not one number per channel")
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + nodes.epsilon(node))
        shift = bias - mean * factor
    if not (np.isfinite(factor).all() and np.isfinite(shift).all()):
        raise Refusal(
            Reason.ILL_CONDITIONED,
            "its parameters give NaN or infinity",
            "look for a negative variance or a NaN in the checkpoint",
        )
    return Link(node, x, ChannelAffine.of(factor, shift, 1 - len(shape)))
