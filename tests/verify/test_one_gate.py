"""--lossy only permits coarser formats, and a demand can only make a verdict worse."""

import numpy as np
import onnx
import pytest

import normfold
from tests.helpers import graph, noise
from tools import lossy_pairs

# Each layer with the faults that it may have. `{x}` is its input and `{y}` its result.
LAYERS = [
    ["{y} = Clip({x}, zero, six)", "{y} = Relu({x})", "{y} = Clip({x}, zero, seven)"],
    [f"{{y}} = LayerNormalization<epsilon={e}>({{x}}, G)" for e in ("1e-5", "1e-3", "1e-12")],
    ["{y} = MatMul({x}, A)", "{y} = MatMul({x}, B)", "{y} = MatMul({x}, C)"],
    ["{y} = Tanh({x})", "{y} = Softsign({x})"],
    ["{y} = Add({x}, G)", "{y} = Sub({x}, G)"],
]
BADNESS = {"agree": 0, "inconclusive": 1, "differ": 2}


def drawn(seed):
    """A chain of layers, and a copy of it that has one fault for every odd seed."""
    rng = np.random.default_rng(seed)
    kinds = [LAYERS[2], *(LAYERS[at] for at in rng.permutation(len(LAYERS))[:3])]
    healthy = [kind[0] for kind in kinds]
    changed, at = list(healthy), 1 + rng.integers(3)
    changed[at] = rng.choice(kinds[at][1:]) if seed % 2 else changed[at]

    def model(lines):
        body = " ".join(line.format(x=f"t{n}", y=f"t{n + 1}") for n, line in enumerate(lines))
        first = noise(32, 32) / 6
        weights = {"A": first, "B": first * 1.3, "C": noise(32, 32, seed=1) / 6}
        bounds = {"zero": 0.0, "six": 6.0, "seven": 7.0, "G": 1 + noise(32) / 9}
        return graph(f"(float[n,32] t0) => (float[n,32] t4) {{ {body} }}", **weights, **bounds)

    return model(healthy), model(changed)


def demands(seed):
    rng = np.random.default_rng(seed)
    return {"min_snr": rng.uniform(0, 100)}, {"min_cosine": rng.random(), "min_top1": rng.random()}


@pytest.mark.parametrize("seed", range(12))
def test_no_flag_changes_the_verdict_on_float32_but_a_demand_that_is_missed(seed):
    pair, wanted = drawn(seed), "differ" if seed % 2 else "agree"
    for flags in ({}, {"lossy": True}, *demands(seed)):
        assert normfold.check(*pair, **flags).verdict == wanted, flags


@pytest.mark.parametrize("form", ["float16", "dynamic int8"])
@pytest.mark.parametrize("seed", range(12))
def test_lossy_permits_the_format_and_nothing_else(seed, form, tmp_path):
    reference, changed = drawn(seed)
    del changed.opset_import[1:]
    onnx.save(changed, tmp_path / "a.onnx")
    lossy_pairs.CONVERTERS[form](tmp_path / "a.onnx", tmp_path / "b.onnx", {})
    pair = reference, tmp_path / "b.onnx"
    lossy = normfold.check(*pair, lossy=True).verdict
    assert (normfold.check(*pair).verdict, lossy) == ("differ", "differ" if seed % 2 else "agree")
    for flags in demands(seed):
        assert BADNESS[normfold.check(*pair, **flags).verdict] >= BADNESS[lossy], flags
