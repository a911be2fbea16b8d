"""Where onnxruntime puts each node, and what keeps a model from being captured as a CUDA graph.

A node runs on the device if that has a kernel for it. Sizes, however, arise on the host, and a node
that reads only those, small constants and the model's inputs is left there. Capture is refused if
a value must be copied from one side to the other.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis.calls import call_of, type_of
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.targets.device import Device, name_of

_SMALL = 100  # Elements of a constant, from onnxruntime's `fallback_cpu_capability.cc`.
_SHORT_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MEASURES = ("Shape", "Size", "SequenceLength")


class Obstacle(NamedTuple):
    """`because` is a sentence without its subject, which is the node."""

    node: ir.Node
    because: str


class Placement:
    """Of the main graph as it is now. `nodes` are those that are left once constants are folded."""

    def __init__(self, facts: Facts, device: Device) -> None:
        self._facts, self._device = facts, device
        self._computed: set[ir.Value] = set(facts.model.graph.inputs)
        self.nodes: list[ir.Node] = []
        self.host_nodes: set[ir.Node] = set()
        self.host_values: set[ir.Value] = set()
        for node in facts.model.graph:
            if self._is_folded(node):
                continue
            self.nodes.append(node)
            self._computed.update(node.outputs)
            if not self.has_kernel(node) or self._falls_back(node):
                self.host_nodes.add(node)
            if node in self.host_nodes or nodes.op(node) in _MEASURES:
                self.host_values.update(node.outputs)

    def has_kernel(self, node: ir.Node) -> bool:
        return self._device.has_kernel(call_of(node, self._facts))

    def reads_data(self, node: ir.Node) -> bool:
        """Whether it reads the model's inputs, or what the device made of them."""
        return any(value not in self.host_values for _, value in self._variables(node))

    def host_operands(self, node: ir.Node) -> dict[int, ir.Value]:
        """The inputs that are on the host, though its kernel would take them on the device."""
        return {
            index: value
            for index, value in self._variables(node)
            if value in self.host_values and not self._is_host_input(node, index)
        }

    def obstacles(self) -> Iterator[Obstacle]:
        for node in self.nodes:
            if because := self._objection(node):
                yield Obstacle(node, because)

    def _is_folded(self, node: ir.Node) -> bool:
        """onnxruntime knows less than the facts: no fixed size of a shape that is partly open."""
        if nodes.op(node) in _MEASURES:
            return dims.static(self._facts.shape(nodes.operand(node))) is not None
        is_fixed = self._computed.isdisjoint(nodes.data_operands(node))
        return is_fixed and not any(nodes.bodies(node)) and not _is_random(node)

    def _variables(self, node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
        for index, value in enumerate(node.inputs):
            if value and nodes.reads_data(node, index) and value in self._computed:
                yield index, value

    def _is_host_input(self, node: ir.Node, index: int) -> bool:
        if Trait.RESHAPE | Trait.REDUCTION in table.of(node):
            return index > 0  # A shape, or axes.
        return index in self._device.host_inputs.get(name_of(node.domain, node.op_type), ())

    def _falls_back(self, node: ir.Node) -> bool:
        sizes = self.host_operands(node)

        def allows(index: int, value: ir.Value) -> bool:
            if self._facts.dtype(value) in _SHORT_FLOATS:
                return False
            if value not in self._computed:
                return math.prod(dims.static(self._facts.shape(value)) or ()) <= _SMALL
            return index in sizes or value.is_graph_input()

        read = [(i, v) for i, v in enumerate(node.inputs) if v and nodes.reads_data(node, i)]
        has_size = any(value in self.host_values for _, value in read)
        return has_size and all(allows(index, value) for index, value in read)

    def _objection(self, node: ir.Node) -> str:
        if any(nodes.bodies(node)):
            return "is control flow"
        if _is_random(node):
            return "would draw the same numbers in every replay"
        if node in self.host_nodes and self.reads_data(node):
            return self._why_on_host(node)
        if any(value in self.host_values and value.is_graph_output() for value in node.outputs):
            return "leaves an output on the CPU"
        if node in self.host_nodes:
            return ""
        if name_of(node.domain, node.op_type) in self._device.sizing_ops:
            return "gives a result whose size depends on the data"
        for value in self.host_operands(node).values():
            return f"reads '{value.name}', which is computed on the CPU"
        for index, value in self._variables(node):
            if value not in self.host_values and self._is_host_input(node, index):
                return f"needs '{value.name}' on the CPU"
        return ""

    def _why_on_host(self, node: ir.Node) -> str:
        call = call_of(node, self._facts)
        if rule := self._device.refusal(call):
            return f"runs on the CPU, as {rule.because}"
        lacking = self._device.lacking_inputs(call)
        if lacking == []:
            return "runs on the CPU, as it reads only sizes and inputs"
        at = "" if node.domain else f" at opset {self._facts.opset}"
        if lacking is None:
            return f"has no CUDA kernel{at}"
        dtype = type_of(nodes.operand(node, lacking[0]), self._facts).dtype
        return f"has no CUDA kernel for {dtype}{at}"


def _is_random(node: ir.Node) -> bool:
    return Trait.RANDOM in table.of(node) and (node.op_type != "Dropout" or nodes.is_training(node))
