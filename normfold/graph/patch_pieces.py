"""A patch as two small models: the nodes that it replaces, and those that it adds."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import extract, nodes
from normfold.graph.extract import Piece
from normfold.graph.facts import derive, dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Lowering, Patch
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import onnxruntime

MAX_PROBE_ELEMENTS = 1 << 28  # A gigabyte in float32.
# Ops that do the same at every position, so that a crop of their input tests all of them.
_POSITIONLESS = nodes.ARITHMETIC | {"Conv", "ConvTranspose", "BatchNormalization", "Relu", "Cast"}
_JOINING = ("Concat", "ScatterND")  # The sizes of their operands must fit each other.
_CROP = 12  # Wider than the usual kernels, so that some positions see no padding.
_IMAGE_SIDE = 128  # Four positions are left after the usual total stride of 32.
_VOLUME_SIDE = 32  # Twice as many elements as such an image has.


class PatchPieces:
    """Cuts the old nodes out of the graph, from the values that the patch reads to its results."""

    def __init__(self, patch: Patch, facts: Facts) -> None:
        self._patch, self._facts, self.probing = patch, facts, patch.probing
        self._results = {facts.current(old): new for old, new in patch.results.items()}
        self.outputs = list(self._results)
        # One branch of a patch may read what another replaces.
        self._read = [v for v in map(facts.current, patch.inputs()) if v not in self._results]
        makers = filter(None, (value.producer() for value in self._results))
        self._read += [nodes.operand(node) for node in makers if nodes.op(node) == "Shape"]
        self._cut = [value for value in self._read if facts.is_activation(value)]
        self._twins: dict[ir.Value, ir.Value] = {}
        made = (step.op_type for step in patch.steps() if step.twin is None)
        self.new_norms = nodes.FUSED_NORMS.intersection(made)
        self._cut_out(self._is_size, nodes.data_operands)
        self._measures = self._has_sizes_that_must_fit()
        if self._measures:
            inside = {value for node in self._nodes for value in node.outputs}
            self._cut_out(partial(self._is_only_measured, inside=inside), _read_or_measured)

    def _cut_out(
        self, is_given: Callable[[ir.Value], bool], reads: Callable[[ir.Node], list[ir.Value]]
    ) -> None:
        cut, facts = dict.fromkeys(self._cut), self._facts

        def stops(value: ir.Value) -> bool:
            if value in self._results:  # Also one that holds sizes: it is what is checked.
                return False
            if value not in cut:
                self._twins.update((value, item) for item in cut if nodes.are_twins(value, item))
            return value in cut or value in self._twins or is_given(value)

        self._nodes, sources = extract.behind(
            self.outputs, lambda value: None if stops(value) else value.producer(), reads
        )
        self._sources = [v for v in dict.fromkeys([*sources, *self._read]) if v not in self._twins]
        self.inputs = [
            value
            for value in self._sources
            if not (facts.is_constant(value) or self._is_size(value))
        ]
        self.size_lists = list(filter(self._is_size, self._sources))

    def _has_sizes_that_must_fit(self) -> bool:
        """Whether only the old nodes read sizes, and build from them what they join to a tensor.

        Made-up sizes would not do: nothing says that one of them is another plus 2.
        """
        facts = self._facts
        sizes = [v for v in self._sources if v in facts.sizes and not facts.is_constant(v)]
        active = (node for node in self._nodes if facts.is_activation(node.outputs[0]))
        joins = any(node.op_type in _JOINING for node in active)
        return joins and bool(sizes) and not any(value in self._read for value in sizes)

    def _is_only_measured(self, value: ir.Value, inside: set[ir.Value]) -> bool:
        """Whether the way back from a size ends here: at a fixed one, or at a tensor outside."""
        facts = self._facts
        if not facts.is_activation(value):
            return facts.is_constant(value) and self._is_size(value)
        is_float = facts.dtype(value) in tensors.FLOAT_TYPES
        return is_float and value not in inside and nodes.op(value.producer()) != "Slice"

    def values(self) -> list[ir.Value]:
        """All of which the rule or this check may have relied on some fact."""
        return [*self._sources, *(value for node in self._nodes for value in node.outputs)]

    def _is_size(self, value: ir.Value) -> bool:
        return value in self._facts.sizes and None not in self._facts.sizes[value].flat

    def attempts(self, seen: dict[dims.Dim, int]) -> Iterator[tuple["Sizes", bool]]:
        """Sizes for the unknown dimensions: distinct ones first, as equal ones hide wrong axes."""
        fixed = self._facts.implied, self._patch.assumed
        active = (node for node in self._nodes if self._facts.is_activation(node.outputs[0]))
        kinds = {node.op_type for node in active}
        if kinds <= _POSITIONLESS and kinds & nodes.LINEAR_OPS:
            yield Sizes(fixed, _CROP, 0), True
        if self.probing.sums:
            yield Sizes(fixed, 5, 1, self.probing.sums), False
        yield Sizes(fixed, 5, 1), False
        yield Sizes(fixed, 8, 0), False
        if self._measures:
            fitting = derive.sizes_of(self.inputs, self._facts, self._large_enough)
            yield Sizes((*fixed, fitting), 1, 0), False
        else:
            yield from ((Sizes(fixed, size, 0), False) for size in (32, 96))
        # Sizes that look unrelated may have to fit each other, as they did in a real run.
        yield Sizes((*fixed, seen), 1, 0), False
        yield Sizes(fixed, 1, 0), False

    def emptied(self) -> Iterator[tuple["Sizes", bool]]:
        """An attempt in which the size that may be 0 is so."""
        if isinstance(empty := self.probing.may_be_empty, dims.Unknown):
            fixed = {empty: 0}, self._facts.implied, self._patch.assumed
            yield Sizes(fixed, 5, 1, self.probing.sums), False

    def _large_enough(self, shape: dims.Shape) -> dims.Shape:
        """For an input of the model, so that its strides leave some positions."""
        side = _VOLUME_SIDE if len(shape) > 4 else _IMAGE_SIDE
        return tuple(
            dim if isinstance(dim, int) else self._facts.implied.get(dim, side if axis else 1)
            for axis, dim in enumerate(shape)
        )

    def blank_inputs(self, sizes: "Sizes", crop: bool) -> dict[str, tensors.Array] | None:
        blank = {}
        for value in self.inputs:
            shape, dtype = self._facts.shape(value), self._facts.dtype(value)
            assert dtype is not None
            if shape is None:
                shape = (2, 3, next(reversed(self._patch.assumed.values()), 16))
            lengths = [sizes.of(dim) for dim in shape]
            if crop and len(lengths) > 2:
                lengths = [min(lengths[0], 2), lengths[1], *(min(n, _CROP) for n in lengths[2:])]
            if math.prod(lengths) > MAX_PROBE_ELEMENTS:
                return None
            blank[value.name or ""] = np.zeros(lengths, dtype.numpy())
        return blank

    def _start(self, sizes: "Sizes", opset: int | None) -> Piece:
        domains = (step.domain for step in self._patch.steps())
        opsets = {domain: onnxruntime.version_for(domain, self._facts.opset) for domain in domains}
        opsets |= self._facts.model.opset_imports
        piece = Piece((opsets | ({"": opset} if opset else {})).items())
        for value in self.inputs:
            dtype, rank = self._facts.dtype(value) or ir.DataType.FLOAT, self._facts.rank(value)
            piece.add_input(value.name or "", dtype, None if rank is None else [None] * rank)
        for value in self.size_lists:
            entries, dtype = self._facts.sizes[value], self._facts.dtype(value) or ir.DataType.INT64
            numbers = np.array([sizes.of(dim) for dim in entries.flat], dtype.numpy())
            numbers = sizes.lists.get(value.name or "", numbers)
            piece.add_constant(value.name or "", ir.Tensor(numbers.reshape(entries.shape)))
        return piece

    def old(self, sizes: "Sizes") -> StoredModel:
        piece = self._start(sizes, None)
        made = {value for node in self._nodes for value in node.outputs}
        for node in self._nodes:
            proto = piece.add_node(node)
            for index, value in enumerate(node.inputs):
                if value is None or value in made:
                    continue
                if value in self._twins:
                    proto.input[index] = self._twins[value].name or ""
                elif node.op_type == "CastLike" and index == 1:
                    dtype = self._facts.dtype(value) or ir.DataType.FLOAT
                    proto.input[1] = f"normfold/like_{dtype.name}"
                    piece.add_constant(proto.input[1], ir.Tensor(np.zeros((), dtype.numpy())))
                elif value.const_value is not None:
                    piece.add_constant(value.name or "", value.const_value)
            if self.outputs[1:] and nodes.op(node) == "BatchNormalization":
                self._centre_exactly(node, proto, piece)
        for value in self.outputs:
            piece.add_output(value.name or "")
        return piece.model

    def _centre_exactly(self, node: ir.Node, proto: onnx.NodeProto, piece: Piece) -> None:
        """Move a BatchNorm's mean into its bias in float64, where a runtime would in float32.

        Among many results of a few channels each, some have a mean that cancels the bias, and then
        the runtime's own rounding is past the limit. Behind a Conv no float64 run can show that.
        """
        found = [self._facts.small(value) for value in node.inputs[1:]]
        vectors = [a.astype(np.float64) for a in found if a is not None and a.dtype == np.float32]
        if len(vectors) < 4 or len({a.shape for a in vectors}) > 1 or nodes.is_training(node):
            return
        scale, bias, mean, variance = vectors
        with np.errstate(all="ignore"):
            centred = bias - mean * scale / np.sqrt(variance + nodes.epsilon(node))
        for index, vector in ((2, centred), (3, np.zeros_like(mean))):
            proto.input[index] = f"normfold/{nodes.place(node)}/centred_{index}"
            piece.add_constant(proto.input[index], ir.Tensor(vector.astype(np.float32)))

    def new(self, sizes: "Sizes", opset: int | None) -> StoredModel:
        piece = self._start(sizes, opset)
        facts, numbers = self._facts, itertools.count()
        stand_ins: dict[ir.Value, ir.Value] = {}

        def stand_in(value: ir.Value) -> ir.Value:
            """A node that read the graph's own value would count among its readers."""
            value = facts.current(value)
            is_stored = facts.is_constant(value) and value not in self._results
            tensor = facts.tensor(value) if is_stored and value not in stand_ins else None
            return stand_ins.setdefault(value, ir.Value(name=value.name, const_value=tensor))

        lowering = Lowering(stand_in, lambda stem: f"{stem}/probe_{next(numbers)}")
        added = [lowering.node(step) for step in self._patch.steps()]
        for old, result in self._results.items():
            # Under the old name, as one branch of a patch may read what another replaces.
            added.append(ir.Node("", "Identity", [lowering.value(result)], outputs=[stand_in(old)]))
            piece.add_output(old.name or "")
        for node in added:
            piece.add_node(node)
            for value in nodes.operands(node):
                if value.const_value is not None:
                    piece.add_constant(value.name or "", value.const_value)
        return piece.model


def _read_or_measured(node: ir.Node) -> list[ir.Value]:
    return nodes.data_operands(node) or nodes.operands(node)


class Sizes(dict[int, int]):
    """Gives each symbol a size when it is first asked for."""

    def __init__(
        self,
        fixed: tuple[Mapping[Any, int], ...],
        first: int,
        step: int,
        sums: Mapping[dims.Dim, tuple[dims.Dim, ...]] | None = None,
    ) -> None:
        self._fixed, self._next, self._step, self._sums = fixed, first, step, dict(sums or {})
        self.lists: dict[str, tensors.Array] = {}  # Those that a real run has computed, by name.

    def __missing__(self, symbol: int) -> int:
        alone = dims.of_symbol(symbol)
        parts = self._sums.pop(alone, ())  # Taken out, so that a circle of them ends.
        size = sum(map(self.of, parts)) if parts else self._next
        self[symbol] = next((known[alone] for known in self._fixed if alone in known), size)
        self._next += self._step
        return self[symbol]

    def of(self, dim: dims.Dim) -> int:
        return dims.evaluate(dim, self)
