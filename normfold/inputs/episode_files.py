"""Recorded steps: a sequence of tensors that are named START/STEP/SIDE/NAME.

An input is stored only where it is not that of the step before.
"""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from normfold.errors import InputError
from normfold.inputs.episodes import Episode
from normfold.inputs.generate import Sample
from normfold.io import protos
from normfold.options import Feeds

NAME = "steps.pb"


def encoded(episodes: Sequence[Episode]) -> bytes:
    stored: Feeds = {}
    for start, episode in enumerate(episodes):
        for step, sample in enumerate(episode):
            before = episode[step - 1].feeds if step else {}
            changed = {
                n: v for n, v in sample.feeds.items() if not np.array_equal(v, before.get(n, ()))
            }
            for side, values in (("input", changed), ("output", sample.outputs)):
                stored |= {f"{start}/{step}/{side}/{n}": value for n, value in values.items()}
    if not all(isinstance(value, np.ndarray) for value in stored.values()):
        raise InputError("steps can be recorded only of tensors; record without --steps")
    if sum(value.nbytes for value in stored.values()) > onnx.checker.MAXIMUM_PROTOBUF * 0.99:
        raise InputError("the steps take more than 2 GB; give fewer --steps or --prompts")
    tensors = (numpy_helper.from_array(value, name) for name, value in stored.items())
    sequence = onnx.SequenceProto(elem_type=onnx.SequenceProto.TENSOR, tensor_values=tensors)
    return bytes(sequence.SerializeToString())


def read(path: Path, state: Container[str]) -> list[Episode]:
    """Only the first step has the inputs that are a `state`."""
    episodes: dict[str, dict[str, Sample]] = {}
    try:
        for tensor in onnx.SequenceProto.FromString(path.read_bytes()).tensor_values:
            start, step, side, name = tensor.name.split("/", 3)
            steps = episodes.setdefault(start, {})
            if step not in steps:
                before = next(reversed(steps.values())).feeds if steps else {}
                steps[step] = Sample({n: v for n, v in before.items() if n not in state}, {})
            if protos.is_external(tensor):
                raise ValueError("its data is in another file")
            values = steps[step].feeds if side == "input" else steps[step].outputs
            values[name] = numpy_helper.to_array(tensor)
        given = {(*own.outputs,) for steps in episodes.values() for own in steps.values()}
        if len(given) != 1 or () in given:
            raise ValueError("it lacks outputs")
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"cannot read {path}: {error}; restore it, or record again") from None
    return [list(steps.values()) for steps in episodes.values()]
