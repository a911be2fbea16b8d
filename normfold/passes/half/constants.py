"""Find the stored tensor that can take a factor for a constant, and give it that factor."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.passes.weights import MAX_COPIED_BYTES

Use = tuple[int, int]
"""A node's index, and that of one of its inputs."""


def root(name: str, flow: Dataflow) -> tuple[str, onnx.TensorProto] | None:
    """The stored floats that a constant is proportional to: a weight, or a quantizer's scale."""
    while name in flow.position:
        node = flow.nodes[flow.position[name]]
        if node.op_type == "Constant":
            break
        if (index := _carried(node)) is None:
            return None
        name = node.input[index]
    stored = flow.stored(name)
    return (
        (name, stored) if stored is not None and stored.data_type in tensors.FLOAT_TYPES else None
    )


def _carried(node: onnx.NodeProto) -> int | None:
    if node.op_type == "DequantizeLinear":
        return 1
    is_rounding = any(a.name == "to" and a.i not in tensors.FLOAT_TYPES for a in node.attribute)
    return 0 if node.op_type in nodes.LAYOUT_OPS | nodes.CASTS and not is_rounding else None


def _uses(name: str, flow: Dataflow) -> Iterator[Use | None]:
    """Where a stored tensor ends up. None stands for an output or a subgraph."""
    if name in flow.outputs:
        yield None
    for index in dict.fromkeys(flow.readers.get(name, ())):
        node = flow.nodes[index]
        if flow.reads[index].count(name) > list(node.input).count(name):
            yield None
        for position in (at for at, item in enumerate(node.input) if item == name):
            if node.output[0] not in flow.dynamic and _carried(node) == position:
                yield from _uses(node.output[0], flow)
            elif node.op_type != "Shape" and (node.op_type, position) != ("CastLike", 1):
                yield index, position


def scaled(tensor: tensors.Tensor, exponent: int) -> tensors.Tensor:
    """A large one is not computed until it is saved."""
    if tensor.nbytes >= tensors.LARGE_BYTES:
        return tensors.ScaledTensor(tensor, [np.full([1] * len(tensor.shape), 2.0**exponent)])
    values = tensors.read(tensor)
    # A bound such as the largest float stays the largest.
    most = float(tensors.limits(tensor.dtype).max)
    exact = values.astype(np.float64) * 2.0**exponent
    fitting = np.where(np.isfinite(exact), np.clip(exact, -most, most), exact)
    return ir.Tensor(np.asarray(fitting).astype(values.dtype))


class Scaling:
    """Gives each use of a constant its power of two, in the stored tensor wherever that can be."""

    def __init__(self, flow: Dataflow, exponents: dict[Use, int], result: StoredModel) -> None:
        self._flow, self._result = flow, result
        self.replaced: dict[str, str] = {}  # Stored tensors that all their readers now get scaled.
        self.copies: dict[Use, str] = {}
        self.pending = dict(exponents)  # What is left for a Mul to do.
        by_root: dict[str, list[Use]] = defaultdict(list)
        for use in exponents:
            if found := root(flow.nodes[use[0]].input[use[1]], flow):
                by_root[found[0]].append(use)
        for name, uses in by_root.items():
            self._settle(name, uses)

    def _settle(self, name: str, uses: list[Use]) -> None:
        flow, stored = self._flow, self._flow.stored(name)
        assert stored is not None
        tensor = flow.model.tensor(stored)
        wanted = {self.pending.get(use, 0) if use else 0 for use in _uses(name, flow)}
        if len(wanted) == 1:
            self.replaced[name] = self._add(name, tensor, wanted.pop())
        elif tensor.nbytes <= MAX_COPIED_BYTES:
            uses = [use for use in uses if flow.nodes[use[0]].input[use[1]] == name]
            made = {
                e: self._add(name, tensor, e) for e in sorted({self.pending[use] for use in uses})
            }
            self.copies |= {use: made[self.pending[use]] for use in uses}
        else:
            return
        for use in uses:
            del self.pending[use]

    def _add(self, name: str, tensor: tensors.Tensor, exponent: int) -> str:
        new = scaled_name(name, exponent)
        self._result.add_initializer(new, scaled(tensor, exponent))
        return new


def scaled_name(name: str, exponent: int) -> str:
    """A tensor keeps its name only with its value."""
    return f"{name}/times_2^{exponent}" if exponent else name
