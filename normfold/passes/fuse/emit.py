"""Write a recognised norm in a given form."""

from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.norms.find import Head, Norm, View
from normfold.analysis.norms.polynomial import number
from normfold.graph.patch import Operand, Patch, constant, make, mean_over
from normfold.io import tensors
from normfold.passes import weights
from normfold.passes.fold.absorb import float_type
from normfold.passes.fuse import safeguards
from normfold.passes.fuse.forms import Form
from normfold.passes.fuse.parameters import Coefficient, cast, wider
from normfold.passes.fuse.relayout import relayout
from normfold.passes.jobs import Context
from normfold.targets.rules import UNKNOWN, Call, TensorType
from normfold.targets.target import FIRST_OPSET


class Emitter:
    """Builds the steps that compute one norm, from one of its views to one of its heads."""

    def __init__(self, norm: Norm, context: Context) -> None:
        self.norm, self._facts = norm, context.facts
        self._target, self._exactness = context.target, context.exactness
        self._coefficients: dict[ir.Value, tuple[Coefficient, Coefficient]] = {}
        self.may_be_far_from_zero = False  # Then an unstable op gets its input centred.
        self._order = layouts.flat(norm.views[0].layout)

    def fused(self, view: View, head: Head, form: Form, *, allow_bfloat16: bool) -> Operand:
        """The form's op, with the Casts, Reshapes and Transposes that it needs around it."""
        source, result = self.type_of(view.value), self.type_of(head.value)
        dtype = self._working_type(form, wider(source, result), allow_bfloat16)
        # Where the graph has this very op already, it can take no less than before.
        is_careful = self.norm.anchor.op_type != form.op_type
        lay_out = partial(relayout, known=[(view.value, view.layout)], may_be_empty=is_careful)
        via = form.via or view.layout
        x = cast(lay_out(lay_out(view.value, view.layout, via), via, form.layout), source, dtype)

        scale, shift = self.coefficients(head)
        scale_fits = self._fits(scale, form)
        takes_shift = scale_fits and form.op_type != "RMSNormalization"
        shift_fits = takes_shift and self._fits(shift, form)
        one, zero = (Coefficient(number(n), (), self._facts) for n in (1, 0))
        inside = [scale if scale_fits else one, shift if shift_fits else zero]
        y = self._op(x, view, form, inside, dtype, is_careful)

        outside = {} if scale_fits else {"Mul": scale}
        if not shift_fits and not shift.is_always(0):
            outside["Add"] = shift
        constants = all(item.constant is not None for item in outside.values())
        is_reordered = layouts.flat(form.stage) != layouts.flat(head.layout)
        stage = form.stage if outside and constants and is_reordered else head.layout
        y = lay_out(y, form.layout, stage)
        for kind, item in outside.items():
            y = make(kind, y, item.as_operand(stage, dtype))
        return lay_out(cast(y, dtype, result), stage, head.layout)

    def _fits(self, coefficient: Coefficient, form: Form) -> bool:
        given = TensorType(shape=(), is_constant=coefficient.is_stored)
        call = Call(form.op_type, FIRST_OPSET[form.op_type], (UNKNOWN, given, given))
        return coefficient.fits(form.parameters) and self._target.legal(call)

    def _working_type(self, form: Form, dtype: ir.DataType, allow_bfloat16: bool) -> ir.DataType:
        if dtype == ir.DataType.BFLOAT16 and not allow_bfloat16:
            dtype = ir.DataType.FLOAT
        if self._needs_centring(form):  # In float16 the difference could overflow.
            return wider(dtype, ir.DataType.FLOAT)
        if form.op_type != "InstanceNormalization":
            return dtype
        if self.norm.anchor.op_type == form.op_type:
            return wider(dtype, self.type_of(self.norm.anchor.outputs[0]))
        # It has no stash_type, so the statistics need Casts to stay in float32.
        return wider(dtype, ir.DataType.FLOAT)

    @property
    def must_take_empty_sets(self) -> bool:
        """Primitives do, and a norm that is one op already does not."""
        may_be_empty = self._facts.may_be_zero(layouts.size(self.norm.reduced))
        return may_be_empty and not self.norm.is_one_op

    def _needs_centring(self, form: Form) -> bool:
        return self.may_be_far_from_zero and form.op_type in self._target.unstable_ops

    def _op(
        self,
        x: Operand,
        view: View,
        form: Form,
        affine: list[Coefficient],
        dtype: ir.DataType,
        is_careful: bool,
    ) -> Operand:
        attributes, whole = dict(form.attributes), x
        if self._needs_centring(form):
            x = make("Sub", x, mean_over(x, range(attributes["axis"], 0), self._facts.opset))
        is_guarded = self.must_take_empty_sets
        if is_guarded:
            x = safeguards.without_empty_sets(x, attributes.get("axis", 1))
        if form.op_type != "InstanceNormalization":
            attributes["stash_type"] = int(wider(dtype, ir.DataType.FLOAT))
        if is_careful and "axis" not in attributes and self._may_be_flat(view):
            channels = layouts.size(form.layout[1])
            assert isinstance(channels, int)
            groups = attributes.get("num_groups", channels)
            x = safeguards.less_first_element(x, len(form.layout), channels, groups)
        without_bias = Call(form.op_type, FIRST_OPSET[form.op_type], inputs=(UNKNOWN,) * 2)
        if "axis" in attributes and affine[1].is_always(0) and self._target.legal(without_bias):
            affine = affine[:1]
        shape = make("Shape", x, start=attributes.get("axis", 0))
        given = [item.as_parameter(form.parameters, dtype, shape) for item in affine]
        y = make(form.op_type, x, *given, epsilon=self.norm.epsilon, **attributes)
        return safeguards.shaped_like(y, whole) if is_guarded else y

    def _may_be_flat(self, view: View) -> bool:
        return self._exactness.may_be_exact(self._facts.current(view.value))

    def frozen(self, axis: int, mean: tensors.Array, variance: tensors.Array) -> Patch:
        """Batch statistics, replaced by these along one axis of the nearest view."""
        view, head = self.norm.views[-1], self.norm.heads[-1]
        source, result = self.type_of(view.value), self.type_of(head.value)
        dtype, shape = wider(source, result), (-1, *[1] * (len(view.layout) - axis - 1))
        with np.errstate(divide="ignore"):
            inverse = (variance + self.norm.epsilon) ** -0.5
        x = cast(view.value, source, dtype)
        y = make("Sub", x, weights.rounded(mean.reshape(shape), dtype))
        scaled = make("Mul", y, weights.rounded_scale(inverse.reshape(shape), dtype))
        z = relayout(scaled, view.layout, head.layout, [])
        for kind, item, neutral in zip(("Mul", "Add"), self.coefficients(head), (1, 0)):
            z = z if item.is_always(neutral) else make(kind, z, item.as_operand(head.layout, dtype))
        return Patch({head.value: cast(z, dtype, result)})

    def textbook(self, view: View, head: Head, scale: Coefficient, shift: Coefficient) -> Operand:
        """The spelling of a norm over the last axis that runtimes fuse as they load a model."""
        source, result = self.type_of(view.value), self.type_of(head.value)
        dtype, last = wider(wider(source, result), ir.DataType.FLOAT), view.layout[-1:]

        mean = partial(mean_over, axes=[-1], opset=self._facts.opset)
        x = cast(view.value, source, dtype)
        x = make("Sub", x, mean(x)) if self.norm.centred else x
        moment = mean(make("Pow", x, constant(2, dtype)))
        y = make("Div", x, make("Sqrt", make("Add", moment, constant(self.norm.epsilon, dtype))))
        y = make("Mul", y, scale.as_parameter(last, dtype, x))
        if self.norm.centred or not shift.is_always(0):
            y = make("Add", y, shift.as_parameter(last, dtype, x))
        return cast(y, dtype, result)

    def type_of(self, value: ir.Value) -> ir.DataType:
        return float_type(value, self._facts)

    def coefficients(self, head: Head) -> tuple[Coefficient, Coefficient]:
        """The scale and the shift."""
        if head.value not in self._coefficients:
            self._coefficients[head.value] = (
                Coefficient(head.scale, self._order, self._facts),
                Coefficient(head.shift, self._order, self._facts),
            )
        return self._coefficients[head.value]

    def patch(self, head: Head, result: Operand) -> Patch:
        return Patch({head.value: result}, self.norm.assumed)
