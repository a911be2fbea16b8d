"""Share an attention's factors out among the axes of a fused op."""

from typing import NamedTuple

from normfold.analysis.attention.find import Attention
from normfold.analysis.layout import Axis, Layout
from normfold.graph.facts.dims import Dim
from normfold.passes.lower import arranging


class Roles(NamedTuple):
    """Of the factors of its rows. The keys vary along `key_heads`, with which `heads` begins."""

    batch: Axis
    heads: Axis
    length: Axis
    key_heads: Axis

    def flat(self, length: Axis, size: Axis, *, of_keys: bool = False) -> Layout:
        return self.batch, length, (self.key_heads if of_keys else self.heads) + size

    def heads_first(self, length: Axis, size: Axis, *, of_keys: bool = False) -> Layout:
        return self.batch, self.key_heads if of_keys else self.heads, length, size


def with_shared_keys(found: Attention) -> Roles:
    """For an op in which neighbouring heads can share their keys."""
    roles, distinct = _repeated(found), _distinct_heads(found)
    return roles._replace(key_heads=distinct) if roles.heads[: len(distinct)] == distinct else roles


def with_own_keys(found: Attention) -> list[Roles]:
    """For an op in which they cannot. The best comes first."""
    repeated, distinct = _repeated(found), _distinct_heads(found)
    # Heads that share their keys are only more queries, and then no key need be repeated. That
    # takes Transposes of the queries and the result, unless all heads share them.
    others = tuple(f for f in _rows(found) if f not in repeated.batch + distinct)
    folded = Roles(repeated.batch, distinct, others, distinct)
    is_worth_it = not distinct or has_heads_first(found, folded)
    return [folded, repeated] if is_worth_it else [repeated]


def has_heads_first(found: Attention, roles: Roles) -> bool:
    """Whether the keys and the values take fewer Transposes that way, as those of a cache do."""
    pairs = (found.keys, found.depth), (found.values, found.width)
    flat, first = (
        sum(
            not arranging.is_in_order(arranging.nearest(trail, target), target)
            for trail, size in pairs
            for target in [arrange(found.positions, size, of_keys=True)]
        )
        for arrange in (roles.flat, roles.heads_first)
    )
    return first < flat


def _rows(found: Attention) -> Axis:
    return tuple(factor for factor in found.result.order if factor in found.rows)


def _repeated(found: Attention) -> Roles:
    """The queries and the result are to lie in memory as the op wants them."""
    rows = _rows(found)
    with_keys = {*found.keys[0].order, *found.values[0].order}
    own = [factor for factor in rows if factor not in with_keys]
    fixed = [f for f in rows if f in with_keys and isinstance(f.size, int)]
    for order in (rows, found.queries[-1].order):
        start = min((order.index(factor) for factor in own if factor in order), default=len(order))
        if heads := tuple(factor for factor in order[start:] if factor in fixed):
            break
    else:
        heads = tuple(fixed)
    batch = tuple(factor for factor in rows if factor in with_keys and factor not in heads)
    return Roles(batch, heads, tuple(own), heads)


def _distinct_heads(found: Attention) -> Axis:
    earliest = (arranging.earliest(trail)[-1] for trail in (found.keys, found.values))
    stored = {factor for view in earliest for factor in view.order}
    return tuple(factor for factor in _repeated(found).heads if factor in stored)


def has_keys(keys: Dim, queries: Dim) -> bool:
    """Whether so many keys are at least one, wherever there is a query."""
    return isinstance(keys, int) or keys == queries
