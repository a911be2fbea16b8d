"""`check` of a model against what the CUDA target made of it: no false alarm, and no blind spot."""

import numpy as np
import onnx
import pytest

import normfold
from normfold.graph import epsilons
from normfold.graph.dataflow import Dataflow
from normfold.io.load import load
from tests.helpers import graph, noise
from tests.passes.lower.test_centring import net
from tests.passes.lower.test_cuda_target import IMAGE, PADDED, SITES, TARGET, Site, built, convs

HEADS = """split = Constant<value_ints=[0,0,4,64]>() whole = Constant<value_ints=[0,0,256]>()
    q = MatMul(x, W) k = MatMul(x, V) a = MatMul(x, U) v = Add(a, c)
    q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)
    qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
    vt = Transpose<perm=[0,2,1,3]>(v4) s = MatMul(qt, kt) p = Softmax(s) o = MatMul(p, vt)
    ot = Transpose<perm=[0,2,1,3]>(o) h = Reshape(ot, whole) m = MatMul(h, O) e = Add(m, c)
    y = Tanh(e)"""


def lowered(model, precision="float16"):
    return normfold.optimize(model, target=TARGET, precision=precision, check=False).model


def with_fault(model, shape, at):
    """One weight of this shape has noise of 3%."""
    weight = [t for t in model.graph.initializer if list(t.dims) == shape][at]
    array = onnx.numpy_helper.to_array(weight)
    faulty = array * (1 + 0.03 * noise(*shape, seed=9))
    weight.CopyFrom(onnx.numpy_helper.from_array(faulty.astype(array.dtype), weight.name))
    return model


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    "name",
    ["max", "group norm", "skip group norm", "global pool", "bias before an instance norm"],
)
def test_site_agrees_with_its_original(name, precision):
    model = built(SITES[name])
    report = normfold.check(model, lowered(model, precision), lossy=precision is not None)
    assert report, report.explanation


def test_a_fault_inside_a_region_of_channels_last_is_placed():
    words = convs("x", "y").replace("y2_ = " + PADDED + "(y1, K)", f"y2_ = {PADDED}(y1, L)")
    model = built(Site(IMAGE, words.replace("(y3, L)", "(y3, K)"), {}))
    result = lowered(model)
    at = next(n for n in result.graph.node if n.output[0].startswith("y2_")).input[1]
    shaped = [t.name for t in result.graph.initializer if list(t.dims) == [32, 3, 3, 32]]
    report = normfold.check(model, with_fault(result, [32, 3, 3, 32], shaped.index(at)), lossy=True)
    assert report.verdict == "differ" and "at layer 'y2'" in report.explanation


def test_a_bias_that_moved_behind_the_next_layer_is_no_fault():
    weights = {name: noise(256, 256, seed=at) / 32 for at, name in enumerate("WVUO")}
    model = graph(
        f"(float[n,t,256] x) => (float[n,t,256] y) {{ {HEADS} }}", c=noise(256) / 20, **weights
    )
    result = lowered(model)
    assert sum(node.op_type == "Add" for node in result.graph.node) == 1
    assert normfold.check(model, result, lossy=True)
    assert normfold.check(model, with_fault(result, [256], -1), lossy=True).verdict == "differ"


def test_a_bias_that_a_skip_norm_adds_is_no_fault_beside_a_loud_stream():
    body = """flat = Constant<value_ints=[-1,256]>() sizes = Shape(x) t = Tanh(x)
        r = Reshape(t, flat) g = Gemm(r, W, c) h = Reshape(g, sizes) loud = MatMul(x, V)
        s = Add(h, loud) m = LayerNormalization(s, G) y = MatMul(m, W)"""
    weights = {"W": noise(256, 256) / 16, "V": noise(256, 256, seed=1) / 2, "G": np.ones(256)}
    model = graph(
        f"(float[n,t,256] x) => (float[n,t,256] y) {{ {body} }}", c=noise(256) / 60, **weights
    )
    assert normfold.check(model, lowered(model), lossy=True)


def test_a_finding_inside_a_norm_names_that_norm():
    layers = [loss.layer for loss in normfold.check(net(), lowered(net()), lossy=True).losses]
    assert any(name.startswith("m1/") for name in layers)
    assert not any(name.startswith("normfold/") for name in layers)


def test_a_small_bias_that_a_norm_cancels_is_no_fault():
    body = f"h = {PADDED}(x, K, b) i = InstanceNormalization(h, ones, b) y = {PADDED}(i, K)"
    numbers = {"K": noise(32, 32, 3, 3) / 17, "b": noise(32) / 30, "ones": np.ones(32)}
    model = graph(f"({IMAGE} x) => (float[n,32,56,56] y) {{ {body} }}", **numbers)
    assert normfold.check(model, lowered(model), lossy=True)


@pytest.mark.parametrize(
    ("rest", "weight", "is_a_guard"),
    [
        ("r = Sqrt(s) y = MatMul(r, W)", noise(8, 8), True),
        ("m = MatMul(s, W) y = Log(m)", np.abs(noise(8, 8)), True),
        ("m = MatMul(s, W) y = Log(m)", noise(8, 8), False),
    ],
)
def test_a_small_shift_is_an_epsilon_only_where_it_guards(rest, weight, is_a_guard):
    body = f"s = Add(x, small) {rest}"
    model = graph(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", W=weight, small=5e-5)
    flow = Dataflow(load(model), ["x"])
    assert epsilons.may_guard(flow, flow.position["s"]) == is_a_guard


def test_rare_rows_of_a_table_may_not_lose_their_mean_without_a_norm():
    centred = noise(20000, 16)
    centred -= centred.mean(1, keepdims=True)
    table = centred.copy()
    table[7000:7010] += 3
    text = "(int64[1,8] x) => (float[1,8,16] y) { e = Gather(T, x) y = Tanh(e) }"
    assert normfold.check(graph(text, T=table), graph(text, T=centred)).verdict == "differ"


def test_rotary_tables_are_counted_in_a_lossy_check():
    body = "r = com.microsoft.RotaryEmbedding<num_heads=2>(h, ids, cos, sin) y = MatMul(r, W)"
    angles = np.outer(np.arange(64), [1, 0.1, 0.01, 0.001])
    numbers = {"W": noise(16, 16) / 4, "cos": np.cos(angles), "sin": np.sin(angles), "ids": [0]}
    model = graph(
        f"(float[1,t,16] x) => (float[1,t,16] y) {{ h = MatMul(x, W) {body} }}", **numbers
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    assert normfold.check(model, lowered(model), lossy=True)
