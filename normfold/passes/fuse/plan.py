"""Choose for a recognised norm the cheapest form that the target and the opset allow."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import onnx_ir as ir

from normfold.analysis import calls
from normfold.analysis import layout as layouts
from normfold.analysis.layout import Layout
from normfold.analysis.norms.find import Head, Norm, View
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.patch import Patch, steps_behind
from normfold.passes import cost
from normfold.passes.fuse import channels_last, safeguards
from normfold.passes.fuse.emit import Emitter
from normfold.passes.fuse.forms import Form, forms
from normfold.passes.fuse.parameters import MAX_STORED_REPEATS
from normfold.passes.fuse.relayout import Inexpressible
from normfold.passes.jobs import Context
from normfold.remarks import Reason, Refusal
from normfold.targets.costs import NO_KERNEL, VIEW, Pattern
from normfold.targets.rules import Call, TensorType
from normfold.targets.target import FIRST_OPSET

ANY_OPSET = max(FIRST_OPSET.values())
_TIE_BREAK = VIEW / 100  # Decides between forms of equal cost, and never more than that.


@dataclass
class Plan:
    """One way to write a norm, and the work that it saves."""

    patch: Patch
    form: Form
    saving: float

    @property
    def opset(self) -> int:
        return max(FIRST_OPSET[self.form.op_type], *map(safeguards.first_opset, self.patch.steps()))


class Planner:
    """Weighs the ways to write one norm against each other."""

    def __init__(self, norm: Norm, context: Context) -> None:
        self.norm, self._facts, self._target = norm, context.facts, context.target
        self._costs, self.emitter = context.costs, Emitter(norm, context)
        self._refusal = Refusal(Reason.SHAPE_UNKNOWN, "its dynamic shape cannot be restored")

    def best(self, opset: int) -> Plan | None:
        """The best plan within an opset; None if every one needs a newer opset."""
        self._require_exact_epsilon()
        views, heads, costs = self._ends()
        best: Plan | None = None
        ends = views[0], heads[0]
        too_new = False
        for head, view in product(reversed(heads), views):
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
                        best, ends = plan, (view, head)
        if best is None and not too_new:
            raise self._refusal
        view, head = ends
        if best is not None and (via := self._free_detour(view, best.form)):
            removed = costs[head.value] - costs[view.value]
            return self._plan(view, head, replace(best.form, via=via), removed)
        return best

    def _free_detour(self, view: View, form: Form) -> Layout | None:
        """Transposes there and back, which spare OpenVINO a slow copy and the target cancels."""
        is_direct = layouts.flat(view.layout) == layouts.flat(form.layout)
        dtype, shape, _ = self._tensor(view, view.layout)
        is_free = not self._target.cost(Pattern.TRANSPOSED_SPLIT, dtype, shape)
        if view is self.norm.views[0] and is_direct and is_free:
            return channels_last.split_layout(self.norm)
        return None

    def textbook(self) -> Patch | None:
        """The spelling that onnxruntime fuses as it loads a model; None if that is no change."""
        if self.emitter.may_be_far_from_zero:  # It would fuse them into its unstable op.
            return None
        views, heads, _ = self._ends()
        for head, view in product(reversed(heads), views):
            last = view.layout[-1:]
            scale, shift = self.emitter.coefficients(head)
            if head.layout != view.layout or set(last[0]) != self.norm.reduced:
                continue
            if scale.constant is None or not (scale.fits(last) and shift.fits(last)):
                continue
            if dims.static(layouts.shape(last)) is None:
                continue
            with suppress(Refusal):
                patch = self.emitter.patch(head, self.emitter.textbook(view, head, scale, shift))
                old = cost.dying([head.value], [view.value], self._facts)
                before = Counter(node.op_type for node in old)
                after = Counter(step.op_type for step in patch.steps())
                differs = set((before - after) + (after - before)) - nodes.CASTS - {"Identity"}
                takes_root = any(node.op_type in ("Sqrt", "Pow", "ReduceL2") for node in old)
                return patch if differs and takes_root else None
        return None

    def _require_exact_epsilon(self) -> None:
        epsilon = self.norm.epsilon
        is_double = self.emitter.type_of(self.norm.heads[0].value) == ir.DataType.DOUBLE
        with np.errstate(over="ignore"):
            stored = float(np.float32(epsilon))
        if abs(stored - epsilon) > epsilon * (1e-13 if is_double else 1e-6):
            raise Refusal(
                Reason.EPSILON_PRECISION,
                f"fused ops hold ε as a float32, which {epsilon!r} is not",
                f"use {stored!r} as ε",
            )

    @cached_property
    def _allows_bfloat16(self) -> bool:
        """Only if the primitives compute in it: a runtime that merely casts may have no kernels."""
        facts = self._facts
        ends = [view.value for view in self.norm.views] + [head.value for head in self.norm.heads]
        if ir.DataType.BFLOAT16 not in map(facts.dtype, ends):
            return False
        dying = cost.dying(ends[-1:], ends[:1], facts)
        arithmetic = (n for n in dying if n.op_type not in nodes.CASTS | nodes.LAYOUT_OPS)
        return ir.DataType.BFLOAT16 in {facts.dtype(node.outputs[0]) for node in arithmetic}

    def _ends(self) -> tuple[list[View], list[Head], dict[ir.Value, float]]:
        """The inputs and outputs that earlier rewrites left, and the work done up to each."""
        facts = self._facts
        views = [view for view in self.norm.views if nodes.is_alive(facts.current(view.value))]
        heads = [head for head in self.norm.heads if nodes.is_alive(facts.current(head.value))]
        if not views or not heads:
            raise Refusal(Reason.NO_FASTER_FORM, "the rewrite of a neighbouring norm took it in")
        dying = cost.dying([heads[-1].value], [views[0].value], facts)
        work = {node.outputs[0]: self._costs.of_node(node) for node in dying}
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
        is_double = ir.DataType.DOUBLE in map(self.emitter.type_of, (view.value, head.value))
        # A batch may be empty, and onnxruntime's InstanceNormalization crashes on an empty set.
        batch = self.norm.views[0].layout[0]
        may_be_empty = self.norm.is_reduced(batch) and not isinstance(layouts.size(batch), int)
        templates = dict.fromkeys((view.layout, head.layout))
        for form in dict.fromkeys(f for layout in templates for f in forms(self.norm, layout)):
            is_unfit = form.op_type == "InstanceNormalization" and (is_double or may_be_empty)
            # Its definition takes no empty tensor at all, so no Reshape can guard it.
            is_unfit |= form.op_type == "GroupNormalization" and self.emitter.must_take_empty_sets
            stored = self._tensor(view, form.parameters)._replace(is_constant=True)
            inputs = [self._tensor(view, form.layout), stored, stored]
            call = Call(form.op_type, FIRST_OPSET[form.op_type], inputs, attributes=form.attributes)
            if not self._target.runs_well(call):
                broken = (rule.because for rule in self._target.broken_rules(call))
                because = f"{self._target.any_name} {next(broken, f'has no {form.op_type}')}"
                self._refusal = Refusal(Reason.TARGET_LACKS_OP, because)
            elif not is_unfit:
                yield form

    def _tensor(self, view: View, layout: Layout) -> TensorType:
        dtype = self.emitter.type_of(view.value)
        return TensorType(dtype.name.lower(), calls.sizes(layouts.shape(layout)))

    def _plan(self, view: View, head: Head, form: Form, removed: float) -> Plan | None:
        try:
            result = self.emitter.fused(view, head, form, allow_bfloat16=self._allows_bfloat16)
        except Inexpressible:
            return None
        except Refusal as refusal:
            self._refusal = refusal
            return None
        work = self._costs.of_steps(steps_behind([result]), self._tensor(view, form.layout))
        return Plan(self.emitter.patch(head, result), form, removed - (work + self._penalty(form)))

    def _penalty(self, form: Form) -> float:
        """At equal cost the order is: a trailing norm with its own scale, GroupNormalization,
        InstanceNormalization, one group, and a trailing norm whose scale only repeats itself.
        """
        if form.op_type == "InstanceNormalization":
            is_new = self.norm.anchor.op_type != form.op_type
            if self._target.kernels_lost({form.op_type}, 0, self._facts.opset):
                return NO_KERNEL if is_new else 0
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
