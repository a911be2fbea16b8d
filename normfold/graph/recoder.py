"""The part of the editor that applies a `Recoding`."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import derive
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, constant
from normfold.graph.recoding import PLAIN, Form, Port, Recoding


class Recoder:
    """Changes nodes where they stand, so that they keep their names and their bodies."""

    def __init__(self, plan: Recoding, facts: Facts, free_name: Callable[[str], str]) -> None:
        self._plan, self._facts, self._free_name = plan, facts, free_name
        self._main = facts.model.graph
        self._stored: dict[Constant, ir.Value] = {}
        # Each graph gets its own, so that no branch pays for another's.
        self._bridges: dict[tuple[ir.Value, Form, ir.Graph | None], ir.Node] = {}
        self.replaced: list[ir.Value] = []  # Constants that may have lost their last reader.

    def run(self) -> list[ir.Node]:
        """Returns the bridges that were added."""
        plan = self._plan
        for node, attributes in plan.attributes.items():
            node.attributes.update(
                {a.name: a for a in ir.convenience.convert_attributes(attributes)}
            )
        for value, tensor in plan.tensors.items():
            if (holder := value.producer()) is None:
                value.const_value = tensor
            else:
                holder.attributes.clear()
                holder.attributes.add(ir.AttrTensor("value", tensor))
        for (reader, index), copy in plan.copies.items():
            self.replaced.append(nodes.operand(reader, index))
            reader.replace_input_with(index, self._initializer(copy))
        for port, value in list(_all_ports(self._main)):
            if port not in plan.copies:
                self._connect(port, value)
        self._rename()
        dtypes = {value: form.dtype for value, form in plan.held.items() if form.dtype}
        self._facts.learn_recoding(dtypes)
        for value, dtype in dtypes.items():
            value.type = None if value.type is None else ir.TensorType(dtype)
        return list(self._bridges.values())

    def _initializer(self, new: Constant) -> ir.Value:
        if new not in self._stored:
            value = ir.Value(name=self._free_name("normfold/constant"), const_value=new.tensor)
            self._main.register_initializer(value)
            self._facts.learn_initializer(value)
            self._stored[new] = value
        return self._stored[new]

    def _connect(self, port: Port, value: ir.Value) -> None:
        reader, index = port
        if (wanted := self._plan.wanted.get(port, PLAIN)) == self._plan.held.get(value, PLAIN):
            return
        key = value, wanted, reader if isinstance(reader, ir.Graph) else reader.graph
        if key not in self._bridges:
            self._bridges[key] = node = self._bridge(value, wanted)
            if isinstance(reader, ir.Graph):
                reader.append(node)
            else:
                reader.prepend(node)
            derive.learn_node(node, self._facts)
        if isinstance(reader, ir.Graph):
            reader.outputs[index] = self._bridges[key].outputs[0]
        else:
            reader.replace_input_with(index, self._bridges[key].outputs[0])

    def _bridge(self, value: ir.Value, wanted: Form) -> ir.Node:
        dtype = wanted.dtype or self._facts.dtype(value)
        assert dtype is not None
        result = ir.Value(name=self._name_in(value, wanted), shape=value.shape)
        result.type = None if value.type is None else ir.TensorType(dtype)
        if exponent := wanted.exponent - self._plan.held.get(value, PLAIN).exponent:
            factor = self._initializer(constant(2.0**exponent, dtype))
            return ir.node("Mul", [value, factor], outputs=[result], name=f"{result.name}/Mul")
        return ir.node("Cast", [value], {"to": dtype}, outputs=[result], name=f"{result.name}/Cast")

    def _rename(self) -> None:
        """An output keeps its name. Any other tensor does so only with its value."""
        made = ((value, node.outputs[0]) for (value, *_), node in self._bridges.items())
        heirs = {
            value: new for value, new in made if new.is_graph_output() and new.graph is self._main
        }
        for value in dict.fromkeys([*heirs, *self._plan.factors()]):
            name = value.name
            value.name = self._name_in(value, self._plan.held.get(value, PLAIN))
            if value in heirs:
                heirs[value].name = name

    def _name_in(self, value: ir.Value, form: Form) -> str:
        dtype = form.dtype or self._facts.dtype(value) or ir.DataType.FLOAT
        how = f"times_2^{form.exponent}" if form.exponent else dtype.numpy().name
        return self._free_name(f"{value.name}/{how}")


def _all_ports(main: ir.Graph) -> Iterator[tuple[Port, ir.Value]]:
    """Within each graph, in the order in which they are read."""
    for node in nodes.walk(main):
        for index, value in enumerate(node.inputs):
            if value is not None and nodes.reads_data(node, index):
                yield (node, index), value
    for graph in (main, *main.subgraphs()):
        yield from (((graph, index), value) for index, value in enumerate(graph.outputs))
