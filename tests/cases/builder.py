"""Write small ONNX graphs as Python expressions, with seeded weights and feeds."""

import zlib
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

F16, F32, F64 = np.float16, np.float32, np.float64
BN, LN, RMS = "BatchNormalization", "LayerNormalization", "RMSNormalization"
GN, IN = "GroupNormalization", "InstanceNormalization"
# (sizes of symbolic dims, amplitude) per feed. The second is faint, so a wrong epsilon shows.
FEEDS = (({"N": 2, "T": 5, "H": 6, "W": 7}, 1.5), ({"N": 3, "T": 3, "H": 9, "W": 5}, 0.01))


def elem_type(dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Builder:
    """Collects a graph. `g.Add(x, 1.0)` adds a node; non-string operands become constants."""

    def __init__(self, name: str, opset: int = 17, dtype=F32, ir_version: int | None = None):
        self.name, self.opset, self.dtype, self.ir_version = name, opset, dtype, ir_version
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.nodes, self.initializers, self.inputs, self.functions = [], [], [], []
        self.feeds = [{} for _ in FEEDS]
        self.training = True
        self.constant_nodes = False  # Emit Constant nodes instead of initializers.
        self.prefix, self.count = "v", 0

    def __getattr__(self, op_type: str):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*operands, out: str | int = 1, **attributes):
            inputs = [x if isinstance(x, str) else self.const(x) for x in operands]
            outputs = [out] if isinstance(out, str) else [self.fresh() for _ in range(out)]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def fresh(self) -> str:
        self.count += 1
        return f"{self.prefix}{self.count}"

    def input(self, *dims: int | str, name: str = "x", values=None) -> str:
        """Declare an input and feed it `values` (one per feed) or off-centre noise."""
        for i, (sizes, amplitude) in enumerate(FEEDS):
            noise = self.rng.normal(0.4, 1, [sizes.get(d, d) for d in dims]) * amplitude
            self.feeds[i][name] = np.asarray(values[i]) if values else noise.astype(self.dtype)
        dtype = self.feeds[0][name].dtype
        self.inputs.append(helper.make_tensor_value_info(name, elem_type(dtype), dims))
        return name

    def const(self, value, dtype=None) -> str:
        """Add a constant; float64 values take the graph's float type unless `dtype` is given."""
        value = np.asarray(value)
        value = value.astype(dtype or (self.dtype if value.dtype == F64 else value.dtype))
        if self.constant_nodes:
            return self.Constant(value=numpy_helper.from_array(value))
        self.initializers.append(numpy_helper.from_array(value, self.fresh()))
        return self.initializers[-1].name

    def weight(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 0.6, shape)

    def gain(self, *shape: int) -> np.ndarray:
        """Scales of both signs, away from zero."""
        signs = np.resize([1, -1, 1], shape)
        return self.rng.uniform(0.5, 1.8, shape) * signs

    def stats(self, *shape: int) -> list[np.ndarray]:
        """BatchNormalization's scale, bias, mean and variance."""
        variance = self.rng.uniform(0.1, 2, shape)
        return [self.gain(*shape), self.weight(*shape), self.weight(*shape), variance]

    def conv(self, x: str, c_in: int, c_out: int, kernel=(3, 3), bias=True, **attributes) -> str:
        weight = self.weight(c_out, c_in // attributes.get("group", 1), *kernel)
        operands = [weight, self.weight(c_out)] if bias else [weight]
        return self.Conv(x, *operands, kernel_shape=kernel, **attributes)

    def bn(self, x: str, channels: int, **attributes):
        return self.BatchNormalization(x, *self.stats(channels), epsilon=1e-2, **attributes)

    def mean(self, x: str, axes=(-1,), keepdims: int | None = 1) -> str:
        """ReduceMean in the opset's own form. None omits `axes` or `keepdims`."""
        if self.opset < 18 or axes is None:
            return self.ReduceMean(x, axes=axes, keepdims=keepdims)
        return self.ReduceMean(x, ints(*axes), keepdims=keepdims, noop_with_empty_axes=0)

    def affine(self, x: str, *shape: int) -> str:
        return self.Add(self.Mul(x, self.gain(*shape)), self.weight(*shape))

    def nested(self, build: Callable):
        """Run `build` on an empty node list; its initializers stay in the main graph."""
        outer, self.nodes = self.nodes, []
        result = build()
        inner, self.nodes = self.nodes, outer
        return inner, result

    def branch(self, build: Callable[[], str]) -> onnx.GraphProto:
        nodes, y = self.nested(build)
        output = helper.make_tensor_value_info(y, elem_type(self.dtype), None)
        return helper.make_graph(nodes, self.fresh(), [], [output])

    def model(self, outputs) -> onnx.ModelProto:
        """Finish the model. Outputs are names (types are inferred) or ValueInfoProtos."""
        outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        infos = [onnx.ValueInfoProto(name=y) if isinstance(y, str) else y for y in outputs]
        graph = helper.make_graph(self.nodes, self.name, self.inputs, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = self.ir_version or max(4, helper.find_min_ir_version_for(opsets))
        opsets += [helper.make_opsetid(d, 1) for d in sorted({f.domain for f in self.functions})]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=ir_version, functions=self.functions
        )
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        for output, typed in zip(model.graph.output, inferred.graph.output):
            output.CopyFrom(typed)
        return model


def rms_scale(g: Builder, x: str, axes=(-1,), *, exponent=2.0, eps=1e-5, keepdims=1) -> str:
    """x / sqrt(mean(x ** 2) + eps), in the most common spelling."""
    return g.Div(x, g.Sqrt(g.Add(g.mean(g.Pow(x, exponent), axes, keepdims), eps)))


def centre(g: Builder, x: str, axes=(-1,), keepdims=1) -> str:
    return g.Sub(x, g.mean(x, axes, keepdims))


def standardize(g: Builder, x: str, axes=(-1,), *, eps=1e-5, keepdims=1) -> str:
    """(x - mean) / sqrt(variance + eps), in the most common spelling."""
    return rms_scale(g, centre(g, x, axes, keepdims), axes, eps=eps, keepdims=keepdims)


def instance_norm_groups(g: Builder, x: str, scale, bias) -> str:
    return g.InstanceNormalization(g.Reshape(x, ints(0, len(scale), -1)), scale, bias, epsilon=1e-4)
