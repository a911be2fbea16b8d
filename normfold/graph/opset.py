"""Raise a model's opset without changing what it computes."""

import onnx
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from normfold.graph import adapters, nodes
from normfold.graph.editor import Editor
from normfold.graph.facts import Facts
from normfold.graph.patch import Patch
from normfold.target import OLDEST_RUNNABLE_OPSET

RULE = "raise-opset"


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
            patches.append(Patch(RULE, results))
    return patches


def enter(facts: Facts, editor: Editor, opset: int, patches: list[Patch]) -> None:
    model = facts.model
    model.opset_imports[""] = opset
    if model.functions:  # No adapter has seen those that nothing calls.
        RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    for function in model.functions.values():
        if "" in function.opset_imports:
            function.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    editor.begin()
    for patch in patches:
        editor.apply(patch)
