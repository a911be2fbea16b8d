"""Faults that ordinary inputs do not show, and harmless differences that look like faults."""

import numpy as np
import pytest
import torch

import normfold
from normfold.errors import RunError
from normfold.testing import assert_parity
from normfold.verify.measure import tables
from tests.cases.builder import ints
from tests.helpers import case_of, graph, parse


def check(build, **options):
    """`build` makes the reference for False, and the candidate for True."""
    models = (case_of(lambda g, c=changed: build(g, c)).model for changed in (False, True))
    return normfold.check(*models, **options)


def token_ids(g):
    return g.input("N", "T", values=[np.ones((2, 5), np.int64), np.ones((3, 3), np.int64)])


def one_row_of_a_table(g, faulty):
    table = g.weight(5000, 8)
    table[4321] *= 1 + faulty
    return g.Gather(table, token_ids(g), out="y")


def row_of_a_table_that_took_in_a_scale(g, faulty):
    table = g.weight(5000, 8)
    if not faulty:
        return g.Mul(g.Gather(table, token_ids(g)), 4.0, out="y")
    table[4321] = 0
    return g.Gather(table * 4, token_ids(g), out="y")


def row_of_a_transposed_table(g, faulty):
    table = g.weight(8, 5000)
    table[:, 4321] *= 1 + faulty
    return g.Gather(g.Transpose(table), token_ids(g), out="y")


def one_entry_of_a_map(g, faulty):
    labels = np.arange(5000)
    labels[4321] += faulty
    return g.Gather(labels, token_ids(g), out="y")


def late_positions(g, faulty):
    table, x = g.weight(512, 8), g.input("N", "T", 8)
    table[400:] *= not faulty
    return g.Add(x, g.Slice(table, ints(0), g.Shape(x, start=1, end=2)), out="y")


def padding_id(g, faulty):
    ids = token_ids(g)
    words = g.Gather(g.weight(5000, 8), ids)
    is_padding = g.Unsqueeze(g.Equal(ids, np.int64(-faulty)), ints(2))
    return g.Where(is_padding, 0.0, words, out="y")


def beside_a_suppressed_logit(g, faulty):
    return g.Gemm(g.input("N", 4), g.weight(4, 3) * (1 + faulty), np.array([0, 0, -1e9]), out="y")


def upper_bound(g, faulty):
    return g.Clip(g.input("N", 8), 0.0, 1e9 if faulty else 6.0, out="y")


def odd_sizes(g, faulty):
    x = g.input("N", 2, "H", "W")
    return g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=int(faulty), out="y")


def long_sequence(g, faulty):
    return g.Slice(g.input("N", "T", 4), ints(0), ints(64 if faulty else 2**40), ints(1), out="y")


def single_token(g, faulty):
    x = g.input("N", "T", 4)
    count = g.Cast(g.Shape(x, start=1, end=2), to=1)
    return g.Div(x, g.Max(count, 2.0) if faulty else count, out="y")


def branch_not_taken(g, faulty):
    x = g.input("N", "T", 4)
    is_vast = g.Greater(g.Size(x), np.int64(10**9))
    rare, usual = g.branch(lambda: g.Mul(x, 2.0 + faulty)), g.branch(lambda: g.Neg(x))
    return g.If(is_vast, then_branch=rare, else_branch=usual, out="y")


def large_integers(g, faulty):
    return g.Add(token_ids(g), np.int64(2**60 + faulty), out="y")


@pytest.mark.parametrize(
    "build",
    [
        one_row_of_a_table,
        row_of_a_table_that_took_in_a_scale,
        row_of_a_transposed_table,
        one_entry_of_a_map,
        late_positions,
        padding_id,
        beside_a_suppressed_logit,
        upper_bound,
        odd_sizes,
        long_sequence,
        single_token,
        branch_not_taken,
        large_integers,
    ],
)
def test_fault_is_seen(build):
    assert check(build).verdict == "differ"
    assert check(lambda g, _: build(g, False))


def test_absent_optional_is_tried():
    text = """g (float[N] x, optional(float[1]) o) => (float[N] y) <float[1] c = {%d}>
        { has = OptionalHasElement(o) no = Not(has) f = Cast<to = 1>(no) s = Mul(f, c)
          y = Add(x, s) }"""
    assert normfold.check(parse(text % 1), parse(text % 2)).verdict == "differ"


def test_table_that_took_in_a_scale_is_no_alarm():
    def build(g, folded):
        table, ids = g.weight(50, 8), token_ids(g)
        table[0] = 0
        words = g.Gather(table * 4, ids) if folded else g.Mul(g.Gather(table, ids), 4.0)
        return g.Tanh(words, out="y")

    assert check(build)


def test_large_weights_that_begin_alike_are_no_twins():
    def build(g, faulty):
        table = g.weight(20000, 8)
        table[-1] *= 1 + faulty
        return g.Gather(table, token_ids(g), out="y")

    report = check(build, inputs={"x": np.ones((2, 5), np.int64)})
    assert report.verdict == "differ" and "in 1 of its rows" in report.explanation


@pytest.mark.parametrize(("last_row", "verdict"), [(1, "agree"), (2, "inconclusive")])
def test_changed_table_that_cannot_be_read_whole_is_no_agreement(last_row, verdict, monkeypatch):
    def refuse(*_):
        raise RunError("no kernel")

    def build(g, changed):
        table = g.weight(50, 8)
        table[-1] *= last_row if changed else 1
        return g.Gather(table, token_ids(g), **({"axis": 0} if changed else {}), out="y")

    monkeypatch.setattr(tables.Table, "pieces", refuse)
    assert check(build, inputs={"x": np.ones((2, 5), np.int64)}).verdict == verdict


@pytest.mark.parametrize(("fill", "agrees"), [(-1e9, True), (-3e38, True), (-1.0, False)])
def test_fill_of_an_attention_mask_need_only_be_low(fill, agrees):
    def build(g, changed):
        x = g.input("N", "T", 4)
        mask = g.input("N", "T", name="m", values=[np.ones((2, 5), int), np.ones((3, 3), int)])
        hidden = g.Sub(1.0, g.Unsqueeze(g.Cast(mask, to=1), ints(1)))
        scores = g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))
        return g.Softmax(g.Add(scores, g.Mul(hidden, fill if changed else -1e4)), out="y")

    assert bool(check(build)) == agrees
    x = np.random.default_rng(0).standard_normal((2, 5, 4), np.float32)
    assert not agrees or check(build, inputs={"x": x, "m": np.ones((2, 5), int)})


def test_order_of_a_long_sum_is_no_alarm():
    def build(g, changed):
        x = g.Relu(g.conv(g.input(1, 3, 512, 512), 3, 16))
        return g.ReduceMean(x, axes=[2, 3], out="y") if changed else g.GlobalAveragePool(x, out="y")

    assert check(build) and check(lambda g, changed: build(g, not changed))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.nn.utils.weight_norm, torch.jit.script])
def test_modules_that_are_hard_to_copy_or_to_call(wrap, tmp_path):
    module, x = wrap(torch.nn.Linear(8, 8)), torch.randn(2, 8, requires_grad=True)
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    assert assert_parity(module, tmp_path / "m.onnx", inputs={"x": x})
    with pytest.raises(AssertionError, match="the module raises"):
        assert_parity(torch.nn.Linear(7, 8), tmp_path / "m.onnx")


@pytest.mark.parametrize("kind", ["float", "float[4]"])
def test_even_a_tiny_input_is_negative_once(kind):
    models = (parse(f"g ({kind} x) => ({kind} y) {{ y = {op}(x) }}") for op in ("Abs", "Relu"))
    assert normfold.check(*models).verdict == "differ"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("second", "verdict"), [("Tanh", "agree"), ("Softsign", "differ")])
def test_a_value_that_is_computed_twice_is_one_tensor(second, verdict, order):
    text = "(float[N,4] x) => (float[N,4] y) {{ a = Tanh(x) {} y = Relu(s) }}"
    twice = graph(text.format(f"b = {second}(x) c = Cast<to=1>(b) s = Add(a, c)"))
    once = graph(text.format("s = Add(a, a)"))
    assert normfold.check(*(twice, once)[::order]).verdict == verdict
