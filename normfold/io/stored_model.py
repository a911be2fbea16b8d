"""A model frozen at one moment: a light proto whose large tensors are references."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import onnx
import onnx_ir as ir

from normfold.io import protos
from normfold.io.tensors import LARGE_BYTES, Tensor, read
from normfold.io.traits import traits_of
from normfold.io.validate import damaged, root_cause
from normfold.targets.target import Traits

_KEYS = itertools.count()


@dataclass
class Origin:
    """Where a model came from. `stamps` covers its own file and its data files."""

    path: Path | None = None
    stamps: dict[Path, tuple[int, int, int]] = field(default_factory=dict)
    external_data: bool = False


@dataclass
class StoredModel:
    """In `proto`, an external tensor's location is a key into `weights`."""

    proto: onnx.ModelProto
    weights: dict[str, Tensor] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)

    @property
    def opset(self) -> int:
        return protos.standard_opset(self.proto)

    @cached_property
    def traits(self) -> Traits:
        """Read once, so only for a model that is complete."""
        return traits_of(self.proto)

    def refer(self, proto: onnx.TensorProto, tensor: Tensor) -> None:
        """Make `proto` stand for `tensor`."""
        protos.point_at(proto, self._key_for(tensor), 0, tensor.nbytes)

    def tensor(self, proto: onnx.TensorProto) -> Tensor:
        if protos.is_external(proto):
            return self.weights[protos.external_entries(proto)["location"]]
        return ir.serde.deserialize_tensor(proto)

    def add_initializer(self, name: str, tensor: Tensor) -> None:
        proto = self.proto.graph.initializer.add()
        if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.raw.ByteSize() < LARGE_BYTES:
            proto.CopyFrom(tensor.raw)
        elif _is_light(tensor):
            ir.serde.serialize_tensor_into(proto, tensor)
        else:
            proto.data_type = tensor.dtype
            proto.dims.extend(tensor.shape.numpy())
            self.refer(proto, tensor)
        proto.name = name

    def size(self) -> int:
        """The bytes that the model takes with its weights."""
        return int(self.proto.ByteSize()) + sum(w.nbytes for w in self.weights.values())

    def to_proto(self) -> onnx.ModelProto:
        """The whole model in memory."""
        whole = protos.copied(self.proto)
        for proto in filter(protos.is_external, protos.all_tensors(whole)):
            embed(proto, self.tensor(proto))
        return whole

    def frozen(self) -> "StoredModel":
        """With no weight listed as an input, so that callers can no longer replace one."""
        if self.proto.ir_version < 4:  # There every weight is listed, and is a constant anyway.
            return self
        proto = protos.copied(self.proto)
        weights = {tensor.name for tensor in proto.graph.initializer}
        proto.graph.ClearField("input")
        proto.graph.input.extend(
            info for info in self.proto.graph.input if info.name not in weights
        )
        return StoredModel(proto, self.weights, self.origin)

    def for_caller(self) -> "StoredModel":
        """With weights that onnx-ir can save by itself, and that no other model shares."""
        weights: dict[str, Tensor] = {}
        for key, weight in self.weights.items():
            load = partial(_in_memory, weight)
            weights[key] = ir.LazyTensor(load, weight.dtype, ir.Shape(weight.shape.numpy()))
        return StoredModel(protos.copied(self.proto), weights, self.origin)

    def to_ir(self) -> ir.Model:
        """An editable model. Weights are shared, but nothing that an edit can change is."""
        model = ir.serde.deserialize_model(self.proto)
        if self.weights:
            _swap_tensors(_graphs(model), (), self._resolved, [])
        return model

    def _resolved(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        weight = self.weights[str(tensor.location)]
        # Some tensor classes refuse a doc string; theirs is right already.
        if (weight.doc_string or "") != (tensor.doc_string or ""):
            weight.doc_string = tensor.doc_string
        weight.metadata_props.update(tensor.metadata_props)
        return weight

    @classmethod
    def from_ir(cls, model: ir.Model, origin: Origin) -> "StoredModel":
        stored = cls(onnx.ModelProto(), {}, origin)
        with stored._by_reference(_graphs(model), ()):
            ir.serde.serialize_model_into(stored.proto, model)
        for tensor in protos.all_tensors(stored.proto):  # onnx-ir writes their metadata twice.
            if tensor.metadata_props:
                del tensor.metadata_props[len({entry.key for entry in tensor.metadata_props}) :]
        return stored

    def serialize_node(self, node: ir.Node) -> onnx.NodeProto:
        """A node of another model, for use in this one."""
        with self._by_reference((), [node]):
            return ir.serde.serialize_node(node)

    @contextmanager
    def _by_reference(self, graphs: Sequence[ir.Graph], nodes: Sequence[ir.Node]) -> Iterator[None]:
        undo: list[Callable[[], None]] = []
        try:
            _swap_tensors(graphs, nodes, self._reference, undo)
            yield
        except ir.serde.SerdeError as error:
            # Found only now, as checking every doc string would double the time of loading.
            if isinstance(root_cause(error), UnicodeDecodeError):
                raise damaged(
                    str(self.origin.path or "the model"), "some text is no UTF-8"
                ) from None
            raise
        finally:
            for restore in undo:
                restore()

    def _reference(self, tensor: Tensor) -> Tensor:
        if _is_light(tensor):
            return tensor
        return ir.ExternalTensor(
            self._key_for(tensor),
            0,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    def _key_for(self, tensor: Tensor) -> str:
        key = f"weight-{next(_KEYS)}"
        self.weights[key] = tensor
        return key


def embed(proto: onnx.TensorProto, tensor: Tensor) -> None:
    """Store the tensor's bytes in the proto itself."""
    protos.clear_data(proto)
    proto.raw_data = tensor.tobytes()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()


def _in_memory(tensor: Tensor) -> Tensor:
    return ir.Tensor(read(tensor), tensor.dtype)


def _is_light(tensor: Tensor) -> bool:
    if isinstance(tensor, ir.ExternalTensor):
        return False
    return tensor.dtype == ir.DataType.STRING or tensor.nbytes < LARGE_BYTES


def _graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _swap_tensors(
    graphs: Sequence[ir.Graph],
    nodes: Iterable[ir.Node],
    swap: Callable[[Tensor], Tensor],
    undo: list[Callable[[], None]],
) -> None:
    for graph in graphs:
        for value in graph.initializers.values():
            if (old := value.const_value) is not None and (new := swap(old)) is not old:
                undo.append(partial(setattr, value, "const_value", old))
                value.const_value = new
    for node in itertools.chain(nodes, *graphs):
        for name, found in list(node.attributes.items()) if node.attributes else ():
            if found.is_ref():
                continue
            if found.type == ir.AttributeType.TENSOR:
                if (new := swap(found.value)) is not found.value:
                    undo.append(partial(node.attributes.__setitem__, name, found))
                    node.attributes[name] = ir.AttrTensor(name, new, found.doc_string)
            elif found.type == ir.AttributeType.TENSORS:
                undo.append(partial(node.attributes.__setitem__, name, found))
                swapped = [swap(tensor) for tensor in found.value]
                node.attributes[name] = ir.AttrTensors(name, swapped, found.doc_string)
            elif found.type == ir.AttributeType.GRAPH:
                _swap_tensors([found.value], (), swap, undo)
            elif found.type == ir.AttributeType.GRAPHS:
                _swap_tensors(found.value, (), swap, undo)
