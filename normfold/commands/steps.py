"""--steps and --prompts: where a generation starts, and what the reference makes of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from normfold.errors import Crash, InputError, LoadError, OutOfMemory, RunError
from normfold.inputs import episodes, files, fitting, prompts
from normfold.inputs.episodes import Script
from normfold.inputs.generate import SAMPLES
from normfold.inputs.generate_steps import StepGenerator
from normfold.inputs.prompts import Tokenizer
from normfold.inputs.sizes import Implied
from normfold.inputs.stepping import Stepping
from normfold.io.stored_model import StoredModel
from normfold.options import Data, Feeds
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner

_USUAL_STEPS = 24  # With --prompts alone. About a sentence.


@dataclass
class Steps:
    """The user's options. These `inputs` may lack what follows from the others."""

    count: int
    prompts: list[str]
    tokenizer: Tokenizer | None
    inputs: Data | None
    files: list[Path]

    @classmethod
    def taken(cls, options: dict[str, Any], models: Sequence[Path]) -> "Steps | None":
        """Out of the `options`. The tokenizer is looked for beside the `models`."""
        count, texts, path = (options.pop(key, None) for key in ("steps", "prompts", "tokenizer"))
        if count is None and texts is None:
            return None
        if count is not None and count < 1:
            raise InputError("--steps must be at least 1")
        lines = [] if texts is None else prompts.read(texts)
        if lines and not (path := path or prompts.beside(models)):
            raise InputError(f"no {prompts.TOKENIZER} lies beside the model; give --tokenizer")
        inputs = options.pop("inputs", None)
        read = [Path(own) for own in (texts, path) if isinstance(own, str | Path)]
        tokenizer = Tokenizer(path) if path else None
        return cls(count or _USUAL_STEPS, lines, tokenizer, inputs, [*files.paths(inputs), *read])

    def script(self, graph: ModelRunner, implied: Implied, reference: Runner) -> Script:
        """The `graph` shows the state and the roles of the inputs. Raises `RunError`.

        With the user's data, the runtime's inputs become some of the steps that were run.
        """
        runtime, model = graph.runtime, graph.model
        settings, stepping = runtime.settings, Stepping.of(model, runtime.settings.state)
        generator = StepGenerator(model, settings, implied, stepping)
        (sample,) = generator.samples(graph, 1)
        speaks = stepping.logits_in(sample.outputs) is not None
        if not speaks and (self.prompts or not stepping.state):
            raise InputError(
                "--prompts needs a language model, with a column of logits for each token"
                if self.prompts
                else "the graph shows no state to carry; name it with --state OUTPUT:INPUT"
            )
        notes = list(settings.notes)
        given = self._given(model.proto, stepping, notes)
        fresh = given or [generator.fresh(number) for number in range(SAMPLES)]
        starts = list(map(generator.first_step, fresh))
        script = Script(stepping, tokenizer=self.tokenizer)
        stepped, stream = starts if speaks else starts[:1], _stream(given, generator)
        try:
            episodes.run(script, reference, stepped, self.count, stream, settings.progress)
        except RunError as error:
            if not self.prompts or isinstance(error, Crash | OutOfMemory | LoadError):
                raise
            at = len(script.episodes) - 1
            prompt = (
                f"prompt {at % len(self.prompts) + 1}, of {starts[at][stepping.tokens].size} tokens"
            )
            raise InputError(f"the reference cannot go on from {prompt}: {error}") from None
        if given:  # The steps judge every prompt, so a few are enough for the layers.
            real = starts[: SAMPLES - 1] if self.prompts else starts
            real = [*real, *filter(None, [script.midway])]
            runtime.settings = replace(settings, inputs=real, notes=tuple(dict.fromkeys(notes)))
        return script

    def _given(self, model: onnx.ModelProto, stepping: Stepping, notes: list[str]) -> list[Feeds]:
        """Each prompt with each batch."""
        optional = stepping.supplied.union([stepping.tokens] if self.prompts else ())
        graph = onnx.GraphProto(input=model.graph.input)
        defaults = (*optional, *(tensor.name for tensor in model.graph.initializer))
        graph.initializer.extend(onnx.TensorProto(name=name) for name in defaults)
        batches = []
        if self.inputs is not None:
            batches = list(files.batches(self.inputs, onnx.ModelProto(graph=graph), notes=notes))
        if not self.prompts:
            return batches
        kind = next(info.type for info in graph.input if info.name == stepping.tokens)
        ids = [self._ids(at, stepping.vocabulary, kind) for at in range(len(self.prompts))]
        # A mask or positions that came with a batch would not fit the prompt.
        contexts = [{n: v for n, v in own.items() if n not in optional} for own in batches]
        return [own | {stepping.tokens: row} for own, row in product(contexts or [{}], ids)]

    def _ids(self, at: int, vocabulary: int, kind: onnx.TypeProto) -> Any:
        assert self.tokenizer is not None
        ids, label = self.tokenizer.ids(self.prompts[at]), f"prompt {at + 1}"
        if not ids or max(ids) >= vocabulary:
            found = f"the token {max(ids)}, and the model has {vocabulary}" if ids else "no token"
            raise InputError(f"{label} has {found}; check --tokenizer")
        return fitting.fitted(np.array([ids]), kind, label)


def _stream(given: list[Feeds], generator: StepGenerator) -> Callable[[int], Feeds]:
    """The user's batches follow each other, and start over at their end."""
    if not given:
        return generator.fresh
    supplied = generator.stepping.supplied
    return lambda at: {n: v for n, v in given[at % len(given)].items() if n not in supplied}


def paths_of(*models: object) -> list[Path]:
    """Of those that are files or folders."""
    given = (m.origin.path if isinstance(m, StoredModel) else m for m in models)
    return [path for path in given if isinstance(path, Path)]
