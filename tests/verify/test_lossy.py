"""--lossy passes what the number formats must cost, and names the layer that costs more."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import normfold
from tests.helpers import DEMO, decoder, graph, initializer, noise, run
from tools import lossy_pairs

FORMS = list(lossy_pairs.CONVERTERS)
ROWS = {"x": noise(64, 64)}
IMAGES = {"x": noise(4, 3, 12, 12)}


def dense(first=1.0, second=1.0):
    body = """h = MatMul(x, A) a = Add(h, b) r = Relu(a) g = MatMul(r, B) t = Tanh(g)
        k = MatMul(t, C) y = Add(k, x)"""
    weights = {name: noise(64, 64, seed=seed) / 8 for seed, name in enumerate("ABC")}
    weights |= {"A": weights["A"] * first, "B": weights["B"] * second, "b": noise(64) * first / 4}
    return graph(f"(float[n,64] x) => (float[n,64] y) {{ {body} }}", **weights)


def convolutional():
    body = """h = Conv(x, A, a) r = Relu(h) p = MaxPool<kernel_shape=[2,2]>(r) g = Conv(p, B, b)
        s = Add(g, p) y = Conv(s, C)"""
    weights = {"A": noise(8, 3, 3, 3) / 5, "B": noise(8, 8, 1, 1) / 3, "C": noise(4, 8, 3, 3) / 8}
    text = f"(float[n,3,12,12] x) => (float[n,4,7,7] y) {{ {body} }}"
    return graph(text, a=noise(8) / 9, b=noise(8) / 9, **weights)


@pytest.fixture
def convert(tmp_path):
    def converted(model, form, feeds=ROWS):
        del model.opset_import[1:]
        onnx.save(model, tmp_path / "source.onnx")
        lossy_pairs.CONVERTERS[form](tmp_path / "source.onnx", tmp_path / "result.onnx", feeds)
        return onnx.load(tmp_path / "result.onnx")

    return converted


def faults(report):
    return [(item.layer, item.cause) for item in report.losses if item.verdict != "agree"]


@pytest.mark.parametrize("form", FORMS)
def test_healthy_conversion_passes_only_with_the_flag(form, convert):
    candidate = convert(dense(), form)
    report = normfold.check(dense(), candidate, lossy=True, inputs=ROWS)
    assert report and len(report.losses) >= 3, report.explanation
    assert 10 < report.fidelity[0].snr < 80 and report.fidelity[0].cosine > 0.95
    plain = normfold.check(dense(), candidate, inputs=ROWS)
    assert plain.verdict == normfold.check(candidate, dense(), inputs=ROWS).verdict == "differ"
    assert "--lossy" in plain.explanation and "centred cosine" in plain.explanation


@pytest.mark.parametrize("form", FORMS)
def test_wrong_scale_is_named_at_its_layer(form, convert):
    report = normfold.check(dense(), convert(dense(second=1.15), form), lossy=True, inputs=ROWS)
    assert report.verdict == "differ" and faults(report)[0] == ("g", "wrong scale")


@pytest.mark.parametrize("form", FORMS)
def test_scale_that_the_next_layer_undoes_is_no_fault(form, convert):
    assert normfold.check(dense(), convert(dense(3, 1 / 3), form), lossy=True, inputs=ROWS)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_clipped_range_is_a_fault_only_on_real_inputs(form, convert):
    healthy = convert(convolutional(), form, IMAGES)
    assert normfold.check(convolutional(), healthy, lossy=True, inputs=IMAGES)
    narrow = convert(convolutional(), form, {"x": IMAGES["x"] / 8})
    report = normfold.check(convolutional(), narrow, lossy=True, inputs=IMAGES)
    assert report.verdict == "differ" and faults(report)[0] == ("x", "clipped range")
    assert normfold.check(convolutional(), narrow, lossy=True).verdict == "inconclusive"


def test_names_are_not_needed(convert):
    def renamed(model):
        for node in model.graph.node:
            node.input[:] = [f"{n}!" if len(n) == 1 and n in "hargtk" else n for n in node.input]
            node.output[:] = [f"{n}!" if n in "hargtk" else n for n in node.output]
        return model

    assert normfold.check(dense(), convert(renamed(dense()), "dynamic int8"), lossy=True)
    wrong = convert(renamed(dense(second=1.5)), "dynamic int8")
    assert faults(normfold.check(dense(), wrong, lossy=True)) == [("g", "wrong scale")]


def test_float32_layer_of_a_quantized_model_stays_strict(convert):
    candidate = convert(dense(), "dynamic int8")
    initializer(candidate, "b").CopyFrom(onnx.numpy_helper.from_array(noise(64) / 3.9, "b"))
    report = normfold.check(dense(), candidate, lossy=True)
    assert [(c.scope, c.name) for c in report.comparisons if c.verdict != "agree"] == [
        ("layer", "a")
    ]


@pytest.mark.parametrize(
    ("tail", "is_fault"),
    [("v = ReduceMean<axes=[-1]>(q) s = Sqrt(v) y = Div(h, s)", True), ("y = Tanh(q)", False)],
)
def test_overflow_is_a_fault_if_it_reaches_an_output(tail, is_fault, convert):
    def model():
        text = f"(float[n,16] x) => (float[n,16] y) {{ h = MatMul(x, W) q = Mul(h, h) {tail} }}"
        return graph(text, W=noise(16, 16) * 100)

    report = normfold.check(model(), convert(model(), "float16"), lossy=True)
    assert (report.verdict == "differ") == is_fault
    assert any(item.layer == "q" and "overflow" in item.cause for item in report.losses)


def test_bfloat16_and_float16_at_the_ends():
    def model(kind, dtype, gain=1.0):
        text = f"({kind}[n,16] x) => ({kind}[n,16] y) {{ h = MatMul(x, W) y = Tanh(h) }}"
        return graph(text, W=(noise(16, 16) * gain / 4).astype(dtype))

    for kind in ("float16", "bfloat16"):
        assert normfold.check(model("float", "f4"), model(kind, kind), lossy=True)
        assert (
            normfold.check(model("float", "f4"), model(kind, kind, 1.05), lossy=True).verdict
            == "differ"
        )
        assert "--lossy" in normfold.check(model("float", "f4"), model(kind, kind)).explanation


def test_unexercised_difference_is_found_beside_the_loss(convert):
    def verdict(**changes):
        looked_up = {"positions": "f = Gather(places, p)", "places": noise(2000)}
        candidate = convert(decoder(**looked_up, **changes), "float16")
        return normfold.check(decoder(**looked_up), candidate, lossy=True)

    assert verdict()
    assert "has 200" in verdict(window=200).explanation
    assert verdict(table=noise(500, 8)[:499] / 2).verdict == "differ"


@pytest.mark.parametrize(
    ("flag", "met", "missed"), [("snr", 10, 60), ("cosine", 0.9, 0.99999), ("top1", 0.5, 1)]
)
def test_demands(flag, met, missed, convert):
    candidate = convert(dense(), "4-bit")
    assert normfold.check(dense(), candidate, inputs=ROWS, **{f"min_{flag}": met})
    report = normfold.check(dense(), candidate, inputs=ROWS, **{f"min_{flag}": missed})
    assert report.verdict == "differ" and f"--min-{flag}" in report.explanation


def test_cosine_is_centred():
    def model(weight):
        text = "(float[n,16] x) => (float[n,16] y) { h = MatMul(x, W) y = Add(h, far) }"
        return graph(text, W=weight, far=1000.0)

    report = normfold.check(model(noise(16, 16)), model(noise(16, 16, seed=1)), lossy=True)
    assert report.fidelity[0].snr > 40 and abs(report.fidelity[0].cosine) < 0.3


def test_tolerance_applies_to_the_layers_of_a_conversion(convert):
    loose = {"rtol": 0.05, "atol": 0.05}
    assert normfold.check(dense(), convert(dense(), "float16"), **loose)
    report = normfold.check(dense(), convert(dense(second=1.2), "float16"), **loose)
    assert faults(report)[0][0] == "g"


def test_reports_rank_and_plot_the_layers(convert, tmp_path, cli):
    feeds = {"image": noise(2, 3, 32, 32)}
    onnx.save(convert(normfold.optimize(DEMO).model, "float16", feeds), tmp_path / "half.onnx")
    reports = [f"--report={tmp_path}/r.{suffix}" for suffix in ("html", "json", "md", "xml")]
    status, output = cli("check", DEMO, tmp_path / "half.onnx", "--lossy", "--eval", *reports)
    assert status == 0 and "layer, run alone" in output and "top-1 agreement" in output
    assert 'aria-label="Loss by layer"' in (tmp_path / "r.html").read_text("utf-8")
    assert np.isfinite(
        [item.snr for item in normfold.read_report(tmp_path / "r.json").losses]
    ).all()


def test_small_bias_behind_an_integer_conv_is_no_fault(tmp_path):
    text = "(float[n,3,12,12] x) => (float[n,8,10,10] y) { y = Conv(x, A, a) }"
    model = graph(text, A=noise(8, 3, 3, 3) / 5, a=noise(8) / 50)
    del model.opset_import[1:]
    onnx.save(model, tmp_path / "a.onnx")
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx", weight_type=QuantType.QUInt8)
    assert normfold.check(model, tmp_path / "b.onnx", lossy=True)


def test_layers_of_both_branches_are_judged(convert):
    def model(gain):
        branch = "b () => (float[n,64] {0}) {{ {0}_h = MatMul(x, {1}) {0} = Tanh({0}_h) }}"
        sides = f"then_branch = {branch.format('p', 'A')}, else_branch = {branch.format('q', 'B')}"
        text = f"(float[n,64] x, bool cached) => (float[n,64] y) {{ y = If<{sides}>(cached) }}"
        return graph(text, A=noise(64, 64) * gain / 8, B=noise(64, 64, seed=1) / 8)

    options = {"lossy": True, "inputs": ROWS | {"cached": np.array(False)}}
    assert normfold.check(model(1), convert(model(1), "float16"), **options)
    wrong = normfold.check(model(1), convert(model(1.1), "float16"), **options)
    assert faults(wrong) == [("p_h", "wrong scale")]


@pytest.mark.parametrize(("op", "is_fault"), [("Sigmoid", False), ("Exp", True)])
def test_underflow_is_a_fault_unless_it_is_a_probability(op, is_fault, convert):
    def model():
        return graph(
            f"(float[n,16] x) => (float[n,16] y) {{ h = Add(x, far) y = {op}(h) }}", far=-16.0
        )

    report = normfold.check(model(), convert(model(), "float16"), lossy=True)
    assert (report.verdict == "differ") == is_fault and "underflow" in report.losses[-1].cause


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_kernel_that_saturates_is_named_but_a_wrong_scale_is_not_blamed_on_it(factor):
    codes, feeds = np.full((64, 8), 127, np.int8), {"x": 4 + noise(16, 64) / 9}
    body = """q, step, zero = DynamicQuantizeLinear(x) p = MatMulInteger(q, W, zero, none)
        f = Cast<to=1>(p) both = Mul(step, s) y = Mul(f, both)"""
    ends = "(float[n,64] x) => (float[n,8] y)"
    reference = graph(f"{ends} {{ y = MatMul(x, W) }}", W=codes / 127)
    candidate = graph(f"{ends} {{ {body} }}", W=codes, none=np.int8(0), s=factor / 127)
    saturates = run(candidate, **feeds)[0].mean() < 0.9 * factor * 256  # It depends on the CPU.
    report = normfold.check(reference, candidate, lossy=True, inputs=feeds)
    assert bool(report) == (factor == 1 and not saturates)
    assert ("saturation" in report.explanation) == (factor == 1 and saturates)


@pytest.mark.parametrize("form", FORMS)
def test_table_is_judged_in_the_rows_that_no_input_reads(form, convert):
    table, ids = noise(3000, 64), {"ids": np.arange(64).reshape(4, 16)}
    table[2000] /= 1e3  # Too faint for int8, which is no fault.
    assert normfold.check(
        embedding(T=table), convert(embedding(T=table), form, ids), lossy=True, inputs=ids
    )
    faulty = convert(embedding(T=np.where(np.arange(3000)[:, None] == 101, 0, table)), form, ids)
    report = normfold.check(embedding(T=table), faulty, lossy=True, inputs=ids)
    assert report.verdict == "differ" and "differs in 1 of its rows" in report.explanation


def test_demand_that_no_output_has_a_figure_for_is_not_met():
    model = graph("(float[n,64] x) => (float[n,1] y) { y = MatMul(x, A) }", A=noise(64, 1))
    assert normfold.check(model, model, min_top1=0.99).verdict == "inconclusive"
    assert normfold.check(model, model, min_cosine=0.99)


@pytest.mark.parametrize(
    ("old", "new", "causes"),
    [(1e-5, 1e-3, ["wrong ε"]), (1e-5, 1e-6, ["wrong ε"]), (1e-12, 1e-7, []), (1e-5, 1e-5, [])],
)
def test_epsilon_is_judged_on_faint_inputs(old, new, causes, convert):
    def normalized(epsilon):
        body = f"h = MatMul(x, A) y = LayerNormalization<epsilon={epsilon}>(h, G)"
        return graph(
            f"(float[n,64] x) => (float[n,64] y) {{ {body} }}", A=noise(64, 64), G=np.ones(64)
        )

    report = normfold.check(normalized(old), convert(normalized(new), "float16"), lossy=True)
    assert [cause for _, cause in faults(report)] == causes


def test_epsilon_that_moved_with_a_scale_is_no_fault(convert):
    def normalized(k):
        body = f"h = MatMul(x, A) y = LayerNormalization<epsilon={1e-3 * k * k}>(h, G)"
        text = f"(float[n,64] x) => (float[n,64] y) {{ {body} }}"
        return graph(text, A=noise(64, 64) * k, G=np.ones(64))

    assert normfold.check(normalized(1), convert(normalized(0.25), "float16"), lossy=True)


def embedding(lookup="e = Gather(T, ids)", **tables):
    text = f"(int64[n,t] ids) => (float[n,t,64] y) {{ {lookup} y = MatMul(e, A) }}"
    return graph(text, A=noise(64, 64) / 8, **tables)


@pytest.mark.parametrize(
    ("axis", "lookup"),
    [
        (1, "q = Gather(Q, ids) s = Gather(S, ids) f = Cast<to=1>(q) e = Mul(f, s)"),
        (0, "q = Gather(Q, ids) s = Squeeze(S) e = DequantizeLinear<axis=2>(q, s)"),
    ],
    ids=["rows", "columns"],
)
@pytest.mark.parametrize("gain", [1, 1.5])
def test_table_with_a_scale_for_each_row_or_column(axis, lookup, gain):
    table = noise(300, 64)
    steps = np.abs(table).max(axis, keepdims=True) / 127
    candidate = embedding(lookup, Q=np.rint(table / steps).astype(np.int8), S=steps * gain)
    assert bool(normfold.check(embedding(T=table), candidate, lossy=True)) == (gain == 1)


@pytest.mark.parametrize("lossy", [True, False])
def test_tables_that_were_merged_are_no_alarm(lossy):
    table, further = noise(300, 64), noise(300, 64, seed=1) * (np.arange(300) > 280)[:, None]
    both = embedding("a = Gather(T, ids) b = Gather(U, ids) e = Add(a, b)", T=table, U=further)
    assert normfold.check(both, embedding(T=table + further), lossy=lossy)


def test_a_massive_activation_is_signal_and_no_fill():
    weight = np.random.default_rng(0).uniform(-0.4, 0.4, (16, 16))
    weight[:, 0] = -100
    ends = "(float[4,16] x) => (float[4,16] y)"
    old = graph(f"{ends} {{ y = MatMul(x, W) }}", W=weight)
    text = f"{ends} {{ W = DequantizeLinear(codes, step) y = MatMul(x, W) }}"
    new = graph(text, codes=np.int8(np.rint(weight)), step=1.0)
    report = normfold.check(old, new, lossy=True, inputs={"x": np.full((4, 16), 10.0)})
    assert [item.snr > 40 for item in report.losses] == [True]
