"""Check a patch alone, before it is applied. This needs no valid input for the whole model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import dims, nodes, tensors
from normfold.graph.exactness import Exactness
from normfold.graph.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, Patch
from normfold.graph.snapshot import Snapshot
from normfold.graph.workspace import Workspace
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.target import Target
from normfold.verify import compare, excerpts, probes
from normfold.verify.excerpts import Excerpt
from normfold.verify.observed import Observed
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime

MAX_PROBE_ELEMENTS = 1 << 28
# Ops that do the same at every position, so that a crop of their input tests all of them.
_POSITIONLESS = nodes.ARITHMETIC | {"Conv", "ConvTranspose", "BatchNormalization", "Relu", "Cast"}
_CROP = 12


class RewriteCheck:
    """Checks the patches for one model."""

    def __init__(
        self, workspace: Workspace, runtime: Runtime, exactness: Exactness, target: Target
    ) -> None:
        self._workspace, self._facts, self._runtime = workspace, workspace.facts, runtime
        self._exactness, self._target = exactness, target

    @cached_property
    def _observed(self) -> Observed:
        return Observed(self._workspace, self._runtime)

    def run(self, patch: Patch, provider: str, opset: int | None = None) -> Comparison:
        """`opset` is the one that the patch is written for, if the model does not have it yet."""
        site = _Site(patch, self._facts)
        subject = Comparison("rewrite", site.outputs[0].name or "", provider, Verdict.INCONCLUSIVE)
        if mistake := self._observed.contradiction(site.values(), patch.assumed):
            return replace(subject, verdict=Verdict.DIFFER, detail=mistake)
        why = "the type of its input is unknown"
        for sizes, crop in site.attempts() if all(map(self._facts.dtype, site.inputs)) else ():
            if (blank := site.blank_inputs(sizes, crop)) is None:
                why = f"its input has more than {MAX_PROBE_ELEMENTS} elements"
                continue
            pieces = site.old(sizes), site.new(sizes, opset)
            for integers in probes.integer_choices(blank, pieces[0], self._runtime.settings.seed):
                try:
                    return self._compare(site, pieces, [blank | item for item in integers], subject)
                except probes.ReferenceFails as error:
                    why = str(error)
        return replace(subject, detail=why)

    def _compare(
        self,
        site: "_Site",
        pieces: tuple[Snapshot, Snapshot],
        like: list[Feeds],
        subject: Comparison,
    ) -> Comparison:
        floats = [name for name, array in like[0].items() if compare.is_float(array)]
        samples = probes.probes(like[0], floats, pieces, self._runtime.settings.seed) or like[:1]
        noise = {name: samples[0][name] for name in floats}
        samples += [feeds | noise for feeds in like[1:]]
        found, _ = probes.compare_pieces(self._runtime, pieces, (samples, samples), subject)
        # How onnxruntime's kernels behave says nothing about those of other targets.
        is_ours = self._target is Target.ONNXRUNTIME
        if found.verdict is not Verdict.AGREE or not (is_ours and site.writes_a_norm):
            return found
        may_be_flat = all(map(self._exactness.may_be_exact, site.inputs))
        try:
            failure = probes.compare_at_extremes(
                self._runtime, pieces, samples[0], subject, may_be_flat=may_be_flat
            )
        except RunError as error:
            return replace(subject, detail=str(error))
        return failure or found


class _Site:
    def __init__(self, patch: Patch, facts: Facts) -> None:
        self._patch, self._facts = patch, facts
        self._results = {facts.current(old): new for old, new in patch.results.items()}
        self.outputs = list(self._results)
        # One branch of a patch may read what another replaces.
        self._read = [v for v in map(facts.current, patch.inputs()) if v not in self._results]
        cut = [value for value in self._read if facts.is_activation(value)]
        self._twins: dict[ir.Value, ir.Value] = {}

        def stops(value: ir.Value) -> bool:
            if value not in cut and value not in self.outputs:
                self._twins.update((value, item) for item in cut if nodes.are_twins(value, item))
            return value in cut or value in self._twins or self._is_size(value)

        self._nodes, sources = excerpts.behind(self.outputs, stops, nodes.data_operands)
        self._sources = [v for v in dict.fromkeys([*sources, *self._read]) if v not in self._twins]
        self.inputs = [
            value
            for value in self._sources
            if not (facts.is_constant(value) or self._is_size(value))
        ]
        made = (step.op_type for step in patch.steps() if step.twin is None)
        self.writes_a_norm = not nodes.FUSED_NORMS.isdisjoint(made)

    def values(self) -> list[ir.Value]:
        """All of which the rule or this check may have relied on some fact."""
        return [*self._sources, *(value for node in self._nodes for value in node.outputs)]

    def _is_size(self, value: ir.Value) -> bool:
        return value in self._facts.sizes and None not in self._facts.sizes[value].flat

    def attempts(self) -> Iterator[tuple["_Sizes", bool]]:
        """Sizes for the unknown dimensions: distinct ones first, as equal ones hide wrong axes."""
        fixed = self._facts.implied, self._patch.assumed
        active = (node for node in self._nodes if self._facts.is_activation(node.outputs[0]))
        kinds = {node.op_type for node in active}
        if kinds <= _POSITIONLESS and kinds & nodes.LINEAR_OPS:
            yield _Sizes(fixed, _CROP, 0), True
        yield _Sizes(fixed, 5, 1), False
        for size in (8, 32, 96, 1):
            yield _Sizes(fixed, size, 0), False

    def blank_inputs(self, sizes: "_Sizes", crop: bool) -> dict[str, tensors.Array] | None:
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

    def _start(self, sizes: "_Sizes", opset: int | None) -> Excerpt:
        excerpt = Excerpt(self._facts, opset)
        for value in self.inputs:
            excerpt.add_input(value.name or "", self._facts.dtype(value) or ir.DataType.FLOAT)
        for value in filter(self._is_size, self._sources):
            entries, dtype = self._facts.sizes[value], self._facts.dtype(value) or ir.DataType.INT64
            numbers = np.array([sizes.of(dim) for dim in entries.flat], dtype.numpy())
            excerpt.add_constant(value.name or "", numbers.reshape(entries.shape))
        return excerpt

    def old(self, sizes: "_Sizes") -> Snapshot:
        excerpt = self._start(sizes, None)
        made = {value for node in self._nodes for value in node.outputs}
        for node in self._nodes:
            proto = excerpt.add_node(node)
            for index, value in enumerate(node.inputs):
                if value is None or value in made:
                    continue
                if value in self._twins:
                    proto.input[index] = self._twins[value].name or ""
                elif node.op_type == "CastLike" and index == 1:
                    dtype = self._facts.dtype(value) or ir.DataType.FLOAT
                    proto.input[1] = f"normfold/like_{dtype.name}"
                    excerpt.add_constant(proto.input[1], np.zeros((), dtype.numpy()))
                elif value.const_value is not None:
                    excerpt.add_constant(value.name or "", value.const_value)
        for value in self.outputs:
            excerpt.add_output(value.name or "")
        return excerpt.snapshot

    def new(self, sizes: "_Sizes", opset: int | None) -> Snapshot:
        excerpt = self._start(sizes, opset)
        names: dict[Operand, str] = {}

        def name(operand: Operand | None) -> str:
            if isinstance(operand, ir.Value):
                value = self._facts.current(operand)
                if value in self._results:
                    return name(self._results[value])
                if self._facts.is_constant(value):
                    excerpt.add_constant(value.name or "", self._facts.tensor(value))
                return value.name or ""
            if operand is None:
                return ""
            label = names.setdefault(operand, f"normfold/probe_{len(names)}")
            if isinstance(operand, Constant):
                excerpt.add_constant(label, operand.tensor)
            return label

        for step in self._patch.steps():
            outputs = [name(Made(step, index)) for index in range(step.outputs)]
            node = onnx.helper.make_node(step.op_type, list(map(name, step.inputs)), outputs)
            node.attribute.extend(map(ir.serde.serialize_attribute, step.ir_attributes()))
            excerpt.graph.node.append(node)
        for index, result in enumerate(self._patch.results.values()):
            output = f"normfold/result_{index}"
            excerpt.graph.node.append(onnx.helper.make_node("Identity", [name(result)], [output]))
            excerpt.add_output(output)
        return excerpt.snapshot


class _Sizes(dict[int, int]):
    """Gives each symbol a size when it is first asked for."""

    def __init__(self, fixed: tuple[dict[dims.Dim, int], ...], first: int, step: int) -> None:
        self._fixed, self._next, self._step = fixed, first, step

    def __missing__(self, symbol: int) -> int:
        alone = dims.Unknown(dims.parts(1).coefficient, (symbol,))
        self[symbol] = next((known[alone] for known in self._fixed if alone in known), self._next)
        self._next += self._step
        return self[symbol]

    def of(self, dim: dims.Dim) -> int:
        return dims.evaluate(dim, self)
