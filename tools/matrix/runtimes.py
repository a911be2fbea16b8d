"""The runtimes of the matrix, and how each is installed and run."""

import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Timer
from typing import NamedTuple

import numpy as np
import onnx

from normfold.errors import InputError, RunError
from normfold.io import protos
from normfold.io.load import load
from normfold.io.tensors import Array
from normfold.options import Feeds, Settings
from normfold.runners.runtime import Runtime
from normfold.targets.onnxruntime import BEFORE_TARGETS, ONNXRUNTIME

_SCRIPT = Path(__file__).with_name("converters.py")
_PATIENCE = 60  # Seconds for one model.


class Ran(NamedTuple):
    """`outputs` is empty where the model was only loaded."""

    outputs: Sequence[Array] = ()
    on_cpu: Sequence[str] = ()
    problem: str = ""


Run = Callable[[onnx.ModelProto, Feeds], Ran]


@dataclass(frozen=True)
class Place:
    """One runtime. Without `packages` it is in this Python, by the extra `runtimes`."""

    target: str  # Empty for a release that is too old to be one.
    converter: str = ""  # Its function in converters.py. Without one, normfold runs the `provider`.
    provider: str = "cpu"
    options: Mapping[str, str] = field(default_factory=dict)
    packages: Sequence[str] = ()  # For an environment of its own; each entry is one call of pip.
    fixes_sizes: bool = False
    only_loads: bool = False


_RKNN = (
    "numpy==1.26.4 onnx==1.18.0 protobuf==4.25.4 onnxruntime==1.20.1 scipy<1.14 torch==2.13.0 "
    "opencv-python-headless<4.11 psutil ruamel.yaml tqdm fast-histogram setuptools<80",
    "--no-deps rknn-toolkit2==2.5.0",
)
_HEXAGON = {
    "backend_type": "htp",
    "soc_model": "57",
    "htp_arch": "75",
    "enable_htp_fp16_precision": "1",
}
PLACES = {
    "tensorrt": Place("tensorrt:10.15", "tensorrt"),
    "mnn": Place("mnn", "mnn"),
    "ncnn": Place("ncnn", "ncnn", fixes_sizes=True),
    "rknn": Place("rknn", "rknn", packages=_RKNN, fixes_sizes=True),
    "qnn": Place("qnn", provider="qnn", options=_HEXAGON, fixes_sizes=True),
    # On a software adapter a run takes many seconds.
    "webgpu": Place("webgpu", provider="webgpu", only_loads=True),
    "opencv": Place("opencv", "opencv"),
    "tract": Place("tract", "tract", fixes_sizes=True),
    "openvino": Place("openvino", provider="openvino", options={"INFERENCE_PRECISION_HINT": "f32"}),
    **{
        f"onnxruntime:{version}": Place(
            "" if version in BEFORE_TARGETS else f"onnxruntime:{version}",
            packages=[f"onnxruntime=={version}.* numpy<2"],
        )
        for version in (*BEFORE_TARGETS, *ONNXRUNTIME.releases)
    },
}


def python_of(name: str, folder: Path) -> Path:
    if not (packages := PLACES[name].packages):
        return Path(sys.executable)
    home = folder / name.replace(":", "-")
    python, done = home / "bin" / "python", home / "installed"
    if not done.exists():
        venv.create(home, with_pip=True, symlinks=True)
        for arguments in packages:
            subprocess.run([python, "-m", "pip", "install", "-q", *arguments.split()], check=True)
        done.touch()
    return python


@contextmanager
def opened(name: str, folder: Path) -> Iterator[Run]:
    place, python = PLACES[name], python_of(name, folder)
    with (_converter if place.converter else _provider)(place, python) as run:
        yield lambda model, feeds: run(_fixed(model, feeds) if place.fixes_sizes else model, feeds)


def _fixed(model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    """As users must for a runtime that takes no open sizes."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, np.shape(feeds.get(info.name))):
            dim.dim_value = size
    bodies = (body for node in protos.all_nodes(model) for body in protos.subgraphs(node))
    for graph in (model.graph, *bodies):
        graph.ClearField("value_info")
    return model


@contextmanager
def _provider(place: Place, python: Path) -> Iterator[Run]:
    options = {"provider": place.provider, "provider_option": place.options, "python": python}

    def run(model: onnx.ModelProto, feeds: Feeds) -> Ran:
        try:
            with runtime.session(
                load(model), place.provider, optimized=True, timed=True
            ) as session:
                outputs = {} if place.only_loads else session.run(feeds)
                return Ran(list(outputs.values()), session.placement().on_cpu)
        except (InputError, RunError) as error:
            return Ran(problem=str(error))

    with Runtime(Settings.of(options)) as runtime:
        if missing := runtime.missing_provider():
            raise SystemExit(missing)
        yield run


@contextmanager
def _converter(place: Place, python: Path) -> Iterator[Run]:
    """In a process that starts anew when it has crashed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes: list[subprocess.Popen] = []

    def run(model: onnx.ModelProto, feeds: Feeds) -> Ran:
        if not processes:
            processes.append(
                subprocess.Popen([python, _SCRIPT, place.converter], text=True, **pipes)
            )
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, f"{folder}/model.onnx")
            np.savez(f"{folder}/inputs.npz", **feeds)
            (timer := Timer(_PATIENCE, processes[0].kill)).start()
            print(folder, file=processes[0].stdin, flush=True)
            reply = processes[0].stdout.readline()
            timer.cancel()
            if reply == "\n":
                return Ran(list(np.load(f"{folder}/outputs.npz").values()))
        if not reply:
            processes.pop().communicate()
        return Ran(problem=reply.strip() or "it crashed")

    try:
        yield run
    finally:
        for process in processes:
            process.communicate()
