"""Merge parallel branches: a sum of linear maps of one tensor is one linear map."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from normfold.analysis import calls
from normfold.analysis.affine import chains, frames
from normfold.analysis.affine.chains import IDENTITY, ChannelAffine
from normfold.analysis.affine.windows import Kernel
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, make
from normfold.io import tensors
from normfold.passes import cost, weights
from normfold.passes.findings import leave
from normfold.passes.fold import absorb, layers, series
from normfold.passes.fold.jobs import Folding
from normfold.passes.jobs import Context, Job, Proposal
from normfold.records import Site
from normfold.remarks import Reason, Refusal

_MAX_TERMS = 64  # Of one sum; a longer one is merged in parts.
_MAX_DEPTH = 12  # Layers, borders and affines in one branch.
# A path names only the last node of a border. A Gather there is read only for its shape.
_OF_A_BORDER = frames.VIEWS | {"Pad", "Gather"}


@dataclass(eq=False)
class _Term:
    """One term of a sum: `scale` times `value`."""

    value: ir.Value
    scale: ChannelAffine
    paths: dict[ir.Value, list[ir.Node]]  # From each value that it is a linear map of, in order.


@dataclass
class _Branch:
    """A term as one kernel, and the work that it takes as it is."""

    term: _Term
    kernel: Kernel
    work: float


def merge_branches(context: Context) -> Iterator[Job]:
    facts, folding = context.facts, context.shared(Folding)

    def merge(tree: _Sum, sites: list[Site]) -> Proposal | None:
        if (patch := tree.merged()) is None:
            return None
        dying = dict.fromkeys([*cost.removed_by(patch, facts), *tree.absorbed])
        sites += [site for node in dying for site in folding.sites.get(node, ())]
        sites.append(context.findings.site("Branches", tree.output, shared=False))
        return Proposal([patch], "folded", patch.steps()[0].op_type)

    for node in context.walk("Merging branches", partial(_is_sum, facts=facts)):
        if node not in folding.barriers and not _goes_into_a_sum(node, facts):
            tree, sites = _Sum(node, context, folding.barriers), list[Site]()
            yield Job(partial(merge, tree, sites), sites)
            if refusal := next(iter(tree.refusals.values()), None):
                output = facts.current(tree.output)
                leave(context.findings.site("Branches", output, shared=False), refusal)


def _is_sum(node: ir.Node | None, facts: Facts) -> bool:
    if node is None or nodes.op(node) not in ("Add", "Sub", "Sum"):
        return False
    is_float = facts.dtype(node.outputs[0]) in tensors.FLOAT_TYPES
    return is_float and all(map(facts.is_activation, nodes.operands(node)))


def _goes_into_a_sum(node: ir.Node, facts: Facts) -> bool:
    reader = nodes.sole_reader(node.outputs[0])
    while reader is not None and chains.quiet_link(reader, facts):
        reader = nodes.sole_reader(reader.outputs[0])
    return _is_sum(reader, facts)


def _require_unshared(path: list[ir.Node]) -> None:
    """What a branch computes may lead only to its end, and that only into the sum."""
    if not path:
        return
    start, end = path[0].outputs[0], path[-1].outputs[0]
    pending = [start if path[0].op_type == "Identity" else nodes.origin(start, frames.WRITING)]
    for value in pending:
        readers = nodes.readers(value)
        if value is end:
            is_own = nodes.sole_reader(value) is not None
        else:
            is_own = all(node in path or nodes.op(node) in _OF_A_BORDER for node in readers)
            pending += [node.outputs[0] for node in readers if node.outputs[0] not in pending]
        if value.is_graph_output() or not is_own:
            raise Refusal(
                Reason.ACTIVATION_SHARED, f"'{value.name}' is also needed outside its branch"
            )


class _Sum:
    """A tree of sums and affines, as terms and a shift. Nothing else reads what is inside it."""

    def __init__(self, root: ir.Node, context: Context, barriers: set[ir.Node]) -> None:
        self._facts, self._barriers, self.output = context.facts, barriers, root.outputs[0]
        dtype = calls.type_of(self.output, self._facts).dtype
        self._price: series.Price = lambda op, shape: context.target.cost(op, dtype, shape)
        self._terms: list[_Term] = []
        self._shifts: list[ChannelAffine] = []
        self.absorbed: list[ir.Node] = []  # The layers of the branches that were merged.
        self.refusals: dict[_Term, Refusal] = {}  # For branches that stay beside another.
        self._add_operands(root, IDENTITY)

    def _maker(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        is_own = node is not None and node.graph is self.output.graph
        return node if is_own and node not in self._barriers else None

    def _inner(self, value: ir.Value) -> ir.Node | None:
        return self._maker(value) if nodes.sole_reader(value) is not None else None

    def _add_operands(self, node: ir.Node, scale: ChannelAffine) -> None:
        for index, value in enumerate(nodes.operands(node)):
            sign = -1.0 if index and node.op_type == "Sub" else 1.0
            self._add(value, ChannelAffine.of(sign * scale.scale, 0.0, scale.axis))

    def _add(self, value: ir.Value, scale: ChannelAffine) -> None:
        total: ChannelAffine | None = scale
        inner = value
        while total and (link := chains.quiet_link(self._inner(inner), self._facts)):
            total, inner = link.affine.then(total), link.input
        node = self._inner(inner)
        has_room = len(self._terms) + len(self._shifts) < _MAX_TERMS
        if total and node and _is_sum(node, self._facts) and has_room:
            self._shifts.append(total.shift_only())
            self._add_operands(node, total.scale_only())
            return
        paths, current = {value: list[ir.Node]()}, value
        while (node := self._maker(current)) and len(paths) <= _MAX_DEPTH:
            if (source := layers.source(node, self._facts)) is None:
                break
            paths[source], current = [node, *paths[current]], source
        self._terms.append(_Term(value, scale, paths))

    def merged(self) -> Patch | None:
        """With each group of branches that is less work as one; None if there is none."""
        rest, results = list(self._terms), list[Operand]()
        shifts = [shift for shift in self._shifts if shift.shifts]
        starts = Counter(source for term in rest for source in term.paths)
        for source in (value for value, count in starts.items() if count > 1):
            while found := self._best(source, rest):
                kernel, used = found
                axis = -1 - len(kernel.window.offsets)
                own = [shift for shift in shifts if shift.fits(axis, kernel.bias.size)]
                shifts = [shift for shift in shifts if all(shift is not item for item in own)]
                bias = sum((shift.shift for shift in own), kernel.bias)
                try:
                    results.append(self._layer(source, kernel, bias))
                except Refusal as refusal:  # Its type does not hold the weight.
                    self.refusals[used[0]] = refusal
                    return None
                for term in used:
                    self.absorbed += term.paths[source]
                    self.refusals.pop(term, None)
                rest = [term for term in rest if term not in used]
        if not results:
            return None
        dtype = absorb.float_type(self.output, self._facts)
        results += (absorb.plain(term.value, term.scale, dtype) for term in rest)
        total = reduce(partial(make, "Add"), results)
        for shift in shifts:
            total = absorb.plain(total, shift, dtype)
        return Patch({self.output: total})

    def _best(self, source: ir.Value, terms: list[_Term]) -> tuple[Kernel, list[_Term]] | None:
        """The largest branch, with every other that it takes in for less than that one costs."""
        paths = {term: term.paths[source] for term in terms if source in term.paths}
        kinds = {node.op_type for path in paths.values() for node in path}
        shape = self._facts.shape(source) or ()
        rank = 0 if kinds & layers.DENSE else len(shape) - 2
        firsts = {path[0] if path else None for path in paths.values()}
        if len(firsts) < 2 or not kinds & nodes.LINEAR_OPS or rank < 0 or not shape:
            return None
        told = (layers.input_channels(path[0], self._facts) for path in paths.values() if path)
        if not isinstance(channels := next(filter(None, told), shape[-1 - rank]), int):
            return None
        found = (self._branch(term, path, channels, rank) for term, path in paths.items())
        as_one = partial(series.layer_work, price=self._price)
        branches = sorted(filter(None, found), key=lambda branch: -as_one(branch.kernel.window))
        for at, first in enumerate(branches):
            kernel, work, used = first.kernel, first.work, [first.term]
            for other in branches[at + 1 :]:
                if self._line_up(kernel, other, first):
                    merged = as_one(kernel.window.beside(other.kernel.window))
                    if merged < work + other.work:
                        kernel, work, used = kernel.plus(other.kernel), merged, [*used, other.term]
            has_layer = any(n.op_type in nodes.LINEAR_OPS for term in used for n in paths[term])
            if used[1:] and has_layer and min(kernel.window.pads, default=0) >= 0:
                return kernel, used
        if len(branches) == len(paths):
            self.refusals.setdefault(branches[0].term, self._why_apart(branches))
        return None

    def _why_apart(self, branches: list[_Branch]) -> Refusal:
        first, *others = branches
        if any(self._line_up(first.kernel, other, first) for other in others):
            return Refusal(Reason.NO_FASTER_FORM, "one layer would be more work than these")
        return Refusal(Reason.PADDING, "their windows do not line up for every size of input")

    def _line_up(self, merged: Kernel, other: _Branch, first: _Branch) -> bool:
        """Whether the two give the same number of outputs, at the same places, for any input."""
        own, window = merged.window, other.kernel.window
        if (own.outputs, own.strides) != (window.outputs, window.strides):
            return False
        shapes = [layers.spatial_sizes(item.term.value, self._facts) for item in (first, other)]
        return own.slack == window.slack or (shapes[0] is not None and shapes[0] == shapes[1])

    def _branch(self, term: _Term, path: list[ir.Node], channels: int, rank: int) -> _Branch | None:
        try:
            _require_unshared(path)
            found = series.composed(path, channels, rank, self._facts, self._price)
        except Refusal as refusal:
            self.refusals.setdefault(term, refusal)
            return None
        if found is None:
            return None
        (kernel, work), scale = found, term.scale
        outputs = kernel.window.outputs
        if not scale.fits(-1 - rank, outputs):
            return None
        scaled = Kernel.diagonal(scale.scale, np.zeros(1), outputs, rank).after(kernel)
        return _Branch(term, scaled, work or outputs * self._price("Mul", ()))

    def _layer(self, source: ir.Value, kernel: Kernel, bias: tensors.Array) -> Operand:
        dtype, window = absorb.float_type(self.output, self._facts), kernel.window
        shift = [weights.rounded(bias, dtype)] if bias.any() else []
        if window.offsets:
            return make(
                "Conv",
                source,
                weights.rounded(kernel.weight, dtype),
                *shift,
                dilations=[taps.step for taps in window.offsets],
                group=window.groups,
                kernel_shape=list(window.shape[2:]),
                pads=window.pads,
                strides=list(window.strides),
            )
        product = make("MatMul", source, weights.rounded(kernel.weight.T, dtype))
        return make("Add", product, *shift) if shift else product
