"""Store a model's outputs, so that later models and runtimes can be held to them without it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack, cast

from normfold.commands import extra_sets, judging, reporting
from normfold.commands.destinations import Destinations
from normfold.commands.prepared import Prepared, prepared
from normfold.commands.recording_folder import RecordingFolder
from normfold.commands.steps import Steps, paths_of
from normfold.errors import InputError, ParityError, RunError
from normfold.inputs import files
from normfold.inputs.generate import require_usable
from normfold.inputs.manifest import About, AboutSteps
from normfold.inputs.recording import Recording
from normfold.inputs.samples import Samples, gather
from normfold.io.load import ModelLike, load
from normfold.options import Feeds, PathLike, Settings, StepOptions, listed
from normfold.records import Comparison, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.report.text import counted
from normfold.runners.model import ModelRunner
from normfold.runners.recorded import Extra, Limits
from normfold.runners.runtime import Placement, Runtime
from normfold.verify import gate
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.measure.steps import StepCheck
from normfold.verify.pair.side import Models

_ROOM = 3  # Times what the runtime's optimizer changes, which a later one may change too.


@dataclass
class _ShowsNothing(Exception):
    """The outputs for some inputs could never show a fault."""

    doubt: Comparison


def record(
    model: ModelLike, folder: PathLike, *, eval: bool = False, **options: Unpack[StepOptions]
) -> Report:
    """Write inputs and outputs as ONNX's test_data_set_N folders, with their limits.

    Raises `ParityError`, and writes nothing, if the outputs could never show a fault.
    """
    with stale.removed(listed(options.get("report")), model):
        source, rest = load(model), dict(options)
        steps = Steps.taken(rest, paths_of(source))
        settings = Settings.of(cast(StepOptions, rest))
        if len(settings.providers) > 1 or settings.tolerance:
            raise InputError("record takes one --provider, and no tolerance; give that to check")
        destinations = Destinations()
        read = steps.files if steps else files.paths(settings.inputs)
        destinations.spare(read)
        destinations.begin(settings, source)
        place = RecordingFolder(Path(folder), destinations)
        report = reporting.new_report("record", source, settings)
        reporting.add_hashes(report.reference, source.origin.stamps)
        with Runtime(require_usable(source, settings)) as runtime:
            if judging.has_providers(report, runtime):
                reporting.note_providers(report, runtime)
                side = prepared(source, runtime, report, eval)
                if made := _recording(side, runtime, steps, report):
                    kept = place.write(made, side.model.proto, read)
                    _describe(made, place.path, kept, report)
        write_report(report, *settings.reports)
        if report.verdict is not Verdict.UNCHECKED:
            raise ParityError(report)
        return report


def _recording(
    side: Prepared, runtime: Runtime, steps: Steps | None, report: Report
) -> Recording | None:
    """None, and a verdict in the report, if the outputs could never show a fault."""
    runner = ModelRunner(runtime, runtime.settings.providers[0], side.model)
    try:
        script = steps and steps.script(runner, side.implied, runner)
        found = gather(runner, side.implied)
        feeds = [*found.feeds, *extra_sets.at_extreme_sizes(runner, found)]
        limits = _limits(runner, feeds, found.placement)
        extras = {}
        for kind, more in extra_sets.accepted(runner, found):
            with suppress(RunError, _ShowsNothing):
                own = _limits(runner, [more], found.placement)
                extras[len(feeds)] = Extra(kind, _widening(limits, own))
                feeds.append(more)
        # In one fresh session, as a candidate gets them, so that random ops draw alike.
        sets = list(zip(feeds, runner.run(feeds)))
    except RunError as error:
        doubt = gate.unrunnable(runner.provider, error).comparisons[0]
    except _ShowsNothing as error:
        doubt = error.doubt
    else:
        made_with = report.seed, runner.provider, report.versions, report.reference.sha256
        made = Recording(sets, About(limits, *made_with), extras)
        if script:
            widest = StepCheck(Models(runner, runner, feeds[0]), script, 0).widest_limits()
            made.about.steps = AboutSteps(
                script.stepping.state.links, widest, bool(script.tokenizer)
            )
            made.episodes = script.episodes
            report.notes += script.notes
        return made
    report.verdict = Verdict.INCONCLUSIVE
    report.explanation = f"Could not record {doubt.describe()}."
    return None


def _limits(runner: ModelRunner, feeds: list[Feeds], placement: Placement) -> dict[str, Limits]:
    """From the jitter on these inputs. Raises `_ShowsNothing` and `RunError`."""
    check = OutputCheck(Models(runner, runner, feeds[0]), Samples([], placement).of(runner, feeds))
    limits = check.widest_limits()
    for comparison in check.run().comparisons:  # Against itself: NaN, constants and chaos show.
        if comparison.verdict is not Verdict.AGREE:
            raise _ShowsNothing(comparison)
    return {n: Limits(limit, max(limit, _ROOM * check.drift(n))) for n, limit in limits.items()}


def _widening(usual: dict[str, Limits], own: dict[str, Limits]) -> float:
    """The least factor that makes every usual limit as wide as a set's own."""
    pairs = (pair for name in usual for pair in zip(own[name], usual[name]))
    return max(1.0, *(wanted / limit for wanted, limit in pairs))


def _describe(made: Recording, folder: Path, kept: list[Path], report: Report) -> None:
    widest = max(limits.plain for limits in made.about.limits.values())
    steps = f" and {counted(sum(map(len, made.episodes)), 'step')}" if made.episodes else ""
    report.explanation = (
        f"Recorded {counted(len(made.sets), 'input')}{steps} with their outputs in {folder}; "
        f"the widest limit is {widest:.2g}."
    )
    if made.extras:
        shown = ", ".join(
            f"{e.kind} ({e.widening:.3g} times the usual)" for e in made.extras.values()
        )
        report.notes.append(f"These extra inputs have limits of their own: {shown}.")
    if kept:
        report.notes.append(
            "These data sets were added or changed by someone else, and stay as they are: "
            f"{', '.join(path.name for path in kept)}. `check` judges by them too."
        )
