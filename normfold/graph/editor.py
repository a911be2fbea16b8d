"""The one place where a graph is changed."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import derive
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Lowering, Made, Patch, Step, make, steps_behind
from normfold.graph.recoder import Recoder
from normfold.graph.recoding import Recoding
from normfold.ops import onnxruntime


class Editor:
    """Applies patches and keeps the facts current. A tensor keeps its name only with its value."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._graph = facts.model.graph
        self._names: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        self.made: set[ir.Node] = set()  # New nodes that are no changed copy of an old one.
        self.removed: list[ir.Node] = []
        self.changed = False

    def apply(self, patch: Patch) -> tuple[list[ir.Node], list[ir.Node]]:
        """Returns the nodes removed and the nodes added."""
        self.begin()
        results = {self._facts.current(old): new for old, new in patch.results.items()}
        for old, new in results.items():
            if old.is_graph_output() and not isinstance(new, Made):
                results[old] = make("Identity", new)
        anchor = next(iter(results)).producer()
        assert anchor is not None
        lowering = Lowering(self._facts.current, self._new_name)
        for step in steps_behind(results.values()):
            self._insert(lowering.node(step), step, anchor)
        for old, new in results.items():
            value = lowering.value(new)
            if isinstance(new, Constant):
                self._store(value, anchor.graph)
            self._replace(old, value, rename=not isinstance(new, ir.Value))
        built = lowering.nodes
        twins = {step.twin: node for step, node in built.items() if step.twin is not None}
        self.made.update(
            n for step, n in built.items() if step.twin is None or step.twin in self.made
        )
        return self._sweep(results, twins), list(built.values())

    def recode(self, plan: Recoding) -> list[ir.Node]:
        """Returns the nodes added."""
        self.begin()
        recoder = Recoder(plan, self._facts, self._free_name)
        added = recoder.run()
        self._sweep(recoder.replaced, {})
        return added

    def drop_outputs(self, outputs: Iterable[ir.Value]) -> None:
        self.begin()
        for output in outputs:
            while output in self._graph.outputs:
                self._graph.outputs.remove(output)

    def discard(self, values: Iterable[ir.Value]) -> None:
        """Remove what computes these values, as far as nothing else needs it."""
        self.begin()
        self._sweep(values, {})

    def begin(self) -> None:
        """Note that the model is no longer the one that was loaded."""
        if not self.changed:
            for graph in self._facts.model.graphs():
                self._names.update(graph.initializers, (value.name for value in graph.inputs))
                for node in graph:
                    self._names.update((node.name, *(value.name for value in node.outputs)))
        self.changed = True

    def _free_name(self, name: str) -> str:
        """That very name, unless it is taken."""
        if name in self._names:
            return self._new_name(name)
        self._names.add(name)
        return name

    def _new_name(self, stem: str) -> str:
        while (name := f"{stem}_{self._suffixes[stem]}") in self._names:
            self._suffixes[stem] += 1
        self._names.add(name)
        return name

    def _insert(self, node: ir.Node, step: Step, anchor: ir.Node) -> None:
        neighbour = step.twin or anchor
        assert neighbour.graph is not None
        for index, (operand, value) in enumerate(zip(step.inputs, node.inputs)):
            if isinstance(operand, Constant) and value is not None:
                # Where the old weight was, as a provider may go by that in a body.
                old = step.twin and nodes.optional_operand(step.twin, index)
                self._store(value, old.graph if old and old.is_initializer() else neighbour.graph)
        version = onnxruntime.version_for(step.domain, self._facts.opset)
        self._facts.model.opset_imports.setdefault(step.domain, version)
        node.metadata_props.update(neighbour.metadata_props)
        neighbour.graph.insert_before(neighbour, node)
        derive.learn_node(node, self._facts)
        for old, new in zip(step.twin.outputs if step.twin else (), node.outputs):
            self._facts.learn_same_shape(old, new)

    def _store(self, constant: ir.Value, home: ir.Graph | None) -> None:
        # IR version 3 allows no initializers in subgraphs.
        graph = home if self._facts.model.ir_version > 3 else self._graph
        assert graph is not None
        graph.register_initializer(constant)
        self._facts.learn_initializer(constant)

    def _replace(self, old: ir.Value, new: ir.Value, *, rename: bool) -> None:
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._facts.learn_replacement(old, new)
        if rename:
            self._facts.learn_same_shape(old, new)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            new.meta.update(old.meta)

    def _sweep(self, values: Iterable[ir.Value], twins: dict[ir.Node, ir.Node]) -> list[ir.Node]:
        removed = []
        pending = list(values)
        while pending:
            value = pending.pop()
            node, graph = value.producer(), value.graph
            if graph is None or value.is_graph_output() or value.is_graph_input():
                continue
            if node is None:
                if not self._has_uses(value):
                    del graph.initializers[value.name or ""]
            elif not any(self._is_read(output) for output in node.outputs):
                for output in node.outputs:
                    self._reroute_shape_readers(output, node, twins.get(node))
                if not any(map(self._has_uses, node.outputs)) and not any(nodes.bodies(node)):
                    pending += nodes.operands(node)
                    graph.remove(node, safe=True)
                    removed.append(node)
        self.removed += removed
        return removed[::-1]

    # `Value.uses()` copies its list, which is quadratic for a constant that every layer shares.
    @staticmethod
    def _has_uses(value: ir.Value) -> bool:
        return bool(value._uses)

    @staticmethod
    def _is_read(value: ir.Value) -> bool:
        return value.is_graph_output() or any(nodes.reads_data(*use) for use in value._uses)

    def _reroute_shape_readers(self, value: ir.Value, node: ir.Node, twin: ir.Node | None) -> None:
        """Point Shape and CastLike readers at an equal tensor, so that this node can be removed."""
        for reader, index in value.uses():
            describe = self._facts.dtype if reader.op_type == "CastLike" else self._facts.shape
            if twin is not None:
                reader.replace_input_with(index, twin.outputs[value.index() or 0])
            elif (wanted := describe(value)) is not None:
                alike = (item for item in nodes.data_operands(node) if describe(item) == wanted)
                reader.replace_input_with(index, next(alike, value))
