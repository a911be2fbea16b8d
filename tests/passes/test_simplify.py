"""`--simplify`: what it removes, and next to each the near miss that must stay."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import normfold
from normfold.io.load import load
from normfold.passes.simplify import steps
from tests.cases import REGISTRY, judge
from tests.helpers import DEMO, case_of, graph, noise, op_types, parse, run


def simplified(model, **options):
    result = normfold.optimize(model, simplify=True, **options)
    assert not [note for note in result.report.notes if "dropped" in note]
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def test_constants_dead_nodes_and_doubles_go():
    text = """(float[N,4] x) => (float[N,4] y) { c = Sqrt(k) d = Mul(c, c) dead = Exp(x)
        a = Tanh(x) b = Tanh(x) same = Cast<to=1>(b) s = Add(a, same) y = Max(s, d) }"""
    model = graph(text, k=[0.1, 0.2, 0.3, 0.4])
    result = normfold.optimize(model, simplify=True)
    assert op_types(result.model) == ["Tanh", "Add", "Max"] and result.report
    assert [item.rule for item in result.report.rewrites] == ["simplify"]
    assert normfold.optimize(model).model == model


def test_result_declares_nothing_new():
    model = onnx.load(DEMO)
    result = simplified(model)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert not result.graph.value_info and b"onnxscript" not in result.SerializeToString()


HEADS = """(float[N,T,8] x, float[{other}] z) => (float[?,?,2,4] y) {{ s = Shape(z)
    outer = Slice(s, zero, two) sizes = Concat<axis=0>(outer, heads) y = Reshape(x, sizes) }}"""
SIZES = {"zero": [0], "two": [2], "heads": [2, 4]}


def test_sizes_that_a_reshape_takes_from_its_own_input_are_stored():
    model = graph(HEADS.format(other="1").replace("Shape(z)", "Shape(x)"), **SIZES)
    result = simplified(model)
    assert op_types(result) == ["Reshape"]
    assert run(result, x=noise(0, 3, 8), z=noise(1))[0].shape == (0, 3, 2, 4)


def test_dimensions_of_one_name_are_not_taken_to_be_equal():
    result = simplified(graph(HEADS.format(other="N,T"), **SIZES), check=False)
    assert run(result, x=noise(2, 3, 8), z=noise(3, 2))[0].shape == (3, 2, 2, 4)


def test_stale_shapes_are_not_believed():
    model = graph("(float[N,4] x) => (int64[2] y) { r = Relu(x) y = Shape(r) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("r", 1, [1, 4]))
    assert "Shape" in op_types(simplified(model, check=False))
    fixed = graph("(float[1,4] x) => (int64[2] y) { r = Relu(x) y = Shape(r) }")
    assert "Shape" not in op_types(simplified(fixed, check=False))


def test_a_default_that_callers_can_replace_is_no_constant():
    text = "(float[2,3] x, int64[2] to) => (float[?,?] y) { r = Reshape(x, to) y = Relu(r) }"
    model = graph(text, to=[2, 3])
    assert op_types(simplified(model, check=False)) == ["Reshape", "Relu"]
    assert op_types(simplified(model, freeze_weights=True)) == ["Relu"]


@pytest.mark.parametrize("op", ["Bernoulli", "RandomUniformLike"])
def test_two_random_draws_stay_two(op):
    text = f"(float[4] x) => (float[4] y) {{ a = {op}(p) b = {op}(p) y = Sum(a, b, x) }}"
    assert op_types(simplified(graph(text, p=[0.5] * 4), check=False)) == [op, op, "Sum"]


def test_a_tiny_guard_is_no_zero():
    text = "(float[4] x) => (float[4] y) { same = Identity(x) a = Add(same, tiny) y = Log(a) }"
    assert op_types(simplified(graph(text, tiny=1e-10), check=False)) == ["Add", "Log"]


@pytest.mark.parametrize(("amounts", "ops"), [([0, 0], ["Tanh"]), ([1, -1], ["Pad", "Tanh"])])
def test_only_a_pad_by_nothing_goes(amounts, ops):
    text = "(float[4] x) => (float[4] y) { p = Pad(x, amounts) y = Tanh(p) }"
    assert op_types(simplified(graph(text, amounts=amounts))) == ops


def test_quantizers_stay():
    text = """(float[N,4] x) => (float[N,4] y) { a = DequantizeLinear(q, s)
        b = DequantizeLinear(q, s) c = Cast<to=1>(q) m = MatMul(x, a) n = MatMul(m, b)
        y = MatMul(n, c) }"""
    model = graph(text, q=np.eye(4, dtype=np.int8), s=0.5)
    assert op_types(simplified(model)) == op_types(model)


@pytest.mark.parametrize(("size", "is_folded"), [(8, True), (512, False)])
def test_the_file_does_not_grow(size, is_folded):
    text = f"(float[{size},{size}] x) => (float[?,?] y) {{ e = Expand(k, to) y = Max(x, e) }}"
    result = simplified(graph(text, k=noise(size), to=[size, size]))
    assert ("Expand" not in op_types(result)) == is_folded


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_weight_is_transposed_unless_that_would_store_it_twice(is_tied):
    last = "y = MatMul(h, w)" if is_tied else "y = Relu(h)"
    text = f"(float[N,48] x) => (float[N,?] y) {{ t = Transpose(w) h = MatMul(x, t) {last} }}"
    assert ("Transpose" in op_types(simplified(graph(text, w=noise(64, 48))))) == is_tied


@pytest.mark.parametrize("is_flat", [True, False])
def test_only_a_flat_constant_is_resized(is_flat):
    text = "(float[1,1,3,3] x) => (float[1,1,3,3] y) { r = Resize(k, , , to) y = Max(x, r) }"
    k = np.ones((1, 1, 7, 7)) if is_flat else noise(1, 1, 7, 7)
    assert ("Resize" not in op_types(simplified(graph(text, k=k, to=[1, 1, 3, 3])))) == is_flat


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_keeps_the_meaning_of_its_opset(opset):
    text = "(float[2,3,4] x) => (float[2,3,4] y) { s = Softmax(k) y = Max(x, s) }"
    result = simplified(graph(text, opset, k=noise(2, 3, 4)))
    assert ("Softmax" in op_types(result)) == (opset == 11)


def test_an_if_on_a_fixed_size_is_resolved():
    text = """(float[N,4] x) => (float[N,4] y) { s = Shape(x) width = Gather(s, axis)
        is_four = Equal(width, four)
        y = If(is_four) <then_branch = a () => (float[N,4] t) { t = Relu(x) },
                         else_branch = b () => (float[N,4] e) { e = Neg(x) }> }"""
    assert op_types(simplified(graph(text, axis=1, four=4))) == ["Relu"]
    assert "If" in op_types(simplified(graph(text, axis=0, four=4)))


X = "(float[N,4] x) => "
SIZE = "s = Shape(x) "
PIECE = "q = SplitToSequence<axis=1>(x, two) i = SequenceAt(q, one) y = Identity(i)"
BRANCHES = """a = Tanh(x) b = Tanh(x) m = ReduceSum<keepdims=0>(a) c = Less(m, half)
    y = If(c) <then_branch = t () => (float[?,4] p) { p = Neg(b) },
               else_branch = e () => (float[?,4] q) { r = Sqrt(half) q = Mul(a, r) }>"""
ROWS = "(float[?,4] y)"
# Left to themselves, the borrowed passes get each of these wrong.
TRAPS = {
    "negative size": (17, "(int64[1] y)", f"{SIZE} n = Gather<axis=0>(s, first) "
        "d = Add(n, less) y = Abs(d)"),
    "sizes in rows": (17, "(int64[1,2] y)", f"{SIZE} r = Reshape(s, row) "
        "y = Gather<axis=0>(r, last)"),
    "old Split": (17, "(float[?,2] y)", PIECE),
    "new Split": (18, "(float[?,2] y)", PIECE),
    "unsorted axes": (11, "(float[?,?,?,?] y)", "u = Unsqueeze<axes=[2,0]>(k) y = Neg(u)"),
    "backward Slice": (17, ROWS, "c = Slice(k, less, far, first, last) y = Concat<axis=0>(x, c)"),
    "float16": (17, ROWS, "p = Mul(h, h) q = Div(p, h) w = Cast<to=1>(q) y = Add(x, w)"),
    "optional outputs": (17, ROWS, "a, m = LayerNormalization(x, g) "
        "b, n = LayerNormalization(x, g) y = Add(a, n)"),
    "large power": (17, "(int64 y)", "p = Pow(three, many) y = Mod(p, many)"),
    "doubles in a body": (17, ROWS, BRANCHES),
}  # fmt: skip
NUMBERS = {"first": [0], "last": [-1], "less": [-5], "far": [-9], "row": [1, 2], "one": 1, "two": 2}
NUMBERS |= {
    "three": 3,
    "many": 39,
    "half": 0.5,
    "k": noise(3, 4),
    "g": noise(4),
    "h": np.float16(300),
}


@pytest.mark.parametrize("name", TRAPS)
def test_traps_are_avoided_without_the_check(name):
    opset, output, body = TRAPS[name]
    model = graph(f"{X}{output} {{ {body} }}", opset, **NUMBERS)
    result, x = simplified(model, check=False), noise(2, 4)
    np.testing.assert_allclose(run(result, x=x)[0], run(model, x=x)[0], atol=1e-6, strict=True)


def test_doubles_that_a_body_reads_are_merged_and_checked():
    model = graph(f"{X}(float[?,4] y) {{ {BRANCHES} }}", half=0.5)
    assert normfold.check(model, model) and op_types(simplified(model)).count("Tanh") == 1


def test_ir_version_3_gets_no_initializers_in_a_body():
    body = BRANCHES.replace("r = Sqrt(half) q = Mul(a, r)", "q = Neg(k)")
    model = graph(f"{X}(float[?,4] y) {{ {body} }}", 9, half=0.5, k=noise(3, 4))
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    assert op_types(simplified(model)).count("Neg") == 1


def test_a_local_function_stays_one():
    model = parse("""g (float[N,4] x) => (float[N,4] y) {
        j = local.f(x) i = Identity(j) y = Relu(i) }
        <domain: "local", opset_import: ["": 17]> f (a) => (b) { b = Tanh(a) }""")
    result = simplified(model)
    assert op_types(result) == ["f", "Relu"] and len(result.functions) == 1


@pytest.mark.parametrize("name", list(REGISTRY)[::4])
def test_norms_fare_as_well_as_without(name):
    case = REGISTRY[name]()
    plain, both = (normfold.optimize(case.model, simplify=on, check=False) for on in (False, True))
    assert judge.validity_errors(both.model) == judge.validity_errors(plain.model)
    assert judge.parity_errors(case, both.model) == judge.parity_errors(case, plain.model)
    assert len(op_types(both.model)) <= len(op_types(plain.model))


@pytest.mark.parametrize("end", ["y = Relu(n)", "y = Identity(n)"])
def test_a_train_mode_norm_is_reported_once(end):
    text = f"""(float[N,4] x) => (float[N,4] y) {{ same = Identity(x) h = Gemm(same, w)
        n, m, v = BatchNormalization<training_mode=1>(h, g, b, b, g) {end} }}"""
    model = graph(text, w=noise(4, 4), g=1 + noise(4) / 9, b=noise(4, seed=1))
    report = normfold.optimize(model, simplify=True).report
    assert report and [(site.kind, site.outcome) for site in report.sites] == [
        ("BatchNorm", "folded")
    ]


@pytest.fixture
def with_a_norm():
    return case_of(lambda g: g.Identity(g.Relu(g.bn(g.Gemm(g.input("N", 8), g.weight(8, 8)), 8))))


def test_a_step_that_fails_its_check_is_dropped(with_a_norm, monkeypatch):
    def wrong(model):
        proto = model.to_proto()
        next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Abs"
        return load(proto)

    monkeypatch.setattr(steps, "simplified", wrong)
    result = normfold.optimize(with_a_norm.model, simplify=True)
    assert result.report and op_types(result.model) == ["Gemm", "Relu", "Identity"]
    assert "--simplify was dropped, as its result differs at layer" in result.report.notes[0]


def test_a_step_that_crashes_is_dropped(with_a_norm, monkeypatch):
    monkeypatch.setattr(steps.optimizer, "fold_constants_ir", lambda *_, **__: int("no"))
    result = normfold.optimize(with_a_norm.model, simplify=True)
    assert result.report and "--simplify was dropped, as it failed" in result.report.notes[0]


def test_onnxscript_is_imported_only_when_used():
    program = "import sys, normfold; normfold.optimize(sys.argv[1], check=False, simplify={})\n"
    program += "sys.exit('onnxscript' in sys.modules)"
    runs = (subprocess.run([sys.executable, "-c", program.format(on), DEMO]) for on in (0, 1))
    assert [done.returncode for done in runs] == [0, 1]
