"""Tell equal nodes and constants apart from others, without their names."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.graph.opset.adapters import CHANGED_MEANING
from normfold.io import protos, tensors

_VERSIONED = CHANGED_MEANING | {"RoiAlign", "DFT"}


class Contents:
    """Gives equal tensors one digest. A large one is read whole only if another begins alike."""

    def __init__(self) -> None:
        self._firsts: dict[bytes, tensors.Tensor] = {}

    def digest(self, tensor: tensors.Tensor) -> bytes:
        label = int(tensor.dtype), tensors.dims(tensor)
        if tensor.nbytes < tensors.LARGE_BYTES or tensor.dtype.bitwidth < 8:
            return _hashed(label, [tensors.read(tensor)])
        head = _hashed(label, islice(_pieces(tensor), 1))
        first = self._firsts.setdefault(head, tensor)
        pairs = () if first is tensor else zip(_pieces(first), _pieces(tensor))
        is_first = all(a.tobytes() == b.tobytes() for a, b in pairs)
        return head if is_first else _hashed(label, _pieces(tensor))


class Signatures:
    """What each node does, and what each constant holds, without any names."""

    def __init__(self, flow: Dataflow, contents: Contents) -> None:
        """Those of two models can be compared if they share their `contents`."""
        self._flow, self._contents = flow, contents
        self.constants: dict[str, Hashable] = {
            name: self._digest(tensor) for name, tensor in flow.initializers.items()
        }
        self.nodes = [self._of_node(node) for node in flow.nodes]
        for node, reads, signature in zip(flow.nodes, flow.reads, self.nodes):
            if flow.dynamic.intersection(node.output):
                continue
            sources = tuple(self.constants.get(name, name) for name in reads)
            for position, name in enumerate(node.output):
                value = next((a.t for a in node.attribute if a.name == "value"), None)
                if node.op_type == "Constant" and value is not None:
                    self.constants[name] = self._digest(value)
                elif node.op_type == "Identity":
                    self.constants[name] = sources[0]
                else:
                    self.constants[name] = _hashed((signature, sources, position))

    def merge_doubles(self) -> set[str]:
        """Have all readers of a value that is computed twice read the first; returns the others.

        Simplifiers merge them, and probes must not tell apart what is one tensor on the other side.
        """
        flow, firsts, equals = self._flow, dict[Hashable, int](), dict[str, str]()
        for index, node in enumerate(flow.nodes):
            if not equals.keys().isdisjoint(flow.reads[index]):
                flow.reroute(index, equals)
                self.nodes[index] = self._of_node(flow.nodes[index])
            is_pure = not node.domain and node.op_type not in protos.RANDOM_OPS
            if not is_pure or flow.dynamic.isdisjoint(node.output):
                continue
            recipe = self.recipe(index), tuple(map(bool, node.output))
            first = firsts.setdefault(recipe, index)
            if first != index and flow.outputs.keys().isdisjoint(node.output):
                equals.update(
                    pair for pair in zip(node.output, flow.nodes[first].output) if all(pair)
                )
        return set(equals)

    def recipe(self, index: int) -> Hashable:
        flow = self._flow
        sources = (n if n in flow.dynamic else self.constants.get(n, n) for n in flow.reads[index])
        return self.nodes[index], tuple(sources)

    def _digest(self, proto: onnx.TensorProto) -> bytes:
        if proto.data_type == proto.STRING:
            return _hashed((list(proto.dims), list(proto.string_data)))
        return self._contents.digest(self._flow.model.tensor(proto))

    def _of_node(self, node: onnx.NodeProto) -> Hashable:
        attributes = []
        for attribute in node.attribute:
            bare = onnx.AttributeProto()
            bare.CopyFrom(attribute)
            bare.ClearField("doc_string")
            # The digest is of the node's own tensor, as `Contents` may read it again.
            for tensor, copy in zip(*(protos.attribute_tensors([a]) for a in (attribute, bare))):
                copy.Clear()
                copy.raw_data = self._digest(tensor)
            attributes.append(bare.SerializeToString())
        opset = self._flow.model.opset
        is_versioned = node.op_type in _VERSIONED and onnx.defs.has(node.op_type, opset)
        version = onnx.defs.get_schema(node.op_type, opset).since_version if is_versioned else 0
        given = tuple(bool(name) for name in node.input)
        return node.domain, node.op_type, version, given, tuple(sorted(attributes))


def _hashed(label: object, arrays: Iterable[tensors.Array] = ()) -> bytes:
    digest = hashlib.sha256(repr(label).encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.digest()


def _pieces(tensor: tensors.Tensor) -> Iterator[tensors.Array]:
    return (piece for _, piece in tensors.pieces(tensor))
