"""Find what a model hands to its own next call: a KV cache, or the memory of a recurrent layer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from normfold.errors import InputError
from normfold.inputs.declared import declared_shape, required_inputs
from normfold.io import protos, tensors
from normfold.ops import table
from normfold.ops.record import Trait

_GATES = ("Sigmoid", "HardSigmoid", "Exp")  # What makes the share of a memory that is kept.
_POSITIONS = -2  # The axis along which an attention op grows its cache.


@dataclass
class State:
    """`links` has the input that each output becomes."""

    links: dict[str, str] = field(default_factory=dict)
    grows: dict[str, int] = field(default_factory=dict)  # The axis, by input.
    # Inputs that choose the branch of a merged decoder, each with its value once there is a past.
    switches: dict[str, bool] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.links)


class _Way(NamedTuple):
    """From an output back to `name`, through ops that only move or blend its elements."""

    name: str
    joins: bool = False  # Something new has joined it.
    axis: int | None = None  # Along which that happened.
    is_straight: bool = True  # It has the output's axes.
    awaits_gate: bool = False  # A plain sum is a residual connection, and no memory.


def of(model: onnx.ModelProto, given: Mapping[str, str]) -> State:
    """The `given` links count in any case. One that the model has no names for is skipped."""
    inputs = {info.name: info for info in required_inputs(model)}
    outputs = {info.name: info for info in model.graph.output}
    links = {output: name for output, name in given.items() if output in outputs and name in inputs}
    floats = [
        {name: info for name, info in side.items() if _is_float(info)} for side in (inputs, outputs)
    ]
    ways: dict[str, _Way] = {}
    if len(inputs) > 1 and len(outputs) > 1 and all(floats):
        ways = _shown(model, *floats)
        shown = {o: way.name for o, way in ways.items() if way.name not in links.values()} | links
        # Something must be left to go in, and to come out.
        choices = (_with_neighbours(shown, inputs, outputs), shown)
        links = next((own for own in choices if len(own) < min(len(inputs), len(outputs))), links)
    axes = {name: _growth(inputs[name], outputs[o], ways.get(o)) for o, name in links.items()}
    grows = {name: axis for name, axis in axes.items() if axis is not None}
    return State(links, grows, dict(_switches(model, inputs, set(links.values()))))


def require_known(model: onnx.ModelProto, given: Mapping[str, str]) -> None:
    inputs = {info.name: info for info in required_inputs(model)}
    outputs = {info.name: info for info in model.graph.output}
    for output, name in given.items():
        for what, own, known in (("output", output, outputs), ("input", name, inputs)):
            if own not in known:
                choices = ", ".join(f"'{item}'" for item in known)
                raise InputError(f"--state: the model has no {what} '{own}'; it has {choices}")
        if not inputs[name].type.HasField("tensor_type"):
            raise InputError(f"--state: '{name}' is no tensor")
        if not _fits(outputs[output], inputs[name]):
            raise InputError(f"--state: '{output}' does not have the shape of '{name}'")
        if list(given.values()).count(name) > 1:
            raise InputError(f"--state: only one output can become '{name}'")


def _is_float(info: onnx.ValueInfoProto) -> bool:
    return info.type.tensor_type.elem_type in tensors.FLOAT_TYPES


def _fits(output: onnx.ValueInfoProto, taker: onnx.ValueInfoProto) -> bool:
    made, taken = declared_shape(output.type), declared_shape(taker.type)
    if made is None or taken is None:
        return True
    pairs = zip(made, taken)
    return len(made) == len(taken) and all(a == b or str in (type(a), type(b)) for a, b in pairs)


Infos = Mapping[str, onnx.ValueInfoProto]
Nodes = Mapping[str, list[onnx.NodeProto]]


def _shown(model: onnx.ModelProto, inputs: Infos, outputs: Infos) -> dict[str, _Way]:
    """For each output, the input that it is with something new joined to it."""
    makers, readers = defaultdict(list), defaultdict(list)  # Two branches may use one name.
    for node in protos.all_nodes(model):
        for name in node.output:
            makers[name].append(node)
        for name in node.input:
            readers[name].append(node)
    found = {}
    for output, info in outputs.items():
        pending, seen = [_Way(output)], set()
        while pending and output not in found:
            if (way := pending.pop()) in seen:
                continue
            seen.add(way)
            is_shown = way.joins and not way.awaits_gate and way.name in inputs
            is_shown = is_shown and (way.axis is None or _is_only_joined(way.name, readers))
            if is_shown and _fits(info, inputs[way.name]):
                found[output] = way
            pending += [own for n in makers[way.name] for own in _before(n, way, makers)][::-1]
    takers = Counter(way.name for way in found.values())
    return {output: way for output, way in found.items() if takers[way.name] == 1}


def _is_only_joined(name: str, readers: Nodes) -> bool:
    """An input that is also computed with on its own is data, and need not work when empty."""
    for own in (moved := [name]):
        for node in readers.get(own, ()):
            if Trait.PICKS | Trait.CAST in (op := table.of(node)):
                moved += [output for output in node.output if output not in moved]
            elif node.op_type not in ("Concat", "Shape", "Size") and not op.state:
                return False
    return True


def _before(node: onnx.NodeProto, way: _Way, makers: Nodes) -> Iterator[_Way]:
    op, kind, place = table.of(node), node.op_type, list(node.output).index(way.name)
    if kind == "If":
        yield from (way._replace(name=body.output[place].name) for body in protos.subgraphs(node))
    elif (at := op.state.get(place)) is not None and at < len(node.input):
        axis = _POSITIONS if Trait.ATTENTION in op else None
        yield way._replace(name=node.input[at], joins=True, axis=axis)
    elif kind == "Concat":
        axis = next(item.i for item in node.attribute if item.name == "axis")
        joined = way._replace(joins=True, axis=axis) if node.input[1:] else way
        yield from (joined._replace(name=name) for name in node.input)
    elif Trait.PICKS | Trait.CAST in op:
        keeps_axes = Trait.CAST in op or kind in ("Identity", "Slice")
        yield way._replace(name=node.input[0], is_straight=way.is_straight and keeps_axes)
    elif kind in ("Add", "Sub"):
        yield from (way._replace(name=name, awaits_gate=True) for name in node.input)
    elif kind == "Mul" and way.awaits_gate:
        for name, gate in (node.input, node.input[::-1]):
            if _is_gate(gate, makers):
                yield _Way(name, joins=True, is_straight=False)


def _is_gate(name: str, makers: Nodes) -> bool:
    while (own := makers.get(name)) and Trait.PICKS | Trait.CAST in table.of(own[0]):
        name = own[0].input[0]
    return any(node.op_type in _GATES for node in own or ())


def _with_neighbours(links: dict[str, str], inputs: Infos, outputs: Infos) -> dict[str, str]:
    """Exporters list a state in one order on both sides, also the parts that no op links.

    Such are an LSTM cell's output, and the keys that a merged decoder computes only once.
    """
    ins, outs, found = list(inputs), list(outputs), dict(links)
    for at, place in (pending := [(ins.index(i), outs.index(o)) for o, i in links.items()]):
        for i, o in ((at + 1, place + 1), (at - 1, place - 1)):
            if 0 <= i < len(ins) and 0 <= o < len(outs):
                trio = inputs[ins[at]], inputs[ins[i]], outputs[outs[o]]
                is_free = outs[o] not in found and ins[i] not in found.values()
                if is_free and len(set(map(_kind, trio))) == 1:
                    found[outs[o]] = ins[i]
                    pending.append((i, o))
    return {output: found[output] for output in outs if output in found}


def _kind(info: onnx.ValueInfoProto) -> tuple[object, ...]:
    sizes = (size if isinstance(size, int) else None for size in declared_shape(info.type) or ())
    return _is_float(info), *sizes


def _growth(taker: onnx.ValueInfoProto, made: onnx.ValueInfoProto, way: _Way | None) -> int | None:
    """The axis of the join; or else the only one that has another name in the output."""
    taken = declared_shape(taker.type) or []
    free = [axis for axis, size in enumerate(taken) if isinstance(size, str)]
    if way and way.is_straight and way.axis is not None and free:
        return axis if (axis := way.axis % len(taken)) in free else None
    sizes = declared_shape(made.type) or taken
    renamed = [axis for axis in free if axis and taken[axis] and sizes[axis] != taken[axis]]
    is_joined = way is None or way.axis is not None
    return renamed[0] if len(renamed) == 1 and is_joined else None


def _switches(model: onnx.ModelProto, inputs: Infos, state: set[str]) -> Iterator[tuple[str, bool]]:
    for node in model.graph.node:
        if node.op_type == "If" and node.input[0] in inputs:
            readers = [
                item.name
                for item in node.attribute
                if any(not state.isdisjoint(inner.input) for inner in protos.walk(item.g.node))
            ]
            if len(readers) == 1:
                yield node.input[0], readers[0] == "then_branch"
