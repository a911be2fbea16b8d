"""Show the borrowed passes only what is true, and hide what they would get wrong."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx_ir as ir
from onnxscript import optimizer, rewriter

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io import protos

# Two random draws are not one, and TensorRT wants a quantizer for each reader that has its own.
_UNTOUCHABLE = protos.RANDOM_OPS | {"QuantizeLinear", "DequantizeLinear"}
_NEW_SPLIT = 18  # The folder writes Split and Unsqueeze as from this opset on.


@contextmanager
def disguised(facts: Facts) -> Iterator[None]:
    """Afterwards the model declares what it did before, and bears no mark of those passes."""
    model = facts.model
    with ExitStack() as undo:
        undo.enter_context(np.errstate(all="ignore"))
        for name in ("onnxscript", "onnx_ir"):  # They warn of each node that they leave.
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        undo.enter_context(_proved_shapes(facts))
        # Nothing is proved about a function's body, as each call may differ.
        undo.callback(model.functions.update, dict(model.functions))
        model.functions.clear()
        for value in model.graph.inputs:  # A default that callers can replace is no constant.
            undo.callback(setattr, value, "const_value", value.const_value)
            value.const_value = None
        undo.enter_context(hidden(filter(_is_untouchable, nodes.walk(model.graph))))
        yield


@contextmanager
def hidden(chosen: Iterable[ir.Node]) -> Iterator[None]:
    """Each node gets a domain of its own, so that no pass knows it or takes it for another."""
    domains = {node: node.domain for node in chosen}
    for number, node in enumerate(domains):
        node.domain = f"normfold.hidden.{number}"
    try:
        yield
    finally:
        for node, domain in domains.items():
            node.domain = domain


def _is_untouchable(node: ir.Node) -> bool:
    # Of two equal nodes, the one that is kept may have lost an optional output that the other has.
    has_optional_outputs = len(node.outputs) > 1 and node.op_type not in ("Split", "If")
    return not nodes.op(node) or node.op_type in _UNTOUCHABLE or has_optional_outputs


def misleads_the_folder(node: ir.Node, facts: Facts) -> bool:
    kind = nodes.op(node)
    if kind in ("Abs", "Gather"):  # It takes what comes from a shape for a flat list of sizes.
        source = nodes.operand(node)
        return facts.dtype(source) in (ir.DataType.INT64, None) and not facts.is_constant(source)
    if kind in ("SplitToSequence", "ConcatFromSequence"):
        split = nodes.optional_operand(node, 1)
        is_plain = nodes.attribute(node, "keepdims", 1) and (
            split is None or facts.is_constant(split)
        )
        return facts.opset < _NEW_SPLIT or not is_plain
    return False


@contextmanager
def _proved_shapes(facts: Facts) -> Iterator[None]:
    """Those passes believe stale sizes, and take two dimensions of one name to be equal."""
    model = facts.model
    declared = {value: (value.type, value.shape) for value in _values(model)}
    outputs = {graph: [declared[value] for value in graph.outputs] for graph in model.graphs()}
    for value in declared:
        dtype, shape = facts.dtype(value), facts.shape(value)
        if isinstance(value.type, ir.TensorType | None):
            value.type = None if dtype is None else ir.TensorType(dtype)
        sizes = (d if isinstance(d, int) else _symbol(*d) for d in shape or ())
        value.shape = None if shape is None else ir.Shape(sizes)
    yield
    for value in _values(model):
        value.type, value.shape = declared.get(value, (None, None))
        value.metadata_props.pop(optimizer.FOLDED_FROM_KEY, None)
    for graph in model.graphs():
        for value, described in zip(graph.outputs, outputs[graph]):
            value.type, value.shape = described
        for node in graph:
            node.metadata_props.pop(rewriter.RULE_NAME_TAG, None)


def _symbol(coefficient: object, symbols: tuple[int, ...]) -> str:
    return "_".join(map(str, ("d", coefficient, *symbols))).replace("/", "over")


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        for node in graph:
            yield from node.outputs
