"""A difference that no input exercised is not agreement; one that nobody can see is no fault."""

import numpy as np
import pytest

import normfold
from normfold.inputs import generate
from tests.helpers import decoder, graph, noise, run

LEFT_PADDED = {"ids": np.arange(32).reshape(2, 16), "mask": np.arange(16) >= np.array([[0], [6]])}
RIGHT_PADDED = LEFT_PADDED | {"mask": LEFT_PADDED["mask"][:, ::-1]}
BY_LENGTH = "length = ReduceSum(mask, last) k = Less(p, length)"


@pytest.mark.parametrize(
    "change",
    [
        {"window": 512},
        {"window": 1023},
        {"positions": "r = Cast<to=1>(p) f = Min(r, most)", "most": 511.0},
        {"positions": "r = Mod(p, most) f = Cast<to=1>(r)", "most": 300},
        {"near": "blocks = Div(d, size) near = Less(blocks, most)", "size": 64, "most": 8},
        {"keys": BY_LENGTH},
        {"lookup": "i = Min(ids, most) e = Gather(table, i)", "most": 498},
    ],
    ids=lambda change: str(next(iter(change.values()))),
)
@pytest.mark.parametrize("inputs", [None, RIGHT_PADDED], ids=["made up", "given"])
def test_witness_is_found_and_saved(change, inputs, tmp_path):
    old, new = decoder(), decoder(**change)
    report = normfold.check(old, new, inputs=inputs, save_inputs=tmp_path / "w.npz")
    assert report.verdict == "differ", report.explanation
    witness = dict(np.load(tmp_path / "w.npz"))
    assert not np.allclose(run(old, **witness)[0], run(new, **witness)[0], atol=1e-6)


def test_same_threshold_in_another_spelling_agrees():
    assert normfold.check(decoder(), decoder(window=1023, near="near = LessOrEqual(d, window)"))


def test_threshold_beyond_what_the_reference_takes_agrees():
    learned = {"positions": "f = Gather(places, p)", "places": noise(300)}
    assert normfold.check(decoder(**learned), decoder(window=512, **learned))


def test_fixed_length_or_range_rules_a_difference_out():
    assert normfold.check(decoder(), decoder(window=512), shape="t=64")
    assert normfold.check(decoder(), decoder(keys=BY_LENGTH), inputs=RIGHT_PADDED, range="mask:1,1")


def test_threshold_beyond_the_memory_budget_is_named(monkeypatch):
    monkeypatch.setattr(generate, "ACTIVATION_BUDGET", 8 << 20)
    report = normfold.check(decoder(window=8192), decoder(window=4096))
    assert report.verdict == "inconclusive" and "Less 'near' has 4096" in report.explanation


def test_capped_pixels_show_on_the_model_input(tmp_path):
    def model(first):
        body = f"{first} a = Div(c, half) y = Conv(a, W)"
        text = f"(float[1,3,8,8] x) => (float[1,4,6,6] y) {{ {body} }}"
        return graph(text, half=127.5, cap=127.0, W=noise(4, 3, 3, 3))

    old, new = model("c = Identity(x)"), model("c = Min(x, cap)")
    report = normfold.check(old, new, save_inputs=tmp_path / "w.npz")
    assert "with 'x' from" in report.explanation and np.load(tmp_path / "w.npz")["x"].max() > 127
    assert normfold.check(old, new, range="x:0,100")


def scores(tail, **more):
    body = f"z = Gemm(x, W, b) s = Sigmoid(z) {tail}"
    text = f"(float[n,8] x) => (float[n,8] y) {{ {body} }}"
    return graph(text, W=noise(8, 8) / 8, b=np.full(8, -3.0), zero=0.0, one=1.0, **more)


def test_moved_score_threshold_differs():
    tail = "kept = Greater(s, least) y = Where(kept, s, zero)"
    assert normfold.check(scores(tail, least=0.5), scores(tail, least=0.52)).verdict == "differ"


def test_dropping_a_clip_that_can_never_act_agrees():
    assert normfold.check(scores("y = Clip(s, zero, one)"), scores("y = Identity(s)"))


def test_positions_that_a_mask_hides_are_judged_apart():
    report = normfold.check(decoder(), decoder(fill=-1e4), inputs=LEFT_PADDED)
    assert report and any("'mask' hides" in note for note in report.notes)


def test_inverted_mask_hides_nothing():
    def model(gain):
        keys = "padding = Cast<to=9>(mask) k = Not(padding)"
        tail = (
            "mixed = MatMul(a, h) u = Unsqueeze(k, two) v = Where(u, gain, unit) y = Mul(mixed, v)"
        )
        return decoder(keys=keys, tail=tail, two=[2], gain=gain, unit=1.0)

    inverted = RIGHT_PADDED | {"mask": ~RIGHT_PADDED["mask"]}
    assert normfold.check(model(1.0), model(1.1), inputs=inverted).verdict == "differ"


def attention(key_bias, query_bias):
    body = """k = Gemm(x, K, kb) q = Gemm(x, Q, qb) t = Transpose(k) s = MatMul(q, t)
        a = Softmax(s) y = MatMul(a, x)"""
    weights = {"K": noise(8, 8) / 4, "Q": noise(8, 8, seed=1) / 4}
    biases = {"kb": noise(8) * key_bias, "qb": noise(8) * query_bias}
    return graph(f"(float[6,8] x) => (float[6,8] y) {{ {body} }}", **weights, **biases)


def test_bias_that_a_softmax_cancels_is_no_fault():
    assert normfold.check(attention(1, 1), attention(0, 1))
    assert "layer 'q'" in normfold.check(attention(1, 1), attention(1, 0)).explanation


def test_figures_belong_to_the_tensor_that_is_named():
    def model(first, second):
        text = "(float[4,8] x) => (float[4,8] y) { h = MatMul(x, A) y = MatMul(h, B) }"
        return graph(text, A=noise(8, 8) * first, B=noise(8, 8, seed=1) * second)

    found = normfold.check(model(1, 1), model(1.01, 1.5)).comparisons[0]
    assert (found.name, round(found.error, 3)) == ("h", 0.01)


@pytest.mark.parametrize("to", [10, 2])
def test_positions_through_a_narrow_type_differ(to):
    narrow = decoder(window=4096, positions=f"r = Cast<to={to}>(p) f = Cast<to=1>(r)")
    assert normfold.check(decoder(window=4096), narrow).verdict == "differ"


def test_shortened_table_differs():
    def learned(rows):
        return decoder(positions="f = Gather(places, p)", places=noise(600)[:rows])

    assert normfold.check(learned(600), learned(300)).verdict == "differ"
    assert normfold.check(decoder(), decoder(table=noise(500, 8)[:499] / 2)).verdict == "differ"
    assert normfold.check(learned(300), learned(600))


def test_threshold_inside_a_branch_differs():
    def cache(window):
        then = "a () => (float[1,?,4] k) { k = Slice(past, start, end, axis) }"
        otherwise = "b () => (float[1,?,4] j) { j = Identity(past) }"
        body = f"y = If<then_branch = {then}, else_branch = {otherwise}>(trim)"
        text = f"(float[1,t,4] past, bool trim) => (float[1,?,4] y) {{ {body} }}"
        return graph(text, start=[-window], end=[2**62], axis=[1])

    assert normfold.check(cache(4096), cache(512)).verdict == "differ"


def test_zeros_that_the_reference_puts_at_hidden_positions_count():
    tail = "o = MatMul(a, h) m = Cast<to=1>(mask) u = Unsqueeze(m, end) y = Mul(o, u)"
    assert normfold.check(decoder(tail=tail, end=[2]), decoder()).verdict == "differ"


GUARDS = {
    "ε": ("n = ReduceL2<axes=[1]>(x) %s y = Div(x, d)", "d = Max(n, eps)", "d = Identity(n)"),
    "Softmax": ("%s", "y = Softmax(x)", "e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)"),
    "Softplus": ("%s", "y = Softplus(x)", "e = Exp(x) s = Add(e, one) y = Log(s)"),
    "NaN": ("%s y = Tanh(r)", "c = IsNaN(x) r = Where(c, eps, x)", "r = Identity(x)"),
}


@pytest.mark.parametrize("name", GUARDS)
def test_lost_guard(name):
    body, *forms = GUARDS[name]
    text = f"(float[n,16] x) => (float[n,16] y) {{ {body} }}"
    guarded, bare = (graph(text % form, eps=1e-12, one=1.0, last=[1]) for form in forms)
    report = normfold.check(guarded, bare)
    assert report.verdict == "differ" and "where 'x'" in report.explanation
    assert normfold.check(bare, guarded)


def test_guard_that_the_range_makes_needless():
    body, *forms = GUARDS["Softmax"]
    text = f"(float[n,16] x) => (float[n,16] y) {{ {body} }}"
    assert normfold.check(*(graph(text % f, last=[1]) for f in forms), range={"x": (-9, 9)})


@pytest.mark.parametrize(
    ("body", "agrees"), [("Mul(x, b) y = Add(m, a)", False), ("Mul(a, x) y = Add(b, m)", True)]
)
def test_weights_that_the_caller_may_replace_are_told_apart(body, agrees):
    text = "(float[n,8] x, float[8] a, float[8] b) => (float[n,8] y) { m = %s }"
    old, new = (graph(text % b, a=noise(8), b=noise(8)) for b in ("Mul(x, a) y = Add(m, b)", body))
    assert bool(normfold.check(old, new)) == agrees


def suppression(most=300, overlap=0.7):
    text = """(float[1,k,4] boxes, float[1,1,k] scores) => (int64[d,3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    return graph(text, most=[most], overlap=[overlap], least=[0.25])


def chunked(size=512):
    return decoder(positions="r = Div(p, size) f = Cast<to=1>(r)", size=size)


def resized(antialias=1):
    text = f"""(float[n,3,h,w] x) => (float[n,3,96,96] y) {{
        y = Resize<mode="linear", axes=[2,3], antialias={antialias}>(x, , , sizes) }}"""
    return graph(text, opset=18, sizes=[96, 96])


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (suppression, {"most": 100}),
        (suppression, {"overlap": 0.65}),
        (chunked, {"size": 256}),
        (resized, {"antialias": 0}),
    ],
)
def test_limit_that_only_large_inputs_reach(build, change):
    assert normfold.check(build(), build(**change)).verdict == "differ"


@pytest.mark.parametrize(
    ("dtype", "old", "new", "agrees"),
    [
        ("float", "y = HardSigmoid<alpha=0.002, beta=0.0>(x)", "r = Relu(x) y = Mul(r, k)", False),
        (
            "float",
            "c = Greater(x, k) y = Where(c, x, z)",
            "c = GreaterOrEqual(x, k) y = Where(c, x, z)",
            False,
        ),
        (
            "float",
            "c = Greater(x, k) y = Where(c, x, z)",
            "c = LessOrEqual(x, k) y = Where(c, z, x)",
            True,
        ),
        ("int16", "y = Cast<to=1>(x)", "u = Cast<to=4>(x) y = Cast<to=1>(u)", False),
    ],
)
def test_values_that_only_real_inputs_have(dtype, old, new, agrees):
    text = f"({dtype}[n,16] x) => (float[n,16] y) {{ %s }}"
    assert (
        bool(normfold.check(*(graph(text % body, k=0.002, z=5.0) for body in (old, new)))) == agrees
    )


@pytest.mark.parametrize(("less", "agrees"), [(1.0, True), (1 - 3e-7, False)])
def test_digits_that_cancel_on_a_faint_probe_are_no_alarm(less, agrees):
    text = "(float[n,16] x) => (float[n,16] y) { a = MatMul(x, W) %s }"
    forms = "y = Tanh(a)", "b = Mul(a, two) s = Sigmoid(b) c = Mul(s, two) y = Sub(c, less)"
    models = (graph(text % form, W=noise(16, 16) / 4, two=2.0, less=less) for form in forms)
    assert bool(normfold.check(*models)) == agrees


def test_cap_on_pixels_is_not_excused_by_the_layer_behind_it():
    text = "(float[n,8] x) => (float[n,8] y) { %s y = MatMul(c, W) }"
    forms = "c = Identity(x)", "d = Sub(x, most) r = Relu(d) c = Sub(x, r)"
    models = (graph(text % form, W=noise(8, 8), most=200.0) for form in forms)
    assert normfold.check(*models).verdict == "differ"


@pytest.mark.parametrize(
    ("step", "wanted"), [("Sub(x, less)", "agree"), ("Add(x, less)", "differ")]
)
def test_branch_that_only_one_value_takes(step, wanted):
    def model(step):
        body = f"c = Equal(kind, special) d = {step} y = Where(c, d, x)"
        text = f"(float[n,8] x, int64[n,1] kind) => (float[n,8] y) {{ {body} }}"
        return graph(text, special=[777], more=1.0, less=-1.0)

    assert normfold.check(model("Add(x, more)"), model(step)).verdict == wanted


@pytest.mark.parametrize(("ids", "wanted"), [("Clip(i, zero)", "agree"), ("Identity(i)", "differ")])
def test_guard_for_negative_ids(ids, wanted):
    def model(ids):
        text = f"(int64[n,t] i) => (float[n,t,8] y) {{ j = {ids} y = Gather(E, j) }}"
        return graph(text, zero=0, E=noise(100, 8))

    for guard in ("Max(i, zero)", "Clip(i, zero)"):
        assert normfold.check(model(guard), model(ids)).verdict == wanted


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("q = Add(i, seven) r = Mod(q, seven)", "agree"),
        ("r = Mod<fmod=1>(i, seven)", "differ"),
        ("n = Cast<to=6>(i) w = Cast<to=7>(n) r = Mod(w, seven)", "differ"),
    ],
)
def test_negative_and_huge_integers(body, wanted):
    def model(body):
        body += " f = Cast<to=1>(r) y = Mul(x, f)"
        return graph(f"(float[b,8] x, int64[b,1] i) => (float[b,8] y) {{ {body} }}", seven=7)

    assert normfold.check(model("r = Mod(i, seven)"), model(body)).verdict == wanted


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("y = Round(x)", "h = Add(x, half) y = Floor(h)", "differ"),
        ("y = Floor(x)", "h = Neg(x) c = Ceil(h) y = Neg(c)", "agree"),
        ("y = ArgMax<axis=1>(x)", "y = ArgMax<axis=1, select_last_index=1>(x)", "differ"),
        ("y = ArgMax<axis=1>(x)", "h = Neg(x) y = ArgMin<axis=1>(h)", "agree"),
    ],
)
def test_exact_ties(old, new, wanted):
    result = "int64[n,1]" if "Arg" in old else "float[n,8]"
    pair = (graph(f"(float[n,8] x) => ({result} y) {{ {b} }}", half=0.5) for b in (old, new))
    assert normfold.check(*pair).verdict == wanted
