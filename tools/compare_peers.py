"""normfold beside other optimizers, on the whole corpus, which is built first if need be.

Norms are counted by models/census.py, which does not use normfold. Kokoro's 10 are fused, but
count for their Reshapes. "Broken" means a crash, an unreadable file or other outputs. Own time is
the whole command, run once, over the faster of onnxsim and onnxslim unchecked. onnxsim gets its
best opset for each model, and onnxruntime is its offline optimizer at the extended level.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx

import normfold
from models.census import norms_left
from models.corpus.catalog import MODELS, built, inputs_of
from normfold.commands import judging, reporting
from normfold.commands.prepared import prepared
from normfold.io import protos
from normfold.io.load import load
from normfold.options import Settings
from normfold.runners.runtime import Runtime
from normfold.verify.gate import Rigour
from tools import peers
from tools.measure import measure
from tools.tables import print_table

FLAGS = {
    "normfold": (),
    "normfold --simplify": ("--simplify",),
    "normfold generic": ("--target", "generic"),
}
PEERS = ("onnxsim", "onnxslim", "onnxscript", "onnxruntime")
TOOLS = (*FLAGS, *PEERS)


@dataclass
class Run:
    """One tool on one model. A model that it breaks counts as left unoptimized."""

    model: str
    tool: str
    left: int
    problem: str = ""
    parity: str = ""
    seconds: float = 0
    megabytes: float = 0
    checked_seconds: float = 0
    nodes: int = 0  # Constants aside. For onnxslim, once normfold has followed it.
    growth: float = 1
    speedup: float = 1
    interval: tuple[float, float] = (1, 1)


def is_valid(path: Path) -> bool:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def nodes_in(model: onnx.ModelProto) -> int:
    return sum(node.op_type != "Constant" for node in protos.all_nodes(model))


def end_to_end(source: Path, output: Path) -> normfold.Report:
    """The outputs alone decide here; tools.fault_study covers the layer checks."""
    settings, models = Settings.of({"inputs": inputs_of(source)}), (load(source), load(output))
    report = reporting.new_report("check", models[0], settings)
    with Runtime(settings) as runtime:
        old, new = (prepared(model, runtime, report, "train" in source.stem) for model in models)
        judging.judge(report, runtime, old.model, new.model, new.implied, Rigour(layers=False))
    return report


def attempt(source: Path, tool: str, output: Path, flags: tuple[str, ...], repeats: int) -> Run:
    command = peers.command(tool.split()[0], source, output, *flags)
    usage = min((measure(command) for _ in range(repeats)), key=lambda usage: usage.seconds)
    run = Run(source.stem, tool, norms_left(source), "", "", usage.seconds, usage.megabytes)
    if usage.status or not output.exists():
        run.problem = "crashed"
        return run
    try:
        report = end_to_end(source, output)
    except normfold.InputError:
        run.problem = "wrong"
        return run
    run.parity = report.verdict.value
    if run.parity == "differ" or "the candidate does not" in report.explanation:
        run.problem = "wrong"
    else:
        run.left, run.growth = norms_left(output), output.stat().st_size / source.stat().st_size
        run.problem = "" if is_valid(output) or not is_valid(source) else "non-standard"
    return run


def best_attempt(source: Path, tool: str, folder: Path, repeats: int) -> tuple[Run, Path]:
    output = folder / f"{TOOLS.index(tool)}.onnx"
    flags = ("--no-check", *FLAGS[tool]) if tool in FLAGS else ()
    best = attempt(source, tool, output, flags, 1 if tool in PEERS[2:] else repeats)
    if tool in ("normfold --simplify", "onnxslim") and not best.problem:
        best.nodes = nodes_in(normfold.optimize(output, check=False).model)
    if tool == "normfold":
        best.checked_seconds = measure(peers.command(tool, source, output)).seconds
    for opset in peers.ONNXSIM_OPSETS if tool == "onnxsim" else ():
        tuned, flags = folder / f"{tool}-{opset}.onnx", ("--target-opset", str(opset))
        if not best.left or measure(peers.command(tool, source, tuned, *flags)).status:
            continue
        if (
            norms_left(tuned) < best.left
            and not (run := attempt(source, tool, tuned, flags, 1)).problem
        ):
            run.seconds, run.megabytes = best.seconds, best.megabytes
            best, output = run, tuned
    return best, output


def compare(name: str, tools: list[str], seconds: float, repeats: int) -> list[Run]:
    source = built(name)
    with tempfile.TemporaryDirectory() as folder:
        results = [best_attempt(source, tool, Path(folder), repeats) for tool in tools]
        sound = [(run, path) for run, path in results if run.problem in ("", "non-standard")]
        paths = [path for _, path in sound]
        report = normfold.bench(source, *paths, inputs=inputs_of(source), seconds=seconds)
    for (run, _), timing in zip(sound, report.timings[1:]):
        run.speedup, run.interval = timing.speedup, (timing.interval[0], timing.interval[1])
    return [run for run, _ in results]


def _spread(ratios: list[float]) -> str:
    if not ratios or not all(ratios):
        return ""
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"{mean:.2f} (median {median:.2f}, at most {max(ratios):.2f})"


def summary(runs: list[Run], tools: list[str]) -> Iterator[list[str]]:
    by_tool = {tool: [run for run in runs if run.tool == tool] for tool in tools}
    rivals = [by_tool[tool] for tool in ("onnxsim", "onnxslim") if tool in tools]
    fastest = [min(run.seconds for run in pair) for pair in zip(*rivals)]

    def relative(seconds: list[float]) -> str:
        return _spread([own / rival for own, rival in zip(seconds, fastest)])

    def to_onnxslim(own: list[Run], figure: str) -> str:
        pairs = (
            [getattr(run, figure) for run in pair] for pair in zip(own, by_tool.get("onnxslim", ()))
        )
        return _spread([ours / theirs for ours, theirs in pairs if theirs])

    lines = {
        "norms left": lambda own: sum(run.left for run in own),
        "crashed or wrong": lambda own: sum(run.problem in ("crashed", "wrong") for run in own),
        "fails onnx's checker": lambda own: sum(run.problem == "non-standard" for run in own),
        "parity not judged": lambda own: sum(run.parity == "inconclusive" for run in own),
        "speed-up, geometric mean": lambda own: (
            f"{statistics.geometric_mean(r.speedup for r in own):.3f}"
        ),
        "speed-up, median": lambda own: f"{statistics.median(r.speedup for r in own):.3f}",
        "speed-up, lowest": lambda own: f"{min(run.speedup for run in own):.3f}",
        "own time, unchecked": lambda own: relative([run.seconds for run in own]),
        "own time, checked": lambda own: relative([run.checked_seconds for run in own]),
        "own time, over onnxslim's": lambda own: to_onnxslim(own, "seconds"),
        "nodes, over onnxslim + normfold": lambda own: to_onnxslim(own, "nodes"),
        "size, at most": lambda own: f"{max(run.growth for run in own):.3f}",
        "peak memory, MB": lambda own: f"{max(run.megabytes for run in own):.0f}",
    }
    for label, figure in lines.items():
        yield [label, *(str(figure(by_tool[tool])) for tool in tools)]


def plot(runs: list[Run], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "normfold", "font.size": 9})
    ours = sorted((run for run in runs if run.tool == "normfold"), key=lambda run: run.speedup)
    names = [run.model for run in ours]
    figure, axes = plt.subplots(figsize=(7.5, 7), layout="constrained")
    axes.barh(names, [run.speedup - 1 for run in ours], left=1, color="#2a7fbf", label="normfold")
    axes.hlines(names, *zip(*(run.interval for run in ours)), color="black", linewidth=0.8)
    for tool, marker in zip(PEERS, "os^D"):
        own = [run for run in runs if run.tool == tool]
        axes.scatter(
            [r.speedup for r in own],
            [r.model for r in own],
            12,
            marker=marker,
            label=tool,
            zorder=3,
            color=f"C{PEERS.index(tool) + 1}",
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="speed-up over the original; lines are 95% intervals", ylim=(-1, len(names)))
    axes.legend(loc="lower right")
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument(
        "--repeats", type=int, default=1, help="of a tool's own time; the least counts"
    )
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--plot", type=Path, help="draw the speed-ups here")
    arguments = parser.parse_args()
    tools, runs = arguments.tool or list(TOOLS), list[Run]()

    def rows() -> Iterator[list[str]]:
        for name in arguments.names:
            own = compare(name, tools, arguments.seconds, arguments.repeats)
            runs.extend(own)
            if arguments.json:
                arguments.json.write_text(json.dumps([asdict(run) for run in runs], indent=1))
            cells = (f"{run.left}, {run.speedup:.2f}× {run.problem}".strip() for run in own)
            yield [name, str(norms_left(built(name))), *cells]

    print_table(["norms left, speed-up", "original", *tools], rows())
    print_table(["", *tools], summary(runs, tools))
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
