"""Write an attention as onnxruntime's MultiHeadAttention, or as the standard's Attention."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.cache import Cache
from normfold.analysis.attention.find import Attention
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis, Layout
from normfold.graph import nodes
from normfold.graph.facts.dims import Dim
from normfold.graph.patch import Constant, Made, Operand, Patch, Probing, Step, ints, make, make_own
from normfold.passes.fuse.relayout import relayout
from normfold.passes.lower import arranging, attention_masks, attention_roles
from normfold.passes.lower.arranging import Arranger, Lengths
from normfold.passes.lower.attention_masks import Flags, Mask
from normfold.passes.lower.attention_roles import Roles

MULTI_HEAD, STANDARD = "MultiHeadAttention", "Attention"
STANDARD_OPSET = 23  # The first that has it.


@dataclass(frozen=True)
class Form:
    """One way to write a site."""

    op_type: str
    roles: Roles
    cache: Cache | None = None  # If the op also does the Concats that grow it.
    has_guard: bool = False  # The op gives zeros for a row of scores that are all −∞.


class Written(NamedTuple):
    """The patch for a site, and what it makes of the site's terms."""

    patch: Patch
    mask: Mask
    shapes: dict[ir.Node, Patch]  # For each Shape node that would keep the primitives running.


def written(found: Attention, form: Form, dtype: ir.DataType, lengths: Lengths) -> Written:
    roles, cache, facts = form.roles, form.cache, found.sizes.facts
    is_first = cache is None and attention_roles.has_heads_first(found, roles)
    # The standard op has one layout for all. The other's queries are always flat.
    arrange = roles.heads_first if is_first and form.op_type == STANDARD else roles.flat
    q_layout, y_layout = (arrange(roles.length, size) for size in (found.depth, found.width))
    q = arranging.nearest(found.queries, q_layout)
    k, v = _keys(found, form, is_first)
    measured = [q, k.view, *([cache.keys.old] if cache else [])]
    sums = {layouts.size(found.positions): (cache.past, cache.added)} if cache else {}
    arranger = Arranger(measured, lengths, facts, sums)
    scores = roles.batch, roles.heads, roles.length, found.positions
    mask = attention_masks.of(found, scores, dtype, arranger, has_guard=form.has_guard)
    if mask.is_causal and form.op_type == MULTI_HEAD:
        # It takes keys with the heads first for those of a cross-attention.
        k, v = _keys(found, form, is_first=False)

    queries = arranger.arranged(q, q_layout)
    if mask.reads_scores is not None:
        queries = _flagged(queries, q_layout, mask.reads_scores, arranger)
    inputs = [queries, arranger.arranged(*k), arranger.arranged(*v)]
    scale = found.scale * q.scale * (cache.keys.whole if cache else k.view).scale
    write = _standard if form.op_type == STANDARD else _multi_head
    step = write(inputs, mask, found, form)
    step.attributes["scale"] = scale
    y: Operand = Made(step)
    if mask.has_weights is not None:
        y = _flagged(y, y_layout, mask.has_weights, arranger)
    results = {found.result.value: arranger.moved(y, y_layout, found.result.layout)}
    if cache is not None:
        results |= {cache.keys.whole.value: Made(step, 1), cache.values.whole.value: Made(step, 2)}
    probing = _probing(found, mask)
    shapes = {
        node: Patch({node.outputs[0]: arranger.shape(_measured(node, view))}, probing=probing)
        for view in found.inner
        for node in view.value.consumers()
        if nodes.op(node) == "Shape"
    }
    return Written(Patch(results, probing=probing), mask, shapes)


def _measured(shape: ir.Node, view: View) -> Layout:
    start, end = nodes.attribute(shape, "start", 0), nodes.attribute(shape, "end", len(view.layout))
    return layouts.resolved(view.layout)[start:end]


class _Arranged(NamedTuple):
    """A tensor of the graph, and the layout in which the op is to get it."""

    view: View
    layout: Layout


def _keys(found: Attention, form: Form, is_first: bool) -> list[_Arranged]:
    """And the values. Of a cache, only the new ones."""
    cache, arrange = form.cache, form.roles.heads_first if is_first else form.roles.flat
    trails = (cache.keys.new, cache.values.new) if cache else (found.keys, found.values)
    length = cache.added if cache else found.positions
    targets = (arrange(length, size, of_keys=True) for size in (found.depth, found.width))
    return [_Arranged(arranging.nearest(trail, to), to) for trail, to in zip(trails, targets)]


def _multi_head(inputs: list[Operand], mask: Mask, found: Attention, form: Form) -> Step:
    bias = [] if mask.bias is None else [None, None, mask.bias]
    causal = {"unidirectional": 1} if mask.is_causal else {}
    heads = layouts.size(form.roles.heads)
    return make_own(MULTI_HEAD, *inputs, *bias, num_heads=heads, **causal).step


def _standard(inputs: list[Operand], mask: Mask, found: Attention, form: Form) -> Step:
    roles, cache = form.roles, form.cache
    attributes: dict[str, Any] = {"is_causal": 1} if mask.is_causal else {}
    if found.cap is not None:
        attributes["softcap"] = found.cap
    if cache is not None or not attention_roles.has_heads_first(found, roles):
        attributes["q_num_heads"] = layouts.size(roles.heads)
        attributes["kv_num_heads"] = layouts.size(roles.key_heads)
        inputs[2] = _of_plain_width(inputs[2], layouts.size(roles.key_heads + found.width))
    if cache is None:
        return make(STANDARD, *inputs, *filter(None, [mask.bias]), **attributes).step
    past = cache.keys.old.value, cache.values.old.value
    return Step(STANDARD, [*inputs, mask.bias, *past], attributes, outputs=3)


def _of_plain_width(values: Operand, width: Dim) -> Operand:
    """Where onnx cannot infer the width of the values, it takes that of the result to be 0."""
    assert isinstance(width, int)
    return values if _shows_its_width(values) else make("Reshape", values, ints([0, 0, width]))


def _shows_its_width(x: Operand) -> bool:
    if isinstance(x, Made):
        return x.step.op_type == "Reshape" and isinstance(x.step.inputs[1], Constant)
    last = nodes.origin(x, {"Split"}).producer() if isinstance(x, ir.Value) else None
    makers = last.predecessors() if last and nodes.op(last) == "Add" else filter(None, [last])
    return any(nodes.op(n) == "MatMul" and nodes.operand(n, 1).is_initializer() for n in makers)


def _flagged(x: Operand, layout: Layout, flags: Flags, arranger: Arranger) -> Operand:
    """Queries or results, times the flag of their row."""
    pieces = attention_masks.pieces
    split = tuple(axis for group in layout for axis in pieces(group, [flags.layout]))
    spread = relayout(flags.values, flags.layout, attention_masks.held(split, [flags.layout]), ())
    flags.uses.append(spread)
    return arranger.moved(make("Mul", arranger.moved(x, layout, split), spread), split, layout)


def _probing(found: Attention, mask: Mask) -> Probing:
    sums: dict[Dim, tuple[Dim, ...]] = {dim: (other,) for dim, other in found.sizes.ties()}
    sums |= {dim: (size,) for dim, size in mask.sizes.items()}
    if (cache := found.cache) is None:
        return Probing(sums, mask.fills)
    parts: tuple[Axis, ...] = cache.past, cache.added
    sums[layouts.size(found.positions)] = tuple(map(layouts.size, parts))
    return Probing(sums, mask.fills, may_be_empty=layouts.size(cache.past))
