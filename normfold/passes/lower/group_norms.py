"""The pass that writes onnxruntime's GroupNorm, with the SiLU behind it.

That op has the channels last. The Transposes around it go once its neighbours have them last too.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import onnx_ir as ir

from normfold.analysis import calls
from normfold.analysis import layout as layouts
from normfold.analysis.norms.find import Head, Norm, View, find_norms
from normfold.graph import nodes
from normfold.graph.patch import Patch, make_own
from normfold.passes.fuse import offsets
from normfold.passes.fuse.emit import Emitter
from normfold.passes.fuse.forms import Form, forms
from normfold.passes.fuse.relayout import Inexpressible, relayout
from normfold.passes.jobs import Context, Job, Proposal
from normfold.passes.lower.pricing import Pricing
from normfold.targets.rules import GROUP_NORM, TensorType


def write_group_norms(context: Context) -> Iterator[Job]:
    if "GroupNorm" not in context.target.own_ops:
        return
    found = find_norms(context.facts)
    norms = [item for item in found if isinstance(item, Norm) and _best(item, context)]
    for norm, is_safe in zip(
        norms, offsets.suit_float32_sums(list(map(offsets.of_norm, norms)), context)
    ):
        if is_safe and (patch := _best(norm, context)):
            site = context.findings.site("GroupNorm", context.facts.current(norm.heads[-1].value))
            yield Job(partial(Proposal, [patch], "fused", "GroupNorm"), [site])


def _best(norm: Norm, context: Context) -> Patch | None:
    """The one that takes in the most nodes."""
    emitter = Emitter(norm, context)
    if (
        not norm.centred
        or norm.anchor.op_type == "BatchNormalization"
        or emitter.must_take_empty_sets
    ):
        return None
    for head, view in product(reversed(norm.heads), norm.views):
        ends = [context.facts.current(end.value) for end in (view, head)]
        if not all(map(nodes.is_alive, ends)) or len(set(map(context.facts.dtype, ends))) > 1:
            continue
        for form in (f for own in (view, head) for f in forms(norm, own.layout)):
            with suppress(Inexpressible):
                if form.op_type == GROUP_NORM and (
                    patch := _written(emitter, view, head, form, context)
                ):
                    return patch
    return None


def _written(
    emitter: Emitter, view: View, head: Head, form: Form, context: Context
) -> Patch | None:
    pricing, groups = context.shared(Pricing), form.attributes["num_groups"]
    x, y = (context.facts.current(end.value) for end in (view, head))
    batch, channels, *rest = form.layout
    last = (batch, layouts.flat(tuple(rest[:-1])), layouts.flat(tuple(rest[-1:])), channels)
    affine = emitter.coefficients(head)
    first = TensorType(calls.type_of(x, context.facts).dtype, calls.sizes(layouts.shape(last)))
    is_per_channel = all(
        item.is_always(0) or (item.constant is not None and item.fits((channels,)))
        for item in affine
    )
    if not (is_per_channel and pricing.allows("GroupNorm", first, groups=groups)):
        return None
    count, height, width, depth = map(pricing.size, layouts.shape(last))
    price = partial(pricing.time, "group norm")
    image = count, depth, round((height * width) ** 0.5)
    if price("GroupNorm between Transposes", x, *image) >= price("as torch exports it", x, *image):
        return None
    silu = nodes.sole_reader(y)
    has_silu = (
        silu is not None and silu.op_type == "QuickGelu" and nodes.attribute(silu, "alpha") == 1
    )
    lay_out = partial(relayout, known=[(x, view.layout)])
    result = make_own(
        "GroupNorm",
        lay_out(x, view.layout, last),
        *(item.as_parameter((channels,), ir.DataType.FLOAT, x) for item in affine),
        activation=int(has_silu),
        epsilon=emitter.norm.epsilon,
        groups=groups,
    )
    end = silu.outputs[0] if silu is not None and has_silu else y
    return Patch({end: lay_out(result, last, head.layout)}, emitter.norm.assumed)
