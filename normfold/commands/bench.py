"""Measure what a rewrite gained, with an honest account of the noise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Unpack, cast

import numpy as np

from normfold import providers
from normfold.commands import reporting
from normfold.commands.destinations import Destinations
from normfold.commands.steps import Steps, paths_of
from normfold.errors import InputError, ParityError, RunError
from normfold.graph.editable_model import EditableModel
from normfold.inputs import files, fitting
from normfold.inputs.declared import required_inputs
from normfold.inputs.generate import require_usable
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io.load import ModelLike, load
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds, Settings, StepOptions
from normfold.progress import track
from normfold.records import Report, Timing, Verdict
from normfold.report.files import write_report
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.measure.outputs import fallback
from normfold.verify.pair import interface, matching
from normfold.verify.pair.adapter import Adapter
from normfold.verify.pair.matching import Matches

# Two sessions of one model differ by a few per cent for as long as they live, by where their
# weights land in memory. So the uncertainty is taken between fresh sessions, not between runs.
_SESSIONS = 5
_STUDENT_95 = 2.776  # For _SESSIONS - 1 degrees of freedom.
_RESOLUTION = 0.005  # Two files with the same graph differ by this much.


def bench(
    *models: ModelLike,
    threads: int | Sequence[int] = 1,
    seconds: float = 3.0,
    adapt: bool = False,
    min_speedup: float | None = None,
    **options: Unpack[StepOptions],
) -> Report:
    """Time models against the first, in turns, as the runtime runs them by default.

    The figures are in `report.timings`. Raises `ParityError` if a model or provider does not run,
    or if a model's whole interval lies below `min_speedup`.
    """
    counts = [threads] if isinstance(threads, int) else list(threads)
    if not models or not counts or min(counts) < 1 or not 0 < seconds < math.inf:
        raise InputError("bench needs a model, at least 1 thread, and a positive time")
    if min_speedup is not None and (len(models) < 2 or not 0 < min_speedup < math.inf):
        raise InputError("--min-speedup needs two models and a positive number")
    sources, rest = [load(model) for model in models], dict(options)
    steps = Steps.taken(rest, paths_of(*sources))
    settings, destinations = Settings.of(cast(StepOptions, rest)), Destinations()
    destinations.spare(steps.files if steps else [])
    destinations.begin(settings, *sources)
    report = reporting.new_report("bench", sources[0], settings)
    common, matches = _shared_inputs(sources, adapt, report)
    with Runtime(require_usable(common, settings)) as runtime:
        try:
            if missing := runtime.missing_provider():
                raise RunError(missing)
            reporting.note_providers(report, runtime)
            phases = _phases(common, runtime, steps, report)
            runs = list(itertools.product(report.providers, counts, phases))
            for provider, count, step in track(runs, "Timing", settings.progress):
                batches = [
                    [_own(feeds, *item) for item in zip(sources, matches)] for feeds in phases[step]
                ]
                for source, feeds in zip(sources, batches[0]):
                    _require_device(source, feeds, runtime, provider)
                timings = _time(sources, batches, runtime, provider, count, seconds)
                report.timings += (replace(item, step=step) for item in timings)
        except RunError as error:
            report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"Could not time: {error}."
    if min_speedup is not None and report.verdict is Verdict.UNCHECKED:
        _require_speedup(report, len(sources), min_speedup)
    write_report(report, *settings.reports)
    if report.verdict is not Verdict.UNCHECKED:
        raise ParityError(report)
    return report


def _require_speedup(report: Report, models: int, least: float) -> None:
    others = (item for index, item in enumerate(report.timings) if index % models)
    if slow := next((item for item in others if item.interval[1] < least), None):
        report.verdict = Verdict.DIFFER
        report.explanation = (
            f"{slow.model} is too slow on {slow.provider}: its speed-up is at most "
            f"{slow.interval[1]:.2f}×, and --min-speedup asks for {least:g}×."
        )


def _shared_inputs(
    sources: list[StoredModel], adapt: bool, report: Report
) -> tuple[StoredModel, list[Matches]]:
    """The first model with the sizes that any fixes; and each model's names for its inputs."""
    common, found = sources[0], []
    for source in sources:
        old, new = required_inputs(sources[0].proto), required_inputs(source.proto)
        found.append(matching.inputs(sources[0], source) if adapt else matching.namesakes(old, new))
        if len(found[-1]) < (len(new) if adapt else max(len(old), len(new))):
            names = (interface.input_names(model.proto) for model in (sources[0], source))
            way_out = "bench them one by one" if adapt else "give --adapt"
            raise InputError(f"one model takes {next(names)} and another {next(names)}; {way_out}")
        if adapt:
            adapter = Adapter(freely=True)
            common = adapter.inputs(common, source)[0]
            report.notes += adapter.notes
    return common, found


def _own(feeds: Feeds, source: StoredModel, matches: Matches) -> Feeds:
    """Under a model's own names and types, so that no Cast is timed."""
    kinds = {info.name: info.type for info in source.proto.graph.input}
    renamed = {matches.get(name, name): value for name, value in feeds.items()}
    return {
        name: fitting.fitted(value, kinds[name], f"the input '{name}'")
        for name, value in renamed.items()
        if name in kinds
    }


def _phases(
    source: StoredModel, runtime: Runtime, steps: Steps | None, report: Report
) -> dict[str, list[Feeds]]:
    """The batches that are timed together. A generation has its first step, and one midway."""
    if (given := runtime.settings.inputs) is None:
        model = EditableModel(source)
        runner = ModelRunner(runtime, runtime.settings.providers[0], model.snapshot())
        if steps is None:
            return {"": gather(runner, Implied.of(model.facts), count=1).feeds}
        script = steps.script(runner, Implied.of(model.facts), runner)
        report.notes += script.notes
        further = {"further": [script.midway]} if script.midway else {}
        return {"first": [episode[0].feeds for episode in script.episodes]} | further
    batches = list(files.batches(given, source.proto))
    if len(batches) > 1:
        report.notes.append(
            f"The runs went through all {len(batches)} batches; the shapes are those of the first."
        )
    return {"": batches}


def _require_device(source: StoredModel, feeds: Feeds, runtime: Runtime, provider: str) -> None:
    """Or the CPU would be timed under the provider's name."""
    if not providers.of(provider).falls_back:
        return
    with runtime.session(source, provider, optimized=True) as session:
        session.run(feeds)
        if cause := fallback(session.placement(), provider):
            raise RunError(f"for {source.origin.path or 'the model'}, {cause}")


def _with_bfloat16_as_bits(feeds: Feeds) -> tuple[Feeds, list[str]]:
    names = [
        n for n, v in feeds.items() if isinstance(v, np.ndarray) and v.dtype.name == "bfloat16"
    ]
    return feeds | {name: feeds[name].view(np.uint16) for name in names}, names


def _time(
    sources: list[StoredModel],
    batches: list[list[Feeds]],
    runtime: Runtime,
    provider: str,
    threads: int,
    seconds: float,
) -> Iterator[Timing]:
    options = {"optimized": True, "timed": True, "threads": threads}
    first = batches[0][0]
    shapes = {name: list(v.shape) for name, v in first.items() if isinstance(v, np.ndarray)}
    sent = [list(map(_with_bfloat16_as_bits, batch)) for batch in batches]
    loads, blocks = [], []
    for block in range(_SESSIONS):
        with ExitStack() as stack:
            order = np.roll(range(len(sources)), block)
            opened = {
                i: stack.enter_context(runtime.session(sources[i], provider, **options))
                for i in order
            }
            sessions = [opened[index] for index in sorted(opened)]
            keys = [session.key for session in sessions]
            share = seconds / _SESSIONS
            blocks.append(
                np.array(runtime.worker(provider).call("time", keys, sent, share, patience=share))
            )
            loads.append([session.load_seconds for session in sessions])
    latencies = np.concatenate(blocks, axis=1)
    logs = np.array([np.median(np.log(block[0] / block), axis=1) for block in blocks])
    margins = _STUDENT_95 * logs.std(0, ddof=1) / math.sqrt(_SESSIONS)
    for index, source in enumerate(sources):
        low, median, high = map(float, np.percentile(latencies[index], (25, 50, 75)) * 1e3)
        gain, margin = float(logs[:, index].mean()), float(margins[index])
        yield Timing(
            model=str(source.origin.path or f"model {index}"),
            provider=provider,
            threads=threads,
            shapes=shapes,
            runs=latencies.shape[1],
            median_ms=median,
            quartiles_ms=[low, high],
            load_ms=float(np.median(loads, axis=0)[index] * 1e3),
            speedup=math.exp(gain),
            interval=[math.exp(gain - margin), math.exp(gain + margin)],
            within_noise=abs(gain) <= max(margin, _RESOLUTION),
        )
