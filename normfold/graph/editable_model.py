"""A model opened for editing, and closed again with everything that onnx-ir would lose."""

from collections.abc import Set

import onnx
import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import functions, nodes, stale_shapes
from normfold.graph.editor import Editor
from normfold.graph.facts import derive
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.io.validate import damaged, root_cause


class EditableModel:
    """A model as an onnx-ir graph, with its facts and the editor that may change it."""

    def __init__(
        self, source: StoredModel, inline: Set[ir.OperatorIdentifier] | None = None
    ) -> None:
        self.source = source
        self.label = str(source.origin.path or "the model")
        self.model = self._open()
        functions.inline(self.model, inline)
        self.facts = derive.facts_of(self.model)
        self.editor = Editor(self.facts)
        self._loosened: set[str | None] = set()  # Tensors that no longer declare all their sizes.

    @property
    def is_training(self) -> bool:
        return any(map(nodes.is_training, nodes.walk(self.model.graph)))

    def stored(self) -> StoredModel:
        """The source itself, as long as this is still just that."""
        return (
            self.snapshot() if self.editor.changed or self.source.proto.functions else self.source
        )

    def snapshot(self, *, as_declared: bool = False) -> StoredModel:
        """The model as it is now; without shapes that are provably stale, unless `as_declared`."""
        _sort(self.model.graph)
        if not as_declared:
            stale_shapes.drop_disproved(self.facts)
            self._loosened |= stale_shapes.drop_unproved(self.facts, self.editor.made)
        stored = StoredModel.from_ir(self.model, self.source.origin)
        graph, given = stored.proto.graph, self.source.proto.graph
        kept = {tensor.name: tensor for tensor in graph.initializer}
        constants = (
            {t.name for t in given.initializer} if self.source.proto.ir_version < 4 else set()
        )
        listed = self.model.ir_version < 4
        inputs = [
            item
            for item in given.input
            if item.name not in constants or (listed and item.name in kept)
        ]
        if listed:
            declared = {item.name for item in inputs}
            inputs += [
                onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                for name, tensor in kept.items()
                if name not in declared
            ]
        outputs = {item.name: protos.copied(item) for item in graph.output}
        graph.ClearField("input")
        graph.ClearField("output")
        graph.input.extend(inputs)
        declared_outputs = (item for item in given.output if item.name in outputs)
        graph.output.extend(
            outputs[i.name] if i.name in self._loosened else i for i in declared_outputs
        )
        ports = (*self.model.graph.inputs, *self.model.graph.outputs)
        types = {
            value.name: value.dtype for value in ports if isinstance(value.type, ir.TensorType)
        }
        types |= {name: ir.DataType(tensor.data_type) for name, tensor in kept.items()}
        for info in (*graph.input, *graph.output):
            if dtype := types.get(info.name):
                info.type.tensor_type.elem_type = dtype
        graph.value_info.extend(filter(_has_map, given.value_info))
        graph.sparse_initializer.extend(given.sparse_initializer)
        for tensor in filter(protos.is_external, _sparse_parts(given)):
            key = protos.external_entries(tensor)["location"]
            stored.weights[key] = self.source.weights[key]
        return stored

    def _open(self) -> ir.Model:
        source = _without_maps_or_sparse(self.source)
        try:
            model = source.to_ir()
            _sort(model.graph)
            for function in model.functions.values():
                _sort(function.graph)
        except (ValueError, TypeError, RuntimeError) as error:
            cause = root_cause(error)
            if isinstance(cause, NotImplementedError):
                raise InputError(
                    f"{self.label} uses a feature that normfold cannot keep: {cause}; "
                    "export it with dense tensors"
                ) from None
            raise damaged(self.label, str(cause)[:200]) from None
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        graph = model.graph
        if model.ir_version < 4:  # Here initializers must be listed as inputs, yet are constants.
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        for node in nodes.walk(graph):
            # onnx-ir drops unnamed outputs at the end, but for these ops their number has meaning.
            if node.op_type in ("BatchNormalization", "Split"):
                for index, value in enumerate(node.outputs):
                    value.name = value.name or f"{nodes.place(node)}/unused_{index}"
        described = {item.name for item in source.proto.graph.value_info}
        for name, value in graph.initializers.items():
            if name not in described and not (value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None  # Or saving would describe each one.
        return model


def _sort(graph: ir.Graph) -> None:
    """Sorting costs as much as loading, so look first whether it is needed."""
    seen: set[ir.Node | None] = {None}
    for node in nodes.walk(graph):
        if not all(value is None or value.producer() in seen for value in node.inputs):
            graph.sort()
            return
        seen.add(node)


def _has_map(info: onnx.ValueInfoProto) -> bool:
    inner = info.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    return bool(kind == "map_type")


def _sparse_parts(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [part for item in graph.sparse_initializer for part in (item.values, item.indices)]


def _without_maps_or_sparse(source: StoredModel) -> StoredModel:
    graph = source.proto.graph
    infos = (*graph.input, *graph.output, *graph.value_info)
    if not graph.sparse_initializer and not any(map(_has_map, infos)):
        return source
    proto = protos.copied(source.proto)
    graph = proto.graph
    for info in filter(_has_map, (*graph.input, *graph.output, *graph.value_info)):
        info.ClearField("type")
    unlisted = {s.values.name for s in graph.sparse_initializer} - {i.name for i in graph.input}
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in sorted(unlisted))
    return StoredModel(proto, source.weights, source.origin)
