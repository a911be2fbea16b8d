"""Fit a torch module, or the right one of a checkpoint, to the model that was exported from it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from normfold.errors import InputError, RunError
from normfold.inputs.declared import required_inputs
from normfold.inputs.generate import Sample
from normfold.inputs.samples import gather, made_up
from normfold.inputs.sizes import Implied
from normfold.inputs.stepping import Span, Stepping
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.runners.torch import calling, export
from normfold.runners.torch.checkpoint import Checkpoint
from normfold.runners.torch.export import Export
from normfold.runners.torch.runner import TorchRunner
from normfold.verify.pair import matching

_SAME_HEAD = 0.5  # Unrelated outputs are about 0.7 apart, and those of a lossy copy far less.


class Fitting:
    """For one exported model. It is run only if that is needed to tell how a module fits it."""

    def __init__(self, candidate: ModelRunner, implied: Implied, judged: Sequence[str]) -> None:
        self._candidate, self._implied, self._judged = candidate, implied, judged
        self._stepping = Stepping.of(candidate.model, candidate.runtime.settings.state)
        self._samples: list[Sample] = []
        self.notes: list[str] = []

    def samples(self) -> list[Sample]:
        """The second is a decoder's first step. Raises `RunError`."""
        if not self._samples:
            try:
                self._samples = made_up(self._candidate, self._implied, 2).usual
            except RunError:
                self._samples = gather(self._candidate, self._implied, 1).usual
        return self._samples

    def runner(self, module: Any) -> TorchRunner:
        proto, stepping = self._candidate.model.proto, self._stepping
        inputs = [info.name for info in required_inputs(proto)]
        runner = TorchRunner(module, inputs, list(proto.graph.output), self._judged)
        config = getattr(module, "config", None)
        is_of_transformers = hasattr(module, "can_generate")
        is_second_half = getattr(config, "is_encoder_decoder", False) and stepping.context
        if is_of_transformers and stepping.tokens and (stepping.state.grows or is_second_half):
            if is_second_half and all(len(stepping.dims[name]) > 3 for name in stepping.context):
                raise InputError(
                    "it needs the encoder's states, and the model takes only their keys; "
                    "check a merged decoder instead"
                )
            runner.calling = decoder = calling.AsDecoder(_parameters(stepping))
            with suppress(RunError):  # The gate will say which of the two does not run.
                decoder.cache = self._cache(runner) if stepping.state.grows else []
        return runner

    def _cache(self, runner: TorchRunner) -> list[tuple[str, str]]:
        """Exporters list a cache in different orders, so it is told by its values."""
        sample, state = self.samples()[-1], self._stepping.state
        outputs = [output for output, name in state.links.items() if name in state.grows]
        own = runner.arrays(sample.feeds)[1:]
        if len(own) != len(outputs):
            raise InputError(
                f"the module's cache has {len(own)} tensors, and the model's {len(outputs)}; "
                "pass the module that was exported"
            )
        choices = product(enumerate(own), enumerate(outputs))
        apart = ((_distance(a, sample.outputs[name]), i, j) for (i, a), (j, name) in choices)
        found: dict[int, str] = {}
        for _, at, place in sorted(apart):
            if at not in found and outputs[place] not in found.values():
                found[at] = outputs[place]
        return [(found[at], state.links[found[at]]) for at in range(len(own))]

    def of_checkpoint(self, checkpoint: Checkpoint) -> TorchRunner:
        """With the head whose outputs are closest to the model's."""
        best, least, failure = None, math.inf, ""
        try:
            sample = self.samples()[0]
        except RunError as error:
            raise InputError(f"the model does not run: {error}; try --inputs or --shape") from None
        for module, missing in checkpoint.modules():
            try:
                with export.quiet():
                    runner = self.runner(module)
                    apart = self._apart(runner.outputs(sample.feeds), sample.outputs)
            except (RunError, InputError) as error:
                failure = failure or f"as {type(module).__name__}, {error}"
                continue
            if min(apart) < 1 and sum(apart) < least:
                best, least = (runner, missing), sum(apart)
            if max(apart) < _SAME_HEAD:
                break
        if best is None:
            failure = failure or "none has its outputs"
            raise InputError(f"no model of {checkpoint.folder} fits this one: {failure}")
        runner, missing = best
        self.notes.append(f"The checkpoint was run as {type(runner.module).__name__}, in float32.")
        if missing:
            self.notes.append(f"It lacks {', '.join(missing[:4])}, which got random values.")
        return runner

    def _apart(self, own: Feeds, outputs: Feeds) -> list[float]:
        names = [name for name in self._judged if name not in self._stepping.state.links]
        return [_distance(own.get(name), outputs[name]) for name in names or self._judged]

    def export(self, runner: TorchRunner) -> Export:
        """Raises `RunError` with the reason why there is none."""
        if self._stepping.state.switches:
            raise RunError("a merged decoder holds two graphs, and an export only one")
        axes = {
            name: {at: dim for at, dim in enumerate(dims) if isinstance(dim, str)}
            for name, dims in self._stepping.dims.items()
        }
        self._candidate.runtime.settings.progress("Exporting the module", 0, 1)
        return export.export(runner, self.samples()[0].feeds, axes)


def _distance(own: Any, other: Any) -> float:
    is_like = isinstance(own, np.ndarray) and own.shape == np.shape(other)
    return matching.distance(own, other) if is_like else 1


def _parameters(stepping: Stepping) -> dict[str, str]:
    """Of a decoder's `forward` in transformers, by the role of each input."""
    own = "decoder_" if stepping.context else ""
    rows = [name for name in stepping.dims if len(stepping.dims[name]) == 2]
    ids = [name for name in rows if Span.NEW in stepping.spans.get(name, {}).values()]
    found = {name: "attention_mask" for name in rows if name not in stepping.spans}
    found |= dict.fromkeys(stepping.context, "encoder_outputs")
    found |= dict.fromkeys(ids, "token_type_ids")
    found |= {name: f"{own}position_ids" for name in stepping.counters if name in rows}
    found |= dict.fromkeys(stepping.masks, f"{own}attention_mask")
    return found | {stepping.tokens: f"{own}input_ids"}
