"""Pair the tensors that hold the same value in two models, whatever they are called."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass, field

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow
from normfold.graph.opset.adapters import CHANGED_MEANING
from normfold.io import protos, tensors
from normfold.options import Feeds

_CLOSE = 2e-2  # Loose on purpose: a pair is only a guess, until its segment has been run.
_SAME = 1e-5  # Within this, rounding decides which of two tensors is closer.
_VERSIONED = CHANGED_MEANING | {"RoiAlign", "DFT"}


@dataclass
class Pairs:
    """From the candidate's names to the reference's."""

    partner: dict[str, str] = field(default_factory=dict)
    # Those that are made differently. All others come from equal ops on paired inputs.
    guessed: set[str] = field(default_factory=set)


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


class Pairer:
    """Pairs tensors by how they are made, and where that fails, by sampled values."""

    def __init__(self, reference: Dataflow, candidate: Dataflow) -> None:
        """Changes both flows, so that neither computes a value twice."""
        self._reference, self._candidate = reference, candidate
        self._old, self._new = Signatures(reference), Signatures(candidate)
        self._by_recipe: dict[Hashable, list[int]] = defaultdict(list)
        self._doubles = self._old.merge_doubles()
        self._new.merge_doubles()
        for index, node in enumerate(reference.nodes):
            if self._doubles.isdisjoint(node.output):
                self._by_recipe[self._old.recipe(index)].append(index)
        self._samples: tuple[Feeds, Feeds] = {}, {}
        self._by_shape: dict[Hashable, tuple[list[str], tensors.Array]] = {}

    def is_same_constant(self, name: str) -> bool:
        return self._new.constants.get(name, 0) == self._old.constants.get(name, 1)

    def use_samples(self, reference: Feeds, candidate: Feeds) -> None:
        self._samples = reference, candidate
        names = defaultdict(list)
        for name, (shape, values) in reference.items():
            if name not in self._doubles:
                names[shape, values.dtype].append(name)
        self._by_shape = {
            key: (group, np.stack([_finite(reference[name][1]) for name in group]))
            for key, group in names.items()
        }

    def pairs(self, banned: Container[str] = ()) -> Pairs:
        candidate = self._candidate
        found = Pairs({name: name for name in candidate.inputs})
        reached: dict[str, int] = {}
        for index, node in enumerate(candidate.nodes):
            if not candidate.dynamic.intersection(node.output):
                continue
            # A tensor's partner cannot come before the partners of what it is made from.
            start = max(
                (self._place(n, found, reached) for n in candidate.reads[index]), default=-1
            )
            reached.update(dict.fromkeys(node.output, start))
            sources = tuple(
                found.partner.get(n, ())
                if n in candidate.dynamic
                else self._new.constants.get(n, n)
                for n in candidate.reads[index]
            )
            twins = [
                self._reference.nodes[i]
                for i in self._by_recipe.get((self._new.nodes[index], sources), ())
            ]
            twins.sort(key=lambda twin: twin.output[0] != node.output[0])
            if twins and len(twins[0].output) == len(node.output):
                found.partner.update(
                    pair for pair in zip(node.output, twins[0].output) if all(pair)
                )
                continue
            for name in node.output:
                if name not in banned and (guess := self._guess(name, start)):
                    found.partner[name] = guess
                    found.guessed.add(name)
        return found

    def _place(self, name: str, pairs: Pairs, reached: dict[str, int]) -> int:
        """How far into the reference a tensor of the candidate is known to be."""
        if name not in self._candidate.varying:
            return -1
        return self._reference.position.get(pairs.partner.get(name, ""), reached.get(name, -1))

    def _guess(self, name: str, start: int) -> str | None:
        """The closest tensor by value; failing that the namesake, which a fault may have hit."""
        if name not in self._samples[1]:
            return None
        shape, values = self._samples[1][name]
        names, table = self._by_shape.get((shape, values.dtype), ([], None))
        if table is None:
            return None
        own = _finite(values)
        distances = np.abs(table - own).max(1) / max(np.abs(own).max(), 1e-30)
        namesake = name if name in names else None
        positions = np.array([self._reference.position[other] for other in names])
        distances[positions < start] = np.inf
        if (best := distances.min()) > _CLOSE or not np.ptp(own):
            return namesake
        near = np.flatnonzero(distances <= max(2 * best, _SAME))
        if name in (names[index] for index in near):
            return name
        # Layers that share their weights converge to like values. Of those, take the first.
        firsts = {self._old.nodes[positions[index]]: index for index in reversed(near)}
        closest = min(distances[index] for index in firsts.values())
        return names[int(min(i for i in firsts.values() if distances[i] <= 2 * closest))]


def _finite(values: tensors.Array) -> tensors.Array:
    """Masked entries would hide every other difference."""
    wide = values.astype(np.float64)
    return np.where(np.abs(wide) < np.finfo(values.dtype).max / 4, wide, 0)
