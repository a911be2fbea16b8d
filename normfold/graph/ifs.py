"""Lay both branches of an If side by side in the main graph, and put them back.

Code that knows only flat graphs can then rewrite the layers inside. Each output of the If becomes
a Where. An opened model is not run, as an input may suit only one branch; each of its ways is.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait

_MARK = "normfold.if"  # On a node: `then`, `else` or `join`, and an output that names the If.
_SIDES = ("then", "else")
_JOIN = "join"
_MAX_CONDITIONS = 3  # Each doubles the number of ways.

Place = tuple[str, str]
"""A side or the join, and which If it is of."""


def has_weights(node: onnx.NodeProto) -> bool:
    return any(Trait.LINEAR in table.of(inner) for inner in protos.walk([node]))


def opened(stored: StoredModel) -> StoredModel:
    """The model itself, if no If of its main graph has weights, or it would have too many ways."""
    conditions = {node.input[0] for node in stored.proto.graph.node if _is_worth_opening(node)}
    if not 0 < len(conditions) <= _MAX_CONDITIONS:
        return stored
    result, graph = _emptied(stored)
    definitions = Counter(_defined(stored.proto.graph))
    for index, node in enumerate(map(protos.copied, stored.proto.graph.node)):
        if not _is_worth_opening(node):
            graph.node.append(node)
            continue
        results = []
        for side in _SIDES:
            body = next(item.g for item in node.attribute if item.name == f"{side}_branch")
            shared = (name for name in _defined(body) if definitions[name] > 1)
            names = {name: f"{name}/{side}_{index}" for name in shared}
            protos.rename(body, names)
            results.append([names.get(info.name, info.name) for info in body.output])
            graph.initializer.extend(body.initializer)
            graph.sparse_initializer.extend(body.sparse_initializer)
            graph.value_info.extend(body.value_info)
            graph.node.extend(_marked(inner, side, node) for inner in body.node)
        for name, *choices in zip(node.output, *results):
            join = onnx.helper.make_node("Where", [node.input[0], *choices], [name], node.name)
            graph.node.extend([_marked(join, _JOIN, node)] if name else [])
    return result


def ways(stored: StoredModel) -> list[StoredModel]:
    """Of an opened model: one for each choice of its conditions, whether that can occur or not."""
    places = _places(stored)
    pairs = zip(stored.proto.graph.node, places)
    conditions = {place[1]: node.input[0] for node, place in pairs if place and place[0] == _JOIN}
    if not conditions:
        return [stored]
    names, found = sorted(set(conditions.values())), []
    for choice in itertools.product(_SIDES, repeat=len(names)):
        sides = {key: choice[names.index(name)] for key, name in conditions.items()}
        found.append(_way(stored, places, sides))
    return found


def closed(stored: StoredModel) -> StoredModel:
    """An opened model with its Ifs again. A new node joins the branch whose tensors it reads."""
    places = _places(stored)
    if not any(places):
        return stored
    result, graph = _emptied(stored)
    _sink_casts(stored, places)
    members: dict[Place, list[onnx.NodeProto]] = defaultdict(list)
    counts, declared = Counter(places), {info.name: info for info in stored.proto.graph.value_info}
    for node, place in zip(stored.proto.graph.node, places):
        if place is None:
            graph.node.append(node)
            continue
        members[place].append(_unmarked(node))
        role, key = place
        if role == _JOIN and len(joins := members[place]) == counts[place]:
            bodies = {
                f"{side}_branch": _body(side, members[side, key], joins, declared)
                for side in _SIDES
            }
            outputs = [join.output[0] for join in joins]
            graph.node.append(
                onnx.helper.make_node("If", node.input[:1], outputs, node.name, **bodies)
            )
    del graph.value_info[:]
    graph.value_info.extend(declared.values())
    return result


def _is_worth_opening(node: onnx.NodeProto) -> bool:
    if node.op_type != "If" or not has_weights(node):
        return False
    # A Where cannot stand for an optional output.
    outputs = (info for body in protos.subgraphs(node) for info in body.output)
    is_declared = any(info.type.HasField("optional_type") for info in outputs)
    return not is_declared and all(inner.op_type != "Optional" for inner in protos.walk([node]))


def _emptied(stored: StoredModel) -> tuple[StoredModel, onnx.GraphProto]:
    """A copy without the nodes of its main graph."""
    result = StoredModel(protos.copied(stored.proto), stored.weights, stored.origin)
    del result.proto.graph.node[:]
    return result, result.proto.graph


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from {item.name for item in (*graph.input, *graph.initializer)}
    for node in graph.node:
        yield from filter(None, node.output)
        for body in protos.subgraphs(node):
            yield from _defined(body)


def _marked(node: onnx.NodeProto, role: str, home: onnx.NodeProto) -> onnx.NodeProto:
    node.metadata_props.add(key=_MARK, value=f"{role} {max(home.output)}")
    return node


def _unmarked(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = protos.copied(node)
    del copy.metadata_props[:]
    copy.metadata_props.extend(item for item in node.metadata_props if item.key != _MARK)
    return copy


def _places(stored: StoredModel) -> list[Place | None]:
    """For each node; None for one outside the Ifs."""
    found: list[Place | None] = []
    homes: dict[str, Place] = {}
    for node in stored.proto.graph.node:
        marks = (
            item.value.partition(" ")[::2] for item in node.metadata_props if item.key == _MARK
        )
        inherited = (homes[name] for name in protos.reads(node) if name in homes)
        place = next(marks, None) or next(inherited, None)
        found.append(place)
        if place is not None and place[0] != _JOIN:
            homes.update(dict.fromkeys(node.output, place))
    return found


def _sink_casts(stored: StoredModel, places: list[Place | None]) -> None:
    """A Cast that only one branch reads is not run for the other."""
    flow = Dataflow(stored, ())
    for index, node in enumerate(flow.nodes):
        if node.op_type == "Cast" and not places[index] and node.output[0] not in flow.outputs:
            first, *others = {places[at] for at in flow.readers[node.output[0]]} or [None]
            if first is not None and first[0] != _JOIN and not others:
                places[index] = first


def _way(stored: StoredModel, places: list[Place | None], sides: dict[str, str]) -> StoredModel:
    result, graph = _emptied(stored)
    conditions = set()
    for node, place in zip(stored.proto.graph.node, places):
        if place is None or place[0] == sides.get(place[1]):
            graph.node.append(_unmarked(node))
        elif place[0] == _JOIN:
            conditions.add(node.input[0])
            graph.node.append(
                onnx.helper.make_node("Identity", [_taken(node, sides[place[1]])], node.output)
            )
    # As outputs, the conditions are still computed.
    conditions -= {info.name for info in (*graph.input, *graph.output)}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(conditions))
    return result


def _taken(join: onnx.NodeProto, side: str) -> str:
    return str(join.input[1 + _SIDES.index(side)])


def _body(
    side: str,
    inner: list[onnx.NodeProto],
    joins: list[onnx.NodeProto],
    declared: dict[str, onnx.ValueInfoProto],
) -> onnx.GraphProto:
    """Takes the declarations of its own tensors out of `declared`."""
    body = onnx.GraphProto(name=f"{side}_branch", node=inner)
    made = dict.fromkeys(name for node in inner for name in node.output)
    for join in joins:
        name = _taken(join, side)
        if name in made:
            del made[name]
        else:  # Each output must be a tensor of its own, and made inside.
            name, source = f"{join.output[0]}/{side}", name
            body.node.append(onnx.helper.make_node("Identity", [source], [name]))
        body.output.append(declared.pop(name, None) or onnx.ValueInfoProto(name=name))
    body.value_info.extend(declared.pop(name) for name in made if name in declared)
    return body
