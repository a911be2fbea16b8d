"""Work out what a path around a Softmax computes, and which factor plays which part in it."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention import cache, views
from normfold.analysis.attention.cache import Cache
from normfold.analysis.attention.path import Link, Path, is_nan_guard
from normfold.analysis.attention.products import Product
from normfold.analysis.attention.sizes import Sizes
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis, Layout
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.remarks import Reason, Refusal


@dataclass(frozen=True)
class Term:
    """Something that is done to the scores, while they have this `layout`.

    Without a `fill`, `scale` times the value is added. With one, the value is a condition, and
    where it is not `keeps`, the score is replaced by `scale` times the fill.
    """

    value: ir.Value
    layout: Layout
    scale: float = 1.0
    fill: float | None = None
    keeps: bool = True


@dataclass(frozen=True)
class Attention:
    """softmax(scale·QKᵀ, with its terms)·V. With a `cap` c, x = scale·QKᵀ becomes c·tanh(x / c).

    Each of Q, K and V is a list of views, from the product's operand backward. The factors are not
    split any further.
    """

    queries: list[View]
    keys: list[View]
    values: list[View]
    result: View
    scale: float
    cap: float | None
    terms: list[Term]
    is_guarded: bool  # A row whose scores are all −∞ gives zeros, and not NaN.
    rows: Axis  # Each index of these factors has a Softmax of its own.
    positions: Axis  # Of the keys: what the Softmax runs along.
    depth: Axis  # What queries and keys are summed over.
    width: Axis  # Of one value.
    cache: Cache | None
    inner: list[View]  # The tensors from the scores on, which a fused op does not give out.
    sizes: Sizes


@dataclass
class _Scores:
    """What is known of the tensor at one place on the path."""

    layout: Layout
    terms: list[Term]
    scale: float = 1.0
    cap: float | None = None
    positions: Axis | None = None  # Set from the Softmax on.
    is_guarded: bool = False


def attention(path: Path, facts: Facts) -> Attention:
    """Refuses if the path does anything else."""
    *links, last = path.links
    _require_unshared(path, facts)
    sizes = Sizes(facts)
    first = Product.of(path.first, sizes)
    for node, read in links:
        if nodes.op(node) not in nodes.LAYOUT_OPS:
            sizes.tie_axes(node.outputs[0], read)
    second, side = Product.of(last.node, sizes), last.node.inputs.index(last.read)
    views.tie_ahead(last.node.outputs[0], sizes)
    for operand in (*first.values[:2], second.values[1 - side]):
        views.tie_behind(operand, sizes)

    *operands, product = first.layouts(sizes)
    scores, inner = _Scores(product, []), [View(path.first.outputs[0], product)]
    for link in links:
        _follow(link, scores, sizes)
        inner.append(View(link.node.outputs[0], scores.layout))
    *weighed, result = second.layouts(sizes, (side, scores.layout))
    q, k = (View(value, layout) for value, layout in zip(first.values, operands))
    if set(layouts.leaves(scores.positions or ())) & set(q.order):
        q, k = k, q
    v = View(second.values[1 - side], weighed[1 - side])
    queries, keys = views.earlier(q, sizes), views.earlier(k, sizes)
    values = views.earlier(v, sizes, scaled=False)
    grown = cache.behind(keys[-1], values[-1], scores.positions or (), sizes)
    *unfinished, end = views.later(View(last.node.outputs[0], result), sizes)

    all_scores, positions = layouts.flat(product), layouts.leaves(scores.positions or ())
    rows = tuple(f for f in all_scores if f not in positions)
    depth = tuple(f for f in q.order if f not in all_scores)
    width = tuple(f for f in end.order if f not in all_scores)
    if not (
        positions
        and set(positions) <= set(k.order) & set(v.order) - set(q.order)
        and set(depth) == set(k.order) - set(all_scores)
        and set(width) == set(v.order) - set(all_scores)
        and set(rows) == set(end.order) - set(width)
    ):
        raise _other("its Softmax does not run along the axis that weighs the values")
    return Attention(
        *(queries, keys, values, end, scores.scale, scores.cap, scores.terms, scores.is_guarded),
        *(rows, positions, depth, width, grown, inner + unfinished, sizes),
    )


def _require_unshared(path: Path, facts: Facts) -> None:
    for link in path.links:
        allowed = 2 if is_nan_guard(link, facts) else 1
        is_twice = link.node.inputs.count(link.read) > 1
        is_elsewhere = link.read.is_graph_output() or link.read.graph is not link.node.graph
        if is_twice or is_elsewhere or len(nodes.readers(link.read)) > allowed:
            because = f"its scores, '{link.read.name}', are needed elsewhere too"
            raise Refusal(Reason.ACTIVATION_SHARED, because)


def _follow(link: Link, scores: _Scores, sizes: Sizes) -> None:
    node, facts, kind = link.node, sizes.facts, link.node.op_type
    if kind in nodes.LAYOUT_OPS:
        if (layout := views.after(node, scores.layout, sizes)) is None:
            raise Refusal(Reason.SHAPE_UNKNOWN, f"the sizes of '{nodes.place(node)}' are not known")
        scores.layout = layout
        return
    shape = sizes.shape(node.outputs[0])
    scores.layout = ((),) * (len(shape) - len(scores.layout)) + scores.layout
    # An open size that meets a 1 is taken to be 1 too, like the batch of a mask for one request.
    if any(isinstance(a, int) and a != b for a, b in zip(shape, layouts.shape(scores.layout))):
        raise _other(f"'{nodes.place(node)}' repeats its scores")
    for dim, axis in zip(shape, scores.layout):
        if not axis and dim != 1:
            raise Refusal(Reason.SHAPE_UNKNOWN, f"'{nodes.place(node)}' may repeat its scores")
    if kind in nodes.CASTS and facts.dtype(node.outputs[0]) in tensors.FLOAT_TYPES:
        return
    if scores.positions is not None:
        if not is_nan_guard(link, facts):
            raise _other(f"a {kind} changes its weights after the Softmax")
        scores.is_guarded = True
    elif kind == "Softmax":
        axis = nodes.attribute(node, "axis", -1 if facts.opset >= 13 else 1) % len(shape)
        scores.positions = layouts.flat(
            scores.layout[axis : axis + 1 if facts.opset >= 13 else None]
        )
    elif scaled := views.scaling(node, facts):
        scores.scale *= scaled[1]
        scores.terms = [replace(term, scale=term.scale * scaled[1]) for term in scores.terms]
        scores.cap = None if scores.cap is None else scores.cap * scaled[1]
    elif kind == "Tanh" and scores.cap is None and not scores.terms:
        scores.cap = 1.0
    else:
        scores.terms.append(_term(link, scores.layout, facts))


def _term(link: Link, layout: Layout, facts: Facts) -> Term:
    kind, operands = link.node.op_type, nodes.operands(link.node)
    at = operands.index(link.read)
    if kind == "Add" or (kind == "Sub" and at == 0):
        return Term(operands[1 - at], layout, 1 if kind == "Add" else -1)
    if kind == "Where":
        fill = facts.unexpanded(operands[3 - at], 1)
        if fill is not None and fill.item() <= -tensors.MASKED:
            return Term(operands[0], layout, fill=float(fill.item()), keeps=at == 1)
    raise _other(f"a {kind} does more to its scores than to scale, cap, shift or mask them")


def _other(because: str) -> Refusal:
    return Refusal(Reason.TARGET_LACKS_OP, because)
