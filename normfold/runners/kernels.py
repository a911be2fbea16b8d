"""Stand in for the kernels that a CPU lacks, so that it can judge a model written for a GPU."""

import onnx

from normfold.errors import LoadError
from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.expand import expanded
from normfold.graph.patch import Patch
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.remarks import Refusal

_NAMES = table.names(Trait.NO_CPU_KERNEL)


def missing(model: onnx.ModelProto) -> list[str]:
    """The ops of the model that have no kernel on the CPU."""
    suspects = (node for node in protos.all_nodes(model) if node.op_type in _NAMES)
    return sorted({node.op_type for node in suspects if Trait.NO_CPU_KERNEL in table.of(node)})


def with_expansions(stored: StoredModel) -> StoredModel:
    if not missing(stored.proto):
        return stored
    model = EditableModel(stored)
    for node in list(nodes.walk(model.model.graph)):
        if Trait.NO_CPU_KERNEL in table.of(node):
            try:
                model.editor.apply(Patch(expanded(node, model.facts)))
            except Refusal as refusal:
                raise LoadError(
                    f"the CPU has no {node.op_type}, and cannot expand it, as {refusal.because}"
                ) from None
    return model.snapshot(as_declared=True)
