"""Shorthands for building graphs and for judging what normfold makes of them."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx

import normfold
from normfold.options import Settings
from normfold.runners.runtime import Runtime
from tests.cases import judge
from tests.cases.builder import Builder
from tests.cases.registry import Case, Expect

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "models" / "demo.onnx"
TARGETS = ("onnxruntime", "generic")
PRIMITIVES = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "Sqrt", "Pow"}


def parse(text, opset=17, ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def case_of(build, name="graph", **options):
    """A case from a function that fills a Builder and returns the outputs."""
    g = Builder(name, **options)
    return Case(name, "", "", g.model(build(g)), g.feeds, Expect())


def op_types(model):
    return [node.op_type for node in judge.walk(model.graph.node) if node.op_type != "Constant"]


def reasons(result):
    return [site.reason for site in result.report.sites if site.reason]


def optimized(case, **options):
    """The result, once it has proved valid, equal to the case, and final."""
    result = normfold.optimize(case.model, **options)
    assert judge.validity_errors(result.model) == []
    assert judge.parity_errors(case, result.model) == []
    assert not {"check-failed", "check-impossible"} & set(reasons(result))
    assert normfold.optimize(result.model, **options | {"check": False}).model == result.model
    return result


def rewritten(build, *, opset=17, dtype=np.float32, raise_to="auto", **options):
    return optimized(case_of(build, opset=opset, dtype=dtype), opset=raise_to, **options)


def run(model, **feeds):
    return judge.run(model, [feeds])[0]


def initializer(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def command(*arguments, **options):
    """The program, in a process of its own."""
    line = [sys.executable, "-m", "normfold", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def graph(text, opset=17, **weights):
    """A model from a signature and a body. Python floats and float64 arrays become float32."""
    model = parse(f"g {text}", opset, ir_version=10)
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def decoder(window=1024, ids="int64", **parts):
    """One head of windowed causal attention. `parts` are lines of it, or further constants."""
    lines = {
        "positions": "f = Cast<to=1>(p)",
        "lookup": "e = Gather(table, ids)",
        "near": "near = Less(d, window)",
        "keys": "k = Cast<to=9>(mask)",
        "tail": "y = MatMul(a, h)",
    }
    lines |= {name: parts.pop(name) for name in lines.keys() & parts.keys()}
    text = """({ids}[b,t] ids, {ids}[b,t] mask) => (float[b,t,8] y) {{
        size_ = Shape(ids) t = Gather(size_, one) p = Range(zero, t, one) {positions}
        column = Unsqueeze(f, last) angle = Mul(column, rates) wave = Sin(angle)
        {lookup} h = Add(e, wave) g = Transpose<perm=[0,2,1]>(h) scores = MatMul(h, g)
        row = Unsqueeze(p, last) d = Sub(row, p) past = GreaterOrEqual(d, zero) {near}
        {keys} wide = Unsqueeze(k, last) causal = And(past, near) seen = And(causal, wide)
        bias = Where(seen, none, fill) masked = Add(scores, bias) a = Softmax(masked) {tail} }}"""
    constants = {"zero": 0, "one": 1, "last": [1], "window": window, "none": 0.0, "fill": -1e9}
    constants |= {"table": noise(500, 8) / 2, "rates": 0.5 ** np.arange(8)}
    return graph(text.format(ids=ids, **lines), **constants | parts)


@cache
def why_no_cuda():
    with Runtime(Settings.of({"provider": "cuda"})) as runtime:
        return runtime.missing_provider()
