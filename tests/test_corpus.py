"""Real models. `pytest -m corpus` builds those it needs, which takes the network."""

import numpy as np
import onnx
import pytest

import normfold
from models.census import census, norms_left
from models.corpus.catalog import MODELS, built, inputs_of
from tests.cases import judge
from tests.helpers import TARGETS, op_types
from tools import faults

pytestmark = pytest.mark.corpus
DONE_BY_DEFAULT = {
    "resnet50_ts11",
    "paddle_cls",
    "xenova_minilm",
    "smollm2_dynamo",
    "smollm2_fp16_ts17",
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_model(name, target, tmp_path):
    source, output = built(name), tmp_path / "out.onnx"
    result = normfold.optimize(source, target=target)
    result.save(output)
    assert result.report.verdict == ("inconclusive" if name == "kokoro" else "agree")
    assert all(
        item.verdict == "agree" for item in result.report.comparisons if item.scope == "rewrite"
    )
    assert not judge.validity_errors(result.model) or judge.validity_errors(onnx.load(source))
    assert "Dropout" not in op_types(result.model) and not census(result.model)["foreign"]
    assert normfold.inspect(output, target=target).rewrites == []
    if target == "generic" or name in DONE_BY_DEFAULT:
        assert norms_left(output) == (15 if name.startswith("densenet") else 0)
    if name != "kokoro":
        assert normfold.check(source, output, eval=True, inputs=dict(np.load(inputs_of(source))))


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize("name", ["resnet50_ts11", "minilm_ts14", "smollm2_dynamo"])
def test_fault(name, fault):
    original = onnx.load(built(name))
    faulty, layer = faults.with_fault(
        original, normfold.optimize(original, check=False).model, fault
    )
    assert f"differ at layer '{layer}'" in normfold.check(original, faulty).explanation
