"""Full-size nets in float16 on CUDA: normfold beside onnxruntime's converter and optimizer.

Each step keeps what it has done in FOLDER, and a second call goes on from there. Only `time`
needs a GPU, and it should have the machine to itself.
"""

import argparse
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tools.cuda import forms, nets
from tools.cuda.race import Race, Results, Settings
from tools.cuda.standings import print_standings
from tools.cuda.workers import Crew

STEPS = ("export", "prepare", "time", "table")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("nets", nargs="*", default=list(nets.NETS), help=", ".join(nets.NETS))
    add("--step", choices=STEPS, action="append", help="repeatable; default: all")
    add(
        "--variant", action="append", default=[], help="more flags, as in --variant='--skip layout'"
    )
    add("--without", choices=forms.FORMS[1:], action="append", default=[], help="leave a form out")
    add("--again", action="store_true", help="prepare the CUDA forms anew, and time anew")
    add("--kernels", action="store_true", help="list where the time of the CUDA forms goes")
    add(
        "--estimate",
        action="store_true",
        help="without a GPU: count and estimate, and time nothing",
    )
    add("--no-capture", action="store_true", help="time no CUDA graphs")
    add("--results", type=Path, help="default: FOLDER/results.json")
    add("--provider", choices=["cuda", "cpu"], default="cuda")
    add("--processes", type=int, default=os.cpu_count())
    add("--together", type=int, default=4, help="nets on the card at once, of up to 15 GB each")
    add("--seconds", type=float, default=0.02, help="for each of a time's three rounds")
    add("--patience", type=float, default=120, help="seconds to write or load one form")
    return parser


def _read(path: Path) -> dict[str, Results]:
    return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}


def time_all(names: list[str], settings: Settings, together: int, path: Path) -> None:
    """Adds each net to the file as soon as it is timed."""
    table, crew, start = _read(path), Crew(), time.monotonic()
    races = {name: Race(name, settings, crew) for name in names}
    pool = ThreadPoolExecutor(together)
    try:
        running = {pool.submit(race.run): name for name, race in races.items()}
        for done in as_completed(running):
            done.result()
            table[running[done]] = races[running[done]].results
            path.write_text(json.dumps(table), "utf-8")
            print(f"{running[done]}: timed after {time.monotonic() - start:.0f} s", flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        crew.close()


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    folder, names, steps = arguments.folder, arguments.nets, arguments.step or STEPS
    if unknown := [name for name in names if name not in nets.NETS]:
        parser.error(f"no net is named {unknown[0]}")
    chosen = [form for form in forms.FORMS if form not in arguments.without]
    chosen += [f"{forms.OURS} {flags}" for flags in arguments.variant]
    path = arguments.results or folder / "results.json"
    if "prepare" in steps and arguments.again:
        for name in names:
            for form in filter(forms.is_ours, chosen):
                forms.forget(folder, name, form)
    if "export" in steps or "prepare" in steps:
        wanted = chosen if "prepare" in steps else []
        forms.write_all(folder, names, wanted, arguments.processes, arguments.patience)
    if arguments.estimate:
        # Not at the top, as each worker imports this module and has no use for normfold.
        from tools.cuda.estimate import print_estimates

        print_estimates(folder, names, chosen)
        return
    if "time" in steps:
        is_cuda = arguments.provider == "cuda"
        settings = Settings(
            folder,
            tuple(chosen),
            arguments.provider,
            arguments.seconds,
            arguments.patience,
            captures=is_cuda and not arguments.no_capture,
            profiles=is_cuda and arguments.kernels,
        )
        timed = {} if arguments.again else _read(path)
        time_all([name for name in names if name not in timed], settings, arguments.together, path)
    if "table" in steps:
        table = _read(path)
        print_standings({name: table[name] for name in names if name in table})


if __name__ == "__main__":
    # A paused worker would outlive a plain termination.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    main()
