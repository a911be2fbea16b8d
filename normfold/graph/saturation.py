"""Take the last Sigmoid, Softmax or Tanh off two models, where it hides what came before."""

import onnx

from normfold.graph import nodes
from normfold.io import protos
from normfold.io.stored_model import StoredModel

# What takes the place of each. A Softmax does not see a shift of its input, and nor must we.
_UNSATURATED = {"Sigmoid": "Identity", "Tanh": "Identity", "Softmax": "LogSoftmax"}


def removed(
    reference: StoredModel, candidate: StoredModel
) -> tuple[StoredModel, StoredModel, dict[str, str]]:
    """Both models without each such op that they share, and those ops by the output they end."""
    models = [protos.copied(stored.proto) for stored in (reference, candidate)]
    old, new = map(_last_ops, models)
    shared = {
        name: node.op_type
        for name, node in old.items()
        if name in new and node.op_type == new[name].op_type
    }
    for node in (last[name] for last in (old, new) for name in shared):
        node.op_type = _UNSATURATED.get(node.op_type, node.op_type)
    return (
        StoredModel(models[0], reference.weights),
        StoredModel(models[1], candidate.weights),
        shared,
    )


def _last_ops(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    producers = {name: node for node in model.graph.node for name in node.output}
    found = {}
    for output in model.graph.output:
        node = producers.get(output.name)
        while node is not None and node.op_type in nodes.LAYOUT_OPS:
            node = producers.get(node.input[0])
        if node is not None and node.op_type in _UNSATURATED:
            found[output.name] = node
    return found
