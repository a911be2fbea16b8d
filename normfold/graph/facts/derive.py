"""Work out the facts of a model, node by node."""

from collections.abc import Callable

import onnx_ir as ir

from normfold.graph import extract, nodes
from normfold.graph.facts import constants, shape_values, shapes
from normfold.graph.facts.dims import Dim, Shape
from normfold.graph.facts.facts import Facts

_NEVER_EMPTY = ("Conv", "ConvTranspose")  # These fail rather than give an image with no pixels.


def facts_of(model: ir.Model) -> Facts:
    facts = Facts(model)
    _learn_graph(model.graph, None, facts)
    return facts


def sizes_of(
    values: list[ir.Value], facts: Facts, chosen: Callable[[Shape], Shape]
) -> dict[Dim, int]:
    """What the dimensions of some values come to, if the inputs have the `chosen` shapes."""
    earlier, sources = extract.behind(values, ir.Value.producer, extract.needs)
    fixed = Facts(facts.model)
    for value in sources:
        if facts.is_constant(value):
            fixed.learn_initializer(value)
        elif (shape := facts.shape(value)) is not None:
            fixed.dtypes[value], fixed.shapes[value] = facts.dtype(value), chosen(shape)
    for node in earlier:
        learn_node(node, fixed)
    pairs = (zip(facts.shape(value) or (), fixed.shape(value) or ()) for value in values)
    return {dim: size for pair in pairs for dim, size in pair if isinstance(size, int) and size > 0}


def learn_node(node: ir.Node, facts: Facts) -> None:
    if node.attributes:
        for body in nodes.bodies(node):
            _learn_graph(body, node, facts)
    for value, (dtype, shape) in zip(node.outputs, shapes.infer(node, facts)):
        facts.dtypes[value], facts.shapes[value] = dtype, shape
    if nodes.op(node) in _NEVER_EMPTY:
        before, after = (facts.shape(v) or () for v in (nodes.operand(node), node.outputs[0]))
        for dim in after[2:]:
            if dim not in before:
                facts.learn_nonzero(dim)
    if nodes.op(node) in ("Pad", "Conv"):
        _learn_growth(node, facts)
    if nodes.op(node) == "Conv":
        _learn_kept_sizes(node, facts)
    if constants.is_constant(node, facts.constants):
        facts.constants.update(node.outputs)
    elif (entries := shape_values.infer(node, facts)) is not None:
        facts.learn_sizes(node.outputs[0], entries)


def _learn_growth(node: ir.Node, facts: Facts) -> None:
    """So that a size which a tracer fixed behind a Pad or a 1×1 Conv tells the size before it."""
    before, after = (facts.shape(v) or () for v in (nodes.operand(node), node.outputs[0]))
    if node.op_type == "Pad":
        pads = facts.ints(node, "pads", 1) or ()
    else:
        kernel = (facts.shape(nodes.operand(node, 1)) or ())[2:]
        if {*kernel, *nodes.attribute(node, "strides", ())} != {1}:
            return
        before, after = before[2:], after[2:]
        pads = nodes.attribute(node, "pads", [0] * 2 * len(kernel))
    if len(pads) == 2 * len(before) and (node.op_type == "Conv" or not node.inputs[3:]):
        for old, new, first, last in zip(before, after, pads, pads[len(before) :]):
            if new != old and not isinstance(new, int):
                facts.grown[new] = old, first + last


def _learn_kept_sizes(conv: ir.Node, facts: Facts) -> None:
    before, kernel, after = (
        (facts.shape(v) or ())[2:] for v in (*nodes.operands(conv)[:2], conv.outputs[0])
    )
    count = len(kernel)
    pads = nodes.attribute(conv, "pads", [0] * 2 * count)
    strides, dilations = (
        nodes.attribute(conv, name, [1] * count) for name in ("strides", "dilations")
    )
    for axis, (old, size, new) in enumerate(zip(before, kernel, after)):
        reach = dilations[axis] * (size - 1) if isinstance(size, int) else None
        if strides[axis] == 1 and pads[axis] + pads[count + axis] == reach:
            facts.learn_kept(new, old)


def _learn_graph(graph: ir.Graph, owner: ir.Node | None, facts: Facts) -> None:
    for value in graph.initializers.values():
        if not value.is_graph_input():
            facts.learn_initializer(value)
    for index, value in enumerate(graph.inputs):
        facts.dtypes[value], facts.shapes[value] = shapes.of_input(value, index, owner, facts)
    for node in graph:
        learn_node(node, facts)
