"""Store a model's outputs, so that later models and runtimes can be held to them without it."""

from pathlib import Path
from typing import Unpack

from normfold.commands import judging, reporting
from normfold.commands.destinations import Destinations
from normfold.commands.prepared import Prepared, prepared
from normfold.commands.recording_folder import RecordingFolder
from normfold.errors import InputError, ParityError, RunError
from normfold.inputs import files
from normfold.inputs.generate import Sample, require_usable
from normfold.inputs.manifest import About
from normfold.inputs.recording import Recording
from normfold.inputs.samples import Samples, gather
from normfold.io.load import ModelLike, load
from normfold.options import PathLike, RunOptions, Settings, listed
from normfold.records import Report, Verdict
from normfold.report import stale
from normfold.report.content import counted
from normfold.report.files import write_report
from normfold.runners.model import ModelRunner
from normfold.runners.recorded import Limits
from normfold.runners.runtime import Runtime
from normfold.verify import gate
from normfold.verify.inputs import extreme_sizes
from normfold.verify.measure.outputs import OutputCheck

_ROOM = 3  # Times what the runtime's optimizer changes, which a later one may change too.


def record(
    model: ModelLike, folder: PathLike, *, eval: bool = False, **options: Unpack[RunOptions]
) -> Report:
    """Write inputs and outputs as ONNX's test_data_set_N folders, with their limits.

    Raises `ParityError`, and writes nothing, if the outputs could never show a fault.
    """
    with stale.removed(listed(options.get("report")), model):
        settings, source = Settings.of(options), load(model)
        if len(settings.providers) > 1 or settings.tolerance:
            raise InputError("record takes one --provider, and no tolerance; give that to check")
        destinations = Destinations()
        destinations.begin(settings, source)
        place = RecordingFolder(Path(folder), destinations)
        report = reporting.new_report("record", source, settings)
        reporting.add_hashes(report.reference, source.origin.stamps)
        with Runtime(require_usable(source, settings)) as runtime:
            if judging.has_providers(report, runtime):
                reporting.note_providers(report, runtime)
                side = prepared(source, runtime, report, eval)
                if made := _recording(side, runtime, report):
                    kept = place.write(made, side.model.proto, files.paths(settings.inputs))
                    _describe(made, place.path, kept, report)
        write_report(report, *settings.reports)
        if report.verdict is not Verdict.UNCHECKED:
            raise ParityError(report)
        return report


def _recording(side: Prepared, runtime: Runtime, report: Report) -> Recording | None:
    """None, and a verdict in the report, if the outputs could never show a fault."""
    runner = ModelRunner(runtime, runtime.settings.providers[0], side.model)
    try:
        found = gather(runner, side.implied)
        feeds = [*found.feeds, *(sample.feeds for sample in extreme_sizes.accepted(runner, found))]
        # In one fresh session, as a candidate gets them, so that random ops draw alike.
        samples = Samples(list(map(Sample, feeds, runner.run(feeds))), found.placement)
        check = OutputCheck(runner, runner, samples)
        limits = check.widest_limits()
        outcome = check.run()  # Against itself: NaN, constants and chaos show.
    except RunError as error:
        outcome = gate.unrunnable(runner.provider, error)
    if doubt := next((c for c in outcome.comparisons if c.verdict is not Verdict.AGREE), None):
        report.verdict = Verdict.INCONCLUSIVE
        report.explanation = f"Could not record {doubt.describe()}."
        return None
    about = About(
        {n: Limits(limit, max(limit, _ROOM * check.drift(n))) for n, limit in limits.items()},
        report.seed,
        runner.provider,
        report.versions,
        report.reference.sha256,
    )
    return Recording([(sample.feeds, sample.outputs) for sample in samples.usual], about)


def _describe(made: Recording, folder: Path, kept: list[Path], report: Report) -> None:
    widest = max(limits.plain for limits in made.about.limits.values())
    report.explanation = (
        f"Recorded {counted(len(made.sets), 'input')} with their outputs in {folder}; "
        f"the widest limit is {widest:.2g}."
    )
    if kept:
        report.notes.append(
            "These data sets were added or changed by someone else, and stay as they are: "
            f"{', '.join(path.name for path in kept)}. `check` judges by them too."
        )
