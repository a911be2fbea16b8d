"""A folder of inputs with their outputs: ONNX's test data, and a small file of limits beside it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from normfold.errors import InputError
from normfold.graph.dataflow import declared_like
from normfold.inputs import data_sets, episode_files, manifest
from normfold.inputs.declared import required_inputs
from normfold.inputs.episodes import Episode
from normfold.inputs.manifest import About
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.runners.recorded import Extra


@dataclass
class Recording:
    """Inputs, each with its outputs."""

    sets: list[tuple[Feeds, Feeds]]
    about: About
    extras: dict[int, Extra] = field(default_factory=dict)  # By their place in `sets`.
    episodes: list[Episode] = field(default_factory=list)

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
    paths, recording, own = data_sets.sets_in(folder), Recording([], About()), set[str]()
    extras: dict[str, Extra] = {}
    if (folder / manifest.NAME).exists():
        found = manifest.read(folder / manifest.NAME)
        recording.about, own, extras = found.about, set(found.sets), found.extras
    if missing := own - {path.name for path in paths}:
        raise InputError(f"{folder} lacks its {min(missing)}; restore that, or record again")
    if not paths:
        raise InputError(
            f"{folder} holds no test_data_set_N folders; give an .onnx file, or a folder "
            "from `normfold record` or a model zoo"
        )
    for path in sorted(paths, key=lambda path: path.name not in own):
        is_own = path.name in own
        # A set that the user added goes by the recorded names.
        model = recording.interface(like).proto if own and not is_own else like
        feeds = data_sets.read(path, "input", required_inputs(model), keep_names=is_own)
        results = data_sets.read(path, "output", model.graph.output, keep_names=is_own)
        first = recording.sets[0] if recording.sets else (feeds, recording.about.limits or results)
        if not results or (feeds.keys(), results.keys()) != (first[0].keys(), first[1].keys()):
            raise InputError(
                f"{path} lacks some input_N.pb or output_N.pb; restore them, or give "
                "inputs without outputs as --inputs"
            )
        if path.name in extras:
            recording.extras[len(recording.sets)] = extras[path.name]
        recording.sets.append((feeds, results))
        if is_own and (path / episode_files.NAME).exists():
            state = recording.about.steps.state.values()
            recording.episodes += episode_files.read(path / episode_files.NAME, state)
    if recording.about.steps.limits and not recording.episodes:
        raise InputError(f"{folder} lacks its {episode_files.NAME}; restore that, or record again")
    return recording
