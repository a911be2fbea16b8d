"""Measure what a rewrite gained, with an honest account of the noise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Unpack

import numpy as np

from normfold.commands import paths, reporting
from normfold.errors import InputError, ParityError, RunError
from normfold.graph.editable_model import EditableModel
from normfold.inputs import files
from normfold.inputs.generate import require_usable
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io.load import ModelLike, load
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds, RunOptions, Settings
from normfold.progress import track
from normfold.records import Report, Timing, Verdict
from normfold.report.files import write_report
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify import interface

# Two sessions of one model differ by a few per cent for as long as they live, by where their
# weights land in memory. So the uncertainty is taken between fresh sessions, not between runs.
_SESSIONS = 5
_STUDENT_95 = 2.776  # For _SESSIONS - 1 degrees of freedom.
_RESOLUTION = 0.005  # Two files with the same graph differ by this much.


def bench(
    *models: ModelLike,
    threads: int | Sequence[int] = 1,
    seconds: float = 3.0,
    **options: Unpack[RunOptions],
) -> Report:
    """Time models against the first, in turns, as the runtime runs them by default.

    The figures are in `report.timings`. Raises `ParityError` if a model or provider does not run.
    """
    counts = [threads] if isinstance(threads, int) else list(threads)
    if not models or not counts or min(counts) < 1 or not 0 < seconds < math.inf:
        raise InputError("bench needs a model, at least 1 thread, and a positive time")
    settings = Settings.of(options)
    sources = [load(model) for model in models]
    paths.require_writable_reports(settings, *sources)
    names = [interface.input_names(source.proto) for source in sources]
    if other := next((item for item in names if item != names[0]), None):
        raise InputError(f"one model takes {names[0]} and another {other}; bench them one by one")
    report = reporting.new_report("bench", sources[0], settings)
    with Runtime(require_usable(sources[0], settings)) as runtime:
        try:
            if missing := runtime.missing_provider():
                raise RunError(missing)
            reporting.note_providers(report, runtime)
            runs = list(itertools.product(report.providers, counts))
            for provider, count in track(runs, "Timing", settings.progress):
                report.timings += _time(sources, runtime, provider, count, seconds)
        except RunError as error:
            report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"Could not time: {error}."
    write_report(report, *settings.reports)
    if report.verdict is Verdict.INCONCLUSIVE:
        raise ParityError(report)
    return report


def _feeds(source: StoredModel, runtime: Runtime, provider: str) -> Feeds:
    if (given := runtime.settings.inputs) is not None:
        return next(files.batches(given, source.proto))
    model = EditableModel(source)
    runner = ModelRunner(runtime, provider, model.snapshot())
    return gather(runner, Implied.of(model.facts), count=1).feeds[0]


def _time(
    sources: list[StoredModel], runtime: Runtime, provider: str, threads: int, seconds: float
) -> Iterator[Timing]:
    options = {"optimized": True, "timed": True, "threads": threads}
    feeds = _feeds(sources[0], runtime, provider)
    shapes = {
        name: list(np.shape(value))
        for name, value in feeds.items()
        if isinstance(value, np.ndarray)
    }
    bfloat16 = [name for name in shapes if feeds[name].dtype.name == "bfloat16"]
    feeds |= {name: feeds[name].view(np.uint16) for name in bfloat16}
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
                np.array(
                    runtime.worker(provider).call(
                        "time", keys, feeds, bfloat16, share, patience=share
                    )
                )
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
