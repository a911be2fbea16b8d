"""A folder of inputs with their outputs: ONNX's test data, and a small file of limits beside it."""

import json
import math
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from normfold.errors import InputError
from normfold.graph.dataflow import declared_like
from normfold.inputs import data_sets
from normfold.inputs.declared import required_inputs
from normfold.io import staging
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.runners.recorded import Limits

MANIFEST = "normfold.json"
FORMAT_VERSION = 1  # Of that file. Every later release must read all earlier versions.
_OWN_FILE = re.compile(r"(input|output)_\d+\.pb")


@dataclass
class Recording:
    """A model zoo's folder has only `sets`."""

    sets: list[tuple[Feeds, Feeds]]
    limits: dict[str, Limits] = field(default_factory=dict)
    seed: int | None = None
    provider: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    model: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each of its files.

    def interface(self, like: onnx.ModelProto) -> StoredModel:
        """A model without nodes, with the names and types of the stored tensors."""
        model = onnx.helper.make_model(
            onnx.GraphProto(name="recorded"), opset_imports=like.opset_import
        )
        known = {info.name: info for info in (*like.graph.input, *like.graph.output)}
        for infos, values in zip((model.graph.input, model.graph.output), self.sets[0]):
            for name, value in values.items():
                is_tensor = isinstance(value, np.ndarray)
                infos.append(
                    declared_like(name, value)
                    if is_tensor
                    else known.get(name, onnx.ValueInfoProto(name=name))
                )
                for dim in infos[-1].type.tensor_type.shape.dim:
                    dim.Clear()
        return StoredModel(model)


def read(folder: Path, like: onnx.ModelProto) -> Recording:
    """Tensors without usable names are those of the model `like`, in its order."""
    paths, recording = data_sets.sets_in(folder), Recording([])
    is_own = (folder / MANIFEST).exists()
    if is_own and (count := _read_manifest(folder / MANIFEST, recording)) != len(paths):
        raise InputError(f"{folder} has {len(paths)} of its {count} data sets; record it again")
    if not paths:
        raise InputError(
            f"{folder} holds no test_data_set_N folders; give an .onnx file, or a folder "
            "from `normfold record` or a model zoo"
        )
    for path in paths:
        feeds = data_sets.read(path, "input", required_inputs(like), keep_names=is_own)
        outputs = data_sets.read(path, "output", like.graph.output, keep_names=is_own)
        first = recording.sets[0] if recording.sets else (feeds, recording.limits or outputs)
        if not outputs or (feeds.keys(), outputs.keys()) != (first[0].keys(), first[1].keys()):
            raise InputError(
                f"{path} lacks some input_N.pb or output_N.pb; restore them, or give "
                "inputs without outputs as --inputs"
            )
        recording.sets.append((feeds, outputs))
    return recording


def _read_manifest(path: Path, recording: Recording) -> int:
    """Returns the number of data sets."""
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {version!r}, and this release reads {FORMAT_VERSION}"
            )
        for name, item in fields["outputs"].items():
            recording.limits[name] = Limits(float(item["limit"]), float(item["limit_as_shipped"]))
            if not all(0 <= limit < math.inf for limit in recording.limits[name]):
                raise ValueError(f"the limits of '{name}' must be finite and not negative")
        recording.seed, recording.provider = abs(int(fields["seed"])), str(fields["provider"])
        recording.versions = {str(k): str(v) for k, v in fields["versions"].items()}
        recording.model = {str(k): str(v) for k, v in fields["model_sha256"].items()}
        return int(fields["sets"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {path}: {cause}; record it again") from None


def require_writable(folder: Path) -> None:
    """Only an earlier recording is ever replaced."""
    if not folder.exists():
        staging.require_writable(folder)
        return
    if not folder.is_dir():
        raise InputError(f"cannot record into {folder}: it is a file; name a folder")
    old = [path for path in folder.iterdir() if path.name.startswith(data_sets.PREFIX)]
    are_own = all(
        path.is_dir() and all(_OWN_FILE.fullmatch(p.name) for p in path.iterdir()) for path in old
    )
    if (folder / MANIFEST).exists():
        _read_manifest(folder / MANIFEST, Recording([]))
    elif old:
        are_own = False
    if not are_own:
        raise InputError(
            f"{folder} holds test data that normfold did not record; name another folder"
        )
    staging.require_writable(folder / MANIFEST)


def write(folder: Path, recording: Recording, model: onnx.ModelProto) -> None:
    """Everything is written aside first, so a full disk leaves the earlier recording whole."""
    with staging.staging(folder):
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".normfold-", dir=folder) as aside:
            new = [Path(aside, f"{data_sets.PREFIX}{n}") for n in range(len(recording.sets))]
            for path, (feeds, outputs) in zip(new, recording.sets):
                path.mkdir()
                _write_side(path, "input", [i for i in model.graph.input if i.name in feeds], feeds)
                _write_side(path, "output", list(model.graph.output), outputs)
            manifest = json.dumps(_manifest(recording), indent=1, allow_nan=False) + "\n"
            Path(aside, MANIFEST).write_text(manifest, "utf-8")
            for path in list(folder.glob(f"{data_sets.PREFIX}*")):
                path.rename(Path(aside, f"old_{path.name}"))
            for path in (Path(aside, MANIFEST), *new):
                path.replace(folder / path.name)


def _write_side(folder: Path, side: str, infos: list[onnx.ValueInfoProto], values: Feeds) -> None:
    for index, info in enumerate(infos):
        (folder / f"{side}_{index}.pb").write_bytes(data_sets.encoded(info, values[info.name]))


def _manifest(recording: Recording) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "sets": len(recording.sets),
        "seed": recording.seed,
        "provider": recording.provider,
        "versions": recording.versions,
        "model_sha256": recording.model,
        "outputs": {
            name: {"limit": limits.plain, "limit_as_shipped": limits.shipped}
            for name, limits in recording.limits.items()
        },
    }
