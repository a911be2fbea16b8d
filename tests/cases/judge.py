"""Judge a result with onnx and onnxruntime alone, so that normfold never marks its own work."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime as ort

from tests.cases.builder import F64
from tests.cases.registry import Case

TOLERANCE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-9}  # Times the largest |output|.


def walk(nodes) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk(graph.node)


def op_counts(model: onnx.ModelProto) -> Counter:
    """Op types in the main graph, its subgraphs and local functions (each body counted once)."""
    bodies = (model.graph, *model.functions)
    return Counter(node.op_type for body in bodies for node in walk(body.node))


def run(model: onnx.ModelProto, feeds: list[dict], optimized=False) -> list[list[np.ndarray]]:
    """Outputs for each feed, from onnxruntime on CPU with graph optimizations off or on."""
    options = ort.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def validity_errors(model: onnx.ModelProto) -> list[str]:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [f"checker: {error}"]
    return []


def structure_errors(case: Case, model: onnx.ModelProto) -> list[str]:
    counts = op_counts(model)
    wanted = dict.fromkeys(case.expect.absent, 0) | case.expect.present
    for ops, count in case.expect.together.items():
        counts[ops], wanted[ops] = sum(counts[op] for op in ops), count
    return [f"{op}: {counts[op]}, expected {n}" for op, n in wanted.items() if counts[op] != n]


def parity_errors(case: Case, model: onnx.ModelProto, *, eval_mode: bool = True) -> list[str]:
    """Compare with the case's model, or with its eval-mode reference if it has one and `eval_mode`.

    Outputs must keep their names and order. Those the reference lacks may be kept or dropped.
    """
    truth = case.reference if eval_mode and case.reference is not None else case.model
    names = [output.name for output in model.graph.output]
    original = [output.name for output in case.model.graph.output]
    if names not in (original, original[: len(truth.graph.output)]):
        return [f"outputs are {names}, expected {original}"]
    expected = run(truth, case.feeds)
    try:
        actual = run(model, case.feeds)
    except Exception as error:  # onnxruntime's exceptions share no narrower base class.
        return [f"onnxruntime: {error}"]
    errors = []
    for i, (wanted, found) in enumerate(zip(expected, actual)):
        for name, a, b in zip(names, wanted, found):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                errors.append(f"feed {i}, {name}: {b.dtype}{b.shape}, expected {a.dtype}{a.shape}")
                continue
            gap = np.abs(a.astype(F64) - b).max() / np.abs(a.astype(F64)).max()
            if not gap <= TOLERANCE[a.dtype.name]:  # Also true for NaN.
                errors.append(f"feed {i}, {name}: relative error {gap:.2g}")
    return errors
