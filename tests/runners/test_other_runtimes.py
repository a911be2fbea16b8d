"""Models run in OpenVINO, under another Python, and with inputs that are not plain tensors."""

import sys
from importlib import util

import pytest

import normfold
from tests.helpers import DEMO, parse

needs_openvino = pytest.mark.skipif(not util.find_spec("openvino"), reason="needs its extra")


@needs_openvino
def test_openvino_checks_and_times():
    result = normfold.optimize(DEMO, target="openvino", provider="openvino", strict=True)
    assert "openvino" in {item.provider for item in result.report.comparisons}
    assert len(normfold.bench(DEMO, result.model, provider="openvino", seconds=0.1).timings) == 2


@needs_openvino
def test_openvino_tells_a_difference():
    models = (parse(f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}") for op in ("Abs", "Relu"))
    assert normfold.check(*models, provider="openvino").verdict == "differ"


def test_another_python_runs_the_models(tmp_path):
    assert normfold.check(DEMO, DEMO, python=sys.executable)
    with pytest.raises(normfold.InputError, match="--python"):
        normfold.check(DEMO, DEMO, python=tmp_path / "absent")


def test_unknown_provider_is_refused_with_the_choices():
    with pytest.raises(normfold.InputError, match="tensorrt"):
        normfold.check(DEMO, DEMO, provider="abacus")


@pytest.mark.parametrize(
    "graph",
    [
        "g (bfloat16[4] x) => (float[4] y) { y = Cast<to=1>(x) }",
        "g (string[4] x) => (string[4] y) { y = Identity(x) }",
        "g (seq(float[4]) x) => (int64 y) { y = SequenceLength(x) }",
    ],
)
def test_bench_takes_every_kind_of_input(graph):
    assert normfold.bench(parse(graph), seconds=0.01).timings
