"""A residual stream is centred in its weights only if nothing but LayerNorms sees it."""

from collections import Counter

import numpy as np
import onnx
import pytest

import normfold
import normfold.passes.weights
from tests.helpers import graph, noise, op_types
from tests.passes.lower.test_cuda_target import TARGET, lowered

WIDTH, DEPTH = 384, 8
IDS, IMAGE = "int64[n,64] x", "float[n,3,32,32] x"
LOOKUP = "s0 = Gather(table, x)"
PATCHES = """c = Conv<strides=[4,4]>(x, K, token) flat = Constant<value_ints=[0,384,-1]>()
    r = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(r) s0 = Add(t, places)"""


def block(at, writer="MatMul(h{at}, V{at})"):
    return f"""m{at} = LayerNormalization(s{at}, g{at}, b{at}) u{at} = MatMul(m{at}, W{at})
        v{at} = Add(u{at}, c{at}) h{at} = Tanh(v{at}) o{at} = {writer.format(at=at)}
        p{at} = Add(o{at}, d{at}) s{at + 1} = Add(s{at}, p{at})"""


def numbers():
    """Everything that is written to the stream has a mean."""
    found = {
        "table": noise(50, WIDTH) + 1,
        "K": noise(WIDTH, 3, 4, 4) / 7 + 0.1,
        "token": noise(WIDTH) + 1,
        "places": noise(1, 64, WIDTH) + 1,
        "gain": 1 + noise(WIDTH) / 5,
        "head": noise(WIDTH, 8) / 20,
    }
    for at in range(DEPTH):
        vectors = noise(3, WIDTH, seed=at) / 5
        found |= {f"g{at}": 1 + vectors[0], f"b{at}": vectors[1], f"d{at}": vectors[2] + 0.5}
        found |= {f"W{at}": noise(WIDTH, 64, seed=at) / 20, f"c{at}": noise(64, seed=at) / 5}
        found[f"V{at}"] = noise(64, WIDTH, seed=at) / 8 + noise(64, 1) / 8
    return found


def net(x=IDS, start=LOOKUP, blocks=None, end="", opset=17, **changed):
    layers = " ".join(blocks or map(block, range(DEPTH)))
    end = end or f"z = LayerNormalization(s{DEPTH}, gain) y = MatMul(z, head)"
    body = f"{start} {layers} {end}"
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in (numbers() | changed).items() if name in words}
    return graph(f"({x}) => (float[n,t,k] y) {{ {body} }}", opset, **used)


def norms(model):
    """How many still centre, and how many nodes centre the stream."""
    counts = Counter(op_types(model))
    return counts["LayerNormalization"] + counts["SkipLayerNormalization"], counts["ReduceMean"]


def converted(model, **options):
    return lowered(model, precision="float16", **options).model


@pytest.mark.parametrize(("x", "start"), [(IDS, LOOKUP), (IMAGE, PATCHES)])
def test_every_norm_of_a_stream_becomes_an_rms_norm(x, start):
    assert norms(converted(net(x, start))) == (0, 0)


def test_a_start_without_weights_is_centred_by_nodes_if_enough_norms_gain():
    start = "e = Gather(table, x) s0 = Tanh(e)"
    assert norms(converted(net("int64[16,512] x", start))) == (1, 1)
    assert norms(converted(net("int64[1,16] x", start))) == (DEPTH + 1, 0)


@pytest.mark.parametrize(
    "end",
    [
        f"y = MatMul(s{DEPTH}, head)",
        f"z = LayerNormalization(s{DEPTH}, gain) w = Add(z, s{DEPTH}) y = MatMul(w, head)",
        f"w = Mul(s{DEPTH}, s{DEPTH}) z = LayerNormalization(w, gain) y = MatMul(z, head)",
    ],
)
def test_a_stream_whose_mean_is_read_stays(end):
    model = converted(net(end=end))
    assert norms(model)[0] >= DEPTH and model.opset_import[0].version == 17


def test_a_norm_of_another_axis_keeps_the_stream():
    end = f"t = Transpose<perm=[0,2,1]>(s{DEPTH}) y = LayerNormalization(t, long)"
    assert norms(converted(net(end=end, long=np.ones(64))))[0] == DEPTH + 1


def test_a_norm_keeps_a_shift_that_no_bias_can_take():
    blocks = [block(0).replace("Add(u0, c0)", "Identity(u0)"), *map(block, range(1, DEPTH))]
    assert norms(converted(net(blocks=blocks))) == (1, 0)


def test_a_large_shift_is_not_left_to_cancel_in_float16():
    assert norms(converted(net(b0=np.full(WIDTH, 20.0)))) == (1, 0)


def test_a_tied_table_is_not_copied():
    end = f"z = LayerNormalization(s{DEPTH}, gain) t = Transpose(table) y = MatMul(z, t)"
    model = converted(net("int64[16,512] x", end=end, table=noise(200, WIDTH) + 1))
    tables = [t for t in model.graph.initializer if sorted(t.dims) == [200, WIDTH]]
    assert norms(model) == (1, 1) and len(tables) == 1


@pytest.mark.parametrize(
    "options", [{"skip": "centring"}, {"opset": "keep"}, {"target": f"{TARGET}:1.22"}]
)
def test_it_needs_the_opset_of_rms_norm_and_can_be_skipped(options):
    model = converted(net(), **options)
    assert norms(model) == (DEPTH + 1, 0) and model.opset_import[0].version == 17


def test_a_mean_far_from_zero_is_no_failed_check():
    assert norms(lowered(net(table=noise(50, WIDTH) + 300), opset=23).model)[0] == 0


def test_a_wrong_centring_is_caught(monkeypatch):
    centred = normfold.passes.weights.centred
    monkeypatch.setattr(normfold.passes.weights, "centred", lambda v, _, f: centred(v, 0, f))
    with pytest.raises(normfold.ParityError, match=r"at rewrite '.*/centred'"):
        converted(net())


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [None, "float16"])
def test_on_cuda(precision, gpu):
    result = lowered(net(IMAGE, PATCHES), precision=precision, provider="cuda")
    assert "on cuda" in result.report.explanation


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(("x", "start"), [(IDS, LOOKUP), (IMAGE, PATCHES)])
def test_check_holds_the_result_to_the_original_block_by_block(x, start, precision):
    original, lossy = net(x, start), precision is not None
    result = lowered(original, precision=precision).model
    assert normfold.check(original, result, lossy=lossy)

    weight = [t for t in result.graph.initializer if list(t.dims) == [64, WIDTH]][2]
    array = onnx.numpy_helper.to_array(weight)
    weight.CopyFrom(onnx.numpy_helper.from_array(array * array.dtype.type(1.03), weight.name))
    assert normfold.check(original, result, lossy=lossy).verdict == "differ"
