"""Respell a model so that more of its tensors have a partner in the other. It computes the same."""

from contextlib import suppress

import onnx

from normfold.graph import codes, nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.expand import expanded
from normfold.graph.patch import Patch
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.expansions import TO_FIRST, TO_LAST
from normfold.ops.record import Trait
from normfold.remarks import Refusal


def both(old: StoredModel, new: StoredModel, *, lossy: bool) -> tuple[StoredModel, StoredModel]:
    if lossy:
        if may_be_centred(old, new):
            old = _with_centred_values(old)
        old, new = map(codes.with_real_values, (old, new))
    return _with_channels_first(old), _with_channels_first(new)


def may_be_centred(old: StoredModel, new: StoredModel) -> bool:
    """Whether the candidate has RMSNorms that the reference has not, as it then would."""
    before, after = (
        sum(table.of(node).norm == "RMSNorm" for node in protos.all_nodes(model.proto))
        for model in (old, new)
    )
    return after > before


def _with_centred_values(stored: StoredModel) -> StoredModel:
    """In primitives, a LayerNorm shows what an RMSNorm in its place would read and give."""
    if not any(node.op_type == "LayerNormalization" for node in stored.proto.graph.node):
        return stored
    model = EditableModel(stored)
    for norm in [node for node in model.model.graph if nodes.op(node) == "LayerNormalization"]:
        with suppress(Refusal):
            model.editor.apply(Patch(expanded(norm, model.facts)))
    return model.snapshot(as_declared=True)


def _with_channels_first(stored: StoredModel) -> StoredModel:
    """A Transpose there and one back, behind each image that is read with its channels last."""
    given = stored.proto.graph.node
    images = {node.input[0] for node in given if Trait.CHANNELS_LAST in table.of(node)}
    if not images:
        return stored
    turning = (node for node in given if node.op_type == "Transpose" and node.attribute)
    images |= {node.input[0] for node in turning if node.attribute[0].ints == TO_FIRST}
    model = protos.copied(stored.proto)
    del model.graph.node[:]
    for node in map(protos.copied, given):
        made = [name for name in node.output if name in images]
        node.output[:] = [f"{name}/last" if name in images else name for name in node.output]
        model.graph.node.append(node)
        for name in made:
            model.graph.node.append(_transpose(f"{name}/last", f"{name}/first", TO_FIRST))
            model.graph.node.append(_transpose(f"{name}/first", name, TO_LAST))
    return StoredModel(model, stored.weights)


def _transpose(source: str, result: str, order: list[int]) -> onnx.NodeProto:
    return onnx.helper.make_node("Transpose", [source], [result], perm=order)
