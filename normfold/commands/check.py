"""Do two models, whatever made them, compute the same?"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from normfold import providers
from normfold.commands import demands, folders, judging, reporting, saved_inputs, steps
from normfold.commands.destinations import Destinations
from normfold.commands.references import Pair, Pairing
from normfold.errors import InputError, RunError
from normfold.inputs import data_sets, files, prompts, recording, state
from normfold.inputs.episodes import Script
from normfold.inputs.recording import Recording
from normfold.io.load import ModelLike, load
from normfold.io.stored_model import StoredModel
from normfold.options import PathLike, RunOptions, Settings, StepOptions, listed
from normfold.records import ModelInfo, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.runners.runtime import Runtime
from normfold.runners.torch.checkpoint import Checkpoint
from normfold.verify import gate
from normfold.verify.gate import Rigour
from normfold.verify.measure import submodules
from normfold.verify.outcome import Outcome, first
from normfold.verify.pair import interface
from normfold.verify.pair.adapter import Adapter


class CheckOptions(StepOptions, total=False):
    """The keyword arguments that mirror the flags of `normfold check`."""

    eval: bool
    save_inputs: PathLike | None
    lossy: bool
    min_snr: demands.Least | None
    min_cosine: demands.Least | None
    min_top1: demands.Least | None
    max_kl: demands.Least | None
    adapt: bool
    output: str | Sequence[str] | None
    reference_provider: str | None


def check(
    reference: ModelLike | Any, candidate: ModelLike, **options: Unpack[CheckOptions]
) -> Report:
    """Compare two models layer by layer and end to end. The report is true only if they agree.

    The reference may also be a folder of recorded outputs, a `torch.nn.Module` or a transformers
    checkpoint. Two folders of models are compared file by file.
    The options mirror the flags of `normfold check`. Raises `InputError` for a bad model or option.
    """
    with stale.removed(listed(options.get("report")), reference, candidate):
        if _is_folder(reference) and _is_folder(candidate):
            both = Path(str(reference)), Path(str(candidate))
            return folders.check_folders(*both, check, dict(options))
        return _Check(reference, candidate, options).run()


class _Check:
    """One run of the command."""

    def __init__(
        self, reference: ModelLike | Any, candidate: ModelLike, options: CheckOptions
    ) -> None:
        self._reference, self._candidate = _opened(reference), load(candidate)
        place = Path(str(reference)) if _is_folder(reference) else self._reference
        self._beside, rest = steps.paths_of(place, self._candidate), dict(options)
        self._steps = steps.Steps.taken(rest, self._beside)
        own = CheckOptions.__annotations__.keys() - RunOptions.__annotations__.keys()
        shared: Any = {name: value for name, value in rest.items() if name not in own}
        self._options, self._settings = options, Settings.of(shared)
        asked = demands.parsed(options)
        self._rigour = Rigour(lossy=bool(options.get("lossy") or asked), demands=asked)
        given = options.get("reference_provider")
        self._reference_provider = given and providers.short_name(given)
        self._require_usable_options()

    def _require_usable_options(self) -> None:
        settings, saved = self._settings, self._options.get("save_inputs")
        sources = [s for s in (self._reference, self._candidate) if isinstance(s, StoredModel)]
        recorded = self._reference if isinstance(self._reference, Path) else None
        self._input_files = files.paths(recorded or settings.inputs)
        self._input_files += self._steps.files if self._steps else ()
        destinations = Destinations()
        destinations.spare(self._input_files)
        destinations.begin(settings, *sources)
        if saved is not None:
            saved_inputs.claim(Path(saved), destinations)
        if self._reference_provider and len(sources) < 2:
            raise InputError("--reference-provider needs an ONNX model as the reference; drop it")
        if self._options.get("tokenizer") and not (self._steps or recorded):
            raise InputError("--tokenizer needs --prompts or --steps")
        shapes_inputs = settings.shapes or settings.sizes or settings.ranges
        if recorded and (settings.inputs is not None or shapes_inputs or self._steps):
            raise InputError(
                f"{self._reference} has its own inputs; drop --inputs, --shape and --range, "
                "and give --steps or --prompts to `record`"
            )

    def run(self) -> Report:
        reference, settings = self._reference, self._settings
        if isinstance(reference, Path):
            reference = recording.read(reference, self._candidate.proto)
            if reference.about.seed is not None:
                settings = replace(settings, seed=reference.about.seed)
        report = self._new_report(reference, settings)
        with Runtime(settings) as runtime:
            if judging.has_providers(report, runtime, self._reference_provider):
                self._judge(self._pair(reference, runtime, report), runtime, report)
        write_report(report, *settings.reports)
        return report

    def _new_report(self, reference: object, settings: Settings) -> Report:
        candidate = self._candidate
        source = reference if isinstance(reference, StoredModel) else candidate
        report = reporting.new_report("check", source, settings)
        report.candidate = reporting.model_info(candidate, made_from=source)
        for info, model in ((report.reference, source), (report.candidate, candidate)):
            reporting.add_hashes(info, model.origin.stamps if settings.reports else ())
        if isinstance(reference, Checkpoint):
            weights = reference.weights()
            size = sum(path.stat().st_size for path in weights)
            report.reference = ModelInfo(str(reference.folder), 0, size, 0, 0, "")
            reporting.add_hashes(report.reference, weights if settings.reports else ())
        if isinstance(reference, Recording):
            about = reference.about
            report.reference = ModelInfo(str(self._reference), 0, 0, 0, 0, "", about.model)
            report.versions |= {f"recorded {k}": v for k, v in about.versions.items()}
            if about.provider:
                runtime = providers.of(about.provider).engine.name
                made = f"{runtime} {about.versions.get(runtime, '')} on {about.provider}"
                report.notes.append(f"The outputs were recorded with {made}.")
        return report

    def _pair(self, reference: object, runtime: Runtime, report: Report) -> Pair:
        chosen = listed(self._options.get("output"))
        if chosen and self._steps:  # No step can do without its state.
            graph = reference if isinstance(reference, StoredModel) else self._candidate
            chosen += state.of(graph.proto, runtime.settings.state).links
        elif chosen and isinstance(reference, Recording) and reference.episodes:
            chosen += reference.about.steps.state
        adapter = Adapter(self._options.get("adapt", False), chosen, runtime.settings.state)
        to_eval, is_lossy = self._options.get("eval", False), self._rigour.lossy
        pairing = Pairing(runtime, report, adapter, to_eval=to_eval, bridges_floats=is_lossy)
        if isinstance(reference, StoredModel):
            pair = pairing.of_models(reference, self._candidate, self._reference_provider)
        elif isinstance(reference, Recording):
            pair = pairing.of_recording(reference, self._candidate)
        else:
            pair = pairing.of_module(reference, self._candidate)
        report.notes += adapter.notes if adapter.freely or is_lossy else ()
        return pair

    def _judge(self, pair: Pair, runtime: Runtime, report: Report) -> None:
        provider = runtime.settings.providers[0]
        found = [interface.failure(detail, provider) for detail in pair.differences]
        if not pair.is_comparable:
            judging.refuse(report, runtime, found)
            report.notes += self._hints(pair, report)
            return
        named = pair.reference if isinstance(pair.reference, StoredModel) else pair.candidate.model
        demands.require_outputs(self._rigour.demands, named)
        try:
            rigour = replace(self._rigour, script=self._script(pair, runtime))
        except RunError as error:
            judging.refuse(report, runtime, gate.unrunnable(provider, error).comparisons)
            return
        report.notes += rigour.script.notes if rigour.script else ()
        outcomes = judging.judge(
            report,
            runtime,
            pair.reference,
            pair.candidate.model,
            pair.candidate.implied,
            rigour,
            found=found,
            reference_provider=self._reference_provider,
            twin=pair.twin,
        )
        failure = next((item for item in outcomes if item.has(Verdict.DIFFER)), None)
        if isinstance(pair.reference, Runner):
            report.notes += pair.reference.notes
            if report and (left := ", ".join(f"'{name}'" for name in pair.reference.unjudged)):
                report.explanation += f" The module has no tensor for {left}, which was not judged."
        if isinstance(pair.reference, Runner) and pair.twin:
            report.explanation += _of_the_module(pair.reference, pair, runtime, failure)
        if not report:
            report.notes += self._hints(pair, report)
        if failure is not None and (saved := self._options.get("save_inputs")) is not None:
            report.notes += saved_inputs.write(failure, Path(saved), self._input_files)

    def _script(self, pair: Pair, runtime: Runtime) -> Script | None:
        """A reference without a graph gets its inputs by the candidate's."""
        reference, candidate = pair.reference, pair.candidate
        if pair.script is not None:
            path = self._options.get("tokenizer") or (
                pair.has_text and prompts.beside(self._beside)
            )
            return replace(pair.script, tokenizer=prompts.Tokenizer(path) if path else None)
        if self._steps is None:
            return None
        provider = self._reference_provider or runtime.settings.providers[0]
        if isinstance(reference, Runner):
            graph = ModelRunner(runtime, provider, candidate.model)
            return self._steps.script(graph, candidate.implied, reference)
        if interface.differences(reference.proto, candidate.model.proto):
            return None  # The gate will name them.
        graph = ModelRunner(runtime, provider, reference)
        return self._steps.script(graph, candidate.implied, graph)

    def _hints(self, pair: Pair, report: Report) -> Iterator[str]:
        """Differences that may be meant."""
        if not report.mode_changes and pair.is_training != pair.candidate.is_training:
            yield "One model is in training mode; --eval compares their eval modes."
        is_interface = any(item.name == interface.NAME for item in report.comparisons)
        if is_interface and not report.fidelity and not self._options.get("adapt"):
            yield "--adapt compares across other names, order, types and sizes."
        if report.fidelity and not self._rigour.lossy:
            worst = min(
                report.fidelity, key=lambda item: math.inf if item.snr is None else item.snr
            )
            report.explanation += (
                f" The models use other number formats, and '{worst.output}' has "
                f"{worst.describe()}; --lossy judges whether that is what those formats must cost."
            )


def _of_the_module(module: Runner, pair: Pair, runtime: Runtime, failure: Outcome | None) -> str:
    """A sentence on where it differs, or on what was not checked."""
    twin = pair.twin
    assert twin is not None
    if failure is None:
        unchecked = (
            " Only the outputs were compared, and not each layer's ε and table rows, as the module "
            f"could not be exported to compare with: {twin.obstacle}."
        )
        return unchecked if twin.obstacle else ""
    item = first(failure.comparisons, Verdict.DIFFER)
    found = twin.submodules.get(item.name) if item and not item.is_of_an_output else None
    if found is None and failure.feeds and not failure.candidate_fails:
        found = submodules.first_differing(module, runtime, pair.candidate.model, failure.feeds)
    return f" The first submodule that differs is '{found[0]}' ({found[1]})." if found else ""


def _is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).is_dir()


def _opened(reference: Any) -> StoredModel | Path | object:
    """A model, a folder of recorded outputs, a checkpoint, or a torch module."""
    if _is_folder(reference):
        is_saved = Checkpoint.is_in(folder := Path(reference)) and not data_sets.sets_in(folder)
        return Checkpoint(folder) if is_saved else folder
    return reference if hasattr(reference, "named_modules") else load(reference)
