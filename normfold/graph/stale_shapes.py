"""Sizes that a file declares, but that may date from before its inputs were changed."""

from collections.abc import Iterable

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts


def drop_disproved(facts: Facts) -> None:
    """Forget the declared shapes of inner tensors that provably have other ones."""
    for value, derived in facts.shapes.items():
        declared = value.shape
        if declared is None or derived is None or value.is_graph_output() or value.is_graph_input():
            continue
        known = (
            a == b for a, b in zip(declared, derived) if isinstance(a, int) and isinstance(b, int)
        )
        if len(declared) != len(derived) or not all(known):
            value.shape = None


def drop_unproved(facts: Facts, added: Iterable[ir.Node]) -> set[str | None]:
    """Forget the unproved sizes upstream of each added Shape node, and name their tensors.

    onnxruntime believes declared sizes, and would store them in the place of that node.
    """
    main = facts.model.graph
    pending = [nodes.operand(n) for n in added if n.op_type == "Shape" and n.graph is not None]
    owners = (
        {body: node for node in nodes.walk(main) for body in nodes.bodies(node)} if pending else {}
    )
    seen, loosened = set(main.inputs), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value.shape is not None and not facts.is_constant(value):
            derived = facts.shape(value) or (None,) * len(value.shape)
            kept = [
                None if isinstance(a, int) and a != b else a for a, b in zip(value.shape, derived)
            ]
            if any(dim is None for dim in kept):
                value.shape = ir.Shape(kept)
                loosened.add(value.name)
        source = value.producer()
        if source is None and value.graph is not None and value.is_graph_input():
            source = owners[value.graph]
        if source is not None:
            pending += nodes.operands(source)
            pending += [output for body in nodes.bodies(source) for output in body.outputs]
    return loosened
