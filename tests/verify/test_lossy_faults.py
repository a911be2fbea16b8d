"""Faults that hide in the noise of a number format, each beside a sound conversion."""

import numpy as np
import pytest

import normfold
from tests.helpers import decoder, graph, noise

WEIGHT = noise(16, 16) / 4


def in_full(body, **constants):
    text = f"(float[n,16] x) => (float[n,16] y) {{ h = MatMul(x, W) {body} y = Identity(z) }}"
    return graph(text, W=WEIGHT, **constants)


def in_half(body, **constants):
    body = f"a = Cast<to=10>(x) h = MatMul(a, W) {body} y = Cast<to=1>(z)"
    halves = {name: np.float16(value) for name, value in {"W": WEIGHT, **constants}.items()}
    return graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", **halves)


def verdict(*pair, **options):
    return normfold.check(*pair, lossy=True, **options).verdict


CAPPED = "z = Clip(h, zero, six)"


@pytest.mark.parametrize(("body", "wanted"), [(CAPPED, "agree"), ("z = Relu(h)", "differ")])
def test_lost_cap(body, wanted):
    assert verdict(in_full(CAPPED, zero=0.0, six=6.0), in_half(body, zero=0, six=6)) == wanted


@pytest.mark.parametrize(
    ("tail", "wanted"),
    [
        ("q = QuantizeLinear(h, step, none) z = DequantizeLinear(q, step, none)", "agree"),
        ("r = Relu(h) q, s, p = DynamicQuantizeLinear(r) z = DequantizeLinear(q, s, p)", "differ"),
    ],
)
def test_only_a_fixed_range_stands_in_for_a_cap(tail, wanted):
    candidate = in_full(tail, step=6 / 255, none=np.uint8(0))
    assert verdict(in_full(CAPPED, zero=0.0, six=6.0), candidate) == wanted


@pytest.mark.parametrize(("epsilon", "wanted"), [(1e-7, "agree"), (1e-12, "differ")])
def test_epsilon_that_rounded_to_zero(epsilon, wanted):
    body = """b = Add(h, bias) q = Mul(b, b) v = ReduceMean<axes=[-1]>(q) e = Add(v, eps)
        s = Sqrt(e) z = Div(b, s)"""
    bias = noise(16)  # So that no input of zeros shows it.
    pair = in_full(body, eps=1e-12, bias=bias), in_half(body, eps=epsilon, bias=bias)
    assert verdict(*pair) == wanted


@pytest.mark.parametrize(("epsilon", "wanted"), [(1e-5, "agree"), (1e-4, "differ")])
def test_epsilon_of_a_layer_with_many_inputs(epsilon, wanted):
    names = [f"x{index}" for index in range(12)]
    ends = f"({', '.join(f'float[n,16] {name}' for name in names)}) => (float[n,16] y)"

    norm = "LayerNormalization<epsilon={:e}>"
    reference = graph(
        f"{ends} {{ h = Sum({', '.join(names)}) y = {norm.format(1e-5)}(h, w) }}", w=np.ones(16)
    )
    # Its sum is scaled, so that no tensor before the norm has a partner.
    scaled = " ".join(f"{name}s = Mul({name}, half)" for name in names)
    body = f"""{scaled} s = Sum({", ".join(f"{name}s" for name in names)}) k = Cast<to=10>(s)
        z = {norm.format(epsilon / 4)}(k, w) y = Cast<to=1>(z)"""
    candidate = graph(f"{ends} {{ {body} }}", w=np.ones(16, np.float16), half=0.5)
    report = normfold.check(reference, candidate, lossy=True)
    assert report.verdict == wanted and ("wrong ε" in report.explanation) == (wanted == "differ")


@pytest.mark.parametrize(("shape", "wanted"), [({"t": 64}, "agree"), (None, "differ")])
def test_positions_in_float16(shape, wanted):
    narrow = decoder(positions="r = Cast<to=10>(p) f = Cast<to=1>(r)")
    assert verdict(decoder(), narrow, shape=shape) == wanted


@pytest.mark.parametrize(("op", "wanted"), [("Sin", "agree"), ("Abs", "differ")])
def test_what_is_made_of_positions_may_be_float16_if_it_is_bounded(op, wanted):
    made = f"r = Cast<to=1>(p) s0 = {op}(r) "
    narrow = decoder(positions=made + "h0 = Cast<to=10>(s0) f = Cast<to=1>(h0)")
    assert verdict(decoder(positions=made + "f = Identity(s0)"), narrow) == wanted


@pytest.mark.parametrize(("gain", "wanted"), [(1, "agree"), (1.5, "differ"), (1 / 1.5, "differ")])
def test_scales_of_two_bits(gain, wanted):
    weight = noise(64, 64) / 8
    blocks = weight.T.reshape(64, 4, 16)
    steps = np.abs(blocks).max(-1, keepdims=True) / 2
    codes = np.clip(np.rint(blocks / steps) + 2, 0, 3).astype(np.uint8).reshape(64, 4, 4, 4)
    packed = (codes << np.uint8([0, 2, 4, 6])).sum(-1).astype(np.uint8)
    ends, op = (
        "(float[n,64] x) => (float[n,64] y)",
        "MatMulNBits<K=64, N=64, bits=2, block_size=16>",
    )
    candidate = graph(
        f"{ends} {{ y = com.microsoft.{op}(x, Q, S) }}", Q=packed, S=steps.reshape(-1) * gain
    )
    candidate.opset_import.add(domain="com.microsoft", version=1)
    reference = graph(f"{ends} {{ y = MatMul(x, W) }}", W=weight)
    assert verdict(reference, candidate, inputs={"x": noise(64, 64)}) == wanted


def detector(tail):
    body = """h = Conv(x, W) t = Conv(h, B) s = Sigmoid(t) box = Mul(s, side) c = Conv(h, C)
        score = Sigmoid(c)"""
    weights = {"W": noise(16, 3, 1, 1), "B": noise(4, 16, 1, 1) / 5, "C": noise(10, 16, 1, 1) / 5}
    steps = {"wide": 640 / 255, "fine": 1 / 255, "zero": np.uint8(0)}
    text = f"""(float[1,3,8,8] x) => (float[1,14,64] y) {{ {body} {tail} y = Reshape(z, flat) }}"""
    return graph(text, side=640.0, flat=[1, 14, 64], **weights, **steps)


def rounded(source, step, result):
    return f"{result}_q = QuantizeLinear({source}, {step}, zero) " + (
        f"{result} = DequantizeLinear({result}_q, {step}, zero) "
    )


def test_scores_that_share_a_step_with_boxes():
    reference, feeds = detector("z = Concat<axis=1>(box, score)"), {"x": noise(1, 3, 8, 8)}
    shared = detector("j = Concat<axis=1>(box, score) " + rounded("j", "wide", "z"))
    report = normfold.check(reference, shared, lossy=True, inputs=feeds)
    assert report.verdict == "differ" and "shared range" in report.explanation
    assert report.fidelity[0].snr < 1 and report.fidelity[0].cosine < 0.5
    apart = rounded("box", "wide", "a") + rounded("score", "fine", "b") + "z = Concat<axis=1>(a, b)"
    assert verdict(reference, detector(apart), inputs=feeds, min_cosine=0.999) == "agree"


def test_dead_channels_have_no_units_of_their_own():
    gains = np.where(np.arange(16) < 3, 1e-7, 1)
    body = "z = Mul(h, gains)"
    candidate = in_full(
        "m = Mul(h, gains) " + rounded("m", "step", "z"), gains=gains, step=0.04, zero=np.int8(0)
    )
    assert verdict(in_full(body, gains=gains), candidate, inputs={"x": noise(64, 16)}) == "agree"


def test_single_logit_near_zero_has_no_units_of_its_own():
    text = "(float[1,2] x) => (float[1,2] y) {{ {} }}"
    candidate = graph(text.format(rounded("x", "step", "y")), step=0.03, zero=np.int8(0))
    feeds = {"x": np.float32([[1.56, 0.04]])}
    assert (
        verdict(graph(text.format("y = Identity(x)")), candidate, inputs=feeds, min_snr=30)
        == "agree"
    )


@pytest.mark.parametrize(("gain", "wanted"), [(1, "agree"), (127, "differ")])
def test_range_that_cuts_a_gross_fault_off_has_not_cancelled_it(gain, wanted):
    codes, steps = np.int8(WEIGHT * 100), {"fine": 1 / 127, "zero": np.int8(0)}
    body = "w = DequantizeLinear(Q, step) m = MatMul(x, w) " + rounded("m", "fine", "r")
    ends = "(float[n,16] x) => (float[n,16] y)"
    reference = graph(f"{ends} {{ m = MatMul(x, W) y = Sigmoid(m) }}", W=codes / 500)
    candidate = graph(f"{ends} {{ {body} y = Sigmoid(r) }}", Q=codes, step=gain / 500, **steps)
    assert verdict(reference, candidate, inputs={"x": noise(64, 16)}) == wanted


@pytest.mark.parametrize(("gain", "wanted"), [(1, "agree"), (1.5, "differ")])
def test_renamed_product_is_not_taken_for_the_layer_with_its_bias(gain, wanted):
    codes, bias = np.int8(WEIGHT * 100), noise(16) / 100
    body = """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, Q, z) f = Cast<to=1>(p)
        both = Mul(s, step) m = Mul(f, both) k = Add(m, b) y = Tanh(k)"""
    ends = "(float[n,16] x) => (float[n,16] y)"
    reference = graph(f"{ends} {{ h = Gemm(x, W, b) y = Tanh(h) }}", W=codes / 100, b=bias)
    candidate = graph(f"{ends} {{ {body} }}", Q=codes, step=gain / 100, b=bias)
    assert verdict(reference, candidate) == wanted


@pytest.mark.parametrize(("second", "wanted"), [(1 / 8, "agree"), (1 / 4, "differ")])
def test_stream_that_only_norms_read_may_be_scaled_as_a_whole(second, wanted):
    norm = "{} = LayerNormalization<epsilon=1e-9>({}, G) "
    body = "s = Mul(h, first) " + "".join(
        norm.format(f"n{i}", f"t{i}" if i else "s")
        + f"w{i} = MatMul(n{i}, V) t{i + 1} = Add({f't{i}' if i else 's'}, w{i}) "
        for i in range(30)
    )
    body += norm.format("z", "t30")
    reference = in_full(body, first=1.0, V=WEIGHT, G=np.ones(16))
    assert (
        verdict(reference, in_half(body, first=1 / 8, V=WEIGHT * second, G=np.ones(16))) == wanted
    )
