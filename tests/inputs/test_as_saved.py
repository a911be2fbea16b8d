"""Inputs as people save them work, unless they are ambiguous."""

import base64
import io
import json

import numpy as np
import onnx
import pytest

import normfold
from normfold.inputs import files
from normfold.options import Settings
from tests.helpers import graph, noise, run

ONE = graph("(float[n,3,4] x) => (float[n,3,4] y) { y = Tanh(x) }")
FIXED = graph("(float[1,3,4] x) => (float[1,3,4] y) { y = Tanh(x) }")
TWO = graph("(float[n,4] x, int64[n] i) => (float[n,n] y) { y = Gather<axis=1>(x, i) }")
TWINS = graph("(float[n,4] a, float[n,4] b) => (float[n,4] y) { y = Sub(a, b) }")
X, IDS = noise(2, 3, 4), np.array([1, 0])


def read(model, path, notes=None):
    return list(files.batches(path, model, notes=notes))


@pytest.mark.parametrize(
    ("model", "saved", "expected"),
    [
        (ONE, {"x": X.astype(np.float64)}, {"x": X}),
        (ONE, {"arr_0": X}, {"x": X}),
        (ONE, {"images": X, "labels": IDS}, {"x": X}),
        (ONE, {"x": X, "names": np.array([print], object)}, {"x": X}),
        (ONE, {"x": X[0]}, {"x": X[:1]}),
        (FIXED, {"x": X[0]}, {"x": X[:1]}),
        (TWO, {"x": X[:, 0], "i": IDS.astype(np.int32)}, {"x": X[:, 0], "i": IDS}),
        (TWO, {"arr_0": IDS, "arr_1": X[:, 0]}, {"x": X[:, 0], "i": IDS}),
    ],
)
def test_plain_case_gives_the_clean_arrays(model, saved, expected, tmp_path):
    np.savez(tmp_path / "d.npz", **saved)
    (feeds,) = read(model, tmp_path / "d.npz")
    assert feeds.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(feeds[name], array, strict=True)


@pytest.mark.parametrize(
    ("model", "saved", "cause"),
    [
        (ONE, {"train": X, "test": X}, "lacks the input 'x'"),
        (TWINS, {"arr_0": X[0], "arr_1": X[1]}, "name the arrays 'a', 'b'"),
        (ONE, {"x": np.full((2, 3, 4), 255, np.uint8)}, "is uint8"),
        (ONE, {"x": np.full((2, 3, 4), 1e300)}, "is float64"),
    ],
)
def test_ambiguous_case_is_refused(model, saved, cause, tmp_path):
    np.savez(tmp_path / "d.npz", **saved)
    with pytest.raises(normfold.InputError, match=cause):
        read(model, tmp_path / "d.npz")


def test_unused_arrays_and_stored_outputs_are_named(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, labels=IDS)
    (tmp_path / "test_data_set_0").mkdir()
    for side in ("input", "output"):
        onnx.save_tensor(onnx.numpy_helper.from_array(X), tmp_path / f"test_data_set_0/{side}_0.pb")
    said = " ".join(normfold.check(ONE, ONE, inputs=tmp_path).notes)
    assert "'labels'" in said and "expected outputs" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_polygraphy_json(encoding, tmp_path):
    np.save(content := io.BytesIO(), X)
    item = {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}
    (tmp_path / "d.json").write_text(json.dumps([{"x": item}] * 2, indent=4), encoding)
    assert [(feeds["x"] == X).all() for feeds in read(ONE, tmp_path / "d.json")] == [True, True]


@pytest.mark.parametrize(
    "text", ["", "{}", '{"lst": []}', '[{"x": [1]}]', '[{"x": {"array": ""}}]']
)
def test_other_json_is_refused(text, tmp_path):
    (tmp_path / "d.json").write_text(text)
    with pytest.raises(normfold.InputError, match=r"(?i)polygraphy"):
        read(ONE, tmp_path / "d.json")


@pytest.mark.parametrize("text", ["x:0:1x3x4", "x:0:[1,3,4]", "x:0:1, 3, 4"])
def test_shape_as_other_tools_spell_it(text):
    assert Settings.of({"shape": text}).shapes == {"x:0": (1, 3, 4)}


def test_range_sets_the_values():
    absolute = graph("(float[n,3,4] x) => (float[n,3,4] y) { a = Abs(x) y = Tanh(a) }")
    assert normfold.check(ONE, absolute, range="x:0,2")
    assert normfold.check(ONE, absolute, range={"x": (-1, 2)}).verdict == "differ"


@pytest.mark.parametrize(
    "text", ["x", "x:1", "x:2,1", "x:0,nan", "z:0,1", "i:0.2,0.8", "x:0,1e300"]
)
def test_wrong_range_is_refused(text):
    with pytest.raises(normfold.InputError, match=r"range|no input"):
        normfold.check(TWO, TWO, range=text)


def npy_files(folder, *arrays):
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    return [str(folder / f"{index}.npy") for index in range(len(arrays))]


def test_each_npy_file_is_a_batch(tmp_path):
    arrays = [noise(2, 3, 4, seed=seed) for seed in range(3)]
    first, second, third = npy_files(tmp_path, *arrays)
    found = read(ONE, [first, f"x:{second}", third])
    np.testing.assert_array_equal([batch["x"] for batch in found], arrays)


def test_npy_files_of_several_inputs_pair_up_in_order(tmp_path):
    arrays = [noise(2, 4, seed=seed) for seed in range(4)]
    given = [f"{name}:{path}" for name, path in zip("aabb", npy_files(tmp_path, *arrays))]
    found = [[batch["a"], batch["b"]] for batch in read(TWINS, given)]
    np.testing.assert_array_equal(found, [arrays[0::2], arrays[1::2]])
    with pytest.raises(normfold.InputError, match="2 for 'a', 1 for 'b'"):
        read(TWINS, given[:3])


def test_folder_that_gives_nothing_is_refused_beside_one_that_does(tmp_path):
    (tmp_path / "night").mkdir()
    npy_files(tmp_path / "night", X)
    np.savez(tmp_path / "day.npz", x=X)
    with pytest.raises(normfold.InputError, match="night holds no batch"):
        read(ONE, [tmp_path / "day.npz", tmp_path / "night"])


def test_calibration_uses_every_file_and_names_what_it_does_not(tmp_path):
    text = "(float[n,4] x) => (float[n,4] y) { y = BatchNormalization(x, g, b, m, v) }"
    model = graph(text, g=np.ones(4), b=np.zeros(4), m=np.zeros(4), v=np.ones(4))
    day, night, dusk = (noise(32, 4, seed=seed) + 5 * seed for seed in range(3))
    (tmp_path / "more").mkdir()
    np.savez(tmp_path / "more/dusk.npz", x=dusk)
    npy_files(tmp_path / "more", day)
    given = [*npy_files(tmp_path, day, night), tmp_path / "more"]
    result = normfold.optimize(model, calibrate=given)
    (y,) = run(result.model, x=np.concatenate([day, night, dusk]))
    np.testing.assert_allclose(y.mean(0), 0, atol=1e-4)
    assert any(".npy files" in note for note in result.report.notes)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": ["x:1,3,4", "x:2,3,4"]},
        {"shape": ["n=1", "n=2"]},
        {"shape": ["x:1,3,4", "n=2"]},
        {"range": ["x:0,1", "x:0,255"]},
    ],
)
def test_second_value_for_one_name_is_refused(options):
    with pytest.raises(normfold.InputError, match="both"):
        normfold.check(ONE, ONE, **options)


def test_value_that_is_only_repeated_is_taken():
    assert normfold.check(ONE, ONE, shape=["x:2,3,4", "x:2x3x4", "n=2"], range=["x:0,1"] * 2)
