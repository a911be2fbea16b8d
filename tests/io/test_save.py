import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import pytest

import normfold
from normfold.io import save
from normfold.io.staging import staging
from tests.cases import REGISTRY, judge
from tests.helpers import DEMO, ROOT, case_of, command, graph, op_types, run

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("inside", [False, True])
def test_output_stands_alone_and_the_input_is_untouched(
    inside, external, wide, tmp_path, cli, monkeypatch
):
    before = contents(external.parent)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(external.parent if inside else tmp_path / "out")
    assert cli("optimize", os.path.relpath(external), tmp_path / "out" / "model.onnx")[0] == 0
    assert contents(external.parent) == before
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(external.parent)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(contents(moved)) == ["model.onnx", "model.onnx.data"]
    onnx.checker.check_model(moved / "model.onnx", full_check=True)
    assert judge.parity_errors(wide, onnx.load(moved / "model.onnx")) == []


def test_same_input_gives_same_bytes_also_over_an_earlier_output(external, tmp_path, cli):
    runs = []
    for source in (external, external, tmp_path / "out.onnx"):
        assert cli("optimize", source, tmp_path / "out.onnx", "--no-check")[0] == 0
        runs.append(contents(tmp_path))
    assert runs[0] == runs[1] == runs[2]


def test_bytes_do_not_depend_on_the_process(tmp_path):
    for seed in "12":
        command(
            "optimize",
            DEMO,
            tmp_path / seed,
            "--no-check",
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_external_data_on_request_or_past_the_protobuf_limit(tmp_path, monkeypatch, cli):
    assert cli("optimize", DEMO, tmp_path / "asked.onnx", "--no-check", "--external-data")[0] == 0
    monkeypatch.setattr(save, "_PROTOBUF_LIMIT", 50_000)
    assert cli("optimize", DEMO, tmp_path / "large.onnx", "--no-check")[0] == 0
    assert {"asked.onnx.data", "large.onnx.data"} < set(contents(tmp_path))


def test_data_file_of_the_input_or_of_a_stranger_is_never_overwritten(wide, tmp_path, cli):
    onnx.save(wide.copy(), tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data")
    shutil.copy(tmp_path / "a.onnx", tmp_path / "b.onnx")
    (tmp_path / "c.onnx.data").write_text("someone else's")
    before = contents(tmp_path)
    for name, status in (("b.onnx", 0), ("c.onnx", 0), ("b.onnx.data", 2)):
        assert (
            cli("optimize", tmp_path / "a.onnx", "-o", tmp_path / name, "--no-check")[0] == status
        )
    del before["b.onnx"]
    assert before.items() <= contents(tmp_path).items()
    assert judge.parity_errors(wide, onnx.load(tmp_path / "b.onnx")) == []


@pytest.mark.parametrize("output", ["missing/out.onnx", "."])
def test_unwritable_output_is_found_before_the_work(output, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("normfold.commands.optimize.rewrite", None)
    status, message = cli("optimize", DEMO, tmp_path / output)
    assert status == 2 and "cannot write" in message


def test_result_survives_being_saved_over_its_input(external, wide):
    result = normfold.optimize(external, check=False)
    result.save(external)
    assert "BatchNormalization" not in op_types(result.model)
    assert judge.parity_errors(wide, result.model) == []


def test_input_that_changes_before_saving_is_noticed(external, tmp_path):
    result = normfold.optimize(external, check=False)
    external.with_name("weights.bin").write_bytes(bytes(50_000))
    with pytest.raises(normfold.InputError, match="has changed"):
        result.save(tmp_path / "out.onnx")


def interrupted(monkeypatch, step, action):
    """Has the step-th call that changes a file's fate end in `action`."""
    calls = []

    def hooked(real, *arguments):
        calls.append(real)
        if len(calls) == step:
            action()
        return real(*arguments)

    for name in ("fsync", "replace"):
        monkeypatch.setattr(os, name, partial(hooked, getattr(os, name)))


@pytest.fixture
def earlier(external, tmp_path):
    """A folder with a model whose data file has the very name that a new output wants."""
    path = tmp_path / "out" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load(external),
        path,
        save_as_external_data=True,
        location="model.onnx.data",
        size_threshold=64,
    )
    return path


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("step", range(1, 8))
def test_interrupt_or_full_disk_leaves_a_whole_model_and_no_litter(
    step, error, earlier, wide, cli, monkeypatch
):
    def fail():
        raise error

    interrupted(monkeypatch, step, fail)
    assert cli("optimize", earlier, earlier, "--no-check")[0] in (2, 130)
    assert judge.parity_errors(wide, onnx.load(earlier)) == []
    assert len(contents(earlier.parent)) == 2


KILLED = """
import os, signal, sys, pytest
from normfold.cli.main import main
from tests.io.test_save import interrupted
interrupted(pytest.MonkeyPatch(), int(sys.argv[1]), lambda: os.kill(os.getpid(), signal.SIGKILL))
main(["optimize", sys.argv[2], sys.argv[3], "--no-check"])
"""


def kill(step, source, output):
    line = [sys.executable, "-c", KILLED, str(step), source, output]
    assert subprocess.run(line, cwd=ROOT).returncode == -signal.SIGKILL


@posix
@pytest.mark.parametrize("step", [1, 5, 6, 7])
def test_kill_during_the_write_leaves_a_whole_model_and_the_next_run_no_litter(
    step, earlier, wide, cli
):
    kill(step, earlier, earlier)
    assert cli("optimize", DEMO, earlier.with_name("other.onnx"), "--no-check")[0] == 0
    assert judge.parity_errors(wide, onnx.load(earlier)) == []
    assert cli("optimize", earlier, earlier, "--no-check")[0] == 0
    assert sorted(contents(earlier.parent)) == ["model.onnx", "model.onnx.data", "other.onnx"]


@posix
@pytest.mark.parametrize("is_taken", [False, True])
def test_data_file_of_a_killed_run_goes_unless_someone_took_its_name(
    is_taken, external, tmp_path, cli
):
    kill(4, external, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").exists() and not (tmp_path / "out.onnx").exists()
    if is_taken:
        (tmp_path / "out.onnx.data").write_text("mine")
    assert cli("optimize", DEMO, tmp_path / "out.onnx", "--no-check")[0] == 0
    assert contents(tmp_path).keys() - {"out.onnx"} == ({"out.onnx.data"} if is_taken else set())


def test_temporary_file_of_a_living_run_stays(tmp_path, cli):
    (tmp_path / ".normfold-0123456789ab.tmp").write_text("of a run that is dead")
    (tmp_path / ".normfold-settings").write_text("the user's")
    with staging(tmp_path / "slow.onnx") as stage, stage.writing() as (_, written):
        assert cli("optimize", DEMO, tmp_path / "out.onnx", "--no-check")[0] == 0
        assert written.exists()
    assert sorted(contents(tmp_path)) == [".normfold-settings", "out.onnx"]


def test_data_file_goes_with_the_result_that_it_belonged_to(tmp_path, cli):
    for flags in (["--external-data"], []):
        assert cli("optimize", DEMO, tmp_path / "out.onnx", "--no-check", *flags)[0] == 0
    assert list(contents(tmp_path)) == ["out.onnx"]


@posix
def test_many_data_files_need_few_descriptors(tmp_path):
    import resource

    def build(g):
        y = g.input("N", 32)
        for _ in range(120):
            y = g.Tanh(g.bn(g.MatMul(y, g.weight(32, 32) / 8), 32))
        return y

    onnx.save(
        case_of(build).model,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=64,
    )
    done = command(
        "optimize",
        tmp_path / "m.onnx",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)),
    )
    assert done.returncode == 0 and "The models agree" in done.stdout, done.stderr


def dense(path, seed, width=48):
    def build(g):
        return g.bn(g.Gemm(g.input("N", width), g.weight(width, width)), width, out="y")

    onnx.save(case_of(build, f"seed {seed}").model, path)
    return path


def derived(path, width=48, **options):
    source = dense(path.with_name("source.onnx"), 1, width)
    normfold.optimize(source, check=False).save(path, **options)
    return path


def saved_again(path):
    onnx.save(onnx.load(path), path)


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda path: dense(path, 1), 2),
        (lambda path: path.write_text("notes"), 2),
        (lambda path: derived(path, width=8), 2),
        (lambda path: saved_again(derived(path)), 2),
        (derived, 0),
        (lambda path: derived(path, external_data=True), 0),
        (lambda path: path.touch(), 0),
    ],
    ids=["model", "no model", "other interface", "other tool", "result", "data file", "empty"],
)
def test_output_by_position_replaces_only_an_earlier_result(make, status, tmp_path, cli):
    source, output = dense(tmp_path / "a.onnx", 0), tmp_path / "b.onnx"
    make(output)
    before = output.read_bytes()
    assert cli("optimize", source, output, "--no-check")[0] == status
    assert (output.read_bytes() == before) == (status == 2)
    assert cli("optimize", source, "-o", output, "--no-check")[0] == 0
    assert op_types(onnx.load(output)) == ["Gemm"]


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("read", [str, onnx.load], ids=["file", "memory"])
def test_output_by_position_spares_a_model_optimized_in_place(read, external_data, tmp_path, cli):
    source, only_copy = dense(tmp_path / "a.onnx", 0), dense(tmp_path / "b.onnx", 1)
    runs = []
    for _ in range(2):
        normfold.optimize(read(only_copy), check=False).save(only_copy, external_data=external_data)
        runs.append(contents(tmp_path))
        status, message = cli("optimize", source, only_copy, "--no-check")
        assert status == 2 and "-o" in message and contents(tmp_path) == runs[-1]
    assert read is onnx.load or runs[0] == runs[1]


def test_result_is_replaced_after_retraining_and_does_not_depend_on_names(tmp_path, cli):
    output, other = tmp_path / "out.onnx", tmp_path / "other.onnx"
    for seed in (0, 1):
        assert cli("optimize", dense(tmp_path / "a.onnx", seed), output, "--no-check")[0] == 0
    assert cli("optimize", dense(tmp_path / "b.onnx", 1), other, "--no-check")[0] == 0
    assert output.read_bytes() == other.read_bytes()


def test_result_without_its_training_outputs_is_replaced_by_the_next(tmp_path, cli):
    onnx.save(REGISTRY["train_bn_statistics_outputs"]().model, tmp_path / "a.onnx")
    for _ in range(2):
        assert cli("optimize", tmp_path / "a.onnx", tmp_path / "b.onnx", "--no-check")[0] == 0


def test_saved_model_reads_back_as_the_result(tmp_path):
    result = normfold.optimize(DEMO, check=False)
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == result.model


@pytest.mark.parametrize("name", ["backup.onnx", "model.onnx.bak"])
def test_data_file_that_a_neighbour_reads_is_kept(name, earlier, wide, cli):
    shutil.copy(earlier, earlier.with_name(name))
    before = contents(earlier.parent)
    del before["model.onnx"]
    for _ in range(2):
        assert cli("optimize", earlier, earlier, "--no-check")[0] == 0
    status, message = cli("optimize", DEMO, "-o", earlier.with_name("model.onnx.data"))
    assert status == 2 and name in message
    assert contents(earlier.parent).keys() - before.keys() == {"model.onnx", "model.onnx.1.data"}
    assert before.items() <= contents(earlier.parent).items()
    assert judge.parity_errors(wide, onnx.load(earlier)) == []


@posix
@pytest.mark.parametrize("inline", [False, True])
def test_new_files_are_as_private_as_the_weights_they_replace(inline, earlier, cli):
    data = earlier.with_name("model.onnx.data")
    earlier.chmod(0o644)
    data.chmod(0o600)
    assert cli("optimize", DEMO if inline else earlier, "-o", earlier, "--no-check")[0] == 0
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (earlier, data)]
    assert modes == [0o600, 0o600]


@posix
@pytest.mark.parametrize(
    ("model", "data", "umask", "wanted"),
    [
        (0o600, 0o600, 0o022, 0o600),
        (0o644, 0o600, 0o022, 0o600),
        (0o640, 0o644, 0o022, 0o640),
        (0o444, 0o444, 0o022, 0o644),
        (0o777, 0o777, 0o027, 0o640),
    ],
)
def test_result_is_as_private_as_its_source(model, data, umask, wanted, external, tmp_path):
    external.chmod(model)
    external.with_name("weights.bin").chmod(data)
    before = os.umask(umask)
    try:
        normfold.optimize(external, check=False).save(tmp_path / "out.onnx")
    finally:
        os.umask(before)
    modes = {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in contents(tmp_path)}
    assert modes == {"out.onnx": wanted, "out.onnx.data": wanted}


@posix
def test_private_source_makes_a_public_earlier_result_private(tmp_path, cli):
    source, output = dense(tmp_path / "a.onnx", 0), tmp_path / "out.onnx"
    output.touch()
    output.chmod(0o644)
    source.chmod(0o600)
    assert cli("optimize", source, output, "--no-check")[0] == 0
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def test_two_writers_leave_one_whole_model(tmp_path, monkeypatch):
    results = [normfold.optimize(dense(tmp_path / f"{i}.onnx", i), check=False) for i in (0, 1)]
    output, replace, both = tmp_path / "out.onnx", os.replace, threading.Barrier(2)

    def crosswise(source, destination):
        """Unless a lock prevents it, the first to rename its data is the last with its graph."""
        is_late = (destination == output) == (threading.current_thread().name.endswith("0"))
        if not is_late:
            replace(source, destination)
        with suppress(threading.BrokenBarrierError):
            both.wait(1)
        if is_late:
            replace(source, destination)

    monkeypatch.setattr(os, "replace", crosswise)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda result: result.save(output, external_data=True), results))
    x = np.ones((1, 48), np.float32)
    answers = [run(result.model, x=x)[0].tolist() for result in results]
    assert run(onnx.load(output), x=x)[0].tolist() in answers


def test_fields_are_written_in_the_order_that_openvino_expects(tmp_path):
    model = graph("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.doc_string = "Two opsets and no producer."
    normfold.optimize(model, check=False).save(tmp_path / "a.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == onnx.load(tmp_path / "a.onnx").SerializeToString()


def test_scratch_folder_of_a_killed_run_goes_with_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / ".normfold-0123456789ab-0.tmp").mkdir()
    (tmp_path / ".normfold-0123456789ab-0.tmp/weights").write_text("left")
    assert normfold.optimize(DEMO).report and not list(tmp_path.iterdir())
