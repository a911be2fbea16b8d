"""A model's state is found in its graph, and made-up states are the model's own."""

import codecs

import numpy as np
import pytest

import normfold
from normfold.graph.editable_model import EditableModel
from normfold.inputs import prompts, samples, state
from normfold.inputs.sizes import Implied
from normfold.io.load import load
from normfold.options import Settings
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.inputs import unusual
from tests.cases import decoders
from tests.helpers import graph, noise

GATED = "gate = Sigmoid(h) kept = Mul(state, gate) next = Add(kept, h)"


def lstm():
    text = """(float[t,b,4] x, float[1,b,3] c0, float[1,b,3] h0)
        => (float[t,1,b,3] y, float[1,b,3] h, float[1,b,3] c) {
        y, h, c = LSTM<hidden_size=3>(x, W, R, "", "", h0, c0) }"""
    return graph(text, W=noise(1, 12, 4), R=noise(1, 12, 3))


def streaming_conv():
    text = """(float[b,2,t] x, float[b,2,2] tail) => (float[b,2,t] y, float[b,2,2] next) {
        all = Concat<axis=2>(tail, x) y = Conv(all, W) next = Slice(all, start, end, axes) }"""
    return graph(text, W=noise(2, 2, 3), start=[-2], end=[2**31], axes=[2])


@pytest.mark.parametrize(
    ("build", "links", "grows"),
    [
        (decoders.language_model, {"present": "past"}, {"past": 1}),
        (decoders.grouped_attention, {"nk": "pk", "nv": "pv"}, {"pk": 2, "pv": 2}),
        (decoders.merged_decoder, {"present": "past", "present_cross": "cross"}, {"past": 1}),
        (lstm, {"h": "h0", "c": "c0"}, {}),
        (streaming_conv, {"next": "tail"}, {}),
        (lambda: decoders.recurrent(GATED), {"next": "state"}, {}),
        # A residual connection, and a mask that is applied to a signal.
        (lambda: decoders.recurrent("next = Add(state, h)"), {}, {}),
        (lambda: decoders.recurrent("gate = Sigmoid(h) next = Mul(state, gate)"), {}, {}),
    ],
)
def test_the_graph_shows_a_state(build, links, grows):
    found = state.of(build(), {})
    assert (found.links, found.grows) == (links, grows)


@pytest.mark.parametrize(
    ("given", "cause"),
    [("next", "write OUTPUT:INPUT"), ("z:state", "no output 'z'"), ("next:z", "no input 'z'")],
)
def test_a_wrong_state_is_named(given, cause):
    with pytest.raises(normfold.InputError, match=cause):
        normfold.check(decoders.recurrent(), decoders.recurrent(), state=given)


def test_names_with_colons_are_split_in_the_middle():
    assert Settings.of({"state": "out:0:in:0"}).state == {"out:0": "in:0"}


def made_up(model, **options):
    editable = EditableModel(load(model))
    with Runtime(Settings.of(options)) as runtime:
        runner = ModelRunner(runtime, "cpu", editable.snapshot(as_declared=True))
        found = samples.gather(runner, Implied.of(editable.facts))
        return found.feeds, [sample.feeds for sample in unusual.extreme_sizes(runner, found)]


def test_a_made_up_cache_is_one_that_the_model_gave():
    model = decoders.language_model(keys=np.ones((decoders.WIDTH, decoders.WIDTH)))
    usual, (*extremes, with_noise) = made_up(model)
    assert with_noise["past"].std(-1).all()
    for feeds in (*usual, *extremes):
        past, new = feeds["past"].shape[1], feeds["ids"].shape[1]
        np.testing.assert_allclose(feeds["past"], feeds["past"][..., :1].repeat(8, -1), atol=1e-6)
        assert feeds["mask"].shape[1] == past + new
        assert feeds["positions"][0].tolist() == list(range(past, past + new))
    assert {feeds["past"].shape[1] > 0 for feeds in usual} == {True, False}
    assert extremes[-1]["mask"].shape[1] == decoders.POSITIONS


def test_a_fixed_length_of_the_cache_is_kept():
    usual, extremes = made_up(decoders.language_model(), shape="p=5")
    assert {feeds["past"].shape[1] for feeds in (*usual, *extremes)} == {5}


@pytest.mark.parametrize("shape", ["t=1", "n=20", "p=0", "p=200"])
def test_the_other_lengths_follow_a_fixed_one(shape):
    usual, extremes = made_up(decoders.language_model(), shape=shape)
    sizes = [
        {"t": own["ids"].shape[1], "n": own["mask"].shape[1], "p": own["past"].shape[1]}
        for own in (*usual, *extremes)
    ]
    assert {f"{shape[0]}={own[shape[0]]}" for own in sizes} == {shape}
    assert all(own["n"] == own["p"] + own["t"] for own in sizes)
    assert any(own["p"] == 0 for own in sizes) == (shape != "p=200")


def test_a_tail_is_full_in_every_usual_sample():
    text = """(float[1,2,1] x, float[1,2,99] tail) => (float[1,2,1] y, float[1,2,99] next) {
        all = Concat<axis=2>(tail, x) y = Conv(all, W) next = Slice(all, one, end, two) }"""
    usual, _ = made_up(graph(text, W=noise(2, 2, 100), one=[1], end=[100], two=[2]))
    assert all(feeds["tail"].all() for feeds in usual)


def test_a_context_is_drawn_for_each_sample():
    text = """(float[1,t,8] x, float[1,1,8] context, float[1,p,8] past)
        => (float[1,n,8] y, float[1,n,8] present) {
        present = Concat<axis=1>(past, x) y = Add(present, context) }"""
    usual, _ = made_up(graph(text))
    assert len({feeds["context"].tobytes() for feeds in usual}) == len(usual)


def test_an_input_that_is_also_computed_with_is_no_cache():
    text = """(float[1,n,8] image, float[1,t,8] words) => (float[1,k,8] both, float[1,1,8] y) {{
        new = Relu(words) both = Concat<axis=1>(image, new) y = ReduceMean<axes=[1]>({}) }}"""
    assert state.of(graph(text.format("both")), {}).links == {"both": "image"}
    assert not state.of(graph(text.format("image")), {})


def test_a_merged_decoder_takes_the_branch_that_fits_its_cache():
    usual, _ = made_up(decoders.merged_decoder())
    assert all(feeds["later"].item() == bool(feeds["past"].size) for feeds in usual)
    assert all(feeds["cross"].any() for feeds in usual if feeds["later"].item())


TEXT = "w1 größe\nw2 \u2028 w3\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", " \r\n\r\n").encode(),
        TEXT.replace("\n", "\r").strip().encode(),
    ],
)
def test_prompts_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "p.txt").write_bytes(content)
    assert prompts.read(tmp_path / "p.txt") == ["w1 größe", "w2 \u2028 w3"]


@pytest.mark.parametrize(
    ("content", "cause"), [("größe".encode("cp1252"), "save it as UTF-8"), (b" \n", "no text")]
)
def test_unusable_prompts_are_refused(content, cause, tmp_path):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(normfold.InputError, match=cause):
        prompts.read(tmp_path / "p.txt")


def test_a_prompt_is_not_cut_and_gets_its_first_token_once(tmp_path):
    tokenizer = prompts.Tokenizer(decoders.write_tokenizer(tmp_path / "t.json"))
    assert tokenizer.ids("w1 w2 w3") == tokenizer.ids("<s> w1 w2 w3") == [0, 3, 4, 5]
