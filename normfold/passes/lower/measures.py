"""The pass that reads sizes from other tensors, where one is computed only to be measured."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, copy_of, ints, make, outputs_of
from normfold.passes.jobs import Context, Job, alone

_Holders = dict[Dim, tuple[ir.Value, int]]
"""For an open size, a tensor that has it, and on which axis."""


def measure_elsewhere(context: Context) -> Iterator[Job]:
    """A Shape of the scores, or of repeated keys, would keep alive what an attention replaced."""
    if not any(context.added[rule] for rule in ("attention", "rotary", "projections")):
        return
    facts, graph = context.facts, context.facts.model.graph
    needed, holders = _needed(graph), _Holders()
    _note(list(graph.inputs), holders, facts)
    for node in list(graph):
        if nodes.op(node) == "Shape" and node.inputs[0] not in needed:
            for reader in nodes.readers(node.outputs[0]):
                if reader.graph is graph:
                    yield Job(partial(alone, _reread(reader, node.outputs[0], holders, facts)))
        elif node.graph is graph:
            _note([value for value in node.outputs if value in needed], holders, facts)


def _needed(graph: ir.Graph) -> set[ir.Value]:
    """The values whose elements reach an output."""
    found = {*graph.inputs, *graph.outputs}
    for node in reversed(list(nodes.walk(graph))):
        if node.graph is not graph or not found.isdisjoint(node.outputs):
            found.update(nodes.data_operands(node), node.outputs)
    return found


def _note(values: list[ir.Value], holders: _Holders, facts: Facts) -> None:
    for value in values:
        if value.name and facts.is_activation(value) and nodes.is_used(value):
            for axis, dim in enumerate(facts.shape(value) or ()):
                holders.setdefault(dim, (value, axis))


def _reread(reader: ir.Node, shape: ir.Value, holders: _Holders, facts: Facts) -> Patch | None:
    picked = reader.outputs[0]
    is_pick = nodes.op(reader) in ("Gather", "Slice") and facts.rank(picked) in (0, 1)
    entries = facts.sizes.get(picked if is_pick else shape)
    if entries is None or not entries.size:
        return None
    sizes: list[Operand] = []
    for dim in entries.flat:
        if isinstance(dim, int):
            sizes.append(ints(dim if not entries.ndim else [dim]))
        elif dim in holders:
            value, axis = holders[dim]
            index = ints(axis if not entries.ndim else [axis])
            sizes.append(make("Gather", make("Shape", value), index))
        else:
            return None
    new = sizes[0] if len(sizes) == 1 else make("Concat", *sizes, axis=0)
    if is_pick:
        return Patch({picked: new})
    inputs = {at: new for at, value in enumerate(reader.inputs) if value is shape}
    return Patch(outputs_of(copy_of(reader, inputs)))
