"""The part of the editor that applies a `Recoding`."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import derive
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, constant, ints
from normfold.graph.recoding import PLAIN, Form, Port, Recoding


class Recoder:
    """Changes nodes where they stand, so that they keep their names and their bodies."""

    def __init__(self, plan: Recoding, facts: Facts, free_name: Callable[[str], str]) -> None:
        self._plan, self._facts, self._free_name = plan, facts, free_name
        self._main = facts.model.graph
        self._stored: dict[Constant, ir.Value] = {}
        # Each graph gets its own, so that no branch pays for another's.
        self._bridges: dict[tuple[ir.Value, Form, ir.Graph | None], ir.Node] = {}
        self._means: list[ir.Node] = []  # Each goes with a bridge that centres.
        self.replaced: list[ir.Value] = []  # Constants that may have lost their last reader.

    def run(self) -> list[ir.Node]:
        """Returns the bridges that were added."""
        plan = self._plan
        for node, attributes in plan.attributes.items():
            node.attributes.update(
                {a.name: a for a in ir.convenience.convert_attributes(attributes)}
            )
        for node, (domain, op_type) in plan.ops.items():
            node.domain, node.op_type = domain, op_type
            self._facts.model.opset_imports.setdefault(domain, 1)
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
        self._facts.forget_numbers()
        for value, form in plan.held.items():
            self._describe(value, value, form)
            if form.order:
                for reader, _ in value.uses():
                    self._restore_sizes(reader, form.order)
        return [*self._means, *self._bridges.values()]

    def _describe(self, new: ir.Value, old: ir.Value, form: Form) -> None:
        """Say of a tensor, to the facts and in the file, that it is another in some form."""
        facts = self._facts
        facts.dtypes[new] = dtype = form.dtype or facts.dtype(old)
        facts.shapes[new] = None if (shape := facts.shape(old)) is None else form.arranged(shape)
        new.type = ir.TensorType(dtype) if old.type and dtype else None
        new.shape = None if old.shape is None else ir.Shape(form.arranged(old.shape.dims))

    def _restore_sizes(self, reader: ir.Node, order: tuple[int, ...]) -> None:
        """A Shape of a transposed tensor gets a Gather, which is cheaper than a Transpose."""
        if nodes.op(reader) != "Shape":
            return
        span = slice(*(nodes.attribute(reader, name) for name in ("start", "end")))
        picks = self._initializer(ints([order.index(axis) for axis in sorted(order)][span]))
        sizes = ir.Value(name=self._free_name(f"{nodes.operand(reader).name}/sizes"))
        reader.prepend(whole := ir.node("Shape", [reader.inputs[0]], outputs=[sizes]))
        derive.learn_node(whole, self._facts)
        reader.op_type = "Gather"
        reader.attributes.clear()
        reader.resize_inputs(2)
        reader.replace_input_with(0, sizes)
        reader.replace_input_with(1, picks)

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
            if wanted.centred:
                node.replace_input_with(1, self._mean_before(node, wanted.centred))
        if isinstance(reader, ir.Graph):
            reader.outputs[index] = self._bridges[key].outputs[0]
        else:
            reader.replace_input_with(index, self._bridges[key].outputs[0])

    def _bridge(self, value: ir.Value, wanted: Form) -> ir.Node:
        held, result = (
            self._plan.held.get(value, PLAIN),
            ir.Value(name=self._name_in(value, wanted)),
        )
        self._describe(result, value, wanted)
        dtype = self._facts.dtype(result)
        assert dtype is not None

        def node(op_type: str, *more: ir.Value, **attributes: Any) -> ir.Node:
            name = f"{result.name}/{op_type}"
            return ir.node(op_type, [value, *more], attributes, outputs=[result], name=name)

        if exponent := wanted.exponent - held.exponent:
            return node("Mul", self._initializer(constant(2.0**exponent, dtype)))
        assert not held.centred
        if wanted.centred:
            return node("Sub", value)
        if order := wanted.order or [held.order.index(axis) for axis in sorted(held.order)]:
            return node("Transpose", perm=list(order))
        return node("Cast", to=dtype)

    def _mean_before(self, bridge: ir.Node, axis: int) -> ir.Value:
        x, axes = nodes.operand(bridge), self._initializer(ints([axis]))
        mean = ir.Value(name=self._free_name(f"{x.name}/mean"))
        name = f"{mean.name}/ReduceMean"
        bridge.prepend(node := ir.node("ReduceMean", [x, axes], outputs=[mean], name=name))
        derive.learn_node(node, self._facts)
        self._means.append(node)
        return mean

    def _rename(self) -> None:
        """An output keeps its name. Any other tensor does so only with its value."""
        made = ((value, node.outputs[0]) for (value, *_), node in self._bridges.items())
        heirs = {
            value: new for value, new in made if new.is_graph_output() and new.graph is self._main
        }
        for value in dict.fromkeys([*heirs, *self._plan.changed()]):
            name = value.name
            value.name = self._name_in(value, self._plan.held.get(value, PLAIN))
            if value in heirs:
                heirs[value].name = name

    def _name_in(self, value: ir.Value, form: Form) -> str:
        dtype = form.dtype or self._facts.dtype(value) or ir.DataType.FLOAT
        how = f"times_2^{form.exponent}" if form.exponent else dtype.numpy().name
        how = "axes_" + "".join(map(str, form.order)) if form.order else how
        how = "centred" if form.centred else how
        return self._free_name(f"{value.name}/{how}")


def _all_ports(main: ir.Graph) -> Iterator[tuple[Port, ir.Value]]:
    """Within each graph, in the order in which they are read."""
    for node in nodes.walk(main):
        for index, value in enumerate(node.inputs):
            if value is not None and nodes.reads_data(node, index):
                yield (node, index), value
    for graph in (main, *main.subgraphs()):
        yield from (((graph, index), value) for index, value in enumerate(graph.outputs))
