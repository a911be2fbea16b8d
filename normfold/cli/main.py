"""Run a command, and turn its outcome into output and an exit status."""

import argparse
import errno
import gc
import io
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from normfold.cli import arguments
from normfold.cli.progress import showing_progress
from normfold.errors import InputError, ParityError
from normfold.options import StepOptions
from normfold.progress import Progress
from normfold.records import Part, Report, Verdict
from normfold.report import stale
from normfold.report.content import mode_warning, part_lines
from normfold.report.text import printable
from normfold.runners.process import Worker

# The exit statuses, which docs/commands.md promises.
DONE, DIFFER, BAD_INPUT, COULD_NOT_TELL, INTERRUPTED = 0, 1, 2, 3, 130
_STATUS = {Verdict.DIFFER: DIFFER, Verdict.INCONCLUSIVE: COULD_NOT_TELL}
_WORST_FIRST = (DIFFER, BAD_INPUT, COULD_NOT_TELL, DONE)


def run() -> NoReturn:
    """The program. Unlike `main`, it owns the process."""
    gc.disable()  # A graph is millions of objects that all live to the end.
    for name in ("SIGTERM", "SIGHUP"):  # Like Ctrl-C, these leave no temporary files.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # Closed, as by `>&-`.
            setattr(sys, name, Path(os.devnull).open("r+", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    status = main()
    Worker.take().stop()
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)  # Freeing those objects one by one takes longer than much of the work.


def main(argv: list[str] | None = None) -> int:
    reports, others = arguments.reports_in(argv)
    try:
        with stale.removed([*reports], *others):
            return _run_command(arguments.parse(argv))
    except InputError as error:
        print(f"normfold: error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("normfold: interrupted", file=sys.stderr)
        return INTERRUPTED
    except MemoryError:
        print("normfold: out of memory; give smaller sizes with --shape", file=sys.stderr)
        return COULD_NOT_TELL
    except Exception:  # Python's own status would be 1, which here means that the models differ.
        traceback.print_exc()
        print("normfold: this is a bug in normfold; please report it", file=sys.stderr)
        return COULD_NOT_TELL


def _run_command(given: argparse.Namespace) -> int:
    try:
        with showing_progress(given.quiet) as progress:
            report = _execute(given, progress)
        failed = given.command == "check" and not report
    except ParityError as error:
        report, failed = error.report, True
    _show(report, given, failed)
    if report.parts:
        return min(map(_status_of, report.parts), key=_WORST_FIRST.index)
    return _STATUS[report.verdict] if failed else DONE


def _status_of(part: Part) -> int:
    if part.report is None:
        return BAD_INPUT
    failed = part.is_withheld or (part.report.command == "check" and not part.report)
    return _STATUS[part.report.verdict] if failed else DONE


def _execute(given: argparse.Namespace, progress: Progress) -> Report:
    if given.command == "inspect":
        from normfold.commands.inspect import inspect

        return inspect(
            given.model,
            target=given.target,
            opset=given.opset,
            skip=given.skip,
            fold_scales=given.fold_scales,
            freeze_weights=given.freeze_weights,
            simplify=given.simplify,
            inputs=given.inputs,
            python=given.python,
            progress=progress,
        )
    if getattr(given, "check", True):
        Worker.warm_up()
    flags = vars(given) | {"progress": progress}
    options: StepOptions = {name: flags.get(name) for name in StepOptions.__annotations__}  # type: ignore[assignment]
    if given.command == "check":
        from normfold.commands.check import CheckOptions, check

        own: CheckOptions = {name: flags[name] for name in CheckOptions.__annotations__}  # type: ignore[assignment]
        return check(given.reference, given.candidate, **own)
    if given.command == "record":
        from normfold.commands.record import record

        return record(given.model, given.folder, eval=given.eval, **options)
    if given.command == "bench":
        from normfold.commands.bench import bench

        return bench(
            *given.models,
            threads=given.threads or 1,
            seconds=given.seconds,
            adapt=given.adapt,
            min_speedup=given.min_speedup,
            **options,
        )
    from normfold.commands.optimize import OptimizeOptions, optimize_to
    from normfold.commands.output import Naming, Output

    chosen: OptimizeOptions = {name: flags[name] for name in OptimizeOptions.__annotations__}  # type: ignore[assignment]
    if given.output_dir is not None:
        from normfold.commands.folders import optimize_files

        return optimize_files(
            given.paths, given.output_dir, external_data=given.external_data, **chosen
        )
    model = Path(given.model)
    if given.output is not None:
        path, naming = given.output, Naming.BY_FLAG
    elif given.destination is not None:
        path, naming = given.destination, Naming.BY_POSITION
    else:
        path, naming = model.parent / f"{model.stem}.opt.onnx", Naming.AFTER_THE_MODEL
    output = Output(Path(path), naming, given.external_data)
    return optimize_to(output, model, chosen).report


def _show(report: Report, given: argparse.Namespace, failed: bool) -> None:
    try:
        _print(report, given)
        sys.stdout.flush()
    except OSError as error:
        # A reader may have seen enough, as `head` does. On Windows that gives EINVAL.
        if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
            raise InputError(
                f"cannot print the result: {error.strerror}; send it elsewhere"
            ) from None
    if failed and given.command == "optimize":
        print("No model was written.", file=sys.stderr)


def _print(report: Report, given: argparse.Namespace) -> None:
    if getattr(given, "json", False):
        from normfold.report import json

        sys.stdout.write(json.render(report))
    elif not given.quiet:
        from normfold.report import terminal

        terminal.show(report)
    else:
        changed = mode_warning(report) if given.command == "optimize" else None
        problem = report.explanation if report.verdict in _STATUS else None
        for line in filter(None, (changed, *part_lines(report, only_problems=True), problem)):
            print(printable(line), file=sys.stderr)
