"""What --target onnxruntime-cuda writes, each beside a near miss. On a GPU its kernels run too."""

from collections import Counter
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

import normfold
from normfold.targets import cuda
from normfold.targets.timings import Timings
from tests.cases import REGISTRY, judge
from tests.helpers import graph, noise, op_types, reasons

TARGET = "onnxruntime-cuda"
IMAGE, ROWS = "float[n,32,56,56]", "float[n,t,256]"
PADDED = "Conv<pads=[1,1,1,1]>"
LARGE = "float[n,32,128,128]"
SAME_POOL = "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>"
COARSE_POOL = "MaxPool<kernel_shape=[8,8], strides=[8,8]>"
ONE_REGION, TWO_REGIONS = ({"NhwcConv": 10, "Transpose": count} for count in (2, 4))
NUMBERS = {
    "K": noise(32, 32, 3, 3) / 17,
    "L": noise(32, 32, 3, 3, seed=1) / 17,
    "P": noise(32, 32, 1, 1) / 6,
    "Q": noise(32, 64, 1, 1) / 8,
    "b": noise(32) / 4,
    "dead": np.resize([-40.0, 0], 32),
    "gain": 1 + noise(32, 1, 1) / 5,
    "shift": noise(32, 1, 1, seed=2) / 5,
    "ones": np.ones(32),
    "signs": np.resize([2.0, 2, 2, -2], 32),
    "wide": np.linspace(1, 4, 32),
    "W": noise(256, 256) / 16,
    "V": noise(256, 256, seed=1) / 16,
    "U": noise(256, 2560) / 16,
    "c": noise(256) / 4,
    "u": noise(2560) / 4,
    "G": 1 + noise(256) / 5,
    "half": 0.5,
    "one": 1.0,
    "three": 3.0,
    "root2": 2**0.5,
    "inverse": 2**-0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "twice": [1.0, 1, 2, 2],
    "first": [0],
    "sixteen": [16],
    "channels": [1],
    "rim": [0, 0, 1, 3, 0, 0, 2, 0],
    "inner_rim": [0, 1, 3, 0, 0, 2, 0, 0],
    "crop": [0, 0, 1, -1, 0, 0, 1, 1],
}


def group_norm(groups, result="m"):
    return f"""sizes = Constant<value_ints=[0,{groups},-1]>() g = Reshape(h, sizes)
        scale = Constant<value_floats=[{",".join(["1.0"] * groups)}]>() zero = Sub(scale, scale)
        i = InstanceNormalization(g, scale, zero) s = Shape(h) r = Reshape(i, s)
        k = Mul(r, gain) {result} = Add(k, shift)"""


def gelu(x="h", result="y"):
    return f"d = Div({x}, root2) e = Erf(d) p = Add(e, one) q = Mul({x}, p) {result} = Mul(q, half)"


def flattened(order):
    return f"""flat = Constant<value_ints=[-1,256]>() width = Constant<value_ints=[256]>()
        order = Constant<value_ints={order}>() all = Shape(x) lead = Gather(all, order)
        sizes = Concat<axis=0>(lead, width) r = Reshape(x, flat) g = Gemm(r, W, c)
        h = Reshape(g, sizes)"""


def over_channels():
    return """h = Conv(x, P) t = Transpose<perm=[0,2,3,1]>(h) m = LayerNormalization(t, wide, b)
        f = Transpose<perm=[0,3,1,2]>(m) y = Conv(f, P)"""


def convs(x, result):
    """Enough of them to be worth two Transposes."""
    names = [x, *(f"{result}{index}" for index in range(4))]
    run = (f"{b}_ = {PADDED}({a}, K) {b} = Tanh({b}_)" for a, b in pairwise(names))
    return f"{' '.join(run)} {result} = {PADDED}({names[-1]}, L)"


def between(step, before="", result="y"):
    """Two runs of Convs. It reads v."""
    return f"{convs('x', 'v')} {before} m = {step} {convs('m', result)}"


class Site(NamedTuple):
    x: str
    body: str
    ops: dict  # How many of these the result has in float16.
    opset: int = 17


DENSE = "a = MatMul(x, W) h = Add(a, c)"
SITES = {
    "gelu": Site(ROWS, f"{DENSE} {gelu()}", {"BiasGelu": 1, "Add": 0}),
    "gelu in another order": Site(
        ROWS,
        f"{DENSE} d = Mul(inverse, h) e = Erf(d) k = Mul(e, half) p = Add(half, k) y = Mul(p, h)",
        {"BiasGelu": 1},
    ),
    "no gelu": Site(ROWS, f"{DENSE} {gelu().replace('root2', 'three')}", {"Erf": 1}),
    "gelu by tanh": Site(
        ROWS,
        f"""{DENSE} k = Pow(h, three) m = Mul(k, cubic) s = Add(h, m) z = Mul(s, slope)
        e = Tanh(z) p = Add(e, one) q = Mul(h, half) y = Mul(q, p)""",
        {"FastGelu": 1, "Add": 0},
    ),
    "gemm between reshapes": Site(
        ROWS, f"{flattened('[0, 1]')} {gelu()}", {"Gemm": 0, "Reshape": 0, "BiasGelu": 1}
    ),
    "gemm between reshapes that swap sizes": Site(
        ROWS, f"{flattened('[1, 0]')} {gelu()}", {"Gemm": 1}
    ),
    "gelu as one op": Site(ROWS, f"{DENSE} y = Gelu(h)", {"BiasGelu": 1}, 20),
    "silu": Site(ROWS, f"{DENSE} s = Sigmoid(h) y = Mul(h, s)", {"QuickGelu": 1}),
    "a gate is no silu": Site(ROWS, f"{DENSE} s = Sigmoid(h) y = Mul(a, s)", {"Sigmoid": 1}),
    "split gelu": Site(
        ROWS,
        f"a = MatMul(x, U) h = Add(a, u) v, g = Split<axis=2>(h) {gelu('g', 'k')} y = Mul(v, k)",
        {"BiasSplitGelu": 1},
    ),
    "split gelu of the first half": Site(
        ROWS,
        f"a = MatMul(x, U) h = Add(a, u) g, v = Split<axis=2>(h) {gelu('g', 'k')} y = Mul(v, k)",
        {"BiasSplitGelu": 0},
    ),
    "split gelu of another width": Site(
        ROWS,
        f"{DENSE} v, g = Split<axis=2>(h) {gelu('g', 'k')} y = Mul(v, k)",
        {"BiasSplitGelu": 0},
    ),
    "skip norm": Site(
        ROWS,
        f"{DENSE} r = MatMul(x, V) k = Tanh(r) s = Add(k, h) y = LayerNormalization(s, G, c)",
        {"SkipLayerNormalization": 1, "Add": 0},
    ),
    "skip norm that gives its sum": Site(
        ROWS,
        f"""{DENSE} r = MatMul(x, V) k = Tanh(r) s = Add(h, k) m = RMSNormalization(s, G)
        o = MatMul(m, V) y = Add(o, s)""",
        {"SkipSimplifiedLayerNormalization": 1, "Add": 1},
        23,
    ),
    "skip that is broadcast": Site(
        ROWS,
        f"{DENSE} k = Tanh(h) r = ReduceMean<axes=[1]>(k) s = Add(k, r)"
        " y = LayerNormalization(s, G)",
        {"Add": 2},
    ),
    "norm of a raw input": Site(
        ROWS,
        "s = Add(x, c) m = LayerNormalization(s, G) y = MatMul(m, W)",
        {"LayerNormalization": 1},
    ),
    "rows of 32": Site(LARGE, over_channels(), {"GroupNorm": 1, "SkipLayerNormalization": 0}),
    "rows of 32 in a fixed batch": Site("float[3,32,200,130]", over_channels(), {"GroupNorm": 1}),
    "rows of 32 that may be few": Site("float[n,32,h,w]", over_channels(), {"GroupNorm": 0}),
    "few rows of 32": Site("float[1,32,16,16]", over_channels(), {"GroupNorm": 0}),
    "rows of 32 of a raw input": Site(
        LARGE, over_channels().replace("Conv(x, P)", "Neg(x)"), {"GroupNorm": 0}
    ),
    "group norm": Site(
        IMAGE,
        f"h = {PADDED}(x, K, b) {group_norm(8)} o = Sigmoid(m) a = Mul(m, o) y = {PADDED}(a, L)",
        {"GroupNorm": 1, "NhwcConv": 2, "Transpose": 2, "QuickGelu": 0},
    ),
    "group norm of one channel to a group": Site(
        IMAGE, f"h = {PADDED}(x, K, b) {group_norm(32, 'y')}", {"GroupNorm": 0}
    ),
    "skip group norm": Site(
        IMAGE,
        f"""v = {PADDED}(x, L) w = Relu(v) a = {PADDED}(w, K, b) h = Add(a, v) {group_norm(8)}
        o = {PADDED}(m, L) y = Add(o, h)""",
        {"SkipGroupNorm": 1, "Transpose": 2},
    ),
    "residual block": Site(
        IMAGE,
        f"v = {PADDED}(x, L) w = Relu(v) a = {PADDED}(w, K, b) s = Add(a, v) y = Relu(s)",
        {"BiasDropout": 1, "Add": 0},
    ),
    "max": Site(
        IMAGE, f"h = {PADDED}(x, K, b) r = Relu(h) y = Conv(r, P, b)", {"Max": 1, "Relu": 0}
    ),
    "max before padding": Site(
        IMAGE, f"h = {PADDED}(x, K, b) r = Relu(h) y = {PADDED}(r, L, b)", {"Max": 0}
    ),
    "max of a batch norm": Site(
        IMAGE,
        f"""v = {PADDED}(x, K) w = Relu(v) h = BatchNormalization(w, signs, b, b, wide) r = Relu(h)
        o = Conv(r, P) y = Add(o, w)""",
        {"Max": 1, "BatchNormalization": 0},
    ),
    "positive scale before padding": Site(
        IMAGE,
        f"""v = {PADDED}(x, K) w = Relu(v) h = BatchNormalization(w, ones, b, b, wide) r = Relu(h)
        o = {PADDED}(r, L) y = Add(o, w)""",
        {"Max": 0, "Mul": 0, "BatchNormalization": 0},
    ),
    "biases of two branches": Site(
        IMAGE,
        f"v = {PADDED}(x, L) w = Relu(v) h = {PADDED}(w, K, b) k = Conv(v, P, b) y = Add(h, k)",
        {"BiasDropout": 1, "Add": 0},
    ),
    "bias before an instance norm": Site(
        IMAGE, f"h = {PADDED}(x, K, b) y = InstanceNormalization(h, ones, b)", {"Add": 0, "Sub": 0}
    ),
    "few large sets": Site(
        "float[1,32,512,512]",
        "h = Conv(x, P) y = InstanceNormalization(h, ones, b)",
        {"GroupNorm": 1},
    ),
    "many sets": Site(
        "float[16,32,32,32]",
        "h = Conv(x, P) y = InstanceNormalization(h, ones, b)",
        {"GroupNorm": 0},
    ),
    "residual block of open sizes": Site(
        "float[n,32,h,w]",
        f"""c1 = {PADDED}(x, K) r1 = Relu(c1) c2 = {PADDED}(r1, L) r2 = Relu(c2)
        c3 = {PADDED}(r2, K) r3 = Relu(c3) v = {PADDED}(r3, L) w = Relu(v)
        a = {PADDED}(w, K, b) s = Add(a, v) y = Relu(s)""",
        {"BiasDropout": 1},
    ),
    "layout through joins and cuts": Site(
        IMAGE,
        f"""h = {PADDED}(x, K) g = Relu(h) v = {PADDED}(g, L) j = Concat<axis=1>(g, v)
        k = Conv(j, Q) z = Resize(k, , twice) lo, hi = Split<axis=1>(z)
        cut = Slice(z, first, sixteen, channels) m = Mul(hi, cut) w = Concat<axis=-3>(m, lo)
        o = {PADDED}(w, L) s = Shape(z) y = Reshape(o, s)""",
        {"NhwcConv": 4, "Transpose": 2},
    ),
    "linear resize keeps its layout": Site(
        IMAGE,
        f"""h = {PADDED}(x, K) g = Relu(h) v = {PADDED}(g, L) w = Relu(v) k = {PADDED}(w, K)
        y = Resize<mode="linear">(k, , twice)""",
        {"NhwcConv": 3, "Transpose": 2},
    ),
    "max pool": Site(
        IMAGE, between("MaxPool<kernel_shape=[3,2], pads=[1,0,1,0], strides=[2,1]>(v)"), ONE_REGION
    ),
    "max pool that rounds up": Site(
        IMAGE, between("MaxPool<kernel_shape=[3,3], ceil_mode=1>(v)"), TWO_REGIONS
    ),
    "max pool that pads one side": Site(
        IMAGE, between("MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(v)"), TWO_REGIONS
    ),
    "max pools in a row": Site(
        IMAGE,
        between("Conv(j, Q)", f"p = {SAME_POOL}(v) q = {SAME_POOL}(p) j = Concat<axis=1>(p, q)"),
        ONE_REGION | {"NhwcConv": 11},
    ),
    "max pool that is measured": Site(
        IMAGE,
        between("Relu(p)", f"p = {SAME_POOL}(v)", "o") + " s = Shape(p) y = Reshape(o, s)",
        {"MaxPool": 1},
    ),
    "average pool": Site(
        IMAGE,
        between("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(v)"),
        ONE_REGION,
    ),
    "large average pool": Site(
        LARGE,
        between("AveragePool<kernel_shape=[2,2], strides=[2,2]>(v)"),
        TWO_REGIONS,
    ),
    "global pool": Site(
        IMAGE,
        between("Mul(v, p)", f"s = {COARSE_POOL}(v) p = GlobalAveragePool(s)"),
        ONE_REGION,
    ),
    "mean of the pixels": Site(
        IMAGE,
        between("Mul(v, p)", f"s = {COARSE_POOL}(v) p = ReduceMean<axes=[2,3]>(s)"),
        {"ReduceMean": 0},
    ),
    "mean of the rows": Site(
        IMAGE,
        between("Relu(p)", f"s = {COARSE_POOL}(v) p = ReduceMean<axes=[2]>(s)"),
        {"ReduceMean": 1},
    ),
    "large global pool": Site(IMAGE, between("Mul(v, p)", "p = GlobalAveragePool(v)"), TWO_REGIONS),
    "pad with a number": Site(IMAGE, between("Pad(v, rim, half)"), ONE_REGION | {"Pad": 1}),
    **{
        f"pad in {mode} mode": Site(
            LARGE, between(f'Pad<mode="{mode}">(v, rim)'), ONE_REGION | {"Pad": 0}, 19
        )
        for mode in ("reflect", "edge")
    },
    "pad that may wrap twice": Site(LARGE, between('Pad<mode="wrap">(v, rim)'), TWO_REGIONS, 19),
    "pad that crops": Site(LARGE, between('Pad<mode="edge">(v, crop)'), TWO_REGIONS),
    "pad of a model with the channels last": Site(
        IMAGE, "h = Tanh(x) y = Pad(h, inner_rim)", {"Pad": 1, "Reshape": 2}
    ),
    "pad of a model with the channels first": Site(
        IMAGE, "h = Tanh(x) y = Pad(h, rim)", {"Pad": 1, "Reshape": 0}
    ),
    "one light conv is not worth transposes": Site(
        IMAGE, "y = Conv(x, P, b)", {"Conv": 1, "Sub": 1, "Transpose": 0}
    ),
}


def built(site):
    words = set(site.body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in NUMBERS.items() if name in words}
    # Behind the last layer nothing is float16, so one more follows.
    body = (
        f"{site.body} t = Transpose<perm=[0,2,1]>(y) z_ = MatMul(y, t)"
        if site.x == ROWS
        else site.body
    )
    result = "float[n,t,t] z_" if site.x == ROWS else "float[n,c,h,w] y"
    return graph(f"({site.x} x) => ({result}) {{ {body} }}", site.opset, **used)


def lowered(model, **options):
    result = normfold.optimize(model, **{"target": TARGET, "strict": True} | options)
    assert judge.validity_errors(result.model) == []
    assert not {"check-failed", "check-impossible"} & set(reasons(result))
    assert all(item.verdict == "agree" for item in result.report.comparisons)
    return result


@pytest.mark.parametrize("name", SITES)
def test_site(name):
    counts = Counter(op_types(lowered(built(SITES[name]), precision="float16").model))
    assert {op: counts[op] for op in SITES[name].ops} == SITES[name].ops


@pytest.mark.parametrize("name", SITES)
def test_site_in_float32(name):
    assert lowered(built(SITES[name])).report


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("name", SITES)
def test_site_on_cuda(name, precision, gpu):
    assert (
        "on cuda"
        in lowered(built(SITES[name]), precision=precision, provider="cuda").report.explanation
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["skip norm", "skip norm that gives its sum", "group norm"])
def test_loud_inputs_on_cuda(name, gpu):
    """Their squares pass float16's range."""
    model = built(SITES[name])
    x = noise(*((2, 32, 56, 56) if SITES[name].x == IMAGE else (2, 9, 256))) * 1000
    result = lowered(model, precision="float16", provider="cuda", inputs={"x": x})
    assert result.report.fidelity[0].snr > 45


@pytest.mark.parametrize("name", list(REGISTRY)[::3])
def test_case_lowers(name):
    result = normfold.optimize(REGISTRY[name]().model, target=TARGET)
    assert result.report.verdict != "differ" and "check-failed" not in reasons(result)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_max_is_left_where_it_would_cost_precision(precision):
    """Behind a Max the dead channels hold 40, which the next bias would have to cancel."""
    model = built(Site(IMAGE, f"h = {PADDED}(x, K, dead) r = Relu(h) y = Conv(r, P)", {}))
    assert "Max" not in op_types(lowered(model, precision=precision).model)


@pytest.mark.parametrize(
    ("window", "order"),
    [
        ("strides=[2,2]", ["MaxPool", "Add", "Relu"]),
        ("strides=[2,2], ceil_mode=1", ["Relu", "MaxPool"]),
        ("pads=[1,1,1,1]", ["Relu", "MaxPool"]),
    ],
)
def test_bias_and_relu_go_behind_a_pool_that_shrinks(window, order):
    body = f"h = {PADDED}(x, K, b) r = Relu(h) y = MaxPool<kernel_shape=[3,3], {window}>(r)"
    found = op_types(lowered(built(Site(LARGE, body, {})), precision="float16").model)
    assert [op for op in found if op in order] == order


def test_old_release_gets_no_pool_with_the_channels_last():
    model = lowered(built(SITES["max pool"]), target=f"{TARGET}:1.23").model
    assert [node.domain for node in model.graph.node if node.op_type == "MaxPool"] == [""]


def test_rows_as_groups_leave_no_batch_too_large_for_the_grid():
    model = lowered(built(SITES["rows of 32"])).model
    (norm,) = (node for node in model.graph.node if node.op_type == "GroupNorm")
    (channels,) = next(t.dims for t in model.graph.initializer if t.name == norm.input[1])
    assert (2**31 - 1) // channels <= 65535


@pytest.mark.parametrize("width", [0, 1])
def test_norm_of_no_width_to_speak_of_is_left(width):
    body = "e = MatMul(x, W) s = Add(e, one) y = LayerNormalization(s, G)"
    numbers = {"W": noise(4, width), "one": 1.0, "G": np.ones(width)}
    model = graph(f"(float[n,4096,4] x) => (float[n,4096,{width}] y) {{ {body} }}", **numbers)
    assert "LayerNormalization" in op_types(
        normfold.optimize(model, target=TARGET, check=False).model
    )


def test_flattened_skip_norm_takes_an_empty_axis():
    body = "h = MatMul(x, W) s = Add(h, c) y = LayerNormalization(s, G, c)"
    numbers = {name: NUMBERS[name] for name in "WcG"}
    model = graph(f"(float[n,t,16,256] x) => (float[n,t,16,256] y) {{ {body} }}", **numbers)
    result = lowered(model, precision="float16").model
    assert "SkipLayerNormalization" in op_types(result)
    x = np.zeros((1, 0, 16, 256), np.float32)
    assert (
        onnxruntime.InferenceSession(result.SerializeToString()).run(None, {"x": x})[0].shape
        == x.shape
    )


def test_pad_takes_an_empty_batch():
    model = lowered(built(SITES["pad of a model with the channels last"])).model
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert session.run(None, {"x": np.zeros((0, 32, 56, 56), np.float32)})[0].shape == (
        0,
        35,
        59,
        56,
    )


def test_old_release_gets_no_skip_norm_in_float16():
    model = built(SITES["skip norm"])
    old = lowered(model, target=f"{TARGET}:1.24", precision="float16")
    assert "SkipLayerNormalization" not in op_types(old.model)
    assert "SkipLayerNormalization" in op_types(lowered(model, target=f"{TARGET}:1.24").model)
    assert old.report.candidate.oldest_onnxruntime <= "1.24"


def test_the_verdict_says_that_no_cuda_kernel_ran():
    report = lowered(built(SITES["group norm"]), precision="float16").report
    assert "expansions of GroupNorm, NhwcConv" in report.explanation


@pytest.mark.parametrize("target", ["onnxruntime", [TARGET, "tensorrt"]])
def test_any_other_target_keeps_the_result_standard(target):
    result = normfold.optimize(built(SITES["group norm"]), target=target, precision="float16")
    assert {node.domain for node in result.model.graph.node} == {""}


def test_layout_can_be_skipped():
    assert "NhwcConv" not in op_types(lowered(built(SITES["max"]), skip="layout").model)


def test_timings_follow_the_nearest_shape():
    time = Timings(cuda.TABLE, 8).time
    measured = time("elementwise", "Relu", "float16", 32, 256, 56)
    assert time("elementwise", "Relu", "float16", 64, 256, 56) == pytest.approx(2 * measured - 1)
    assert (
        time("conv bias", "FusedConv with bias and Relu", "float16", 1, 64, 56, 256, 1, 1, 1) > 1e9
    )


def test_timings_of_rows_go_by_their_width_and_their_count():
    time = partial(Timings(cuda.TABLE, 8).time, "residual norm, narrow norm", "LayerNormalization")
    assert time("float16", 1, 4096, 768) == time("float16", 32, 128, 768)
    eighth = 1 + (time("float16", 8, 16384, 64) - 1) / 8
    assert time("float16", 1, 16384, 64) == pytest.approx(eighth)
