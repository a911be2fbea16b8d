"""An op that is off far from zero gets a centred input, unless the mean is shown to be small."""

import numpy as np
import pytest

import normfold
from tests.cases.builder import standardize
from tests.helpers import case_of, graph, noise, op_types, reasons, rewritten, run

OLD = "onnxruntime:1.20"


def rows(g):
    return g.input("N", 5, 64)


def dense(g, x):
    return g.MatMul(x, g.weight(64, 64) / 8)


def with_residual(g):
    x = rows(g)
    return g.Add(x, dense(g, g.Tanh(x)))


UNBOUNDED = {
    "raw input": rows,
    "scaled input": lambda g: g.Mul(rows(g), 1 / 255),
    "trained positions": lambda g: g.Add(rows(g), g.weight(5, 64)),
    "residual": with_residual,
    "averaging weights": lambda g: g.MatMul(rows(g), 1 / 64 + g.weight(64, 64) / 1e4),
    "over time": lambda g: g.Transpose(dense(g, g.input("N", 64, 64)), perm=[0, 2, 1]),
    "large bias": lambda g: g.Add(dense(g, rows(g)), 300 + g.weight(64)),
}
BOUNDED = {
    "behind a layer": lambda g: dense(g, rows(g)),
    "behind two": lambda g: dense(g, g.Relu(dense(g, rows(g)))),
}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", [*UNBOUNDED, *BOUNDED])
def test_old_layer_norm_is_centred_unless_its_mean_is_bounded(name, opset):
    def build(g):
        return g.affine(standardize(g, (UNBOUNDED | BOUNDED)[name](g)), 64)

    ops = op_types(rewritten(build, opset=opset, target=OLD).model)
    assert ops[-1] == "LayerNormalization" and "Sqrt" not in ops
    assert (ops[-3:-1] == ["ReduceMean", "Sub"]) == (name in UNBOUNDED)
    assert "Sub" not in op_types(rewritten(build, opset=opset).model)


def test_centred_form_is_right_by_the_old_kernels_formula():
    case = case_of(lambda g: g.affine(standardize(g, rows(g)), 64))
    model, x = normfold.optimize(case.model, target=OLD).model, 1000 + noise(2, 5, 64)
    model.graph.output.add(name=model.graph.node[-1].input[0])
    seen = run(model, x=x)[1]
    variance = (seen * seen).mean(-1) - seen.mean(-1) ** 2
    np.testing.assert_allclose(variance, x.astype(np.float64).var(-1), rtol=1e-5)


def test_centring_is_spelled_for_the_opset_that_another_norm_needs():
    text = """(float[n,64] x) => (float[n,64] y) {
        m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) q = Mul(c, c) v = ReduceMean<axes=[-1]>(q)
        e = Add(v, eps) s = Sqrt(e) z = Div(c, s) g = Mul(z, G) t = Tanh(g)
        p = Mul(t, t) w = ReduceMean<axes=[-1]>(p) f = Add(w, eps) r = Sqrt(f) y = Div(t, r) }"""
    result = normfold.optimize(graph(text, 13, eps=1e-5, G=noise(64)), target="onnxruntime:1.26")
    assert result.report and reasons(result) == []
    assert op_types(result.model)[:3] == ["ReduceMean", "Sub", "LayerNormalization"]
