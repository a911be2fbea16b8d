"""Open local functions, so that rules see through their boundaries."""

import itertools
from collections.abc import Iterable, Set
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfold.errors import InputError
from normfold.graph import nodes

MAX_DEPTH = 64  # Far beyond any export, and within Python's limit on recursion.
MAX_INLINED_NODES = 1_000_000  # A few nested functions can expand to more than memory holds.
_HOME, _STEM = "normfold.function", "normfold.stem"


def inline(model: ir.Model, chosen: Set[ir.OperatorIdentifier] | None) -> None:
    """Inline the chosen functions and those that call them; None chooses all."""
    if not model.functions:
        return
    calls = _calls(model)
    opened: set[ir.OperatorIdentifier] = set()
    for key in _callees_first(model, calls):
        if chosen is None or key in chosen or opened.intersection(calls[key]):
            opened.add(key)
    for key in opened:
        function = model.functions[key]
        for node in nodes.walk(function.graph):
            node.meta[_HOME] = key
        # The standard lets a function's opsets differ only where its ops mean the same.
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            function.opset_imports[domain] = model.opset_imports[domain]
    numbers = itertools.count()

    def is_opened(function: ir.Function) -> bool:
        """Asked once for each call, just before its nodes are copied."""
        if function.identifier() not in opened:
            return False
        _number_names(function, next(numbers))
        return True

    try:
        InlinePass(is_opened)(model)
    except (ValueError, KeyError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise InputError(f"a local function cannot be inlined: {cause}; export without") from None


def _number_names(function: ir.Function, number: int) -> None:
    """onnx-ir resolves a clash of names by counting up from 2, which is quadratic in the calls."""
    for node in nodes.walk(function.graph):
        named: list[ir.Node | ir.Value] = [node, *(value for value in node.outputs if value.name)]
        for item in named:
            stem = item.meta.setdefault(_STEM, item.name or node.op_type)
            item.name = f"{stem}_{number}" if number else stem


def homes(inlined: Iterable[ir.Node]) -> set[ir.OperatorIdentifier]:
    """The functions that these nodes came from."""
    return {node.meta[_HOME] for node in inlined if _HOME in node.meta}


def _callees(graph: ir.Graph, model: ir.Model) -> list[ir.OperatorIdentifier]:
    called = (node.op_identifier() for node in nodes.walk(graph))
    return [key for key in called if key in model.functions]


def _calls(model: ir.Model) -> dict[ir.OperatorIdentifier, list[ir.OperatorIdentifier]]:
    return {key: _callees(function.graph, model) for key, function in model.functions.items()}


def _callees_first(
    model: ir.Model, calls: dict[ir.OperatorIdentifier, list[ir.OperatorIdentifier]]
) -> list[ir.OperatorIdentifier]:
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError:
        raise InputError(
            "a local function calls itself, which ONNX forbids; export the model again"
        ) from None
    depth: dict[ir.OperatorIdentifier, int] = {}
    size: dict[ir.OperatorIdentifier, int] = {}
    for key in order:
        depth[key] = 1 + max((depth[callee] for callee in calls[key]), default=0)
        own = sum(1 for _ in nodes.walk(model.functions[key].graph))
        size[key] = own + sum(size[callee] for callee in calls[key])
    total = sum(size[key] for key in _callees(model.graph, model))
    if max(depth.values()) > MAX_DEPTH or total > MAX_INLINED_NODES:
        raise InputError(
            f"the model's local functions nest {max(depth.values())} deep and expand to {total} "
            f"nodes; the limits are {MAX_DEPTH} and {MAX_INLINED_NODES}. Export without functions"
        )
    return order
