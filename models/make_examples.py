"""Write the three small models in examples/ that the README shows."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

HERE = Path(__file__).parent
RNG = np.random.default_rng(0)


def _model(text: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> example {text}')
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model


def wrong_epsilon() -> onnx.ModelProto:
    """The demo, with ten times the ε in its second LayerNorm."""
    model = onnx.load(HERE / "demo.onnx")
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    roots = [node for node in graph.node if node.op_type == "Sqrt"]
    adding = makers[roots[1].input[0]]
    stored = {tensor.name: tensor for tensor in graph.initializer}
    old = stored.get(adding.input[1]) or makers[adding.input[1]].attribute[0].t
    adding.input[1] = "other_epsilon"
    graph.initializer.append(
        numpy_helper.from_array(numpy_helper.to_array(old) * 10, adding.input[1])
    )
    return model


def overflowing() -> onnx.ModelProto:
    """A pre-norm block whose stream passes 65504, as T5's does."""
    text = """(float[N,32] x) => (float[N,32] y) {
        embedded = MatMul(x, embed) normed = LayerNormalization(embedded, gain)
        hidden = MatMul(normed, up) active = Relu(hidden) update = MatMul(active, down)
        stream = Add(embedded, update) last = LayerNormalization(stream, gain)
        y = MatMul(last, head) }"""
    scales = {"embed": 8e3, "up": 0.25, "down": 8e3, "head": 0.25}
    weights = {name: scale * RNG.standard_normal((32, 32)) for name, scale in scales.items()}
    return _model(text, gain=RNG.uniform(0.8, 1.2, 32), **weights)


def branched() -> onnx.ModelProto:
    """A RepVGG block: a 3×3 Conv, a 1×1 Conv and an identity, each with a BatchNorm."""
    text = """(float[N,16,32,32] x) => (float[N,16,32,32] y) {
        wide = Conv<pads=[1,1,1,1]>(x, three) narrow = Conv(x, one)
        a = BatchNormalization(wide, a_gain, a_bias, a_mean, a_variance)
        b = BatchNormalization(narrow, b_gain, b_bias, b_mean, b_variance)
        c = BatchNormalization(x, c_gain, c_bias, c_mean, c_variance)
        both = Add(a, b) all = Add(both, c) y = Relu(all) }"""
    centres = {"gain": 1, "bias": 0, "mean": 0, "variance": 1}
    vectors = {
        f"{branch}_{name}": centre + RNG.uniform(-0.3, 0.3, 16)
        for branch in "abc"
        for name, centre in centres.items()
    }
    three, one = (RNG.standard_normal((16, 16, size, size)) / (4 * size) for size in (3, 1))
    return _model(text, three=three, one=one, **vectors)


if __name__ == "__main__":
    for make in (wrong_epsilon, overflowing, branched):
        onnx.save(make(), HERE / "examples" / f"{make.__name__}.onnx")
