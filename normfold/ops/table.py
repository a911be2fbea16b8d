"""Look an op up."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Protocol

from normfold.ops import onnxruntime, standard
from normfold.ops.record import CHANNELS_LAST_DOMAIN, Op, Trait

_UNKNOWN = Op()


class Named(Protocol):
    """A node, as a proto or of onnx-ir."""

    @property
    def domain(self) -> str: ...

    @property
    def op_type(self) -> str: ...


class Reading(Named, Protocol):
    """A node as a proto."""

    @property
    def input(self) -> Sequence[str]: ...


def _records(lines: Mapping[str, Op]) -> dict[str, Op]:
    """For each op, what all lines that name it say."""
    records: dict[str, Op] = {}
    for names, line in lines.items():
        said = {f.name: getattr(line, f.name) for f in fields(Op)}
        said = {key: value for key, value in said.items() if value != getattr(_UNKNOWN, key)}
        for name in names.split():
            known = records.get(name, _UNKNOWN)
            records[name] = replace(replace(known, **said), traits=known.traits | line.traits)
    return records


_STANDARD = _records(standard.LINES)
_IN_ITS_DOMAIN = _STANDARD | onnxruntime.IN_THE_STANDARD_DOMAIN
_BY_DOMAIN = {
    "": _IN_ITS_DOMAIN,
    "ai.onnx": _IN_ITS_DOMAIN,
    onnxruntime.DOMAIN: _records(onnxruntime.LINES),
    CHANNELS_LAST_DOMAIN: onnxruntime.WITH_CHANNELS_LAST,
}


def of(node: Named) -> Op:
    return _BY_DOMAIN.get(node.domain, {}).get(node.op_type, _UNKNOWN)


def tables_of(node: Reading) -> list[str]:
    """The inputs of which it may read only some rows."""
    places = (0,) if Trait.LOOKUP in of(node) else of(node).tables
    return [name for at, name in enumerate(node.input) if at in places and name]


def is_standard(node: Named) -> bool:
    is_in_domain = _BY_DOMAIN.get(node.domain) is _IN_ITS_DOMAIN
    return is_in_domain and node.op_type not in onnxruntime.IN_THE_STANDARD_DOMAIN


def standard_ops(traits: Trait, without: Trait = Trait.NONE) -> frozenset[str]:
    """The names of those that have any of the `traits`."""
    return frozenset(name for name, op in _STANDARD.items() if traits in op and without not in op)


def names(traits: Trait) -> frozenset[str]:
    """Likewise of all domains, for where only a name is known."""
    records = (item for domain in _BY_DOMAIN.values() for item in domain.items())
    return frozenset(name for name, op in records if traits in op)
