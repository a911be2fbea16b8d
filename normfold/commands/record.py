"""Store a model's outputs, so that later models and runtimes can be held to them without it."""

from pathlib import Path
from typing import Unpack

from normfold.commands import judging, paths, reporting
from normfold.commands.prepared import Prepared, prepared
from normfold.errors import InputError, ParityError, RunError
from normfold.inputs import recording
from normfold.inputs.generate import Sample, require_usable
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
from normfold.verify import extreme_sizes, gate
from normfold.verify.outputs import OutputCheck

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
        paths.require_writable_reports(settings, source)
        recording.require_writable(Path(folder))
        report = reporting.new_report("record", source, settings)
        reporting.add_hashes(report.reference, source.origin.stamps)
        with Runtime(require_usable(source, settings)) as runtime:
            if judging.has_providers(report, runtime):
                reporting.note_providers(report, runtime)
                _record(prepared(source, runtime, report, eval), runtime, Path(folder), report)
        write_report(report, *settings.reports)
        if report.verdict is not Verdict.UNCHECKED:
            raise ParityError(report)
        return report


def _record(side: Prepared, runtime: Runtime, folder: Path, report: Report) -> None:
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
        return
    stored = Recording(
        [(sample.feeds, sample.outputs) for sample in samples.usual],
        {n: Limits(limit, max(limit, _ROOM * check.drift(n))) for n, limit in limits.items()},
        report.seed,
        runner.provider,
        report.versions,
        report.reference.sha256,
    )
    recording.write(folder, stored, side.model.proto)
    report.explanation = (
        f"Recorded {counted(len(feeds), 'input')} with their outputs in {folder}; "
        f"the widest limit is {max(limits.values()):.2g}."
    )
