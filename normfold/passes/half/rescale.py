"""Scale each region by its power of two. In float32 that changes no bit of any result."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import epsilons
from normfold.graph.nodes import DATA_OPERANDS
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.passes.half import constants
from normfold.passes.half.constants import Use, scaled_name
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import Regions
from normfold.passes.half.roles import SKIP_NORMS, SKIP_SUM, Kind, Role, Roles


class Rescaled(NamedTuple):
    """`exponents` has each tensor that is now scaled, by its old name."""

    model: StoredModel
    exponents: dict[str, int]


class _Ports(NamedTuple):
    """The exponents at which a node reads its inputs, and the one at which it writes."""

    reads: dict[int, int]
    writes: int


def rescaled(roles: Roles, regions: Regions, ranges: Ranges) -> Rescaled:
    if not any(region.exponent for region in regions.all):
        return Rescaled(roles.flow.model, {})
    return _Writer(roles, regions, ranges).write()


class _Writer:
    """Wherever a tensor is wanted at another exponent than it has, a Mul bridges that."""

    def __init__(self, roles: Roles, regions: Regions, ranges: Ranges) -> None:
        self._flow, self._roles, self._regions, self._types = (
            roles.flow,
            roles,
            regions,
            ranges.types,
        )
        old = self._flow.model
        self._result = StoredModel(protos.copied(old.proto), dict(old.weights), old.origin)
        self._nodes: list[onnx.NodeProto] = []
        self._exponents: dict[str, int] = {}
        self._made: set[str] = set()

    def write(self) -> Rescaled:
        flow, ports = self._flow, []
        wanted: dict[Use, int] = {}
        for index, (node, role) in enumerate(zip(flow.nodes, self._roles.all)):
            ports.append(own := self._ports(node, role))
            first = own.reads[role.data[0]] if role.data else 0
            written = dict.fromkeys(node.output, own.writes)
            if node.op_type in SKIP_NORMS:
                written |= dict.fromkeys(node.output[SKIP_SUM:], first)
            self._exponents |= {n: e for n, e in written.items() if e and n in self._regions.of}
            for at, (of_output, of_input) in role.weights.items():
                if (
                    at < len(node.input)
                    and node.input[at]
                    and (e := of_output * own.writes + of_input * first)
                ):
                    wanted[index, at] = e
        scaling = constants.Scaling(flow, wanted, self._result)
        for index, own in enumerate(ports):
            self._add(index, own, scaling)
        for name in flow.outputs:
            self._at(name, 0)
        self._finish()
        return Rescaled(self._result, self._exponents)

    def _ports(self, node: onnx.NodeProto, role: Role) -> _Ports:
        region = next((self._regions.of[n] for n in node.output if n in self._regions.of), None)
        planned = region.exponent if region else 0
        has = {at: self._exponents.get(node.input[at], 0) for at in role.data}
        if role.kind is Kind.PASSING:
            return _Ports(dict.fromkeys(role.data, planned), planned)
        if role.kind is Kind.NORM and role.data[1:]:
            stream = self._regions.of[node.input[0]].exponent
            return _Ports(dict.fromkeys(role.data, stream), planned)
        if role.kind is Kind.SQUARE:
            root = int(planned / role.power)
            return _Ports(dict.fromkeys(role.data, root), int(root * role.power))
        if role.kind is Kind.POWER and region is not None:
            ((at, exponent),) = has.items()
            exponent -= exponent % 2 if abs(role.power) < 1 else 0
            region.exponent = int(exponent * role.power)
            return _Ports({at: exponent}, region.exponent)
        if role.kind is Kind.QUOTIENT:
            at = self._regions.divisor(node.op_type, list(node.input)) or 0
            return _Ports({at: has[at], 1 - at: has[at] if node.op_type == "Div" else -has[at]}, 0)
        return _Ports(has | dict.fromkeys(role.data[1:], planned), planned if role.weights else 0)

    def _add(self, index: int, ports: _Ports, scaling: constants.Scaling) -> None:
        old, role = self._flow.nodes[index], self._roles.all[index]
        node, after = protos.copied(old), 0
        for name in self._flow.reads[index] if any(protos.subgraphs(old)) else ():
            self._at(name, 0)
        for at, name in enumerate(old.input):
            is_blind = at >= DATA_OPERANDS.get(old.op_type, len(old.input))
            has = self._exponents.get(name, 0)
            node.input[at] = self._at(name, has if is_blind else ports.reads.get(at, 0))
            node.input[at] = scaling.copies.get((index, at)) or scaling.replaced.get(
                name, node.input[at]
            )
            if exponent := scaling.pending.get((index, at)):
                if old.op_type.startswith("Gather"):  # A tied table: scale the rows, not all of it.
                    after = exponent
                else:
                    like = self._types.get(old.output[0]) or self._types[old.input[0]]
                    result = f"{scaled_name(name, exponent)}/{index}"
                    node.input[at] = self._multiply(node.input[at], exponent, result, like)
        if role.kind is Kind.NORM and ports.reads[0] and old.op_type != "LpNormalization":
            _scale_epsilon(node, ports.reads[0])
        node.output[:] = [
            scaled_name(n, 0 if after else self._exponents.get(n, 0)) for n in old.output
        ]
        self._nodes.append(node)
        self._made.update(node.output)
        if after:
            name = old.output[0]
            self._multiply(name, after, scaled_name(name, after), self._types[name])

    def _at(self, name: str, exponent: int) -> str:
        has, result = self._exponents.get(name, 0), scaled_name(name, exponent)
        if has != exponent and result not in self._made:
            self._multiply(scaled_name(name, has), exponent - has, result, self._types[name])
        return result

    def _multiply(self, source: str, exponent: int, result: str, dtype: int) -> str:
        kind = ir.DataType(dtype)
        factor = f"normfold/{kind.name.lower()}_2^{exponent}"
        if factor not in self._made and factor not in self._flow.initializers:
            self._result.add_initializer(factor, ir.Tensor(np.array(2.0**exponent, kind.numpy())))
        self._nodes.append(onnx.helper.make_node("Mul", [source, factor], [result], name=result))
        self._made.update((factor, result))
        return result

    def _finish(self) -> None:
        graph = self._result.proto.graph
        del graph.node[:]
        graph.node.extend(self._nodes)
        for info in graph.value_info:
            info.name = scaled_name(info.name, self._exponents.get(info.name, 0))
        protos.drop_unread_constants(graph)


def _scale_epsilon(node: onnx.NodeProto, exponent: int) -> None:
    """norm(k·x, k²·ε) == norm(x, ε)."""
    stated = next((a for a in node.attribute if a.name == "epsilon"), None)
    if stated is None:
        node.attribute.append(onnx.helper.make_attribute("epsilon", epsilons.of_norm(node)))
        stated = node.attribute[-1]
    stated.f *= 4.0**exponent
