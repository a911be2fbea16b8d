"""Either side of each tuned number that judges a conversion to a coarser number format."""

import math

import ml_dtypes
import numpy as np

import normfold
from tests.helpers import graph, noise
from tests.verify.limit_pairs import either_side

# Its columns are orthogonal and equally loud, so a product has just the noise of its weight.
X = (np.linalg.qr(noise(64, 16).astype(float))[0] * 8).astype(np.float32)
LOUD = noise(64, 16, seed=1) * 10
CODES = np.random.default_rng(0).integers(-1, 2, (16, 16))
TYPES = {
    "float16": np.float16,
    "int16": np.int16,
    "float8": ml_dtypes.float8_e4m3fn,
    "int8": np.int8,
    "int4": ml_dtypes.int4,
}


def model(body, **constants):
    """Bodies add the loud input z last, so that the layer h, not the output, decides."""
    ends = "(float[64,16] x, float[64,16] z) => (float[64,16] y)"
    return graph(f"{ends} {{ {body} }}", 21, **constants)


def check(old, new, x=X, z=LOUD):
    return normfold.check(old, new, lossy=True, inputs={"x": x, "z": z})


def original(snr, gain=1.0):
    """A product whose weight, times `gain` and with noise that is `snr` dB below it, is CODES."""
    across = noise(16, 16, seed=2).astype(float)
    across -= CODES * (across * CODES).sum() / (CODES**2).sum()
    across *= np.linalg.norm(CODES) / np.linalg.norm(across)
    slope = 10 ** (-snr / 20) / gain
    weight = (CODES + slope * across) / (1 + slope**2) / gain
    return model("h = MatMul(x, W) y = Add(h, z)", W=weight)


def converted(form, name="h"):
    """The product with CODES, which every format holds exactly."""
    if form == "int2":
        packed = ((CODES.T + 2).reshape(16, 1, 4, 4) << [0, 2, 4, 6]).sum(-1).astype(np.uint8)
        op = "com.microsoft.MatMulNBits<K=16, N=16, bits=2, block_size=16>"
        found = model(f"{name} = {op}(x, Q, steps) y = Add({name}, z)", Q=packed, steps=np.ones(16))
        found.opset_import.add(domain="com.microsoft", version=1)
        return found
    weight = "Cast<to=1>(Q)" if form == "float16" else "DequantizeLinear(Q, step)"
    body = f"W = {weight} {name} = MatMul(x, W) y = Add({name}, z)"
    return model(body, Q=CODES.astype(np.float32).astype(TYPES[form]), step=1.0)


def verdict(form, snr=60, gain=1.0):
    return check(original(snr, gain), converted(form)).verdict


@either_side("FLOAT16_DB", {51: "agree", 49: "differ"})
def test_float16_layer_has_a_least_ratio(value, wanted):
    assert verdict("float16", value) == wanted


@either_side("INT16_DB", {46: "agree", 44: "differ"})
def test_int16_layer_has_a_least_ratio(value, wanted):
    assert verdict("int16", value) == wanted


@either_side("FLOAT8_DB", {16: "agree", 14: "differ"})
def test_float8_layer_has_a_least_ratio(value, wanted):
    assert verdict("float8", value) == wanted


@either_side("INT8_DB", {15: "agree", 13: "differ"})
def test_int8_layer_has_a_least_ratio(value, wanted):
    assert verdict("int8", value) == wanted


@either_side("INT4_DB", {12: "agree", 10: "differ"})
def test_4_bit_layer_has_a_least_ratio(value, wanted):
    assert verdict("int4", value) == wanted


@either_side("INT2_DB", {3: "agree", 1: "differ"})
def test_2_bit_layer_has_a_least_ratio(value, wanted):
    assert verdict("int2", value) == wanted


@either_side("INT8_GAIN", {1.04: "agree", 1.06: "differ"})
def test_int8_layer_keeps_its_gain(value, wanted):
    assert verdict("int8", gain=value) == wanted


@either_side("FLOAT8_GAIN", {1.065: "agree", 1.1: "differ"})
def test_float8_layer_keeps_its_gain(value, wanted):
    assert verdict("float8", gain=value) == wanted


@either_side("INT4_GAIN", {1.1: "agree", 1.15: "differ"})
def test_4_bit_layer_keeps_its_gain(value, wanted):
    assert verdict("int4", gain=value) == wanted


@either_side("EXPLAINED", {0.55: "agree", 0.65: "differ"})
def test_gain_is_a_fault_only_if_it_is_most_of_the_noise(value, wanted):
    rest = 0.1**2 * (1 - value) / value
    assert verdict("int8", snr=-10 * math.log10(rest), gain=0.9) == wanted


@either_side("HOPELESS_DB", {5: "agree", 3: "inconclusive"})
def test_output_that_is_nearly_half_noise_proves_nothing(value, wanted):
    assert check(original(value), converted("int2"), z=LOUD / 1e4).verdict == wanted


@either_side("LIKELY_COSINE", {0.55: "h", 0.45: "y"})
def test_renamed_tensor_is_named_if_it_resembles_its_original(value, wanted):
    snr = -20 * math.log10(math.tan(math.acos(value)))
    report = check(original(snr), converted("int8", name="k"), z=LOUD / 10)
    assert report.verdict == "differ"
    assert [loss.layer for loss in report.losses if loss.verdict == "differ"] == [wanted]


@either_side("CLOSE_DB", {22: True, 18: False})
def test_fault_behind_a_shifted_tensor_keeps_its_partner_if_it_is_close(value, wanted):
    """The guess that k stands for h spoils all that follows it."""
    body = "h = MatMul(x, W) s = Cos(h) m = MatMul(s, V) y = Add(m, z)"
    halves = """c = Cast<to=10>(x) k = Gemm(c, W, turn) t = Sin(k) n = MatMul(t, V)
        f = Cast<to=1>(n) y = Add(f, z)"""
    weight, faulty = CODES / 2, CODES * (1 + 10 ** (-value / 20))
    old = model(body, W=weight, V=CODES.astype(float))
    new = model(halves, W=np.float16(weight), turn=np.float16([np.pi / 2]), V=np.float16(faulty))
    report = check(old, new)
    assert report.verdict == "differ"
    assert ("m" in [loss.layer for loss in report.losses if loss.verdict == "differ"]) == wanted


@either_side("RANGE_RELIEF_DB", {4.5: "agree", 7.5: "differ"})
def test_int8_layer_may_lose_somewhat_more_than_an_ideal_range_does(value, wanted):
    """An outlier that the weight ignores widens the ideal range, which then keeps only 16 dB."""
    x, weight = X.copy(), np.where(np.arange(16)[:, None] > 0, CODES, 0)
    x[0, 0] = 137
    step = float(np.ptp(x)) / 255 * 10 ** (value / 20)
    body = """q = QuantizeLinear(x, step, zero) m = MatMulInteger(q, Q, zero, one)
        f = Cast<to=1>(m) h = Mul(f, step) y = Add(h, z)"""
    new = model(body, Q=np.uint8(weight + 1), step=step, zero=np.uint8(8), one=np.uint8(1))
    old = model("h = MatMul(x, W) y = Add(h, z)", W=np.float32(weight))
    assert check(old, new, x).verdict == wanted


def centred_in_float16(mean, snr):
    """The verdict on taking a large mean from unit noise, if the result has this ratio."""
    error = noise(64, 16, seed=3) * 10 ** (-snr / 20)
    old = model("h = Sub(x, mean) y = Add(h, z)", mean=mean + error)
    body = "a = Cast<to=10>(x) b = Sub(a, mean) h = Cast<to=1>(b) y = Add(h, z)"
    x = (mean + error + X).astype(np.float16).astype(np.float32)
    return check(old, model(body, mean=np.float16(mean)), x).verdict


@either_side("ROUNDING_RELIEF_DB", {25.5: "agree", 22.5: "differ"})
def test_layer_may_lose_somewhat_more_than_one_step_of_its_input_costs(value, wanted):
    assert centred_in_float16(24, value) == wanted  # A step of 1/64 leaves 36 dB.


@either_side("MOST_RELIEF_DB", {21.5: "agree", 18.5: "differ"})
def test_relief_ends_where_the_format_does_not_suit_the_layer(value, wanted):
    assert centred_in_float16(96, value) == wanted  # A step of 1/16 leaves 24 dB.


@either_side("RAISED_EPSILON", {7e-7: "agree", 1.5e-6: "differ"})
def test_converter_may_raise_a_tiny_epsilon_only_so_far(value, wanted):
    old = model("h = LayerNormalization<epsilon=1e-12>(x, w) y = Add(h, z)", w=np.ones(16))
    body = f"""a = Cast<to=10>(x) b = LayerNormalization<epsilon={value:e}>(a, w)
        h = Cast<to=1>(b) y = Add(h, z)"""
    assert check(old, model(body, w=np.ones(16, np.float16))).verdict == wanted


@either_side("OWN_UNITS", {12: "agree", 20: "differ"})
def test_channel_far_below_the_others_is_judged_alone(value, wanted):
    ends = "(float[64,1] x) => (float[64,4] y)"
    old = graph(f"{ends} {{ y = Mul(x, w) }}", w=np.float32([value, value, value, 1]))
    body = "w = DequantizeLinear(codes, step) y = Mul(x, w)"
    new = graph(f"{ends} {{ {body} }}", codes=np.int8([value, value, value, 0]), step=1.0)
    assert normfold.check(old, new, lossy=True, inputs={"x": noise(64, 1)}).verdict == wanted
