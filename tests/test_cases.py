import onnx
import pytest

from tests.cases import REGISTRY, judge
from tests.helpers import PRIMITIVES, TARGETS, op_types, optimized


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", REGISTRY)
def test_case_is_optimized_and_keeps_its_meaning(name, target):
    case = REGISTRY[name]()
    model = optimized(case, target=target).model
    per_instance = {"GroupNormalization", "InstanceNormalization"} & case.expect.present.keys()
    if target == "onnxruntime" and per_instance and case.kind == "fuse":
        assert op_types(model).count("InstanceNormalization") == 1
        assert not PRIMITIVES & set(op_types(model))
    elif per_instance and case.kind == "fuse":  # On a raw input, the op has a safeguard.
        assert judge.structure_errors(case, model) in ([], ["Sub: 1, expected 0"])
    else:
        assert judge.structure_errors(case, model) == []


@pytest.mark.parametrize("name", REGISTRY)
def test_expectation_can_fail(name):
    case = REGISTRY[name]()
    # A trap may be right as it is, but must object to a model that has lost its nodes.
    others = [case.model, *([onnx.ModelProto()] if case.kind == "trap" else [])]
    assert any(judge.structure_errors(case, model) for model in others)
