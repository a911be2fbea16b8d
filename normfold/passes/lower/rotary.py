"""The passes that write rotary positions as one op, before the heads are transposed."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention import rotation, views
from normfold.analysis.attention.rotation import Rotation
from normfold.analysis.attention.sizes import Sizes
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis, Factor, Layout
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, constant, ints, make, make_own
from normfold.passes.fuse.relayout import Inexpressible
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower.arranging import Arranger, earliest
from normfold.passes.lower.pricing import Pricing
from normfold.passes.lower.sharing import Shared, spelling
from normfold.remarks import Refusal

_OP = "RotaryEmbedding"
_MAX_TABLE = 1 << 24  # Elements of a stored table that are looked at.
_ROW_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def norm_heads_first(context: Context) -> Iterator[Job]:
    """Norm(Transpose(x)) == Transpose(Norm(x)), if its axis stays. Then the Transpose cancels."""
    if _OP in context.target.own_ops:
        for norm in context.walk("Lowering", lambda node: nodes.op(node) in _ROW_NORMS):
            yield Job(partial(alone, _before_transpose(norm, context.facts)))


def _before_transpose(norm: ir.Node, facts: Facts) -> Patch | None:
    x, *affine = nodes.operands(norm)
    transpose, rank = x.producer(), facts.rank(x) or 0
    if transpose is None or nodes.op(transpose) != "Transpose" or nodes.sole_reader(x) is not norm:
        return None
    order = nodes.permutation(transpose, rank)
    is_of_rows = nodes.attribute(norm, "axis", -1) in (-1, rank - 1) and order[-1:] == [rank - 1]
    is_plain = all(facts.rank(value) == 1 for value in affine)
    if not (is_of_rows and is_plain) or any(map(nodes.is_used, norm.outputs[1:])):
        return None
    normed = make(norm.op_type, nodes.operand(transpose), *affine, **norm.attributes)
    return Patch({norm.outputs[0]: make("Transpose", normed, perm=order)})


def write_rotations(context: Context) -> Iterator[Job]:
    if _OP not in context.target.own_ops:
        return
    shared = Shared()
    for node in context.walk("Lowering", lambda node: nodes.op(node) == "Add"):
        if found := rotation.ending_in(node, context.facts):
            patch = None
            with suppress(Inexpressible, Refusal):
                patch = _patch(found, node.outputs[0], shared, context)
            yield (job := Job(partial(alone, patch)))
            shared.note(job)
    yield from shared.merges(context)


def _patch(found: Rotation, y: ir.Value, shared: Shared, context: Context) -> Patch | None:
    facts, pricing, sizes = context.facts, context.shared(Pricing), Sizes(context.facts)
    sizes.tie_axes(y, found.x)
    halves = [_half(table, found, facts) for table in (found.cos, found.sin)]
    if None in halves or sizes.shape(y) != sizes.shape(found.x) or not pricing.allows(_OP, y):
        return None
    layout = layouts.of_shape(sizes.shape(y))
    trail = views.earlier(View(found.x, layout), sizes, scaled=False)
    layout = layouts.resolved(layout)
    order, depth = layouts.flat(layout), layout[-1]
    whole = (view for view in earliest(trail) if len(view.order) == len(order) and not view.cast)
    *_, x = trail[0], *(view for view in whole if view.order[-len(depth) :] == depth)
    owned = [_table_layout(table, layout, sizes) for table in (found.cos, found.sin)]
    # The tables get a row for each token, so that every request starts at position 0.
    rows = x.order[: -len(depth)]
    varying = [at for at, f in enumerate(rows) if any(f in layouts.flat(own) for own in owned)]
    start, stop = (varying[0], varying[-1] + 1) if varying else (len(rows), len(rows))
    batch, tokens, heads = rows[:start], rows[start:stop], rows[stop:]
    typical = [pricing.size(layouts.size(axis)) for axis in (batch, tokens, heads, depth)]
    price = partial(pricing.time, "rotary")
    if price(f"onnxruntime's {_OP}", y, *typical) >= price("primitives, heads first", y, *typical):
        return None

    arranger, pairs = Arranger([x], shared.lengths, facts), (Factor(len(found.firsts)),)
    tables = []
    for table, half, own in zip((found.cos, found.sin), halves, owned):
        assert half is not None
        if sizes.shape(table)[:-1] != layouts.shape(own):
            # An open size of a table may be 1. The Reshape fails if instead that of x is.
            wanted = arranger.shape((*own, pairs))
            half = _reshaped(make("Expand", half, wanted), wanted, facts)
        tables.append(arranger.spread(half, (*own, pairs), (tokens, pairs)))
    positions: Operand = ints([0])
    if not batch and tokens[1:]:  # With the number of each token's row, x needs no Reshape.
        count = make("Reshape", arranger.length(tokens), ints([]))
        batch, tokens = tokens[:1], tokens[1:]
        every = make("Range", ints(0), count, ints(1))
        positions = _reshaped(every, arranger.shape((batch, tokens)), facts)
    flat, is_interleaved = (batch, tokens, heads + depth), int(found.is_interleaved)
    turned = make_own(
        _OP, arranger.arranged(x, flat), positions, *tables, interleaved=is_interleaved
    )
    return shared.offer(Patch({y: arranger.moved(turned, flat, layout)}), [positions, *tables])


def _reshaped(x: Operand, shape: Operand, facts: Facts) -> Operand:
    """Also to a size of 0, as that of a cache may be."""
    return make("Reshape", x, shape, **({"allowzero": 1} if facts.opset >= 14 else {}))


def _table_layout(table: ir.Value, layout: Layout, sizes: Sizes) -> tuple[Axis, ...]:
    """Of all but its last axis."""
    shape = sizes.shape(table)
    return tuple(() if dim == 1 else a for a, dim in zip(layout[-len(shape) : -1], shape))


def _half(table: ir.Value, found: Rotation, facts: Facts) -> Operand | None:
    """One column for each pair, if both of its elements are derived to have the same."""
    if (facts.shape(table) or ())[-1:] != (2 * len(found.firsts),):
        return None
    first, second = (_columns(table, list(at), facts) for at in (found.firsts, found.seconds))
    return first if spelling(first) == spelling(second) else None


def _columns(value: ir.Value, taken: list[int], facts: Facts) -> Operand:
    """Some places of the last axis, which has a fixed size, computed from as far back as can be."""
    node, shape, dtype = value.producer(), facts.shape(value) or (), facts.dtype(value)
    if taken == list(range(len(taken))) and len(taken) == shape[-1]:
        return value
    if (array := facts.small(value, _MAX_TABLE)) is not None and dtype is not None:
        return make("Identity", constant(np.take(array, taken, -1), dtype))
    found = None if node is None or not nodes.op(node) else _columns_of(node, taken, facts)
    return found or make("Gather", value, ints(taken), axis=-1)


def _columns_of(node: ir.Node, taken: list[int], facts: Facts) -> Operand | None:
    kind, (x, *others) = node.op_type, nodes.operands(node) or [node.outputs[0]]
    if scaled := views.scaling(node, facts):
        x = scaled[0]
    before, after = facts.shape(x) or (), facts.shape(node.outputs[0]) or ()
    if not before or not isinstance(width := before[-1], int):
        return None
    is_last = nodes.attribute(node, "axis", 0) in (-1, len(before) - 1)
    if kind == "Concat" and is_last and all(other is x for other in others):
        return _columns(x, [at % width for at in taken], facts)
    if kind == "Gather" and is_last:
        indices = facts.small(others[0])
        if indices is None or indices.ndim != 1:
            return None
        return _columns(x, (indices[taken] % width).tolist(), facts)
    if kind in nodes.RESHAPES and before[:-2] == after[:-1] and (once := _repeated(x, facts)):
        column = make("Gather", once, ints(0), axis=-1)
        places = [at // width for at in taken]
        is_whole = places == list(range(len(places))) and len(places) == before[-2]
        return column if is_whole else None
    if width == after[-1] and _keeps_columns(node, len(before), facts):
        inputs = (_columns(x, taken, facts) if value is x else value for value in node.inputs)
        return make(kind, *inputs, **node.attributes)
    return None


def _keeps_columns(node: ir.Node, rank: int, facts: Facts) -> bool:
    """Whether it does the same to each place of the last axis, however many there are."""
    if node.op_type == "Slice":
        axes = facts.ints(node, "axes", 3)
        return bool(axes) and all(axis % rank != rank - 1 for axis in axes or ())
    if node.op_type == "Transpose":
        return nodes.permutation(node, rank)[-1] == rank - 1
    is_pointwise = node.op_type in nodes.UNARY_OPS | nodes.CASTS or views.scaling(node, facts)
    return bool(is_pointwise) or node.op_type in ("Gather", "Unsqueeze", "Squeeze")


def _repeated(value: ir.Value, facts: Facts) -> ir.Value | None:
    """What the value repeats along its last axis, and along no other."""
    node = value.producer()
    if node is None or nodes.op(node) not in ("Expand", "Tile", "Concat"):
        return None
    x = nodes.operand(node)
    is_one = node.op_type != "Concat" or all(other is x for other in node.inputs)
    return x if is_one and facts.shape(x) == (*(facts.shape(value) or ())[:-1], 1) else None
