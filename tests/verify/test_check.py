import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import normfold
from normfold.errors import OutOfMemory
from normfold.io.load import load
from normfold.io.protos import copied
from normfold.options import Settings
from normfold.runners import process, rounding, stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from tests.cases import REGISTRY
from tests.cases.builder import ints, standardize
from tests.helpers import DEMO, case_of, graph, initializer, noise, parse, run
from tools import faults


@pytest.fixture(scope="module")
def demo():
    return onnx.load(DEMO), normfold.optimize(DEMO, check=False).model


def first_failure(report):
    assert report.verdict == "differ", report.explanation
    return next(item for item in report.comparisons if item.verdict == "differ")


def renamed(model):
    model = copied(model)
    kept = {info.name for info in (*model.graph.input, *model.graph.output)}
    names = {}

    def new(name):
        return name if name in kept else names.setdefault(name, f"t{len(names)}")

    for node in model.graph.node:
        node.input[:], node.output[:], node.name = (
            map(new, list(node.input)),
            map(new, list(node.output)),
            "",
        )
    for tensor in model.graph.initializer:
        tensor.name = new(tensor.name)
    return model, names


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_fault_is_caught_and_its_layer_named(fault, demo):
    faulty, layer = faults.with_fault(*demo, fault)
    for reference in demo:
        report = normfold.check(reference, faulty)
        failure = first_failure(report)
        assert failure.name == layer and failure.error > failure.limit and failure.worst
        assert layer in report.explanation and not report


@pytest.mark.parametrize("fault", [None, *faults.FAULTS])
def test_names_are_not_needed(fault, demo):
    candidate, layer = faults.with_fault(*demo, fault) if fault else (demo[1], None)
    candidate, names = renamed(candidate)
    report = normfold.check(demo[0], candidate)
    assert f"'{names[layer]}'" in first_failure(report).detail if fault else report


def two_layers(g, between=1.0):
    first, bias, second = g.weight(4, 3, 1, 1), g.weight(4), g.weight(2, 4, 1, 1)
    y = g.Conv(g.input("N", 3, 9, 9), first * between, bias * between, out="hidden")
    return g.Conv(g.MaxPool(g.Relu(y), kernel_shape=[2, 2]), second / between)


@pytest.mark.parametrize("factor", [1.002, 3.0])
def test_name_reused_for_a_changed_value_is_no_alarm(factor):
    assert normfold.check(case_of(two_layers).model, case_of(lambda g: two_layers(g, factor)).model)


def test_folded_epsilon_below_the_rounding_limit_shows_as_gain():
    def build(g, epsilon):
        scale, bias, mean, _ = g.stats(4)
        y = g.conv(g.input("N", 3, 16, 16), 3, 4)
        return g.BatchNormalization(y, scale, bias, mean, np.ones(4), epsilon=epsilon)

    right, wrong = (case_of(lambda g, e=e: build(g, e)).model for e in (1e-5, 1e-6))
    assert normfold.check(right, normfold.optimize(right).model)
    assert "gain" in first_failure(normfold.check(right, normfold.optimize(wrong).model)).detail


@pytest.mark.parametrize("name", [name for name in REGISTRY if "overflow" not in name])
def test_no_false_alarm(name):
    model = REGISTRY[name]().model
    candidate = normfold.optimize(model, target="generic", check=False).model
    report = normfold.check(model, candidate, eval=name.startswith("train"))
    assert report, report.explanation


SAME = "g (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }"


@pytest.mark.parametrize(
    "changed",
    [
        SAME.replace(" y", " z"),
        SAME.replace("x", "w"),
        SAME.replace("float", "double"),
        SAME.replace("N, 4] x", "2, 4] x"),
        "g (float[N, 4] x) => (float[?, ?] y) { y = Concat<axis = 0>(x, x) }",
        SAME.replace("Tanh(x)", "Sqrt(x)"),
        SAME.replace("Tanh(x)", "Identity(x)"),
    ],
    ids=["output", "input", "type", "input shape", "output shape", "NaN", "op removed"],
)
def test_mismatch(changed):
    assert normfold.check(parse(SAME), parse(changed)).verdict == "differ"


def chaotic(g):
    y = g.Sigmoid(g.input("N", 8))
    for _ in range(60):
        y = g.Mul(g.Mul(y, g.Sub(1.0, y)), 3.99)
    return y


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (parse(SAME.replace("y = Tanh(x)", "z = Sub(x, x) y = Div(z, z)")), "NaN"),
        (parse(SAME.replace("Tanh(x)", "Sub(x, x)")), "constant"),
        (parse(SAME.replace("Tanh(x)", "local.Mystery(x)")), "does not run"),
        (parse(SAME.replace("N,", "1000000000,")), "the limit"),
        (case_of(chaotic).model, "rounding step"),
    ],
    ids=["NaN", "constant", "unknown op", "vast input", "chaos"],
)
def test_what_proves_nothing_is_no_pass(model, cause, tmp_path, cli):
    onnx.save(model, tmp_path / "m.onnx")
    status, output = cli("check", tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert status == 3 and cause in output


def test_random_ops_are_seeded_alike_whatever_comes_before_them():
    noisy = SAME.replace(
        "y = Tanh(x)", "n = RandomUniformLike(x) m = RandomNormalLike(x) y = Sum(x, n, m)"
    )
    assert normfold.check(
        parse(noisy),
        parse(
            noisy.replace("n = RandomUniformLike(x)", "i = Identity(x) n = RandomUniformLike(i)")
        ),
    )


def test_training_dropout_is_not_hidden_by_the_session_optimizer():
    case = REGISTRY["train_dropout"]()
    assert normfold.check(case.model, case.reference).verdict == "differ"


def test_fault_that_only_the_session_optimizer_brings_out_is_caught():
    def build(g, exponent):
        c = g.Sub(x := g.input("N", "T", 8), g.mean(x))
        y = g.Div(c, g.Sqrt(g.Add(g.mean(exponent(g, c)), 1e-5)))
        return g.Add(g.Mul(y, np.arange(1.0, 9)), np.arange(8.0), out="y")

    safe = case_of(lambda g: build(g, lambda g, c: g.Mul(s := g.Mul(c, c), s))).model
    mistaken = case_of(lambda g: build(g, lambda g, c: g.Pow(c, 4.0))).model
    assert first_failure(normfold.check(safe, mistaken)).scope == "shipped"


def test_training_batch_norm_neither_crashes_nor_overwrites_its_statistics(tmp_path):
    def build(g):
        scale, bias, mean, variance = g.stats(2000)
        y = g.BatchNormalization(
            g.input(4, 2000), scale, bias, mean, variance, training_mode=1, out=3
        )[0]
        g.nodes[-1].output[1:] = ["", ""]
        return y

    onnx.save(case_of(build).model, tmp_path / "m.onnx")
    before = (tmp_path / "m.onnx").read_bytes()
    assert normfold.check(tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == before


def test_crash_inside_onnxruntime_is_reported_as_one(monkeypatch):
    crashing = "import os; from normfold.runners.child.server import Server, serve\n"
    crashing += "Server.run = lambda *_: os.abort(); serve()"
    monkeypatch.setattr(process, "_START", crashing)
    monkeypatch.setattr(process.Worker, "_spare", None)
    report = normfold.check(DEMO, DEMO)
    assert report.verdict == "inconclusive" and "onnxruntime crashed" in report.explanation


def test_endless_model_is_given_up_on(monkeypatch):
    monkeypatch.setattr(process, "TIME_LIMIT", 5)
    model = parse("""g (float[2] x) => (float[2] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] b)
        { on = Identity(go) b = Neg(a) }> }""")
    assert "no answer" in normfold.check(model, model).explanation


def test_rtol_and_atol_replace_the_rule(demo):
    faulty, _ = faults.with_fault(*demo, "scale +0.1%")
    assert normfold.check(demo[0], faulty, atol=0.1)
    assert normfold.check(*demo, rtol=0, atol=1e-12).verdict == "differ"


def test_saved_inputs_show_the_failure(demo, tmp_path):
    faulty, _ = faults.with_fault(*demo, "one channel")
    assert normfold.check(demo[0], faulty, save_inputs=tmp_path / "bad.npz").verdict == "differ"
    feeds = dict(np.load(tmp_path / "bad.npz"))
    assert np.abs(run(demo[0], **feeds)[0] - run(faulty, **feeds)[0]).max() > 1e-3
    assert len(np.load(tmp_path / "bad.layer.npz")) == 1


def test_fault_in_a_table_that_only_some_tokens_reach():
    def build(g):
        return g.Gather(g.weight(6, 4), g.input("N", "T", values=[ints(0)] * 2))

    model = case_of(build).model
    faulty = copied(model)
    tensor = initializer(faulty, faulty.graph.node[0].input[0])
    tensor.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(tensor)[[0, 1, 2, 3, 5, 4]], tensor.name)
    )
    assert normfold.check(model, faulty).verdict == "differ"


@pytest.mark.parametrize("fault", [None, "scale +0.1%"])
def test_long_model_run_in_stretches_gives_the_same_outputs(fault, demo, monkeypatch):
    candidate = faults.with_fault(*demo, fault)[0] if fault else demo[1]
    whole = normfold.check(demo[0], candidate)
    monkeypatch.setattr(stepwise, "MANY_CONSTANTS", 0)
    monkeypatch.setattr(stepwise, "_NODES_PER_LOAD", 7)
    assert normfold.check(demo[0], candidate).comparisons == whole.comparisons


def test_long_model_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(stepwise, "MANY_CONSTANTS", 0)
    model = graph("(float[n,1] x) => (float[n,m] y) { y = Mul(x, w) }", w=np.ones(4096))
    with Runtime(Settings.of({})) as runtime:
        runner = ModelRunner(runtime, "cpu", load(model))
        with runner.open(budget=8 << 20) as running:
            assert isinstance(running, stepwise.LongSession)
            running.run({"x": np.ones((4, 1), np.float32)})
            with pytest.raises(OutOfMemory):
                running.run({"x": np.ones((4096, 1), np.float32)})


def test_reference_that_is_the_less_accurate_side_is_no_alarm():
    def build(g):
        x = g.Sigmoid(g.MatMul(g.input("N", "T", 8), g.weight(8, 256) / 150))
        variance = g.Max(g.Sub(g.mean(g.Mul(x, x)), g.Mul(mean := g.mean(x), mean)), 0.0)
        return g.affine(g.Div(g.Sub(x, mean), g.Sqrt(g.Add(variance, 1e-6))), 256)

    model = case_of(build).model
    result = normfold.optimize(model)
    assert result.report and normfold.check(model, result.model)
    faulty, _ = faults.with_fault(model, result.model, "scale +0.1%")
    assert normfold.check(model, faulty).verdict == "differ"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_renamed", [False, True])
def test_layers_that_share_their_weights_are_paired_in_order(seed, is_renamed):
    def build(g):
        y, weight = g.input("N", 8), g.const(g.weight(8, 8) / 2)
        statistics = [g.const(vector) for vector in g.stats(8)]
        for _ in range(40):
            y = standardize(g, g.Tanh(g.BatchNormalization(g.Gemm(y, weight), *statistics)))
        return y

    model = case_of(build, f"seed {seed}").model
    result = normfold.optimize(model, check=False).model
    report = normfold.check(model, renamed(result)[0] if is_renamed else result)
    assert {item.verdict for item in report.comparisons if item.scope == "layer"} == {"agree"}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "agree"), (1.002, "differ")])
def test_saturated_output_is_judged_before_its_sigmoid(factor, verdict):
    def build(g, factor):
        logits = g.Gemm(g.input("N", 4), g.weight(4, 4) * factor / 9, np.full(4, -16.0))
        return g.Sigmoid(logits, out="y")

    report = normfold.check(*(case_of(lambda g, f=f: build(g, f)).model for f in (1, factor)))
    ends = [item for item in report.comparisons if item.scope == "output"]
    assert [item.verdict for item in ends] == [verdict] and ends[0].limit < 1e-4


def test_float32_limit_past_five_per_cent_is_no_agreement():
    def build(g):
        return g.Sin(g.Mul(g.Tanh(g.input("N", 64)), 1e5))

    model = case_of(build).model
    assert normfold.check(model, model).verdict == "inconclusive"


def test_optimizer_that_breaks_both_models_in_different_ways_excuses_nothing():
    def build(g, exponent):
        c = g.Sub(x := g.input("N", "T", 8), g.mean(x))
        y = g.Div(c, g.Sqrt(g.Add(g.mean(g.Pow(c, 4.0)), 1e-5)))
        y = g.Add(g.Mul(y, np.linspace(0.1, 0.2, 8)), np.arange(8.0))
        other = g.Sub(x := g.Tanh(x), g.mean(x))
        z = g.Div(other, g.Sqrt(g.Add(g.mean(exponent(g, other)), 1e-5)))
        return g.Add(y, g.Add(g.Mul(z, np.linspace(0.01, 0.02, 8)), np.arange(8.0)), out="y")

    reference = case_of(lambda g: build(g, lambda g, c: g.Mul(s := g.Mul(c, c), s))).model
    candidate = case_of(lambda g: build(g, lambda g, c: g.Pow(c, 4.0))).model
    assert normfold.check(reference, reference) and not normfold.check(reference, candidate)


def test_candidate_that_refuses_an_input_differs_and_one_that_does_not_load_is_unjudged():
    fixed = SAME.replace("{ y = Tanh(x)", "<int64[2] s = {2, 4}> { t = Tanh(x) y = Reshape(t, s)")
    assert normfold.check(parse(SAME), parse(fixed)).verdict == "differ"
    unknown = parse(SAME.replace("Tanh", "local.Mystery"))
    assert normfold.check(parse(SAME), unknown).verdict == "inconclusive"


def test_jitter_that_cannot_be_measured_is_no_verdict_against_the_candidate(demo, monkeypatch):
    monkeypatch.setattr(rounding, "with_nudged_vectors", lambda model, rng: load(parse(SAME)))
    faulty, _ = faults.with_fault(*demo, "scale +0.1%")
    ends = [c for c in normfold.check(demo[0], faulty).comparisons if c.scope == "output"]
    assert {c.verdict for c in ends} == {"inconclusive"} and "move slightly" in ends[0].detail


@pytest.mark.parametrize(("total", "wanted"), [(9, "agree"), (8, "differ")])
def test_long_chain_of_changes_that_one_layer_undoes(total, wanted):
    chain = " ".join(f"h{i + 1} = Sub(h{i}, shift)" for i in range(9))
    text = f"(float[n,16] x) => (float[n,16] y) {{ h0 = Neg(x) {chain} y = Add(h9, total) }}"
    old, new = (graph(text, shift=shift, total=total * shift) for shift in (0.0, 2**-20))
    assert normfold.check(old, new, inputs={"x": noise(4, 16) * 100}).verdict == wanted


def test_fault_beside_a_loud_input_is_not_taken_for_cancelled():
    text = "(float[n,16] x, float[n,16] z) => (float[n,16] y) { h = Mul(x, g) y = Add(h, z) }"
    feeds = {"x": noise(4, 16), "z": noise(4, 16, seed=1) * 1e6}
    assert normfold.check(graph(text, g=1.0), graph(text, g=1.01), inputs=feeds).verdict == "differ"
