"""The borrowed passes that `--simplify` runs, in their order."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.io.stored_model import StoredModel
from normfold.passes.simplify import proved
from normfold.passes.simplify.allowance import Allowance
from normfold.passes.simplify.disguise import disguised, hidden, misleads_the_folder

# Each only moves elements, and is exact. Among the rules left out are those that take 1e-9 for 0,
# fold a training-mode BatchNormalization, or write ops of a newer opset.
_RULES = (
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.reshape_reshape_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.collapse_slice_rule,
)
_MAX_ROUNDS = 4  # An If that is resolved can reveal the sizes that resolve the next.


def simplified(source: StoredModel) -> StoredModel:
    """The source itself, if there is nothing to remove."""
    allowance, result = Allowance(source.size(), source.opset), source
    for _ in range(_MAX_ROUNDS):
        editable = EditableModel(result, inline=set())
        before = _op_types(editable.model)
        _run_round(editable, allowance)
        after = _op_types(editable.model)
        if len(after) < len(before) or editable.editor.changed:
            result = editable.snapshot(as_declared=True)
        if after.count("If") == before.count("If"):
            break
    return result


def _run_round(editable: EditableModel, allowance: Allowance) -> None:
    model = editable.model
    proved.store(editable)
    misleading = [n for n in nodes.walk(model.graph) if misleads_the_folder(n, editable.facts)]
    with disguised(editable.facts):
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        with hidden(misleading):
            optimizer.fold_constants_ir(model, should_fold=allowance.admits)
        common.RemoveUnusedNodesPass()(model)
        rewriter.RewritePass(_RULES)(model)
        common.IdentityEliminationPass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.DeduplicateInitializersPass()(model)
        common.CommonSubexpressionEliminationPass()(model)
        common.RemoveUnusedNodesPass()(model)
        common.OutputFixPass()(model)
    for body in model.graph.subgraphs() if model.ir_version < 4 else ():
        _make_constant_nodes(body)


def _make_constant_nodes(body: ir.Graph) -> None:
    """IR version 3 allows no initializers in subgraphs."""
    for value in list(body.initializers.values()):
        result = ir.Value(name=value.name, type=value.type, shape=value.shape)
        node = ir.node("Constant", [], {"value": value.const_value}, outputs=[result])
        if len(body):
            body.insert_before(body[0], node)
        else:
            body.append(node)
        value.replace_all_uses_with(result, replace_graph_outputs=True)
        del body.initializers[value.name or ""]


def _op_types(model: ir.Model) -> list[str]:
    return [node.op_type for node in nodes.walk(model.graph)]
