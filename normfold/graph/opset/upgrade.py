"""Raise a model's opset without changing what it computes."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.opset import adapters
from normfold.graph.patch import Patch
from normfold.targets.target import OLDEST_RUNNABLE_OPSET


def plan(facts: Facts, opset: int) -> list[Patch]:
    """The patches that the new opset needs. Refuses if some node has no equal there."""
    entered = range(facts.opset + 1, opset + 1)
    patches = []
    for node in nodes.walk(facts.model.graph):
        results = None
        if facts.opset < OLDEST_RUNNABLE_OPSET and nodes.op(node):
            results = adapters.adapt_to_7(node, facts)
        elif adapter := adapters.ADAPTERS.get(nodes.op(node)):
            results = adapter(node, facts, entered)
        if results:
            patches.append(Patch(results))
    return patches


def one_of_each_kind(patches: list[Patch], facts: Facts) -> list[Patch]:
    """The patches worth checking: of nodes that are respelled alike, one stands for all."""
    chosen: dict[object, Patch] = {}
    for patch in patches:
        node = patch.anchor.producer()
        assert node is not None
        operands = [(facts.dtype(value), facts.rank(value)) for value in nodes.operands(node)]
        kind = repr((node.op_type, list(node.attributes.values()), operands, len(patch.results)))
        chosen.setdefault(node if node.op_type in adapters.CHANGED_MEANING else kind, patch)
    return list(chosen.values())


def declare(model: ir.Model, opset: int) -> None:
    """Give the model the new opset. Its patches must be applied next."""
    is_lower, model.opset_imports[""] = opset < model.opset_imports.get("", 0), opset
    if model.functions:  # No adapter has seen those that nothing calls.
        RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    for function in model.functions.values():
        if "" in function.opset_imports:
            function.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = needed if is_lower else max(model.ir_version, needed)
