"""Measure BatchNorm statistics from the user's data."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine.batch_norm import is_batch_norm, is_instance_norm
from normfold.analysis.norms.find import Norm, find_norms
from normfold.errors import InputError
from normfold.graph import nodes
from normfold.graph.patch import Operand
from normfold.inputs import files
from normfold.passes import weights
from normfold.passes.eval_mode import batch_norm
from normfold.passes.eval_mode.batch_norm import has_own_statistics
from normfold.passes.eval_mode.statistics import Meter, Moments
from normfold.passes.fold import absorb
from normfold.passes.fuse.emit import Emitter
from normfold.passes.jobs import Context, Job, Proposal
from normfold.progress import track
from normfold.records import Drift, Site

MIN_VALUES_PER_CHANNEL = 16  # With fewer, a variance is off by a third and more.
_CHANGE = "calibrated BatchNorm"


def calibrate(context: Context) -> Iterator[Job]:
    """Each layer is measured on the outputs of layers that already use their new statistics."""
    if (data := context.recipe.calibrate) is None:
        return
    layers, progress = _layers(context), context.runtime.settings.progress
    notes = context.findings.report.notes
    batches = files.batches(data, context.model.source.proto, split=True, notes=notes)
    if not layers:
        raise InputError(
            "the model has no BatchNorm to calibrate, perhaps because the exporter folded it; "
            "export with optimize=False (dynamo) or do_constant_folding=False, or drop --calibrate"
        )
    progress("Reading calibration data", 0, 1)
    meter = Meter(context.facts, context.runtime, batches)
    for layer in track(layers, "Calibrating", progress):
        if isinstance(layer, Norm):
            site = context.findings.site("BatchNorm", layer.heads[-1].value)
            job = Job(partial(_plan_primitives, context, layer, site, meter), [site])
        else:
            site = context.findings.batch_norm(layer)
            job = Job(partial(_plan_node, context, layer, site, meter), [site])
        yield job
        if job.refusal is not None:
            raise InputError(f"cannot calibrate '{site.place}': {job.refusal.because}")


def _layers(context: Context) -> list[ir.Node | Norm]:
    facts, main = context.facts, context.facts.model.graph
    in_primitives = {
        norm.anchor: norm
        for norm in find_norms(facts)
        if isinstance(norm, Norm) and norm.batch_channel_axis(norm.views[-1].layout) is not None
    }
    layers: list[ir.Node | Norm] = []
    passed_over = 0
    for node in context.nodes():
        is_node = is_batch_norm(node, facts)
        if not is_node and node not in in_primitives:
            continue
        is_conditional = node not in in_primitives and not has_own_statistics(node, facts)
        if node.graph is not main or is_conditional or (is_node and is_instance_norm(node, facts)):
            passed_over += 1
        else:
            layers.append(node if is_node else in_primitives[node])
    if passed_over:
        context.findings.note(
            f"{passed_over} layers were not calibrated: they are inside If, Loop or Scan, are "
            "InstanceNorms, or get their statistics at run time."
        )
    return layers


def _measure(meter: Meter, value: ir.Value, axis: int, place: str) -> Moments:
    moments = meter.measure(value, axis)
    if moments.count < MIN_VALUES_PER_CHANNEL:
        raise InputError(
            f"too little calibration data: '{place}' saw {moments.count} values per channel and "
            f"needs at least {MIN_VALUES_PER_CHANNEL}; give more batches"
        )
    if not np.isfinite(moments.variance).all():
        raise InputError(
            f"the calibration data gives NaN or infinity at '{place}'; check how it is scaled"
        )
    return moments


def _plan_node(context: Context, node: ir.Node, site: Site, meter: Meter) -> Proposal:
    facts = context.facts
    batch_norm.require_per_channel(node)
    moments = _measure(meter, nodes.operand(node), 1, site.place)
    drift = Drift(site.place, moments.count, None, None)
    if stored := batch_norm.stored_statistics(node, facts):
        old, new = (
            variance + nodes.epsilon(node) + 1e-30
            for variance in (np.abs(stored[1]), moments.variance)
        )
        drift.mean_shift = float((np.abs(moments.mean - stored[0]) / np.sqrt(old)).max())
        drift.variance_ratio = float((new / old)[np.abs(np.log(new / old)).argmax()])
    dtype = absorb.float_type(nodes.operand(node, 3), facts)
    measured: list[Operand] = [weights.rounded(v, dtype) for v in (moments.mean, moments.variance)]
    context.findings.report.drift.append(drift)
    patch = batch_norm.freeze(node, facts, measured)
    updates = batch_norm.running_updates(node, facts)
    return Proposal([patch], "calibrated", node.op_type, mode_change=_CHANGE, obsolete=updates)


def _plan_primitives(context: Context, norm: Norm, site: Site, meter: Meter) -> Proposal:
    view = norm.views[-1]
    axis = norm.batch_channel_axis(view.layout)
    assert axis is not None
    moments = _measure(meter, context.facts.current(view.value), axis, site.place)
    site.mode, site.epsilon = "train", norm.epsilon
    context.findings.report.drift.append(Drift(site.place, moments.count, None, None))
    patch = Emitter(norm, context).frozen(axis, moments.mean, moments.variance)
    return Proposal([patch], "calibrated", "Mul + Add", mode_change=_CHANGE)
