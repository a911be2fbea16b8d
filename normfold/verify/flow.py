"""A sorted model as a flow of named tensors, any stretch of which can be run alone."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from normfold.graph import protos
from normfold.graph.snapshot import Snapshot, empty_like
from normfold.options import Feeds
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime

_NODES_PER_STEP = 48  # Bounds the activations that are alive at once.


class Flow:
    def __init__(self, snapshot: Snapshot, fed: Iterable[str]) -> None:
        graph = snapshot.proto.graph
        self.snapshot = snapshot
        self.nodes = list(graph.node)
        self.reads = [protos.reads(node) for node in self.nodes]
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = dict.fromkeys(info.name for info in graph.output)
        self.inputs = set(fed)
        self.position: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.dynamic = set(self.inputs)  # Not the same on every run.
        self.varying = set(self.inputs)  # Depends on the inputs' elements, not only their shapes.
        for index, (node, reads) in enumerate(zip(self.nodes, self.reads)):
            outputs = list(filter(None, node.output))
            self.position.update(dict.fromkeys(outputs, index))
            for name in reads:
                self.readers[name].append(index)
            is_random = node.op_type in protos.RANDOM_OPS - {"Dropout"}
            if is_random or self.dynamic.intersection(reads):
                self.dynamic.update(outputs)
            data = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type)
            if is_random or self.varying.intersection(reads[:data]):
                self.varying.update(outputs)

    def stored(self, name: str) -> onnx.TensorProto | None:
        """The tensor behind a name, through ops that keep its shape."""
        while name in self.position:
            node = self.nodes[self.position[name]]
            if node.op_type == "Constant":
                return next((a.t for a in node.attribute if a.name == "value"), None)
            if node.op_type not in ("Identity", "Cast", "CastLike", "DequantizeLinear"):
                return None
            name = node.input[0]
        return self.initializers.get(name)

    def behind(self, outputs: Iterable[str], stops: Container[str]) -> tuple[list[int], set[str]]:
        """The nodes that compute the outputs, and the stops or inputs from which they start."""
        indices: set[int] = set()
        starts = {name for name in outputs if name in self.inputs}
        pending = [self.position[name] for name in outputs if name in self.position]
        while pending:
            if (index := pending.pop()) in indices:
                continue
            indices.add(index)
            for name in self.reads[index]:
                if name in stops or name in self.inputs:
                    starts.add(name)
                elif name in self.position:
                    pending.append(self.position[name])
        made = {name for index in indices for name in self.nodes[index].output}
        return sorted(indices), starts - made

    def piece(self, indices: Iterable[int], like: Feeds, outputs: Iterable[str]) -> Snapshot:
        """Some nodes as a model whose inputs have the types of these values."""
        piece = empty_like(self.snapshot)
        piece.weights = self.snapshot.weights
        graph, whole = piece.proto.graph, self.snapshot.proto.graph
        declared = {info.name: info for info in whole.input}
        graph.input.extend(declared.get(name) or _info(name, like[name]) for name in like)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        read = dict.fromkeys(info.name for info in graph.output)
        for index in indices:
            graph.node.append(self.nodes[index])
            read.update(dict.fromkeys(self.reads[index]))
        stored = (name for name in read if name in self.initializers and name not in like)
        graph.initializer.extend(self.initializers[name] for name in stored)
        graph.sparse_initializer.extend(
            s for s in whole.sparse_initializer if s.values.name in read
        )
        return piece

    def trace(
        self, runtime: Runtime, provider: str, feeds: Feeds, whole: Collection[str], sample: bool
    ) -> Iterator[tuple[Feeds, Feeds]]:
        """Run the model a few nodes at a time. Yields tensors in `whole`, and samples of all."""
        needed, _ = self.behind(self.outputs if sample else whole, ())
        active = [i for i in needed if self.dynamic.intersection(self.nodes[i].output)]
        last_read = {name: index for index in active for name in self.reads[index]}
        live, ends = dict(feeds), {*self.outputs, *whole}
        yield {name: value for name, value in feeds.items() if name in whole}, {}
        for start in range(0, len(active), _NODES_PER_STEP):
            step = active[start : start + _NODES_PER_STEP]
            made = [name for index in step for name in self.nodes[index].output if name]
            made = [name for name in made if name in last_read or name in ends]
            kept = [name for name in made if last_read.get(name, -1) > step[-1] or name in whole]
            sampled = [name for name in made if sample and name in self.varying]
            indices, starts = self.behind(made, live)
            given = {name: live[name] for name in sorted(starts)}
            if wanted := list(dict.fromkeys([*kept, *sampled])):
                with runtime.session(self.piece(indices, given, wanted), provider) as session:
                    outputs, samples = session.sample(given, sampled, kept)
                yield {name: outputs[name] for name in kept if name in whole}, samples
                live |= outputs
            live = {k: v for k, v in live.items() if last_read.get(k, -1) > step[-1] or k in feeds}


def is_list_of_sizes(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim == 1


def _info(name: str, value: Any) -> onnx.ValueInfoProto:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, np.ndarray):
        raise RunError(f"'{name}' is an empty sequence, an optional or a map, and cannot be fed")
    dtype = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    if isinstance(value, list):
        return onnx.helper.make_tensor_sequence_value_info(name, dtype, None)
    # Without ranks, onnxruntime infers wrong lengths for lists of sizes, and refuses a Resize.
    shape = first.shape if is_list_of_sizes(first) else [None] * first.ndim
    return onnx.helper.make_tensor_value_info(name, dtype, shape)
