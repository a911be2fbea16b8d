"""What a model gives where everything is float16, worked out without normfold."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

F16, F32 = TensorProto.FLOAT16, TensorProto.FLOAT


def _rounded_weights(graph, types):
    held = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
    for tensor in (*graph.initializer, *held):
        if tensor.data_type in types:
            values = numpy_helper.to_array(tensor)
            values = np.where(np.isfinite(values), values.clip(-65504, 65504), values)
            rounded = values.astype(np.float16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def _round(graph, types):
    infos = (*graph.value_info, *graph.output)
    names = {info.name for info in infos if info.type.tensor_type.elem_type in types}
    _rounded_weights(graph, types)
    nodes = []
    for node in [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]:
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == F16:
                attribute.i = F32
            elif attribute.HasField("g"):
                _round(attribute.g, types)
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = f"{name}/wide"
                nodes.append(helper.make_node("Cast", [f"{name}/wide"], [f"{name}/half"], to=F16))
                nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=F32))
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type == F16:
            info.type.tensor_type.elem_type = F32
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def lowered(model, everything=True):
    """A float32 model that rounds after each op: every float, or only those that were float16."""
    model = onnx.shape_inference.infer_shapes(model)
    _round(model.graph, (F16, F32) if everything else (F16,))
    return model


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options)


def first_output(model, feeds):
    return session(model).run(None, feeds)[0]


def snr(expected, actual):
    """In dB; minus infinity for NaN, and 300 for no difference."""
    a, b = expected.astype(float), actual.astype(float)
    if not np.isfinite(b).all():
        return -np.inf
    return float(10 * np.log10((a**2).sum() / max(((a - b) ** 2).sum(), (a**2).sum() * 1e-30)))
