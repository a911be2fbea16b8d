"""Tell equal nodes and constants apart from others, without their names."""

import hashlib
from collections.abc import Hashable

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow
from normfold.graph.opset.adapters import CHANGED_MEANING
from normfold.io import protos, tensors

_VERSIONED = CHANGED_MEANING | {"RoiAlign", "DFT"}


class Signatures:
    """What each node does, and what each constant holds, without any names."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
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
                    self.constants[name] = _hashed(repr((signature, sources, position)).encode())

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
        tensor = self._flow.model.tensor(proto)
        digest = hashlib.sha256(repr((proto.data_type, list(proto.dims))).encode())
        if proto.data_type == proto.STRING:
            digest.update(repr(list(proto.string_data)).encode())
        elif tensor.nbytes < tensors.LARGE_BYTES or tensor.dtype.bitwidth < 8:
            digest.update(tensors.read(tensor).tobytes())
        else:
            for _, piece in tensors.pieces(tensor):
                digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
        return digest.digest()

    def _of_node(self, node: onnx.NodeProto) -> Hashable:
        attributes = []
        for attribute in node.attribute:
            bare = onnx.AttributeProto()
            bare.CopyFrom(attribute)
            bare.ClearField("doc_string")
            for tensor in protos.attribute_tensors([bare]):
                digest = self._digest(tensor)
                tensor.Clear()
                tensor.raw_data = digest
            attributes.append(bare.SerializeToString())
        opset = self._flow.model.opset
        is_versioned = node.op_type in _VERSIONED and onnx.defs.has(node.op_type, opset)
        version = onnx.defs.get_schema(node.op_type, opset).since_version if is_versioned else 0
        given = tuple(bool(name) for name in node.input)
        return node.domain, node.op_type, version, given, tuple(sorted(attributes))


def _hashed(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
