"""A target is data: the passes follow the rules and costs of one that they have never seen."""

import math

import numpy as np
import pytest

from normfold.targets import catalog
from normfold.targets.costs import NO_KERNEL, Pattern
from normfold.targets.rules import Call, Rule, TensorType
from normfold.targets.target import Family, Target, intersect
from tests.cases.builder import standardize
from tests.helpers import op_types, reasons, rewritten
from tests.passes.fold.test_branches import separable


@pytest.fixture
def on(monkeypatch):
    """The result for a new target with these facts."""

    def result(build, dtype=np.float32, **facts):
        monkeypatch.setitem(catalog.FAMILIES, "new", Family("New", "", {"": Target("", **facts)}))
        return rewritten(build, target="new", dtype=dtype)

    return result


def layer_norm(width):
    return lambda g: g.affine(standardize(g, g.input("N", width)), width)


def test_rule_holds_for_its_domain_and_op_from_its_opset_on():
    rule = Rule("Gelu", "has no Gelu", since=20, domain="com.microsoft")
    assert rule.forbids(Call("Gelu", 20, domain="com.microsoft"))
    assert not rule.forbids(Call("Gelu", 19, domain="com.microsoft"))
    assert not rule.forbids(Call("Gelu", 20))
    assert not rule.forbids(Call("FastGelu", 20, domain="com.microsoft"))


def test_several_targets_join_their_rules_and_take_the_worst_cost():
    halves = Rule("Erf", "has no float16 Erf", lambda call: call.inputs[0].dtype == "float16")
    first = Target("a", rules=(halves,), costs={"Erf": lambda dtype, shape: shape[0], "Tanh": 0.5})
    both = intersect([first, Target("b", rules=(Rule("Sin", "has no Sin"),), costs={"Erf": 3})])
    assert both.legal(Call("Erf", 17, [TensorType("float")]))
    assert both.broken_rules(Call("Erf", 17, [TensorType("float16")])) == [halves]
    assert not both.legal(Call("Sin", 17))
    assert [both.cost("Erf", "float", (size,)) for size in (2, 5)] == [3, 5]
    assert both.cost("Tanh") == 1  # What the second takes, which does not name it.


@pytest.mark.parametrize(("width", "is_fused"), [(8, True), (6, False)])
def test_fusion_follows_a_rule_about_shapes(on, width, is_fused):
    def is_ragged(call):
        return call.inputs[0].shape is not None and call.inputs[0].shape[-1] % 4 > 0

    rule = Rule("LayerNormalization", "needs whole vectors", is_ragged)
    result = on(layer_norm(width), rules=(rule, Rule("InstanceNormalization", "has none")))
    assert ("LayerNormalization" in op_types(result.model)) == is_fused
    assert reasons(result) == ([] if is_fused else ["target-lacks-op"])


@pytest.mark.parametrize(
    ("width", "dtype", "is_fused"),
    [(32, np.float16, False), (768, np.float16, True), (32, np.float32, True)],
)
def test_fusion_follows_a_table_by_type_and_shape(on, width, dtype, is_fused):
    table = {("float16", 32): NO_KERNEL, ("float16", 768): 1.6}
    costs = {"LayerNormalization": lambda dtype, shape: table.get((dtype, *shape[-1:]), 1)}
    result = on(layer_norm(width), dtype, costs=costs)
    assert ("LayerNormalization" in op_types(result.model)) == is_fused


@pytest.mark.parametrize(("cost", "ops"), [(1.9, ["BatchNormalization"]), (2, ["Mul", "Add"])])
def test_affine_takes_its_cheapest_form(on, cost, ops):
    result = on(lambda g: g.affine(g.input(2, 4, 5), 4, 1), costs={"BatchNormalization": cost})
    assert op_types(result.model) == ops


def launches_in_float16(dtype, shape):
    """As on a GPU, where small layers all take the same time."""
    return 1 if dtype == "float16" else math.prod(shape[1:])


@pytest.mark.parametrize(
    ("costs", "dtype", "convs"),
    [
        ({}, np.float16, 2),
        ({Pattern.LAYER: launches_in_float16}, np.float16, 1),
        ({Pattern.LAYER: launches_in_float16}, np.float32, 2),
    ],
)
def test_branches_merge_by_the_costs_of_the_target(on, costs, dtype, convs):
    assert op_types(on(separable, dtype, costs=costs).model).count("Conv") == convs
