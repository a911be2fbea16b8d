"""New weights: computed in float64, rounded once, and refused if their type cannot hold them."""

import math

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, constant, copy_of
from normfold.io import tensors
from normfold.io.tensors import Array, ScaledTensor, Tensor
from normfold.remarks import Reason, Refusal

MAX_COPIED_BYTES = 1 << 16  # What a fold may add to the file by copying a shared weight.
_WIDER = "fold in float32, and convert to half precision afterwards"


def rounded(values: Array, dtype: ir.DataType) -> Constant:
    _require_fit(float(np.abs(values).max(initial=0)), dtype)
    return constant(values, dtype)


def rounded_scale(values: Array, dtype: ir.DataType) -> Constant:
    """Like `rounded`, for factors: the small ones must keep their precision too."""
    result = rounded(values, dtype)
    error = np.abs(result.tensor.numpy().astype(np.float64) - values)
    if dtype == ir.DataType.FLOAT16 and (error > np.abs(values) * 2**-9).any():
        raise _too_small()
    return result


def _too_small() -> Refusal:
    return Refusal(
        Reason.ILL_CONDITIONED,
        "a channel's folded weights would be too small for float16 to hold precisely",
        _WIDER,
    )


def _require_fit(largest: float, dtype: ir.DataType) -> None:
    if not largest <= float(tensors.limits(dtype).max):
        raise Refusal(
            Reason.WEIGHT_OVERFLOW,
            f"a folded weight would be {largest:.3g}, which {dtype.numpy()} cannot hold",
            _WIDER,
        )


def is_quantized(value: ir.Value) -> bool:
    """Exporters put a Transpose between a dense layer's quantized weight and its MatMul."""
    return nodes.op(nodes.origin(value, {"Transpose"}).producer()) == "DequantizeLinear"


def weight_shape(value: ir.Value, facts: Facts) -> tuple[int, ...]:
    if not is_quantized(value):
        facts.require_constant(value)
    shape = dims.static(facts.shape(value))
    if shape is None or len(shape) < 2 or 0 in shape:
        raise Refusal(Reason.SHAPE_UNKNOWN, f"'{value.name}' has no usable shape")
    return shape


def float_tensor(value: ir.Value, facts: Facts) -> Tensor:
    if is_quantized(value):
        raise _quantized(value)
    tensor = facts.tensor(value)
    if tensor.dtype not in tensors.FLOAT_TYPES:
        raise _quantized(value)
    return tensor


def exact(value: ir.Value | None, facts: Facts) -> Array:
    """A bias or another small parameter in float64; zero if it is absent."""
    if value is None:
        return np.zeros(())
    return tensors.read(float_tensor(value, facts)).astype(np.float64)


def scaled(value: ir.Value, factor: Array, facts: Facts) -> Operand:
    """The weight times a factor of the same rank. The weight is not computed until it is saved."""
    if (factor == 1).all():
        return value
    producer = value.producer()
    if producer is not None and is_quantized(value):
        if producer.op_type == "DequantizeLinear":
            return _scaled_quantized(producer, factor, facts)
        size = math.prod(weight_shape(value, facts))  # In bytes, if it is stored as int8.
        require_cheap_copy(value, size, facts)
        turned = factor.transpose(np.argsort(nodes.permutation(producer, factor.ndim)))
        return Made(copy_of(producer, {0: scaled(nodes.operand(producer), turned, facts)}))
    tensor = float_tensor(value, facts)
    require_cheap_copy(value, tensor.nbytes, facts)
    result = ScaledTensor(tensor, [factor])
    _require_representable(tensor, factor)
    return Constant(result)


def centred(value: ir.Value, axis: int, facts: Facts) -> Constant:
    """The weight less its mean along an axis. It is not computed until it is saved."""
    tensor = float_tensor(value, facts)
    if len(tensor.shape) > 1:
        require_cheap_copy(value, tensor.nbytes, facts)

    def computed() -> Tensor:
        array = tensors.read(tensor)
        mean = array.mean(axis, np.float64, keepdims=True)
        return ir.Tensor(
            np.subtract(array, mean, np.empty_like(array, order="C"), casting="unsafe")
        )

    return Constant(ir.LazyTensor(computed, tensor.dtype, ir.Shape(tensors.dims(tensor))))


def require_cheap_copy(
    value: ir.Value, size: int, facts: Facts, *, own_readers: bool = True
) -> None:
    """A weight that others read too stays in the file, so changing it means copying it."""
    if size <= MAX_COPIED_BYTES // 64:
        return
    behind, makers = [value], set()
    for current in behind:
        if (source := current.producer()) is not None and source not in makers:
            makers.add(source)
            behind += nodes.data_operands(source)
    copies = len(nodes.readers(value)) + value.is_graph_output() - 1 if own_readers else 0
    for item in behind[1:]:
        if math.prod(dims.static(facts.shape(item)) or ()) * 16 >= size:
            copies = max(copies, len(set(nodes.readers(item)) - makers) + item.is_graph_output())
    if copies * size > MAX_COPIED_BYTES:
        raise Refusal(
            Reason.WEIGHT_SHARED,
            f"'{value.name}' is shared, and a changed copy would add {size:,} bytes",
        )


def _require_representable(tensor: Tensor, factor: Array) -> None:
    limits = tensors.limits(tensor.dtype)
    is_float16 = tensor.dtype == ir.DataType.FLOAT16
    if np.abs(factor).max() <= 1 and not is_float16:
        return
    others = tuple(axis for axis, length in enumerate(factor.shape) if length == 1)
    before = np.zeros(factor.shape)
    exact_only = isinstance(tensor, ScaledTensor) or tensor.dtype in tensors.HALF_TYPES
    for span, piece in (tensors.exact_pieces if exact_only else tensors.pieces)(tensor):
        own = tensors.rows_of(before, span)
        np.maximum(own, np.abs(piece).max(others, keepdims=True), out=own)
    with np.errstate(all="ignore"):
        after = before * np.abs(factor)
    _require_fit(float(after.max()), tensor.dtype)
    # Below the smallest normal number, float16 loses a bit with every halving.
    coarse = float(limits.smallest_normal) / 2
    if is_float16 and ((after < coarse) & (after > 0) & (before >= coarse)).any():
        raise _too_small()


def _quantized(value: ir.Value) -> Refusal:
    return Refusal(
        Reason.QUANTIZED,
        f"'{value.name}' is quantized, and its scales cannot take this fold exactly",
        "run normfold before quantizing",
    )


def _scaled_quantized(dequantize: ir.Node, factor: Array, facts: Facts) -> Operand:
    """Change the step size of each channel; the integers change at most their sign."""
    output, stored = dequantize.outputs[0], nodes.operand(dequantize)
    steps, offsets = facts.small(dequantize.inputs[1]), nodes.optional_operand(dequantize, 2)
    axis = nodes.attribute(dequantize, "axis", 1) % factor.ndim
    quantize = stored.producer() if nodes.op(stored.producer()) == "QuantizeLinear" else None
    is_fixed = all(map(facts.is_constant, nodes.operands(quantize) if quantize else [stored]))
    if steps is None or steps.ndim > 1 or not is_fixed or not factor.all():
        raise _quantized(output)
    dtype = facts.dtype(nodes.operand(dequantize, 1))
    per_channel = factor.size == factor.shape[axis] == steps.size
    if dtype not in tensors.FLOAT_TYPES or not (per_channel or factor.size == 1):
        raise _quantized(output)
    assert dtype is not None
    new_steps = (steps.astype(np.float64) * np.abs(factor).ravel()).reshape(steps.shape)
    if np.abs(new_steps).min() < float(tensors.limits(dtype).smallest_normal):
        raise _quantized(output)
    changes: dict[int, Operand] = {1: rounded(new_steps, dtype)}
    if quantize is not None:
        weight = _on_its_steps(quantize, dequantize, factor, facts)
        changes[0] = Made(copy_of(quantize, {0: rounded(weight, dtype), 1: changes[1]}))
    elif (factor < 0).any():  # Many compilers insist on positive steps.
        integers = facts.array(stored)
        zero = np.zeros((), integers.dtype) if offsets is None else facts.small(offsets)
        if integers.dtype not in (np.int8, np.uint8) or zero is None:
            raise _quantized(output)
        require_cheap_copy(output, integers.nbytes, facts)
        symmetric = integers.dtype == np.int8 and not zero.any()
        if (symmetric and (integers == -128).any()) or (offsets is None and not symmetric):
            raise _quantized(output)
        mirrored = -integers if symmetric else ~integers
        changes[0] = Constant(ir.Tensor(np.where(factor < 0, mirrored, integers)))
        if not symmetric:
            flipped = np.where(factor.ravel() < 0, ~zero, zero).reshape(zero.shape)
            changes[2] = Constant(ir.Tensor(flipped))
    return Made(copy_of(dequantize, changes))


def _on_its_steps(quantize: ir.Node, dequantize: ir.Node, factor: Array, facts: Facts) -> Array:
    """A fake-quantized weight times the factor. It lies on the new steps, so no code can tip.

    It stays a float behind a QuantizeLinear, which is how TensorRT wants a trained quantization.
    """
    output, stored = dequantize.outputs[0], nodes.operand(quantize)
    steps, zero = (facts.small(nodes.optional_operand(quantize, index)) for index in (1, 2))
    same = (facts.small(nodes.optional_operand(dequantize, index)) for index in (1, 2))
    axes = {nodes.attribute(node, "axis", 1) % factor.ndim for node in (quantize, dequantize)}
    if steps is None or zero is None or zero.dtype not in (np.int8, np.uint8):
        raise _quantized(output)
    is_undone = all(b is not None and np.array_equal(a, b) for a, b in zip((steps, zero), same))
    if not is_undone or (steps.size > 1 and len(axes) > 1):
        raise _quantized(output)
    weight, held = facts.array(stored), np.iinfo(zero.dtype)
    require_cheap_copy(output, weight.nbytes, facts)
    shape = [-1 if axis == min(axes) else 1 for axis in range(factor.ndim)]
    steps, zero = steps.reshape(shape), zero.reshape(shape).astype(np.float64)
    levels = np.clip(np.rint(weight / steps) + zero, held.min, held.max) - zero
    mirrored = levels * np.sign(factor) + zero
    if mirrored.min() < held.min or mirrored.max() > held.max:
        raise _quantized(output)
    return np.asarray(levels * steps * factor)
