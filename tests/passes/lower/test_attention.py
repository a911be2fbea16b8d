"""Attention and rotary positions as fused ops, with near misses. On a GPU its kernels run too."""

from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
import pytest

import normfold
from normfold.graph.patch import ints, make
from normfold.io.load import load
from normfold.options import Settings
from normfold.passes.lower import attention as lowering
from normfold.passes.lower import attention_masks, attention_ops
from normfold.report import sites as report_sites
from normfold.runners.runtime import Runtime
from tests.cases import attention as cases
from tests.cases import judge
from tests.cases.attention import ATTENTIONS, CAPPED, ROTATIONS, SIZE, plain
from tests.cases.builder import F16, F32, Builder
from tests.helpers import noise, op_types, reasons

TARGET, CPU = "onnxruntime-cuda", "onnxruntime-cpu"
OP, STANDARD = "MultiHeadAttention", "Attention"
SITES = ATTENTIONS | ROTATIONS | CAPPED
FORMS = [(name, op) for op in (OP, STANDARD) for name in SITES if op != OP or name not in CAPPED]
# The batch, the queries and the keys. Kernels are chosen by whether each is a multiple of 8, and go
# through the keys in blocks of up to 128.
SIZES = [(3, 5, 7), (1, 1, 13), (2, 8, 24), (2, 13, 16), (3, 8, 8), (2, 264, 264), (2, 263, 267)]
MASKS = {
    "none": lambda keys, row: keys >= 0,
    "left padding": lambda keys, row: keys >= len(keys) * (row + 2) // 5,
    "holes": lambda keys, row: (keys + row) % 3 != 1,
    "all padding": lambda keys, row: keys >= (0 if row % 2 else len(keys)),
}


class _Builder(Builder):
    """Declares inputs without feeding them. `like` is the type whose fills it uses."""

    def __init__(self, dtype, like):
        super().__init__("attention", dtype=dtype)
        self.like, self.declared = like, {}

    def input(self, *dims, name="x", values=None):
        self.declared[name] = dims
        super().input(*(1 if dim == "one" else dim for dim in dims), name=name, values=values)
        if dims[0] == "one":
            self.inputs[-1].type.tensor_type.shape.dim[0].dim_param = "one"
        return name


def built(build, dtype=F16, like=None):
    g = _Builder(dtype, like or dtype)
    return g.model(build(g)), g.declared


def lowered(build, dtype=F16, **options):
    return normfold.optimize(built(build, dtype)[0], **{"target": TARGET} | options)


@cache
def at_any_cost(name, dtype, op=OP, target=TARGET):
    """In float32 the table would leave most of these, and none of `SIZES` has a ragged bias."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            lowering, "_times", lambda _, form, *rest: (1, 0 if form.op_type == op else 2)
        )
        patch.setattr(lowering, "_RUN", 1)
        return lowered(SITES[name], dtype, target=target)


def counts(result):
    return Counter(op_types(result.model))


def feeds_for(declared, batch, length, keys, mask):
    sizes = {"N": batch, "T": length, "H": keys, "W": keys - length, "one": 1}
    feeds = {}
    for seed, (name, dims) in enumerate(declared.items()):
        shape = [sizes.get(dim, dim) for dim in dims]
        feeds[name] = noise(*shape, seed=seed).astype(F16)
        if name == "mask":
            rows = np.array([MASKS[mask](np.arange(keys), row) for row in range(shape[0])])
            rows = rows.reshape(shape[0], *[1] * (len(shape) - 2), keys)
            feeds[name] = np.broadcast_to(rows, shape).copy()
    return feeds


def typed(feeds, dtype):
    return {name: a if a.dtype == bool else a.astype(dtype) for name, a in feeds.items()}


def assert_like_the_primitives(name, op, dtype, provider, target=TARGET):
    """Which run in float32 on the CPU."""
    result, (reference, declared) = (
        at_any_cost(name, dtype, op, target),
        built(SITES[name], F32, dtype),
    )
    assert result.report and not reasons(result), result.report.explanation
    assert counts(result)[op] and not counts(result)["Softmax"]
    runs = [
        (*sizes, mask) for sizes in SIZES for mask in (MASKS if "mask" in declared else ["none"])
    ]
    samples = [feeds_for(declared, *run) for run in runs]
    expected = judge.run(reference, [typed(feeds, F32) for feeds in samples])
    with Runtime(Settings.of({"provider": provider})) as runtime:
        actual = runtime.run(load(result.model), provider, [typed(f, dtype) for f in samples])
    wrong = [
        (run, float(gap))
        for run, wanted, found in zip(runs, expected, actual)
        for a, b in zip(wanted, found.values())
        if not (gap := np.abs(a - b).max() / (np.abs(a).max() or 1))
        <= judge.TOLERANCE[np.dtype(dtype).name]
    ]
    assert wrong == []


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("name", "op"), FORMS)
def test_keeps_its_results(name, op, dtype):
    assert_like_the_primitives(name, op, dtype, "cpu")


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("name", ["guarded", "grouped, guarded", "cache", "cache, sliced flags"])
def test_the_guard_of_the_cpu_kernel_needs_no_flags(name, dtype):
    assert_like_the_primitives(name, STANDARD, dtype, "cpu", CPU)
    assert not counts(at_any_cost(name, dtype, STANDARD, CPU))["ReduceMax"]
    assert counts(at_any_cost(name, dtype, STANDARD, f"{CPU}:1.27"))["ReduceMax"]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("name", "op"), FORMS)
def test_keeps_its_results_on_cuda(name, op, dtype, gpu):
    assert_like_the_primitives(name, op, dtype, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*ROTATIONS, "plain", "causal", "nearly causal", "windows"])
def test_passes_its_checks_on_cuda(name, gpu):
    result = lowered(SITES[name], provider="cuda")
    assert result.report and not reasons(result), result.report.explanation


def test_a_guard_holds_where_reduce_max_starts_from_the_lowest_number():
    """As CUDA's does in float32."""
    model, (_, declared) = onnx.ModelProto(), built(SITES["guarded"], F32)
    model.CopyFrom(at_any_cost("guarded", F32).model)
    at, most = next((i, n) for i, n in enumerate(model.graph.node) if n.op_type == "ReduceMax")
    floor = onnx.helper.make_node("Max", [most.input[0], "lowest"], ["floored"])
    most.input[0] = "floored"
    model.graph.node.insert(at, floor)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.finfo(F32).min, "lowest"))
    ((y,),) = judge.run(model, [typed(feeds_for(declared, 2, 3, 5, "all padding"), F32)])
    assert not y[0].any() and y[1].all()


@pytest.mark.parametrize(("name", "op"), FORMS)
def test_leaves_no_transposes(name, op):
    is_heads_first = name in ("heads in the batch", "windows") or (op == OP and "cache" in name)
    assert is_heads_first or not counts(at_any_cost(name, F16, op))["Transpose"]


@pytest.mark.parametrize("name", [name for name in SITES if "cache" in name])
def test_the_standard_op_grows_the_cache(name):
    graph = at_any_cost(name, F32, STANDARD).model.graph
    (node,) = (node for node in graph.node if node.op_type == STANDARD)
    assert node.input[4:] == ["old_k", "old_v"]
    assert node.output[1:] == [output.name for output in graph.output[1:]]


def measured_cache(g, scores, keys):
    count = g.Cast(g.Gather(g.Shape(keys), 2), to=cases.own_type(g))
    return g.Add(scores, g.Div(g.input(1, 1, "T", "H", name="bias"), count))


def summed_cache(g, scores, keys):
    return g.Add(scores, g.Transpose(g.ReduceMean(keys, axes=[3]), perm=[0, 1, 3, 2]))


@pytest.mark.parametrize("mask", [measured_cache, summed_cache])
def test_a_cache_that_the_bias_needs_keeps_its_concat(mask):
    result = lowered(partial(cases.cached, mask=mask), F32, target=CPU)
    (node,) = (node for node in result.model.graph.node if node.op_type == STANDARD)
    assert result.report and len(node.output) == 1 and judge.validity_errors(result.model) == []


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("added mask", ("_squeezed", lambda bias, dtype: bias)),
        ("where", ("_may_fill_a_row", lambda *_: False)),
    ],
)
def test_the_check_tries_rows_that_are_all_padding(name, spoil, monkeypatch):
    monkeypatch.setattr(attention_masks, *spoil)
    assert reasons(lowered(SITES[name], F32, target=CPU)) == ["check-failed"]


def test_the_check_tries_an_empty_cache(monkeypatch):
    def needs_a_past(inputs, mask, found, form):
        length = make("Gather", make("Shape", form.cache.keys.old.value), ints(2))
        one = make("Cast", make("Sign", length), to=onnx.TensorProto.FLOAT)
        return write([make("Mul", inputs[0], one), *inputs[1:]], mask, found, form)

    write = attention_ops._standard
    monkeypatch.setattr(attention_ops, "_standard", needs_a_past)
    assert reasons(lowered(cases.cached, F32, target=CPU)) == ["check-failed"]


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotation_is_one_op(name):
    result = at_any_cost(name, F16)
    turns = [node for node in result.model.graph.node if node.op_type == "RotaryEmbedding"]
    assert len(turns) == 2 and not counts(result)["Neg"]
    assert turns[0].input[2:] == turns[1].input[2:]


@pytest.mark.parametrize(
    "build",
    [
        partial(cases.rotated, rotate=partial(cases.rotate_halves, sign="Identity")),
        partial(cases.rotated, rotate=cases.rotate_pairs),
        partial(cases.rotated, widen=cases.each_twice),
        partial(cases.rotated, widen=lambda g, x, size: g.Concat(x, g.Abs(x), axis=-1)),
        partial(cases.stored_tables, columns=SIZE - 1),
    ],
)
def test_other_mixes_are_no_rotation(build):
    result = lowered(build)
    assert result.report and not counts(result)["RotaryEmbedding"]
    assert all(item.verdict == "agree" for item in result.report.comparisons)


def attention_nodes(name):
    return [node for node in at_any_cost(name, F16).model.graph.node if node.op_type == OP]


@pytest.mark.parametrize(
    ("name", "has_bias", "is_causal"),
    [("causal", False, True), ("nearly causal", True, False), ("zeros", False, False)],
)
def test_a_mask_is_dropped_only_if_derived(name, has_bias, is_causal):
    (node,) = attention_nodes(name)
    assert (len(node.input) > 3) == has_bias
    assert any(item.name == "unidirectional" for item in node.attribute) == is_causal


def test_layers_share_one_mask():
    first, second = attention_nodes("two layers")
    assert first.input[5] == second.input[5]
    assert counts(at_any_cost("two layers", F16))["Expand"] == 1


@pytest.mark.parametrize("name", ["cache", "one head of keys"])
def test_keys_are_not_repeated(name):
    (node,) = attention_nodes(name)
    assert {item.name: item.i for item in node.attribute}["num_heads"] < cases.HEADS


def self_attention(g, shared=cases.HEADS):
    x = g.input("N", "T", cases.HEADS * SIZE)
    k = cases.heads(g, g.MatMul(x, g.weight(cases.HEADS * SIZE, shared * SIZE) / 8), shared)
    k = cases.repeated(g, k, shared)
    return cases.attend(g, cases.heads(g, x), k, k, lambda g, x: cases.added(g, x, "N", 1, 1, "T"))


@pytest.mark.parametrize(
    "build",
    [
        self_attention,
        partial(self_attention, shared=1),
        partial(plain, before=cases.biased, length=3),
        partial(plain, before=cases.biased, keys=16),
    ],
)
def test_a_bias_is_written_if_it_cannot_be_ragged(build):
    result = lowered(build)
    (node,) = (node for node in result.model.graph.node if node.op_type == OP)
    assert result.report
    assert {item.name: item.i for item in node.attribute}["num_heads"] == cases.HEADS


def projected(g, key_bias=(), between=None):
    x, width = g.input("N", 8, cases.HEADS * SIZE), cases.HEADS * SIZE

    def dense(x, *rows):
        return g.Add(g.MatMul(x, g.weight(width, width) / 8), g.weight(*rows, width))

    y = cases.attend(g, *(cases.heads(g, dense(x, *rows)) for rows in ((), key_bias, ())))
    return dense(between(g, y) if between else y)


@pytest.mark.parametrize(
    ("build", "adds"),
    [
        (projected, 2),
        (partial(projected, key_bias=(8,)), 3),
        (partial(projected, between=lambda g, y: g.Relu(y)), 3),
    ],
)
def test_biases_of_keys_and_values_go_where_that_is_exact(build, adds):
    result = lowered(build)
    assert result.report and counts(result)[OP] and counts(result)["Add"] == adds


def shared_values(g, before=None, after=None):
    x, width = g.input("N", "T", cases.HEADS * SIZE), cases.HEADS * SIZE

    def dense(x, columns):
        return g.Add(g.MatMul(x, g.weight(width, columns) / 8), g.weight(columns))

    k, v = (cases.repeated(g, cases.heads(g, dense(x, 2 * SIZE), 2), 2) for _ in "kv")
    return dense(cases.attend(g, cases.heads(g, x), k, v, before, after), width)


@pytest.mark.parametrize(
    ("options", "biases"),
    [
        ({}, 1),
        ({"before": cases.capped}, 2),
        ({"before": lambda g, x: cases.infinite(g, x, "N", 1, 1, "T"), "after": cases.guard}, 2),
    ],
)
def test_the_standard_op_keeps_a_bias_that_a_cap_or_an_empty_row_sees(options, biases):
    result = lowered(partial(shared_values, **options), F32, target=CPU)
    assert all(item.verdict == "agree" for item in result.report.comparisons)
    assert counts(result)[STANDARD] and counts(result)["Add"] == biases


def test_check_agrees_layer_by_layer():
    model = built(shared_values, F32)[0]
    report = normfold.check(model, normfold.optimize(model, target=CPU).model)
    assert report and any(item.scope == "layer" for item in report.comparisons)


def test_the_width_of_the_result_can_be_inferred():
    def open_width(g):
        x, like = g.input("N", "T", 64), g.input("N", "T", 64, name="like")
        heads = cases.heads(g, g.Reshape(x, g.Shape(like)))
        return g.MatMul(cases.attend(g, heads, heads, heads), g.weight(64, 8))

    result = lowered(open_width, F32, target=CPU)
    assert result.report and counts(result)[STANDARD]


def measured_scores(g):
    sizes = []

    def measure(g, scores):
        sizes.append(g.Gather(g.Shape(scores), 3))
        return scores

    return [plain(g, measure), *sizes]


def test_scores_are_not_kept_for_their_size():
    result = lowered(measured_scores)
    assert result.report and counts(result)[OP] == 1 and not counts(result)["MatMul"]


def given_weights(g):
    kept = []
    return [plain(g, after=lambda g, weights: kept.append(weights) or weights), *kept]


NEAR_MISSES = {
    "a cap behind the mask": (
        partial(plain, before=lambda g, x: cases.capped(g, cases.biased(g, x))),
        "target-lacks-op",
    ),
    "mild fill": (
        partial(plain, before=lambda g, x: g.Where(cases.visible(g), x, -5.0)),
        "target-lacks-op",
    ),
    "other guard": (
        partial(plain, before=cases.infinite, after=partial(cases.guard, fill=0.5)),
        "activation-shared",
    ),
    "squared weights": (partial(plain, after=lambda g, x: g.Pow(x, 2.0)), "target-lacks-op"),
    "along the queries": (lambda g: cases.attend(g, *cases.qkv(g), axis=2), "target-lacks-op"),
    "weights given out": (given_weights, "activation-shared"),
    "heads of 12": (partial(plain, size=12), "target-lacks-op"),
    "heads of 512": (partial(plain, size=512), "target-lacks-op"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_stays_with_a_reason(name):
    build, reason = NEAR_MISSES[name]
    result = lowered(build)
    assert reasons(result) == [reason] and counts(result)["Softmax"]


@pytest.mark.parametrize(
    ("name", "options", "form"),
    [
        ("added mask", {"target": f"{TARGET}:1.30"}, "target-lacks-op"),
        ("added mask", {"target": TARGET}, STANDARD),
        ("added mask", {"target": CPU}, STANDARD),
        ("added mask", {"target": CPU, "opset": "keep"}, "opset-too-low"),
        ("plain", {"target": f"{CPU}:1.23"}, OP),
        ("soft cap", {"target": f"{CPU}:1.26"}, "target-lacks-op"),
        ("soft cap", {"target": f"{CPU}:1.27"}, STANDARD),
        ("heads of 12", {"target": CPU}, STANDARD),
    ],
)
def test_each_release_gets_an_op_that_is_right_there(name, options, form):
    result = lowered(SITES.get(name) or NEAR_MISSES[name][0], **options)
    (site,) = result.report.sites
    assert (site.reason or site.form) == form
    assert (result.report.candidate.opset == 23) == (form == STANDARD)


@pytest.mark.parametrize(("dtype", "left"), [(F32, ["target-lacks-op"]), (F16, [])])
def test_a_where_beside_an_added_mask_stays_unless_its_fill_is_rounded_anyway(dtype, left):
    def masks(g, scores):
        return g.Where(cases.visible(g), cases.biased(g, scores), -1e4)

    assert reasons(lowered(partial(plain, before=masks), dtype, target=CPU)) == left


def test_stays_where_the_table_says_it_is_slower():
    def build(g):
        q, k, v = (cases.heads(g, g.input(1, 1500, 384, name=name), 6, 64) for name in "qkv")
        return cases.attend(g, q, k, v, size=64)

    assert reasons(lowered(build, F32, check=False)) == ["no-faster-form"]


def test_stays_for_an_onnxruntime_that_cannot_broadcast_the_bias():
    assert reasons(lowered(plain, target=f"{TARGET}:1.19")) == ["target-lacks-op"]


def test_skip_leaves_it():
    assert reasons(lowered(plain, skip="attention")) == ["skipped"]


def test_inspect_counts_it():
    report = normfold.inspect(built(self_attention)[0], target=TARGET)
    assert [(site.kind, site.form) for site in report.sites] == [("Attention", OP)]


@pytest.mark.parametrize(("target", "is_hinted"), [("onnxruntime", True), ("tensorrt", False)])
def test_other_targets_count_it_and_the_default_names_the_flag(target, is_hinted):
    result = lowered(cases.two_layers, target=target)
    assert reasons(result) == ["target-lacks-op"] * 2 and counts(result)["Softmax"] == 2
    (line,) = report_sites.reasons(result.report)
    assert ("--target onnxruntime-cpu" in line) == is_hinted


def test_a_fused_attention_is_counted_as_such():
    report = normfold.inspect(lowered(self_attention, target=CPU).model)
    assert [(site.outcome, site.form) for site in report.sites] == [("native", STANDARD)]


def test_a_shape_that_is_read_inside_does_not_keep_the_primitives():
    def measured(g):
        q, k, v = cases.qkv(g)
        weights = g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), axis=-1)
        y = g.MatMul(weights, v)
        return [cases.joined(g, y), g.Shape(y), g.Shape(weights, start=-2)]

    result = lowered(measured, F32, target=CPU)
    assert result.report and not counts(result)["Softmax"] and not counts(result)["MatMul"]


def new_keys_first(g, order=-1):
    q, k, v = cases.qkv(g, keys="T")
    old_k, old_v = (g.input("N", cases.HEADS, "W", SIZE, name=n) for n in ("old_k", "old_v"))
    return cases.attend(g, q, g.Concat(*(old_k, k)[::order], axis=2), g.Concat(v, old_v, axis=2))


def rotated_cache(g):
    old = g.input("N", cases.HEADS, "W", SIZE, name="old")
    angles = g.input("N", 1, "W", SIZE // 2, name="angles")
    angles = g.Concat(angles, angles, axis=-1)
    y = g.Add(g.Mul(old, g.Cos(angles)), g.Mul(cases.rotate_halves(g, old, SIZE), g.Sin(angles)))
    return g.Concat(y, g.input("N", cases.HEADS, "T", SIZE), axis=2)


@pytest.mark.parametrize("build", [new_keys_first, partial(new_keys_first, order=1), rotated_cache])
def test_an_empty_cache_runs_wherever_it_stands(build):
    (model, declared), result = built(build, F32), lowered(build, F32, target=CPU)
    assert counts(result)[STANDARD] + counts(result)[OP] + counts(result)["RotaryEmbedding"]
    feeds = [typed(feeds_for(declared, 2, 5, keys, "none"), F32) for keys in (5, 9)]
    for wanted, found in zip(judge.run(model, feeds), judge.run(result.model, feeds)):
        np.testing.assert_allclose(found[0], wanted[0], atol=1e-5)
