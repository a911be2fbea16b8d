import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import normfold
from normfold.errors import RunError
from normfold.graph.editable_model import EditableModel
from normfold.inputs import files, generate
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io.load import load
from normfold.options import Settings
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from tests.helpers import case_of, parse

DECODER = parse("""
g (int64[batch, length] a, int64[batch, total] b, int64[batch, length] c,
   float[batch, 1, past, 2] d, int64[batch] e)
  => (float[batch, 1, total, 2] y, float[batch, length] angle, bool[batch] long)
<float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64[1] one = {1}, int64[2] around = {1, 3}> {
    words = Gather(table, a) heads = Unsqueeze(words, one) cache = Concat<axis = 2>(d, heads)
    mask = Cast<to = 1>(b) wide = Unsqueeze(mask, around) y = Mul(cache, wide)
    place = Cast<to = 1>(c) angle = Sin(place) long = Greater(e, one)
}""")
PAIR = parse("g (float[N, 2] a, int64[N] b) => (float[N, 2] y) { y = Tanh(a) }")
A, B = np.float32([[1, 2], [3, 5]]), np.int64([5, 6])


def gathered(model, runtime):
    return gather(ModelRunner(runtime, "cpu", model), Implied.of(EditableModel(model).facts))


def made_up(model, **options):
    snapshot, settings = load(model), Settings.of(options)
    with Runtime(settings) as runtime:
        return gathered(snapshot, runtime).feeds


def test_inputs_make_sense_whatever_they_are_called():
    samples = made_up(DECODER)
    assert len({feeds["a"].shape for feeds in samples}) > 2
    for a, b, c, d, e in (feeds.values() for feeds in samples):
        assert min(a.shape) > 1 and b.shape[1] == a.shape[1] + d.shape[2]
        assert set(a.flat) == {0, 1, 2} and b[0].all() and set(b.flat) <= {0, 1}
        assert (c == np.arange(a.shape[1])).all() and e.max() == a.shape[1]
    assert any(not feeds["b"].all() for feeds in samples)


def test_shape_and_seed_are_obeyed():
    first, second = (made_up(DECODER, shape=["a:5,7", "past=3"], seed=seed)[0] for seed in (1, 2))
    assert first["b"].shape == (5, 10) and (first["d"] != second["d"]).all()


@pytest.mark.parametrize("shape", ["z:1,2", "Z=3", "a:1,3", "a:one", "a"])
def test_wrong_shape_option_is_refused(shape):
    with pytest.raises(normfold.InputError):
        normfold.check(PAIR, PAIR, shape=shape)


@pytest.mark.parametrize(
    "text",
    [
        "g (seq(float[N]) x) => (seq(float[N]) y)"
        "{ z = ConcatFromSequence<axis = 0>(x) y = SequenceInsert(x, z) }",
        "g (optional(float[5]) x) => (float[5] y, optional(float[5]) z)"
        "{ y = OptionalGetElement(x) z = Optional<type = float[5]>() }",
        "g (string[N] x) => (string[N] y) { y = Identity(x) }",
        "g (bfloat16[N, 4] x) => (bfloat16[N, 4] y) { y = Mul(x, x) }",
        "g (float[N, 4] x) => (float[N, 4] y) { y = Log(x) }",
        "g (float[1, 1, H, W] x) => (float[1, 1024, ?, ?] y)"
        "{ y = SpaceToDepth<blocksize = 32>(x) }",
        "g (uint8[N, H, W, 3] x) => (float[N, H, W, 3] y) { y = Cast<to = 1>(x) }",
    ],
    ids=["sequence", "optional", "string", "bfloat16", "positive", "multiple of 32", "pixels"],
)
def test_unusual_inputs_get_a_verdict(text):
    report = normfold.check(parse(text), parse(text))
    assert report, report.explanation


def test_lengths_fit_a_sequence_whose_time_axis_comes_first():
    model = case_of(
        lambda g: g.LSTM(
            g.input("T", "N", 3),
            g.weight(1, 8, 3),
            g.weight(1, 8, 2),
            "",
            g.input("N", name="n", values=[np.int32([1, 1]), np.int32([1, 1, 1])]),
            hidden_size=2,
        )
    ).model
    assert normfold.check(model, model)


def test_size_that_a_constant_implies_is_used():
    model = parse("""g (float[N, D] x) => (float[N, D] y) <float[5] w = {1, 2, 3, 4, 5}>
        { z = Tanh(x) y = Mul(z, w) }""")
    assert {feeds["x"].shape[1] for feeds in made_up(model)} == {5}


def as_npz(folder):
    np.savez(folder / "batch.NPZ.npz", a=np.asfortranarray(A), b=B.astype(">i8"))
    return folder / "batch.NPZ.npz"


def as_folder(folder):
    as_npz(folder)
    (folder / "._batch.npz").write_text("left by macOS")
    return folder


def as_test_data(folder):
    (folder / "test_data_set_0").mkdir()
    for index, array in enumerate((A, B)):
        onnx.save_tensor(
            numpy_helper.from_array(array), folder / "test_data_set_0" / f"input_{index}.pb"
        )
    return folder


def as_npy(folder):
    np.save(folder / "a.npy", A)
    np.save(folder / "b.npy", B)
    return [f"{name}:{folder / name}.npy" for name in "ab"]


@pytest.mark.parametrize("save", [as_npz, as_folder, as_test_data, as_npy])
def test_every_form_of_data_gives_the_same_arrays(save, tmp_path):
    (feeds,) = files.batches(save(tmp_path), PAIR)
    np.testing.assert_equal(feeds, {"a": A, "b": B})
    assert normfold.check(PAIR, PAIR, inputs=feeds)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": A}, "lacks the input 'b'"),
        ({"a": A, "label": B}, "lacks the input 'b', and has 'a', 'label'"),
        ({"a": A[:, :1], "b": B}, r"'a' in .* shape \[2, 1\]"),
        ({"a": A, "b": B + 0.5}, "'b' in .* is float"),
        ({"a": np.array([print], object), "b": B}, "pickled"),
    ],
)
def test_wrong_data_is_named(arrays, cause, tmp_path):
    np.savez(tmp_path / "batch.npz", **arrays)
    with pytest.raises(normfold.InputError, match=cause):
        normfold.check(PAIR, PAIR, inputs=tmp_path / "batch.npz")


def test_missing_empty_or_damaged_data_is_refused(tmp_path):
    for path, cause in ((tmp_path, "no batch"), (tmp_path / "absent.npz", "cannot read")):
        with pytest.raises(normfold.InputError, match=cause):
            normfold.check(PAIR, PAIR, inputs=path)
    path = as_npz(tmp_path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(normfold.InputError, match="damaged"):
        normfold.check(PAIR, PAIR, inputs=path)


def random_interface(rng):
    """Inputs of any type and rank, each either a table's index or passed through."""
    types = ["float", "double", "float16", "bfloat16", "bool", "string", "complex64"]
    types += [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 32, 64)]
    inputs, outputs, nodes = [], [], []
    for index in range(rng.randint(1, 3)):
        dims = rng.choices(["0", "1", "5", "N", "T", "?"], k=rng.choice((0, 0, 1, 2, 3, 4, 5)))
        element, shape = rng.choice(types), f"[{', '.join(dims)}]" if dims else ""
        kind = rng.choice(("{}", "{}", "{}", "seq({})", "optional({})")).format(element + shape)
        is_index = kind.startswith(("int32", "int64")) and rng.random() < 0.5
        inputs.append(f"{kind} x{index}")
        outputs.append(f"float[] y{index}" if is_index else f"{kind} y{index}")
        nodes.append(f"y{index} = {'Gather(table, ' if is_index else 'Identity('}x{index})")
    signature = f"g ({', '.join(inputs)}) => ({', '.join(outputs)})"
    return parse(f"{signature} <float[3] table = {{1, 2, 3}}> {{ {' '.join(nodes)} }}", 21, 10)


def test_inputs_of_every_type_and_rank_are_made_or_refused_with_a_reason():
    settings, made = Settings.of({}), 0
    with Runtime(settings) as runtime:
        for seed in range(200):
            snapshot = load(random_interface(random.Random(seed)))
            with suppress(RunError):
                made += bool(gathered(snapshot, runtime).usual)
    assert made > 100


ATTENTION = parse("""g (float[N, 4, H, W] x) => (float[N, 4, ?] y) <int64[3] flat = {0, 4, -1}> {
    k = Reshape(x, flat) q = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, k) p = Softmax(s)
    y = MatMul(k, p) }""")


def test_made_up_sizes_stay_within_the_budget():
    largest = max(n * (h * w) ** 2 * 4 for n, _, h, w in (f["x"].shape for f in made_up(ATTENTION)))
    assert 1e6 < largest < generate.ACTIVATION_BUDGET


def test_model_that_is_too_large_at_any_size_gets_the_smallest(monkeypatch):
    monkeypatch.setattr(generate, "ACTIVATION_BUDGET", 1)
    model = parse("""g (float[N, 1, H, W] x) => (float[N, 1024, ?, ?] y)
        { t = Tanh(x) y = SpaceToDepth<blocksize = 32>(t) }""")
    assert {feeds["x"].shape for feeds in made_up(model)} == {(1, 1, 32, 32)}


def test_running_out_of_memory_names_the_flag():
    report = normfold.check(ATTENTION, ATTENTION, shape={"x": (1, 4, 4000, 4000)})
    assert report.verdict == "inconclusive" and "out of memory" in report.explanation
    assert "--shape" in report.explanation
