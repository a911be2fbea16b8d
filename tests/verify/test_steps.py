"""Models with a state: every check of one, and --steps."""

import json

import numpy as np
import onnx
import pytest

import normfold
from normfold.verify.measure import figures
from tests.cases import decoders
from tests.cases.decoders import grouped_attention, language_model, recurrent, rounded_weights
from tests.helpers import graph, noise, run

PROMPTS = ["w1 w2 w3", "<b>bold</b> w7"]
NEEDS_A_PAST = """size = Shape<start=1>(past) rest = Constant<value_ints=[-1]>()
    wanted = Concat<axis=0>(rest, size) flat = Reshape(past, wanted) old = Identity(flat)"""


@pytest.fixture
def text(tmp_path):
    return {"prompts": PROMPTS, "tokenizer": decoders.write_tokenizer(tmp_path / "tokenizer.json")}


def first_step(ids):
    places, past = np.arange(len(ids))[None], np.zeros((1, 0, decoders.WIDTH), np.float32)
    return {"ids": np.array([ids]), "mask": np.ones_like(places), "positions": places, "past": past}


@pytest.mark.parametrize("has_inputs", [False, True])
def test_a_candidate_that_needs_a_past_differs(has_inputs):
    later = {"past": noise(1, 2, 8), "mask": np.ones((1, 3), np.int64)}
    inputs = first_step([1]) | later if has_inputs else None
    report = normfold.check(language_model(), language_model(NEEDS_A_PAST), inputs=inputs)
    assert report.verdict == "differ" and "does not run" in report.explanation
    assert normfold.check(language_model(), language_model(NEEDS_A_PAST), shape="p=4")


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ({"window": 3000, "rows": 4096}, {"window": 1500, "rows": 4096}),
        ({}, {"zero_from": 1024}),
        ({}, {"rows": 1024}),
        # Past any context that is tried, only the table itself shows it.
        ({"rows": 2**20, "zero_from": 2**20}, {"rows": 2**20, "zero_from": 2**20 - 9}),
    ],
)
def test_late_positions_count(reference, candidate):
    old, new = grouped_attention(**reference), grouped_attention(**candidate)
    assert normfold.check(old, new).verdict == "differ"


def test_a_window_beyond_the_usual_contexts_gets_a_witness():
    old, new = (grouped_attention(window, rows=8192, zero_from=8192) for window in (-1, 6000))
    report = normfold.check(old, new)
    assert report.verdict == "differ" and "has 6000" in report.explanation


def test_a_limit_on_what_is_new_gets_a_witness():
    text = """(float[1,t,8] x, float[1,p,8] past) => (float[1,1,8] y, float[1,n,8] present) {
        present = Concat<axis=1>(past, x) c = Slice(x, zero, end, one) y = ReduceSum(c, one) }"""
    old, new = (graph(text, zero=[0], one=[1], end=[end]) for end in (10**6, 300))
    assert normfold.check(old, new).verdict == "differ"


def test_a_state_may_be_the_only_output():
    text = "(float[1,8] x, float[1,8] h) => (float[1,8] next) { a = Mul(h, k) next = Add(a, x) }"
    report = normfold.check(graph(text, k=0.9), graph(text, k=0.9), steps=3, state="next:h")
    assert report and report.generations[0].errors == [0, 0, 0]


def test_batches_that_the_steps_do_not_reach_are_judged():
    rounded = "q = QuantizeLinear(h, keep) d = DequantizeLinear(q, keep) next = Add(state, d)"
    old, new = recurrent("next = Add(state, h)"), recurrent(rounded, 0.001)
    quiet = {"x": np.zeros((1, 8), np.float32), "state": noise(1, 8) / 9}
    options = {"steps": 2, "state": "next:state", "min_snr": 20}
    assert normfold.check(old, new, inputs=[quiet] * 5, **options)
    assert not normfold.check(old, new, inputs=[quiet] * 5 + [{"x": noise(1, 8) * 99}], **options)


def test_a_prompt_that_is_too_long_is_named(text):
    with pytest.raises(normfold.InputError, match="prompt 2, of 401 tokens"):
        normfold.check(
            language_model(), language_model(), **text | {"prompts": ["w1", "w1 " * 400]}
        )


def test_a_longer_table_is_no_fault():
    assert normfold.check(grouped_attention(), grouped_attention(rows=4096, zero_from=4096))


def test_drift_shows_over_the_steps_and_not_in_one():
    old, new = recurrent(), recurrent(keep=0.9997)
    options = {"state": "next:state", "rtol": 0.002, "atol": 0.01}
    assert normfold.check(old, new, **options)
    assert normfold.check(old, old, steps=300, **options)
    report = normfold.check(old, new, steps=300, **options)
    assert report.verdict == "differ" and "first at step" in report.explanation
    (errors,) = (own.errors for own in report.generations)
    assert len(errors) == 300 and errors[0] == 0 and max(errors) > 1


def test_batches_follow_each_other_in_a_stream():
    batches = [{"x": np.zeros((1, 8), np.float32)}] * 3 + [{"x": noise(1, 8)}]
    old, new = recurrent(), recurrent(keep=0.5)
    report = normfold.check(old, new, steps=6, state="next:state", inputs=batches)
    assert [error > 0 for error in report.generations[0].errors] == [False] * 4 + [True] * 2


def test_steps_need_a_state():
    with pytest.raises(normfold.InputError, match="--state OUTPUT:INPUT"):
        normfold.check(recurrent(), recurrent(), steps=3)


def greedy(model, ids, count):
    feeds, chosen = first_step(ids), []
    for _ in range(count):
        logits, present = run(model, **feeds)
        chosen.append(int(logits[0, -1].argmax()))
        total = present.shape[1] + 1
        feeds = {"ids": np.array([chosen[-1:]]), "positions": np.array([[total - 1]])}
        feeds |= {"past": present, "mask": np.ones((1, total), np.int64)}
    return [decoders.WORDS[token] for token in chosen]


def test_each_continuation_is_the_models_own(text):
    old, new = language_model(), rounded_weights(3)
    report = normfold.check(old, new, lossy=True, steps=30, **text)
    own = report.generations[0]
    expected, actual = (greedy(model, [0, 3, 4, 5], 30) for model in (old, new))
    assert (own.reference.split(), own.candidate.split()) == (expected, actual)
    assert own.first_difference == 1 + [a == b for a, b in zip(expected, actual)].index(False)


def test_kl_is_a_demand_on_the_steps(text):
    old, new = language_model(), rounded_weights()
    report = normfold.check(old, new, max_kl=1, **text)
    kl = np.mean([number for own in report.generations for number in own.kl])
    assert report and report.fidelity[0].kl == pytest.approx(kl)
    assert normfold.check(old, new, max_kl=kl * 1.01, **text)
    assert "misses --max-kl" in normfold.check(old, new, max_kl=kl * 0.99, **text).explanation


def test_kl_is_that_of_the_candidate_from_the_reference():
    old, new = np.array([[0.5, 0.5, 0]]), np.array([[0.1, 0.6, 0.3]])
    with np.errstate(divide="ignore"):
        found = figures.sums_of(np.log(old) + 7, np.log(new), is_logits=True)
    assert figures.of_sums("y", "cpu", found).kl == pytest.approx(
        0.5 * np.log(5) + 0.5 * np.log(5 / 6)
    )


def test_kl_needs_logits():
    assert normfold.check(recurrent(), recurrent(), max_kl=1).verdict == "inconclusive"


def test_a_model_without_a_cache_reads_its_text_again(text):
    body = "e = Gather(table, ids) h = CumSum(e, one) logits = MatMul(h, head)"
    weights = {"table": noise(40, 8), "head": noise(8, 40), "one": 1}
    model = graph(f"(int64[b,t] ids) => (float[b,t,40] logits) {{ {body} }}", **weights)
    ids = [0, 3, 4, 5]
    for _ in range(4):
        ids.append(int(run(model, ids=np.array([ids]))[0][0, -1].argmax()))
    (own, _) = normfold.check(model, model, steps=4, **text).generations
    assert own.reference.split() == [decoders.WORDS[token] for token in ids[4:]]


def test_a_reference_that_runs_out_of_positions_ends_the_steps(text):
    report = normfold.check(language_model(), language_model(), steps=400, **text)
    assert report and len(report.generations[0].errors) == decoders.POSITIONS - 3
    assert any("stops after 297 steps" in note for note in report.notes)


@pytest.mark.parametrize("counts", [False, True])
def test_exports_that_differ_in_their_positions_are_adapted(counts, text):
    old, new = language_model(counts=counts), language_model(counts=not counts)
    assert normfold.check(old, new, **text).verdict == "differ"
    assert normfold.check(old, new, adapt=True, **text)


def test_a_merged_decoder_keeps_the_keys_of_its_first_step(text):
    old, states = decoders.merged_decoder(), {"states": noise(1, 5, decoders.WIDTH)}
    assert normfold.check(old, old, inputs=states, output="logits", **text)
    new = decoders.merged_decoder(others=noise(8, 8, seed=4) / 3.1)
    report = normfold.check(old, new, inputs=states, **text)
    assert report.verdict == "differ" and min(report.generations[0].errors) > 1e-5


def test_a_merged_decoder_goes_to_float16():
    assert normfold.optimize(decoders.merged_decoder(), precision="float16", strict=True).report


def test_a_token_beyond_the_vocabulary_is_refused(text):
    small = language_model(table=noise(16, 8), head=noise(8, 16))
    small.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 16
    with pytest.raises(normfold.InputError, match="check --tokenizer"):
        normfold.check(small, small, **text | {"prompts": ["w30"]})


def test_text_stays_text_in_every_report(text, tmp_path, cli):
    paths = [tmp_path / name for name in ("a.onnx", "b.onnx", "p.txt")]
    onnx.save(language_model(), paths[0])
    onnx.save(rounded_weights(3), paths[1])
    paths[2].write_text("\n".join(PROMPTS))
    reports = [tmp_path / f"r.{suffix}" for suffix in ("html", "md", "xml", "json")]
    flags = [item for path in reports for item in ("--report", path)]
    status, said = cli("check", *paths[:2], "--prompts", paths[2], "--lossy", *flags)
    assert status == 0 and "<b>bold</b> w7" in said and "Over 48 steps" in said
    assert "<polyline" in reports[0].read_text("utf-8")
    assert not any("<b>" in path.read_text("utf-8") for path in reports[:3])
    assert json.loads(reports[3].read_bytes())["generations"][1]["prompt"].endswith(PROMPTS[1])


def test_recorded_steps_give_the_same_figures(text, tmp_path):
    old, new, folder = language_model(), rounded_weights(), tmp_path / "golden"
    normfold.record(old, folder, steps=9, **text)
    assert normfold.check(folder, old)
    live = normfold.check(old, new, max_kl=1, steps=9, **text)
    assert normfold.check(folder, new, max_kl=1).generations == live.generations
    (folder / "test_data_set_0" / "steps.pb").unlink()
    with pytest.raises(normfold.InputError, match=r"lacks its steps\.pb"):
        normfold.check(folder, old)


def test_a_recording_shows_drift(tmp_path):
    normfold.record(recurrent(), tmp_path / "golden", steps=300, state="next:state")
    options = {"rtol": 0.002, "atol": 0.01}
    assert normfold.check(tmp_path / "golden", recurrent(), **options)
    report = normfold.check(tmp_path / "golden", recurrent(keep=0.9997), **options)
    assert "over the steps" in report.explanation


def test_bench_times_the_first_step_and_a_further_one(text):
    report = normfold.bench(language_model(), rounded_weights(), seconds=0.01, steps=8, **text)
    assert [item.step for item in report.timings] == ["first", "first", "further", "further"]
    assert [item.shapes["past"][1] for item in report.timings] == [0, 0, 7, 7]
