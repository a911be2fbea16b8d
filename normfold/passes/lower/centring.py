"""The pass that centres a residual stream in the weights that write to it.

If only LayerNorms read a stream, none of them sees its mean. Without one they are RMSNorms, whose
kernels are faster. Those have no shift, so that goes into the layers behind them.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis import centring
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes, recoding
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, copy_of
from normfold.graph.recoding import Form, Port, Recoding
from normfold.passes import cost, weights
from normfold.passes.fold.forward import Forward, max_shift
from normfold.passes.fold.jobs import Folding
from normfold.passes.fuse import choose_opset
from normfold.passes.jobs import Context, Job, Proposal, alone
from normfold.passes.lower import narrow_rows, row_norms
from normfold.passes.lower.pricing import Pricing
from normfold.remarks import Refusal
from normfold.targets.rules import LAYER_NORM, RMS_NORM, Call
from normfold.targets.target import FIRST_OPSET

_OPSET = FIRST_OPSET[RMS_NORM]


def centre_streams(context: Context) -> Iterator[Job]:
    recipe, device = context.recipe, context.target.device
    if device is None or "centring" in recipe.skip or not device.has_kernel(Call(RMS_NORM, _OPSET)):
        return
    context.shared(Pricing).is_before_conversion = recipe.converts
    yield from _jobs(context)
    context.forget(Pricing)


def _jobs(context: Context) -> Iterator[Job]:
    streams = _worthwhile(context, lambda norm: _without_shift(norm, context) is not None)
    if not (norms := list(streams.ops)):
        return
    if context.facts.opset < _OPSET:
        if context.recipe.opset != "auto":
            return
        yield (job := Job(partial(choose_opset.move_if_safe, context, _OPSET)))
        if job.refusal is not None:
            return
    for norm in norms:
        if norm.inputs[2:]:
            yield Job(partial(alone, _without_shift(norm, context)))
    plan = _worthwhile(context, lambda norm: not norm.inputs[2:])
    yield Job(lambda: Proposal([], recoding=plan) if plan else None)


def _worthwhile(context: Context, can_lose_shift: Callable[[ir.Node], bool]) -> Recoding:
    """The streams that are faster for it."""
    changes, plan = _changes(context), Recoding()
    for region in recoding.regions(changes):
        stream = Recoding()
        for node in region:
            stream.update(changes[node])
        gains = {node: _gain(node, context) for node in region if nodes.op(node) == LAYER_NORM}
        price = _price(stream, context)
        if sum(gain for gain in gains.values() if gain > 0) <= price:
            continue
        norms = [norm for norm, gain in gains.items() if gain > 0 and can_lose_shift(norm)]
        if sum(gains[norm] for norm in norms) > price:
            plan.update(stream)
            plan.ops |= dict.fromkeys(norms, ("", RMS_NORM))
    return plan


def _gain(norm: ir.Node, context: Context) -> float:
    x = nodes.operand(norm)
    before = min(row_norms.least_time(LAYER_NORM, x, context), narrow_rows.time(x, context))
    return before - row_norms.least_time(RMS_NORM, x, context)


def _price(stream: Recoding, context: Context) -> float:
    """Of a ReduceMean and a Sub for each part that comes from no weight."""
    pricing = context.shared(Pricing)

    def centred(x: ir.Value) -> float:
        with_mean, without = (
            pricing.time(row_norms.SITES, f"{kind} in primitives", x, *pricing.rows(x))
            for kind in ("LayerNorm", "RMSNorm")
        )
        return with_mean - without + 2 * pricing.launch(x)

    return sum(map(centred, recoding.read_by(stream) - stream.held.keys()))


def _changes(context: Context) -> dict[ir.Node, Recoding]:
    """Of the blind nodes, those whose weights centre them, and those that read such a result."""
    changes, held = {}, set[ir.Value]()
    for node, change in reversed(_blind_nodes(context).items()):
        read = recoding.read_by(change)
        if not read or not read.isdisjoint(held):
            changes[node] = change
            held.update(change.held)
    return changes


def _blind_nodes(context: Context) -> dict[ir.Node, Recoding]:
    """From the last to the first, those through which no operand's mean reaches an output."""
    facts, found, wanted = context.facts, {}, dict[Port, Form]()
    for node in reversed(context.nodes()):
        y = node.outputs[0]
        if nodes.op(node) == LAYER_NORM and row_norms.is_of_rows(node, facts):
            change = None if node.outputs[1:] else Recoding(wanted={(node, 0): Form(centred=-1)})
        else:
            form, *others = {wanted.get(port) for port in recoding.ports(y)} or {None}
            change = _centring(node, form, facts) if form and not others else None
        if change is not None:
            found[node] = change
            wanted |= change.wanted
    return found


def _centring(node: ir.Node, form: Form, facts: Facts) -> Recoding | None:
    if (axes := centring.of_operands(node, form.centred, facts)) is None:
        return None
    change = Recoding(held={node.outputs[0]: form})
    for index, axis in axes.items():
        if not facts.is_constant(value := nodes.operand(node, index)):
            change.wanted[node, index] = Form(centred=axis)
            continue
        try:
            change.copies[node, index] = weights.centred(value, axis, facts)
        except Refusal:
            return None
    return change


def _without_shift(norm: ir.Node, context: Context) -> Patch | None:
    """None if the shift cannot join biases that are there."""
    facts, y = context.facts, norm.outputs[0]
    bare, shift = Made(copy_of(norm, {2: None})), nodes.optional_operand(norm, 2)
    if not (numbers := weights.exact(shift, facts)).any():
        return Patch({y: bare})
    if context.recipe.converts and np.abs(numbers).max() > max_shift(ir.DataType.FLOAT16):
        return None
    forward = Forward(facts, context.shared(Folding).barriers, {})
    try:
        forward.carry(y, bare, ChannelAffine.of(1.0, numbers, -1))
    except Refusal:
        return None
    patch = Patch(forward.results)
    return patch if context.costs.saving(patch) > -cost.NOTICEABLE else None
