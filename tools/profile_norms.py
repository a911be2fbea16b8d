"""The ceiling: the share of each model's time that onnxruntime spends on norms and affines."""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import normfold
from models.corpus.catalog import MODELS, built, inputs_of
from tools.tables import print_table

_RUNS = 7
_STATISTICS = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceMin", "ReduceMax", "Sqrt"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Reciprocal", "Where", "Cast"}
_LAYOUT = {"Transpose", "ReorderInput", "ReorderOutput"}


def norm_nodes(graph: onnx.GraphProto) -> set[str]:
    """In the graph as onnxruntime runs it: norms, constant affines, and layout changes by them."""
    constants = {tensor.name for tensor in graph.initializer}
    producer = {name: node for node in graph.node for name in node.output}
    found, statistics = set(), set()
    for node in graph.node:
        kind, sources = node.op_type, [producer[name] for name in node.input if name in producer]
        is_arithmetic = kind in _ARITHMETIC
        from_statistics = [source.name in statistics for source in sources]
        is_pooled = kind == "GlobalAveragePool" and not node.domain
        if kind in _STATISTICS or is_pooled or (is_arithmetic and sources and all(from_statistics)):
            statistics.add(node.name)
        is_square = kind == "Mul" and node.input[0] == node.input[1]
        is_affine = kind in ("Add", "Sub", "Mul", "Div") and constants.intersection(node.input)
        is_bias = kind == "Add" and any("MatMul" in source.op_type for source in sources)
        in_norm = node.name in statistics or is_square or (is_arithmetic and any(from_statistics))
        if "Norm" in kind or "_bn_" in node.name or in_norm or (is_affine and not is_bias):
            found.add(node.name)
    beside = set()
    for node in graph.node:
        for source in (producer[name] for name in node.input if name in producer):
            for one, other in ((node, source), (source, node)):
                if one.op_type in _LAYOUT and other.name in found:
                    beside.add(one.name)
    return found | beside


def node_times(
    path: Path, feeds: dict[str, np.ndarray], folder: Path
) -> dict[tuple[str, str], float]:
    """The least milliseconds, by name and op type. It leaves the graph that ran in the folder."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    for _ in range(_RUNS):
        session.run(None, feeds)
    durations = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time"):
            name = event["name"].removesuffix("_kernel_time")
            durations[name, event["args"]["op_name"]].append(event["dur"] / 1e3)
    return {node: min(times) for node, times in durations.items()}


def profile(path: Path, feeds: dict[str, np.ndarray], folder: Path) -> tuple[float, Counter[str]]:
    """Milliseconds in all nodes, and in norm nodes by op type."""
    times = node_times(path, feeds, folder)
    chosen, by_op = norm_nodes(onnx.load(folder / "loaded.onnx").graph), Counter[str]()
    for (name, op_type), time in times.items():
        if name in chosen:
            by_op[op_type] += time
    return sum(times.values()), by_op


def rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        source = built(name)
        feeds = dict(np.load(inputs_of(source)))
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            normfold.optimize(source, check=False).save(folder / "new.onnx")
            before, after = (profile(path, feeds, folder) for path in (source, folder / "new.onnx"))
        ceiling, rest = before[1].total() / before[0], after[1].total() / after[0]
        # As shares of each run, so that a slower moment of the machine cancels out.
        taken = 1 - (rest / (1 - rest)) / (ceiling / (1 - ceiling)) if ceiling > 0.01 else None
        largest = after[1].most_common(1)[0][0] if rest > 0.01 else ""
        yield [
            name,
            f"{ceiling:.0%}",
            f"{rest:.0%}",
            "" if taken is None else f"{taken:.0%}",
            largest,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="MODEL")
    header = ["model", "ceiling", "share after", "taken", "largest remainder"]
    print_table(header, rows(parser.parse_args().names))


if __name__ == "__main__":
    main()
