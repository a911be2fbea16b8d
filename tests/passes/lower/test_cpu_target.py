"""Projections, tied tables and Adds under --target onnxruntime-cpu, each beside a near miss."""

import json
from collections import Counter

import numpy as np
import pytest

import normfold
from normfold.targets import cpu
from tests.cases import REGISTRY, judge
from tests.helpers import graph, noise, op_types, reasons
from tools import cpu_costs

TARGET = "onnxruntime-cpu"
WIDTH = 384
NUMBERS = {
    **{name: noise(WIDTH, WIDTH, seed=seed) / 20 for seed, name in enumerate("ABC")},
    "W": noise(WIDTH, 3 * WIDTH) / 20,
    "b": noise(WIDTH),
    "w": noise(3 * WIDTH),
    "T": noise(500, WIDTH),
    "tied": noise(500, WIDTH).T,
    "nearly": noise(500, WIDTH).T + np.eye(WIDTH, 500, 499),
    "by_heads": [0, 0, 6, 192],
    "zero": [0],
    "third": [WIDTH],
    "all": [3 * WIDTH],
    "last": [-1],
    "rows": [1],
}
STEP, TEXT = f"float[1,1,{WIDTH}] x", f"float[n,t,{WIDTH}] x"
THREE = "q = MatMul(x, A) k = MatMul(x, B) v = MatMul(x, C) m = Mul(q, k) y = Sub(m, v)"
PACKED = "h = MatMul(x, W) s = Add(h, w)"
TOGETHER = "m = Mul(q, k) y = Sub(m, v)"
SITES = {
    "one step": (STEP, THREE, {"MatMul": 1, "Split": 1}),
    "a text": (TEXT, THREE, {"MatMul": 3, "Split": 0}),
    "a shared weight": (
        STEP,
        "q = MatMul(x, A) k = MatMul(x, B) v = MatMul(k, B) y = Mul(q, v)",
        {"Split": 0},
    ),
    "packed": (TEXT, f"{PACKED} q, k, v = Split<axis=2>(s) {TOGETHER}", {"MatMul": 3, "Split": 0}),
    "packed for one step": (STEP, f"{PACKED} q, k, v = Split<axis=2>(s) {TOGETHER}", {"Split": 1}),
    "packed by heads": (
        TEXT,
        f"""{PACKED} r = Reshape(s, by_heads) q, k, v = Split<axis=3>(r) m = Mul(q, k) z = Sub(m, v)
        y = ReduceMax<axes=[2], keepdims=0>(z)""",
        {"MatMul": 3, "Split": 0},
    ),
    "sliced": (
        TEXT,
        f"""{PACKED} q = Slice(s, zero, third, last) k = Slice(s, third, all, last)
        y = Concat<axis=2>(k, q)""",
        {"MatMul": 2, "Slice": 0},
    ),
    "also needed whole": (
        TEXT,
        f"{PACKED} q, k, v = Split<axis=2>(s) y = Concat<axis=2>(s, v, k, q)",
        {"MatMul": 1},
    ),
    "split by rows": (
        f"float[1,300,{WIDTH}] x",
        f"{PACKED} q, k, v = Split<axis=1>(s) {TOGETHER}",
        {"MatMul": 1},
    ),
    "a residual before a norm": (
        TEXT,
        "r = Relu(x) h = MatMul(r, A) s = Add(h, x) y = LayerNormalization(s, b, b)",
        {"Sum": 1, "Add": 0},
    ),
    "a residual before anything else": (
        TEXT,
        "r = Relu(x) h = MatMul(r, A) s = Add(h, x) y = Relu(s)",
        {"Sum": 0},
    ),
}


def lowered(ports, body, **options):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in NUMBERS.items() if name in words}
    model = graph(f"({ports}) => (float[i,j,l] y) {{ {body} }}", 17, **used)
    result = normfold.optimize(model, **{"target": TARGET, "strict": True} | options)
    assert judge.validity_errors(result.model) == []
    assert all(item.verdict == "agree" for item in result.report.comparisons)
    return result


@pytest.mark.parametrize("name", SITES)
def test_site(name):
    ports, body, ops = SITES[name]
    counts = Counter(op_types(lowered(ports, body).model))
    assert {op: counts[op] for op in ops} == ops


@pytest.mark.parametrize(
    ("weight", "target", "tables"),
    [("tied", TARGET, 1), ("nearly", TARGET, 2), ("tied", "onnxruntime", 2)],
)
def test_a_tied_table_is_stored_once(weight, target, tables):
    body = f"e = Gather(T, x) r = Relu(e) h = Mul(r, b) y = MatMul(h, {weight})"
    stored = lowered("int64[n,t] x", body, target=target).model.graph.initializer
    assert sum(500 in tensor.dims for tensor in stored) == tables


@pytest.mark.parametrize("name", list(REGISTRY)[1::3])
def test_case_lowers(name):
    result = normfold.optimize(REGISTRY[name]().model, target=TARGET)
    assert result.report.verdict != "differ" and "check-failed" not in reasons(result)
    assert "CUDA" not in result.report.explanation


def test_the_table_has_the_shapes_of_its_tool():
    sites = json.loads(cpu.TABLE.read_bytes())["sites"]
    shapes = {name: own.split() for name, own in cpu_costs.SHAPES.items()}
    assert {name: site["shapes"] for name, site in sites.items()} == shapes
