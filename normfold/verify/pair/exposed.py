"""Respell a model so that more of its tensors have a partner in the other. It computes the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import onnx

from normfold.graph import codes, nodes
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.graph.expand import expanded
from normfold.graph.patch import Patch
from normfold.inputs.declared import required_inputs
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.expansions import TO_FIRST, TO_LAST
from normfold.ops.record import Trait
from normfold.remarks import Refusal

_Step: TypeAlias = Callable[[str, str], onnx.NodeProto]


def _node(op_type: str, x: str, y: str, others: Sequence[str] = (), **given: Any) -> onnx.NodeProto:
    return onnx.helper.make_node(op_type, [x, *others], [y], **given)


_TURNS = [partial(_node, "Transpose", perm=order) for order in (TO_FIRST, TO_LAST)]


def both(old: StoredModel, new: StoredModel, *, lossy: bool) -> tuple[StoredModel, StoredModel]:
    if lossy:
        if may_be_centred(old, new):
            old = _with_centred_values(old)
        old, new = map(codes.with_real_values, (old, new))
    return _with_detours(old, lossy), _with_detours(new, lossy)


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
            results = [value.name for value in norm.outputs]
            _, added = model.editor.apply(Patch(expanded(norm, model.facts)))
            for value in (node.outputs[0] for node in added):
                if value.name not in results:  # A finding that names it must lead to the norm.
                    value.name = f"{results[0]}/{value.name}"
    return model.snapshot(as_declared=True)


def _with_detours(stored: StoredModel, lossy: bool) -> StoredModel:
    """Some tensors get their channels first and their bias, and then lose both again.

    Only a lossy layer needs the bias: a longer one would drown its faults.
    """
    if all(map(table.is_standard, stored.proto.graph.node)):
        return stored
    flow = Dataflow(stored, (info.name for info in required_inputs(stored.proto)))
    biases = dict(_awaited_biases(flow)) if lossy else {}
    images = _images(flow) | {n for n in biases if Trait.CHANNELS_LAST in table.of(flow.maker(n))}
    model = protos.copied(stored.proto)
    del model.graph.node[:]
    for node in map(protos.copied, flow.nodes):
        added: list[onnx.NodeProto] = []
        for at, name in enumerate(node.output):
            there, back = biases.get(name, ([], []))
            steps = [*there, *(_TURNS if name in images else ()), *back]
            names = [*(f"{name}/detour_{index}" for index in range(len(steps))), name]
            node.output[at] = names[0]
            added += (step(x, y) for step, x, y in zip(steps, names, names[1:]))
        model.graph.node.extend([node, *added])
    return StoredModel(model, stored.weights)


def _images(flow: Dataflow) -> set[str]:
    """Those with the channels last, but for the ones that lack a bias and so have no partner."""
    read = {node.input[0] for node in flow.nodes if Trait.CHANNELS_LAST in table.of(node)}
    turning = (node for node in flow.nodes if node.op_type == "Transpose" and node.attribute)
    read |= {node.input[0] for node in turning if read and node.attribute[0].ints == TO_FIRST}
    return {name for name in read if flow.maker(name).op_type != "Max"}


def _awaited_biases(flow: Dataflow) -> Iterator[tuple[str, tuple[list[_Step], list[_Step]]]]:
    """Each layer's result whose only reader adds its bias, with the steps there and back."""
    for node in flow.nodes:
        at = 1 if node.op_type == "Max" else table.of(node).bias
        layers = [name for name in node.input if Trait.LINEAR in table.of(flow.maker(name))]
        if at is None or at >= len(node.input) or len(layers) != 1:
            continue
        (layer,), bias = layers, node.input[at]
        is_a_vector = flow.table_dims(bias) and not flow.numbers(bias)
        if is_a_vector and len(flow.readers[layer]) == 1 and layer not in flow.outputs:
            # Max(x, −b) is Relu(x + b) less b.
            ops = ("Sub", "Add") if node.op_type == "Max" else ("Add", "Sub")
            there, back = (partial(_node, op_type, others=[bias]) for op_type in ops)
            yield layer, ([there], [back])
