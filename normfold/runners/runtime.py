"""Sessions for stored models, on any provider and under any Python."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnx_ir as ir

from normfold import providers
from normfold.errors import InputError, LoadError, RunError
from normfold.graph.halves import has_halves
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Tensor, is_float
from normfold.options import Feeds, Settings
from normfold.providers import ENGINES, HOME, ONNXRUNTIME
from normfold.runners import half, kernels
from normfold.runners.prepare import embed_halves, runnable
from normfold.runners.process import Worker, tidied
from normfold.runners.scratch import Scratch
from normfold.runners.templates import Template, template_of
from normfold.targets.target import version_of

_MAX_OPEN_FILES = 16  # onnxruntime holds each data file open.
_SMALL = 1 << 20  # Elements, below which one thread is the fastest.
_KEPT_TEMPLATES = 256  # More than the kinds of node in a block of a transformer.


def _trial(opset: int = 17, op: str = "Conv(x, w)") -> bytes:
    """A tiny model. A Conv needs cuDNN, which a session alone does not."""
    opsets = [onnx.helper.make_opsetid("", opset)]
    graph = onnx.parser.parse_graph(
        f"g (float[1, 1, 4, 4] x) => (float[] y) <float[1, 1, 1, 1] w = {{2}}> {{ y = {op} }}"
    )
    version = max(4, onnx.helper.find_min_ir_version_for(opsets))
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version)
    return bytes(model.SerializeToString())


class Placement(NamedTuple):
    """The ops that ran on a provider's device, and those that it left to others."""

    on_device: Sequence[str] = ()
    on_cpu: Sequence[str] = ()
    behind: Sequence[str] = ()  # On the provider that stands behind it.


@dataclass
class Session:
    """A model that is loaded in a worker."""

    worker: Worker
    key: int
    provider: str
    load_seconds: float

    def run(self, feeds: Feeds) -> Feeds:
        return self.sample(feeds, (), ())[0]

    def sample(
        self, feeds: Feeds, sampled: Sequence[str], whole: Sequence[str]
    ) -> tuple[Feeds, Feeds]:
        outputs, samples = self.worker.call("run", self.key, widened(feeds), sampled, whole)
        return outputs, samples

    def step(self, feeds: Feeds, lane: int = 0) -> Feeds:
        outputs: Feeds = self.worker.call("step", self.key, widened(feeds), lane)
        return outputs

    def state(self) -> Feeds:
        state: Feeds = self.worker.call("state", self.key)
        return state

    def placement(self) -> Placement:
        """To be asked once, after a run. Empty where there is no other device to fall back to."""
        if not providers.of(self.provider).falls_back:
            return Placement()
        return Placement(*self.worker.call("placement", self.key))


def widened(feeds: Feeds) -> Feeds:
    """With float32 for bfloat16, as `half.emulate` leaves the model."""
    return {
        name: value.astype(np.float32) if is_float(value) and value.dtype.kind != "f" else value
        for name, value in feeds.items()
    }


def _external_bytes(stored: StoredModel) -> int:
    """A piece may share the `weights` of its whole model, and use none of them."""
    used = filter(protos.is_external, protos.all_tensors(stored.proto)) if stored.weights else ()
    return sum(stored.tensor(tensor).nbytes for tensor in used)


class Runtime:
    """Starts its workers when they are first needed. Weights reach them as ranges of files."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._cleanup = ExitStack()
        self._keys = itertools.count()
        self._versions: dict[str, str] = {}
        self.scratch = Scratch(self._cleanup)

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            if not self.settings.providers:
                self.settings = replace(self.settings, providers=[self._usual_provider()])
            for library in self.settings.custom_ops:
                try:
                    self._chosen.call(
                        "run_once", _trial(), [], providers.of(HOME).address, custom_ops=[library]
                    )
                except RunError as error:
                    raise InputError(
                        f"cannot load {library}: {error}; check --custom-ops"
                    ) from None
            on_failure.pop_all()
        return self

    def _usual_provider(self) -> str:
        """That of the first engine which is there."""
        engines = ENGINES.values() if self.settings.python else ()
        present = (engine for engine in engines if self._chosen.call("has", engine.name))
        return next(present, ONNXRUNTIME).usual_provider

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @cached_property
    def _own(self) -> Worker:
        worker = Worker.take()
        self._cleanup.callback(worker.stop)
        return worker

    @cached_property
    def _chosen(self) -> Worker:
        if self.settings.python is None:
            return self._own
        worker = Worker(self.settings.python)
        self._cleanup.callback(worker.stop)
        return worker

    def worker(self, provider: str) -> Worker:
        worker = self._own if provider == HOME else self._chosen
        worker.runtime = providers.of(provider).engine.name
        return worker

    def _ask(self, provider: str, method: str, *arguments: Any, **options: Any) -> Any:
        address = providers.of(provider).address
        return self.worker(provider).call(method, address, *arguments, **options)

    def options_of(self, provider: str) -> dict[str, str]:
        """The user's. One that names no provider is for each --provider but the CPU, if any."""
        given, chosen = self.settings.provider_options, self.settings.providers
        takers = [name for name in chosen if not providers.of(name).is_plain_cpu] or chosen
        return (given.get("", {}) if provider in takers else {}) | given.get(provider, {})

    def _provider_options(
        self, provider: str, *, is_timed: bool = False, is_shipped: bool = False
    ) -> dict[str, Any]:
        """For a session in the worker."""

        def settings(name: str) -> dict[str, str]:
            place = providers.of(name)
            both = ({} if is_timed else dict(place.exact_options)) | self.options_of(name)
            return {k: v for k, v in both.items() if is_shipped or k not in place.shipped_options}

        behind = providers.of(provider).behind
        return {
            "settings": settings(provider),
            "behind": (behind, settings(behind)) if behind else None,
        }

    def version(self, provider: str) -> str:
        """Of the runtime behind a provider."""
        if provider not in self._versions:
            self._versions[provider] = self._ask(provider, "version")
        return self._versions[provider]

    def installed(self, runtime: str) -> str | None:
        """The version of onnxruntime or openvino under --python, or else under this Python."""
        if self.settings.python is not None and self._chosen.call("has", runtime):
            with suppress(RunError):  # It is damaged, which is said where it is needed.
                return self.version(ENGINES[runtime].usual_provider)
        for package in ENGINES[runtime].packages:  # Unlike a worker, this takes no time.
            with suppress(metadata.PackageNotFoundError):
                return metadata.version(package)
        return self.version(HOME) if ENGINES[runtime] is ONNXRUNTIME else None

    def device(self, provider: str) -> str:
        """Its name; empty for the CPU, or if the provider does not tell."""
        if providers.of(provider).is_plain_cpu:
            return ""
        return str(self._ask(provider, "device", self.options_of(provider)))

    def require_opset(self, opset: int) -> None:
        for provider in self.settings.providers:
            try:
                self.worker(provider).call(
                    "run_once",
                    _trial(opset, "Relu(x)"),
                    [],
                    providers.of(provider).address,
                    outputs=[],
                    **self._provider_options(provider),
                )
            except RunError:
                raise InputError(
                    f"{providers.of(provider).engine.name} {self.version(provider)} does not load "
                    f"opset {opset}; give a lower --opset"
                ) from None

    def missing_provider(self, further: str | None = None) -> str | None:
        """Why a provider that was asked for cannot be had, and how to get it."""
        asked = [*self.settings.providers, *filter(None, [further])]
        used = {"", *asked, *(providers.of(name).behind for name in asked)}
        if stray := self.settings.provider_options.keys() - used:
            raise InputError(f"--provider-option names {min(stray)}; give it as a --provider too")
        return next(filter(None, map(self._obstacle, asked)), None)

    def _obstacle(self, provider: str) -> str | None:
        """Raises `InputError` if it lies in the user's options."""
        place, given = providers.of(provider), self.options_of(provider)
        if place.is_plain_cpu and self.settings.python is None and not given:
            return None
        reason = self._why_not(provider, **self._provider_options(provider))
        with suppress(RunError):  # The reason then says that it is not there.
            if given and (unknown := self._ask(provider, "unknown_options", list(given))):
                raise InputError(
                    f"{provider} has no option '{unknown[0]}'; check --provider-option"
                )
        if reason and self.settings.provider_options and not self._why_not(provider):
            raise InputError(
                f"with its options, {reason.rpartition('; ')[0]}; check --provider-option"
            )
        return reason

    def _why_not(self, provider: str, **options: Any) -> str | None:
        try:
            reason = self._ask(provider, "why_not", _trial(), **options)
        except RunError as error:
            _, is_unknown, choices = str(error).partition("unknown provider")
            if is_unknown:
                raise InputError(f"unknown provider{choices}") from None
            return f"{provider} is not available: {error}; check the installation"
        cause, _, advice = (reason or "").rpartition("\n")
        return reason and f"{tidied(cause)}; {advice}"

    @contextmanager
    def session(self, stored: StoredModel, provider: str, **options: Any) -> Iterator[Session]:
        key, worker = next(self._keys), self.worker(provider)
        if providers.of(provider).falls_back and not options.get("timed"):
            options["profile"] = str(self.scratch.folder / "profile")
        model, options = self._prepared(stored, provider, options)
        try:
            seconds = worker.call("open", key, model, **options)
        except RunError as error:
            raise (LoadError(str(error)) if type(error) is RunError else error) from None
        try:
            yield Session(worker, key, provider, seconds)
        finally:
            if worker.is_running:
                worker.call("close", key)

    def run(self, stored: StoredModel, provider: str, samples: Sequence[Feeds]) -> list[Feeds]:
        """Outputs as from a fresh session, in which random ops start over."""
        feeds = [widened(sample) for sample in samples]
        sizes = (np.size(value) for sample in feeds for value in sample.values() if is_float(value))
        place = providers.of(provider)
        is_small = sum(sizes) < _SMALL and _external_bytes(stored) <= place.fed_bytes
        if is_small and place.kept_sessions and (template := template_of(stored)):
            try:
                return self._run_template(template, stored, provider, feeds)
            except RunError as error:
                # The piece itself is to say what is wrong with it, under its own names.
                if type(error) not in (RunError, LoadError):
                    raise
        model, options = self._prepared(stored, provider, {"threads": int(is_small)})
        outputs: list[Feeds] = self.worker(provider).call("run_once", model, feeds, **options)
        return outputs

    def _run_template(
        self, template: Template, piece: StoredModel, provider: str, samples: list[Feeds]
    ) -> list[Feeds]:
        names = template.names
        if not all(names.keys() >= sample.keys() for sample in samples):
            raise RunError("an input is unknown")
        model, options = self._prepared_template(template.model, provider)
        feeds = [{names[name]: value for name, value in sample.items()} for sample in samples]
        results = self.worker(provider).call("run_kept", model, template.weights, feeds, **options)
        outputs = [info.name for info in piece.proto.graph.output]
        return [{name: result[names[name]] for name in outputs} for result in results]

    @cached_property
    def _prepared_template(self) -> Callable[[bytes, str], tuple[bytes | str, dict[str, Any]]]:
        @lru_cache(_KEPT_TEMPLATES)
        def prepared(template: bytes, provider: str) -> tuple[bytes | str, dict[str, Any]]:
            stored = StoredModel(onnx.ModelProto.FromString(template))
            # An arena would hold the memory of its largest run for as long as the session is kept.
            options = {"threads": 1, "arena": False}
            most_kept = providers.of(provider).kept_sessions
            return self._prepared(stored, provider, options | {"most_kept": most_kept})

        return prepared

    def ops_after_loading(self, stored: StoredModel) -> set[str]:
        """The ops that onnxruntime's own optimizer turns the model into."""
        dump = self.scratch.folder / "loaded.onnx"
        with self.session(stored, HOME, dump=str(dump)):
            loaded = onnx.load(dump, load_external_data=False)
        return {node.op_type for node in protos.all_nodes(loaded)}

    def _prepared(
        self, stored: StoredModel, provider: str, options: dict[str, Any]
    ) -> tuple[bytes | str, dict[str, Any]]:
        """The model or its file, and the options for the worker's session."""
        place, is_timed = providers.of(provider), options.get("timed")
        engine = place.engine
        if place.is_plain_cpu and not is_timed:
            stored = kernels.with_expansions(stored)
        model = runnable(stored, self.settings.seed)
        if not is_timed and has_halves(model):
            # An optimized session is run as it would be in production.
            is_plain = not options.get("optimized") and not options.get("dump")
            rounds = is_plain and engine.can_switch_optimizer
            half.emulate(model, stored, float16=rounds and place.is_plain_cpu, bfloat16=rounds)
        version = version_of(self.version(provider)) if stored.weights else ()
        if stored.weights and version < engine.reads_external_halves_from:
            embed_halves(model, stored)
        external = (
            list(filter(protos.is_external, protos.all_tensors(model))) if stored.weights else []
        )
        since = engine.takes_weights_folder_from
        needs_file = bool(external) and (since is None or version < since)
        folder = self._locate_weights(external, stored, gather=needs_file) if external else ""
        is_shipped = bool(options.get("optimized"))
        options = options | {
            "provider": place.address,
            **self._provider_options(provider, is_timed=bool(is_timed), is_shipped=is_shipped),
            "outputs": [info.name for info in model.graph.output],
            "custom_ops": self.settings.custom_ops,
        }
        if needs_file:
            return str(self.scratch.model_file(model.SerializeToString())), options
        return model.SerializeToString(), options | {"folder": folder}

    def _locate_weights(
        self, external: list[onnx.TensorProto], stored: StoredModel, *, gather: bool
    ) -> str:
        """Point each tensor at a file, all at the scratch's if `gather`. Returns their folder."""
        weights = [stored.tensor(tensor) for tensor in external]
        files = {weight.path for weight in weights if isinstance(weight, ir.ExternalTensor)}
        places = [self._place(weight, gather or len(files) > _MAX_OPEN_FILES) for weight in weights]
        folder = os.path.commonpath([file.parent for file, _ in places])
        for tensor, weight, (file, offset) in zip(external, weights, places):
            protos.point_at(tensor, file.relative_to(folder).as_posix(), offset, weight.nbytes)
        return folder

    def _place(self, weight: Tensor, gather: bool) -> tuple[Path, int]:
        if isinstance(weight, ir.ExternalTensor) and not gather:
            file = Path(weight.path)
            # All need one common folder, and a name that protobuf takes as text.
            if file.drive == self.scratch.drive and str(file).isprintable():
                return file, weight.offset or 0
        return self.scratch.spill(weight)
