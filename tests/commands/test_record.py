"""Recorded outputs stand in for a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import normfold
from normfold.inputs import recording
from tests.helpers import decoder, graph, noise, run

RELEASED = Path(__file__).with_name("released")


def model(gain=1.0, output="y"):
    body = f"h = Mul(x, G) {output} = Tanh(h)"
    weight = np.linspace(-1, 1, 8) * gain
    return graph(f"(float[n,8] x) => (float[n,8] {output}) {{ {body} }}", G=weight)


def zoo(folder, feeds, outputs):
    (folder / "test_data_set_0").mkdir(parents=True)
    for side, arrays in (("input", feeds), ("output", outputs)):
        for index, array in enumerate(arrays):
            path = folder / "test_data_set_0" / f"{side}_{index}.pb"
            onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
    return folder


def test_recording_is_onnx_test_data_and_judges(tmp_path):
    normfold.record(model(), tmp_path / "golden")
    x, y = (
        onnx.numpy_helper.to_array(
            onnx.load_tensor(tmp_path / f"golden/test_data_set_1/{side}_0.pb")
        )
        for side in ("input", "output")
    )
    np.testing.assert_array_equal(run(model(), x=x)[0], y)
    assert normfold.check(tmp_path / "golden", model())
    assert normfold.check(tmp_path / "golden", model(1.00005)).verdict == "differ"


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
def test_recording_of_a_released_format_still_judges(folder):
    """These folders are never regenerated: a new format adds one."""
    assert normfold.check(folder, model())
    assert normfold.check(folder, model(1.01)).verdict == "differ"


def test_extra_sets_of_format_2_open_and_judge():
    extras = recording.read(RELEASED / "2", model()).extras
    assert [extra.kind for extra in extras.values()] == ["faint", "loud"]
    text = "(float[n,8] x) => (float[n,8] y) { c = Clip(x, low, high) h = Mul(c, G) y = Tanh(h) }"
    capped = graph(text, G=np.linspace(-1, 1, 8), low=-6.0, high=6.0)
    assert normfold.check(RELEASED / "1", capped)
    assert normfold.check(RELEASED / "2", capped).verdict == "differ"


def test_zoo_folder_without_names_or_limits(tmp_path):
    x = noise(3, 8)
    folder = zoo(tmp_path, [x], run(model(), x=x))
    assert normfold.check(folder, model()) and normfold.check(folder / "test_data_set_0", model())
    assert normfold.check(folder, model(1.001)).verdict == "differ"


def test_other_names_need_adapt(tmp_path):
    normfold.record(model(), tmp_path)
    report = normfold.check(tmp_path, model(output="z"))
    assert report.verdict == "differ" and "--adapt" in report.notes[-1]
    assert normfold.check(tmp_path, model(output="z"), adapt=True)


def test_integer_types_and_long_inputs_are_recorded(tmp_path):
    normfold.record(decoder(), tmp_path)
    assert normfold.check(tmp_path, decoder(ids="int32"), adapt=True)
    assert normfold.check(tmp_path, decoder(window=100)).verdict == "differ"


@pytest.mark.parametrize(
    "text",
    [
        "(float[n,4] x) => (seq(float[1,4]) y) { y = SplitToSequence(x) }",
        "(bfloat16[n,4] x) => (bfloat16[n,4] y) { y = Tanh(x) }",
        "(float[n,4] x) => (float[n,4] y) { r = RandomNormalLike(x) y = Add(x, r) }",
        "(string[n] x) => (string[n] y) { y = Identity(x) }",
    ],
)
def test_unusual_model_agrees_with_its_recording(text, tmp_path):
    normfold.record(graph(text), tmp_path, seed=3)
    report = normfold.check(tmp_path, graph(text))
    assert report, report.explanation


def test_lossy_needs_a_demand_without_layers(tmp_path):
    text = "(float[n,8] x) => (float[n,8] y) {{ {} }}"
    normfold.record(graph(text.format("y = Tanh(x)")), tmp_path)
    half = graph(text.format("a = Cast<to=10>(x) t = Tanh(a) y = Cast<to=1>(t)"))
    assert normfold.check(tmp_path, half, lossy=True).verdict == "inconclusive"
    assert normfold.check(tmp_path, half, min_snr=30)
    assert normfold.check(tmp_path, half, min_snr=90).verdict == "differ"


def test_no_demand_loosens_a_float32_candidate(tmp_path):
    normfold.record(model(), tmp_path)
    assert normfold.check(tmp_path, model(), min_snr=30)
    assert normfold.check(tmp_path, model(1.01), min_snr=30).verdict == "differ"


def test_only_an_earlier_recording_is_replaced(tmp_path):
    normfold.record(model(), tmp_path / "own")
    (tmp_path / "own/README").write_text("mine")
    normfold.record(model(2), tmp_path / "own", inputs={"x": noise(2, 8)})
    names = {path.name for path in (tmp_path / "own").iterdir()}
    assert names == {"README", "normfold.json", "test_data_set_0"}
    with pytest.raises(normfold.InputError, match="did not record"):
        normfold.record(model(), zoo(tmp_path / "zoo", [noise(1, 8)], [noise(1, 8)]))


def test_outputs_that_show_nothing_are_not_recorded(tmp_path, cli):
    onnx.save(model(0), tmp_path / "m.onnx")
    status, output = cli("record", tmp_path / "m.onnx", tmp_path / "golden")
    assert status == 3 and "constant" in output and not (tmp_path / "golden").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_limits_file_saved_by_an_editor(encoding, tmp_path):
    normfold.record(model(), tmp_path)
    path = tmp_path / "normfold.json"
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert normfold.check(tmp_path, model())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "test_data_set_1"), "lacks its test_data_set_1"),
        (lambda folder: (folder / "test_data_set_1/output_0.pb").unlink(), "lacks some"),
        (lambda folder: (folder / "normfold.json").write_text("{}"), "lacks 'format_version'"),
        (
            lambda folder: (folder / "normfold.json").write_text(json.dumps({"format_version": 9})),
            "format version is 9",
        ),
    ],
)
def test_damaged_recording_is_refused(damage, cause, tmp_path):
    normfold.record(model(), tmp_path)
    damage(tmp_path)
    with pytest.raises(normfold.InputError, match=cause):
        normfold.check(tmp_path, model())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_set(folder, x, y):
    folder.mkdir(exist_ok=True)
    for name, array in (("input_0.pb", x), ("output_0.pb", y)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / name)
    return contents(folder)


@pytest.mark.parametrize("name", ["customer_bug", "0", "1", "2"])
def test_set_that_the_user_added_or_changed_is_judged_and_stays(name, tmp_path):
    x = noise(2, 8)
    normfold.record(model(), tmp_path, inputs=[{"x": x + 1}, {"x": x + 2}])
    own = add_set(tmp_path / f"test_data_set_{name}", x, *run(model(), x=x))
    assert normfold.check(tmp_path, model())
    report = normfold.record(model(), tmp_path, inputs=[{"x": x + n} for n in range(3)])
    assert f"test_data_set_{name}" in report.notes[-1]
    assert own.items() <= contents(tmp_path).items() and len(list(tmp_path.iterdir())) == 5
    assert normfold.check(tmp_path, model())
    add_set(tmp_path / f"test_data_set_{name}", x, x)
    assert normfold.check(tmp_path, model()).verdict == "differ"


def test_released_recording_is_replaced_around_the_users_set(tmp_path):
    folder, x = shutil.copytree(RELEASED / "1", tmp_path / "golden"), noise(2, 8)
    own = add_set(folder / "test_data_set_1", x, *run(model(), x=x))
    normfold.record(model(), folder)
    assert own.items() <= contents(folder).items() and normfold.check(folder, model())


def test_notes_inside_a_set_stay(tmp_path):
    normfold.record(model(), tmp_path)
    (tmp_path / "test_data_set_1/notes.txt").write_text("mine")
    normfold.record(model(2), tmp_path, inputs={"x": noise(2, 8)})
    assert (tmp_path / "test_data_set_1/notes.txt").exists() and normfold.check(tmp_path, model(2))


def test_limits_that_the_user_set_are_not_replaced_but_another_layout_is(tmp_path):
    normfold.record(model(), tmp_path)
    path = tmp_path / "normfold.json"
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True))
    normfold.record(model(), tmp_path)
    fields["outputs"]["y"] = {"limit": 0.01, "limit_as_shipped": 0.01}
    path.write_text(json.dumps(fields))
    with pytest.raises(normfold.InputError, match="has changed"):
        normfold.record(model(), tmp_path)
    assert normfold.check(tmp_path, model(1.001))


def test_recording_is_not_replaced_while_it_gives_the_inputs(tmp_path):
    normfold.record(model(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(normfold.InputError, match="this command reads it"):
        normfold.record(model(2), tmp_path, inputs=tmp_path)
    assert contents(tmp_path) == before
