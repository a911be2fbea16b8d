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
    else:
        assert judge.structure_errors(case, model) == []


@pytest.mark.parametrize("name", REGISTRY)
def test_only_a_trap_meets_its_expectation_unoptimized(name):
    case = REGISTRY[name]()
    assert bool(judge.structure_errors(case, case.model)) == (case.kind != "trap")
