"""Inputs at the ends of what a graph accepts, where a result must be no worse than the original."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.cases import judge

USUAL = {"N": 2, "T": 11, "H": 4, "W": 8}
SIZES = [USUAL, dict.fromkeys(USUAL, 1), *(USUAL | {name: 0} for name in USUAL)]


def feeds(model, rng):
    """Noise at each size; then flat, offset and integer-valued data."""
    (info,) = model.graph.input
    dims = [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
    usual, *others = dict.fromkeys(tuple(sizes.get(d, d) for d in dims) for sizes in SIZES)
    arrays = [rng.normal(size=shape) for shape in (usual, *others)]
    arrays += [np.full(usual, 255), rng.normal(300, 1, usual), rng.integers(250, 256, usual)]
    return [{info.name: array.astype(np.float32)} for array in arrays]


def in_float64(model, feed):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {k: v.astype(float) for k, v in feed.items()})


def errors(original, result):
    found = []
    for feed in feeds(original, np.random.default_rng(0)):
        (x,) = feed.values()
        try:
            ((old,),) = judge.run(original, [feed])
        except Exception:  # The original does not take this size.
            continue
        ((new,),) = judge.run(result, [feed], optimized=True)
        if new.shape != old.shape:
            found.append(f"{x.shape}: the shape is {new.shape}, not {old.shape}")
        elif old.size and np.isfinite(old).all():
            (truth,) = in_float64(original, feed)
            before, after = (np.abs(y - truth).max() for y in (old, new))
            if not after <= 10 * before + 1e-4 * max(1, np.abs(truth).max()):
                found.append(f"{x.shape} near {x.mean():.0f}: error {after:.2g}, was {before:.2g}")
    return found


def with_stale_shapes(model):
    """As if its shapes had been inferred at one size, and its input made dynamic afterwards."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for dim in fixed.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_value = dim.dim_value or USUAL[dim.dim_param] + 1
    stale = onnx.shape_inference.infer_shapes(fixed, data_prop=True)
    for field in ("input", "output"):
        stale.graph.ClearField(field)
        getattr(stale.graph, field).extend(getattr(model.graph, field))
    return stale
