"""Put one fault into the middle norm of an optimized model."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import numpy_helper

import normfold

NORMS = ("LayerNormalization", "RMSNormalization")


def _one_channel(scale: np.ndarray, value: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    changed = scale.copy()
    changed[len(scale) // 3] = value(scale[len(scale) // 3])
    return changed


SCALE_FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "scale +0.1%": lambda scale: scale * np.asarray(1.001, scale.dtype),
    "one channel": lambda scale: _one_channel(scale, lambda row: row * 1.5),
    "NaN": lambda scale: _one_channel(scale, lambda row: row * np.nan),
}
EPSILON_FAULTS = {"ε × 10": 10.0, "ε / 10": 0.1}
FAULTS = [*SCALE_FAULTS, *EPSILON_FAULTS]


def middle_layer(model: onnx.ModelProto) -> onnx.NodeProto:
    """The middle fused norm, or else the middle Conv, into which a BatchNorm was folded."""
    nodes = [node for node in model.graph.node if node.op_type in NORMS]
    nodes = nodes or [node for node in model.graph.node if node.op_type == "Conv"]
    return nodes[len(nodes) // 2]


def with_fault(
    original: onnx.ModelProto, optimized: onnx.ModelProto, fault: str
) -> tuple[onnx.ModelProto, str]:
    """The faulty model, and the name of the faulty layer's output."""
    model = onnx.ModelProto()
    model.CopyFrom(optimized)
    node = middle_layer(model)
    if fault in SCALE_FAULTS:
        tensor = next(t for t in model.graph.initializer if t.name == node.input[1])
        changed = SCALE_FAULTS[fault](numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    elif node.op_type in NORMS:
        _scale_epsilon(node, EPSILON_FAULTS[fault])
    else:
        return _folded_with_epsilon(original, node.output[0], EPSILON_FAULTS[fault]), node.output[0]
    return model, node.output[0]


def _scale_epsilon(node: onnx.NodeProto, factor: float) -> None:
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f *= factor


def _folded_with_epsilon(original: onnx.ModelProto, output: str, factor: float) -> onnx.ModelProto:
    wrong = onnx.ModelProto()
    wrong.CopyFrom(original)
    _scale_epsilon(next(node for node in wrong.graph.node if node.output[0] == output), factor)
    return normfold.optimize(wrong, check=False).model
