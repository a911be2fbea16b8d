"""Write a recognised norm in the cheapest form that the target and the opset allow."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.norms import Head, Norm, View
from normfold.analysis.polynomial import number
from normfold.graph import dims, nodes, tensors
from normfold.graph.exactness import Exactness
from normfold.graph.facts import Facts
from normfold.graph.patch import Operand, Patch, constant, ints, make, steps_behind
from normfold.remarks import Reason, Refusal
from normfold.rules import catalog, cost, safeguards, weights
from normfold.rules.forms import Form, forms
from normfold.rules.parameters import MAX_STORED_REPEATS, Coefficient, cast, wider
from normfold.rules.relayout import Inexpressible, relayout
from normfold.target import FIRST_OPSET, Target, has_cuda_kernel

ANY_OPSET = max(FIRST_OPSET.values())
_TIE_BREAK = cost.VIEW / 100


@dataclass
class Plan:
    patch: Patch
    form: Form
    saving: float

    @property
    def opset(self) -> int:
        return max(FIRST_OPSET[self.form.op_type], *map(safeguards.first_opset, self.patch.steps()))


class Fuser:
    def __init__(self, norm: Norm, facts: Facts, target: Target, exactness: Exactness) -> None:
        self._exactness = exactness
        self.norm, self._facts, self._target = norm, facts, target
        self._coefficients: dict[ir.Value, tuple[Coefficient, Coefficient]] = {}
        self._computes_in_bfloat16 = False
        self._order = layouts.flat(norm.views[0].layout)
        self._refusal = Refusal(Reason.SHAPE_UNKNOWN, "its dynamic shape cannot be restored")

    def best(self, opset: int) -> Plan | None:
        """The best plan within an opset; None if every one needs a newer opset."""
        self._require_exact_epsilon()
        views, heads, costs = self._ends()
        best: Plan | None = None
        too_new = False
        for head, view in ((head, view) for head in reversed(heads) for view in views):
            ceiling = costs[head.value] - costs[view.value] - 1
            if best is not None and ceiling <= best.saving:
                continue
            for form in self._forms(view, head):
                if FIRST_OPSET[form.op_type] > opset:
                    too_new = True
                elif plan := self._plan(view, head, form, ceiling + 1):
                    if plan.opset > opset:
                        too_new = True
                    elif best is None or plan.saving > best.saving:
                        best = plan
        if best is None and not too_new:
            raise self._refusal
        return best

    def textbook(self) -> Patch | None:
        """The spelling that onnxruntime fuses as it loads a model; None if that is no change."""
        facts = self._facts
        views, heads, _ = self._ends()
        for head, view in ((head, view) for head in reversed(heads) for view in views):
            last = view.layout[-1:]
            scale, shift = self._of(head)
            if head.layout != view.layout or set(last[0]) != self.norm.reduced:
                continue
            if scale.constant is None or not (scale.fits(last) and shift.fits(last)):
                continue
            if dims.static(layouts.shape(last)) is None:
                continue
            with suppress(Refusal):
                patch = self._patch(head, self._spell(view, head, scale, shift))
                old = cost.dying(
                    map(facts.current, patch.results), [facts.current(view.value)], facts
                )
                before = Counter(node.op_type for node in old)
                after = Counter(step.op_type for step in patch.steps())
                differs = set((before - after) + (after - before)) - nodes.CASTS - {"Identity"}
                takes_root = any(node.op_type in ("Sqrt", "Pow", "ReduceL2") for node in old)
                return patch if differs and takes_root else None
        return None

    def frozen(self, axis: int, mean: tensors.Array, variance: tensors.Array) -> Patch:
        """Batch statistics, replaced by these along one axis of the nearest view."""
        view, head = self.norm.views[-1], self.norm.heads[-1]
        source, result = self._type(view.value), self._type(head.value)
        dtype, shape = wider(source, result), (-1, *[1] * (len(view.layout) - axis - 1))
        with np.errstate(divide="ignore"):
            inverse = (variance + self.norm.epsilon) ** -0.5
        y = make(
            "Sub", cast(view.value, source, dtype), weights.rounded(mean.reshape(shape), dtype)
        )
        scaled = make("Mul", y, weights.rounded_scale(inverse.reshape(shape), dtype))
        z = relayout(scaled, view.layout, head.layout, [])
        for kind, item, neutral in zip(("Mul", "Add"), self._of(head), (1, 0)):
            z = z if item.is_always(neutral) else make(kind, z, item.as_operand(head.layout, dtype))
        return Patch(catalog.BATCH_NORM, {head.value: cast(z, dtype, result)})

    def _spell(self, view: View, head: Head, scale: Coefficient, shift: Coefficient) -> Operand:
        source, result = self._type(view.value), self._type(head.value)
        dtype, last = wider(wider(source, result), ir.DataType.FLOAT), view.layout[-1:]

        def mean(value: Operand) -> Operand:
            if self._facts.opset < 18:
                return make("ReduceMean", value, axes=[-1])
            return make("ReduceMean", value, ints([-1]))

        x = cast(view.value, source, dtype)
        x = make("Sub", x, mean(x)) if self.norm.centred else x
        moment = mean(make("Pow", x, constant(2, dtype)))
        y = make("Div", x, make("Sqrt", make("Add", moment, constant(self.norm.epsilon, dtype))))
        y = make("Mul", y, scale.as_parameter(last, dtype, x))
        if self.norm.centred or not shift.is_always(0):
            y = make("Add", y, shift.as_parameter(last, dtype, x))
        return cast(y, dtype, result)

    def _require_exact_epsilon(self) -> None:
        epsilon = self.norm.epsilon
        is_double = self._type(self.norm.heads[0].value) == ir.DataType.DOUBLE
        with np.errstate(over="ignore"):
            stored = float(np.float32(epsilon))
        if abs(stored - epsilon) > epsilon * (1e-13 if is_double else 1e-6):
            raise Refusal(
                Reason.EPSILON_PRECISION,
                f"fused ops hold ε as a float32, which {epsilon!r} is not",
                f"use {stored!r} as ε",
            )

    def _ends(self) -> tuple[list[View], list[Head], dict[ir.Value, float]]:
        """The inputs and outputs that earlier rewrites left, and the work done up to each."""
        facts = self._facts
        views = [view for view in self.norm.views if nodes.is_alive(facts.current(view.value))]
        heads = [head for head in self.norm.heads if nodes.is_alive(facts.current(head.value))]
        if not views or not heads:
            raise Refusal(Reason.NO_FASTER_FORM, "the rewrite of a neighbouring norm took it in")
        dying = cost.dying([facts.current(heads[-1].value)], [facts.current(views[0].value)], facts)
        arithmetic = (n for n in dying if n.op_type not in nodes.CASTS | nodes.LAYOUT_OPS)
        types = {facts.dtype(node.outputs[0]) for node in arithmetic}
        self._computes_in_bfloat16 = ir.DataType.BFLOAT16 in types
        work = {node.outputs[0]: cost.of_node(node, facts) for node in dying}
        costs, total = {}, sum(work.values())
        for head in reversed(heads):
            costs[head.value] = total
            total -= work.get(facts.current(head.value), 0)
        for view in views:
            value, costs[view.value] = facts.current(view.value), 0.0
            while value in work and (node := value.producer()) is not None:
                costs[view.value] += work[value]
                value = nodes.operand(node)
        return views, heads, costs

    def _forms(self, view: View, head: Head) -> Iterator[Form]:
        is_double = ir.DataType.DOUBLE in (self._type(view.value), self._type(head.value))
        # A batch may be empty, and onnxruntime's InstanceNormalization crashes on an empty set.
        batch = self.norm.views[0].layout[0]
        may_be_empty = self.norm.is_reduced(batch) and not isinstance(layouts.size(batch), int)
        templates = dict.fromkeys((view.layout, head.layout))
        for form in dict.fromkeys(f for layout in templates for f in forms(self.norm, layout)):
            no_kernel = {
                "GroupNormalization": self._target is Target.ONNXRUNTIME,
                "InstanceNormalization": is_double or may_be_empty,
            }
            if not no_kernel.get(form.op_type):
                yield form

    def _type(self, value: ir.Value) -> ir.DataType:
        dtype = self._facts.dtype(value)
        if dtype is None or dtype not in tensors.FLOAT_TYPES:
            raise Refusal(Reason.SHAPE_UNKNOWN, f"the type of '{value.name}' cannot be worked out")
        return dtype

    def _of(self, head: Head) -> tuple[Coefficient, Coefficient]:
        if head.value not in self._coefficients:
            self._coefficients[head.value] = (
                Coefficient(head.scale, self._order, self._facts),
                Coefficient(head.shift, self._order, self._facts),
            )
        return self._coefficients[head.value]

    def _patch(self, head: Head, result: Operand) -> Patch:
        return Patch(catalog.FUSE, {head.value: result}, self.norm.assumed)

    def _plan(self, view: View, head: Head, form: Form, removed: float) -> Plan | None:
        try:
            result = self._emit(view, head, form)
        except Inexpressible:
            return None
        except Refusal as refusal:
            self._refusal = refusal
            return None
        added = cost.of_steps(steps_behind([result]), self._facts) + self._penalty(form)
        return Plan(self._patch(head, result), form, removed - added)

    def _penalty(self, form: Form) -> float:
        if form.op_type == "InstanceNormalization":
            opset = self._facts.opset
            is_new = self.norm.anchor.op_type != form.op_type
            if self._target is Target.ONNXRUNTIME and not has_cuda_kernel(form.op_type, opset):
                return 10 if is_new else 0
            return 2 * _TIE_BREAK
        if form.op_type == "GroupNormalization":
            return 2.25 * _TIE_BREAK if form.attributes["num_groups"] == 1 else 0
        # A scale that only repeats itself is one more large tensor to build and to read.
        sizes, varying = dims.static(layouts.shape(form.parameters)), self.norm.affine_factors()
        if varying >= self.norm.reduced:
            return 0
        is_grouped = form.stage != form.layout or (
            varying - self.norm.reduced and varying & self.norm.reduced
        )
        if sum(map(bool, form.parameters)) < 2 and not is_grouped:
            return 0.5 if sizes is None else 0
        is_small = sizes is not None and math.prod(sizes) <= MAX_STORED_REPEATS
        return 2.5 * (_TIE_BREAK if is_small and not is_grouped else 1)

    def _emit(self, view: View, head: Head, form: Form) -> Operand:
        source, result = self._type(view.value), self._type(head.value)
        dtype, attributes = wider(source, result), dict(form.attributes)
        if dtype == ir.DataType.BFLOAT16 and not self._computes_in_bfloat16:
            dtype = ir.DataType.FLOAT  # A runtime that only has to cast it may have no kernels.
        if form.op_type != "InstanceNormalization":
            attributes["stash_type"] = int(wider(dtype, ir.DataType.FLOAT))
        elif self.norm.anchor.op_type == form.op_type:
            dtype = wider(dtype, self._type(self.norm.anchor.outputs[0]))
        else:  # It has no stash_type, so the statistics need Casts to stay in float32.
            dtype = wider(dtype, ir.DataType.FLOAT)
        known = [(view.value, view.layout)]
        # Where the graph has this very op already, it can take no less than before.
        is_careful = self._target is Target.ONNXRUNTIME and self.norm.anchor.op_type != form.op_type
        lay_out = partial(relayout, known=known, may_be_empty=is_careful)
        x = whole = cast(lay_out(view.value, view.layout, form.layout), source, dtype)
        if is_careful and self._facts.may_be_zero(layouts.size(self.norm.reduced)):
            x = safeguards.without_empty_sets(x, attributes.get("axis", 1))
        is_guarded = x is not whole
        is_instance = form.op_type == "InstanceNormalization"
        if (
            is_careful
            and is_instance
            and self._exactness.may_be_exact(self._facts.current(view.value))
        ):
            x = safeguards.less_first_element(x, len(form.layout))

        scale, shift = self._of(head)
        scale_fits = scale.fits(form.parameters)
        shift_fits = (
            scale_fits and form.op_type != "RMSNormalization" and shift.fits(form.parameters)
        )
        one, zero = (Coefficient(number(n), (), self._facts) for n in (1, 0))
        inside = [scale if scale_fits else one, shift if shift_fits else zero]
        if "axis" in attributes and inside[1].is_always(0):
            inside.pop()
        shape = make("Shape", x, start=attributes.get("axis", 0))
        given = [item.as_parameter(form.parameters, dtype, shape) for item in inside]
        y: Operand = make(form.op_type, x, *given, epsilon=self.norm.epsilon, **attributes)
        y = safeguards.shaped_like(y, whole) if is_guarded else y

        outside = [("Mul", scale)] * (not scale_fits)
        outside += [("Add", shift)] * (not shift_fits and not shift.is_always(0))
        constants = all(item.constant is not None for _, item in outside)
        is_reordered = layouts.flat(form.stage) != layouts.flat(head.layout)
        stage = form.stage if outside and constants and is_reordered else head.layout
        y = lay_out(y, form.layout, stage)
        for kind, item in outside:
            y = make(kind, y, item.as_operand(stage, dtype))
        return lay_out(cast(y, dtype, result), stage, head.layout)
