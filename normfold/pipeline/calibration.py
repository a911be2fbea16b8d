"""The stage that measures BatchNorm statistics from the user's data."""

import numpy as np
import onnx_ir as ir

from normfold.analysis.norms import Norm, find_norms
from normfold.errors import InputError
from normfold.graph import nodes
from normfold.graph.patch import Operand
from normfold.options import Data
from normfold.pipeline import modes
from normfold.pipeline.driver import Driver, settle
from normfold.progress import track
from normfold.records import Drift
from normfold.remarks import Refusal
from normfold.rules import absorb, eval_mode, weights
from normfold.rules.fuse import Fuser
from normfold.verify import data
from normfold.verify.statistics import Moments, Sweep

MIN_VALUES_PER_CHANNEL = 16


def calibrate(driver: Driver, source: Data) -> list[Drift]:
    """Each layer is measured on the outputs of layers that already use their new statistics."""
    layers = _layers(driver)
    batches = data.batches(source, driver.workspace.source.proto, split=True)
    if not layers:
        raise InputError(
            "the model has no BatchNorm to calibrate, perhaps because the exporter folded it; "
            "export with optimize=False (dynamo) or do_constant_folding=False, or drop --calibrate"
        )
    driver.progress("Reading calibration data", 0, 1)
    sweep = Sweep(driver.facts, driver.runtime, batches)
    drift = []
    for layer in track(layers, "Calibrating", driver.progress):
        try:
            if isinstance(layer, Norm):
                drift.append(_calibrate_primitives(driver, layer, sweep))
            else:
                drift.append(_calibrate_node(driver, layer, sweep))
        except Refusal as refusal:
            node = layer.anchor if isinstance(layer, Norm) else layer
            raise InputError(f"cannot calibrate '{nodes.place(node)}': {refusal.because}") from None
        driver.count_mode_change("calibrated BatchNorm")
    return drift


def _layers(driver: Driver) -> list[ir.Node | Norm]:
    facts, main = driver.facts, driver.facts.model.graph
    in_primitives = {
        norm.anchor: norm
        for norm in find_norms(facts)
        if isinstance(norm, Norm) and norm.batch_channel_axis(norm.views[-1].layout) is not None
    }
    layers: list[ir.Node | Norm] = []
    passed_over = 0
    for node in driver.nodes():
        is_node = modes.is_batch_norm(driver, node)
        if not is_node and node not in in_primitives:
            continue
        is_conditional = (
            is_node and node not in in_primitives and not eval_mode.has_own_statistics(node, facts)
        )
        if (
            node.graph is not main
            or is_conditional
            or (is_node and eval_mode.is_instance_norm(node, facts))
        ):
            passed_over += 1
        else:
            layers.append(node if is_node else in_primitives[node])
    if passed_over:
        driver.notes.append(
            f"{passed_over} layers were not calibrated: they are inside If, Loop or Scan, are "
            "InstanceNorms, or get their statistics at run time."
        )
    return layers


def _measure(sweep: Sweep, value: ir.Value, axis: int, place: str) -> Moments:
    moments = sweep.measure(value, axis)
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


def _calibrate_node(driver: Driver, node: ir.Node, sweep: Sweep) -> Drift:
    facts, site = driver.facts, modes.batch_norm_site(driver, node)
    eval_mode.require_per_channel(node)
    moments = _measure(sweep, nodes.operand(node), 1, site.place)
    drift = Drift(site.place, moments.count, None, None)
    if stored := eval_mode.stored_statistics(node, facts):
        old, new = (
            variance + nodes.epsilon(node) + 1e-30
            for variance in (np.abs(stored[1]), moments.variance)
        )
        drift.mean_shift = float((np.abs(moments.mean - stored[0]) / np.sqrt(old)).max())
        drift.variance_ratio = float((new / old)[np.abs(np.log(new / old)).argmax()])
    dtype = absorb.float_type(nodes.operand(node, 3), facts)
    measured: list[Operand] = [weights.rounded(v, dtype) for v in (moments.mean, moments.variance)]
    modes.switch(driver, node, eval_mode.freeze(node, facts, measured))
    settle(site, "calibrated", "BatchNormalization")
    return drift


def _calibrate_primitives(driver: Driver, norm: Norm, sweep: Sweep) -> Drift:
    view, site = norm.views[-1], driver.site("BatchNorm", norm.heads[-1].value)
    axis = norm.batch_channel_axis(view.layout)
    assert axis is not None
    moments = _measure(sweep, driver.facts.current(view.value), axis, site.place)
    fuser = Fuser(norm, driver.facts, driver.target, driver.exactness)
    driver.apply(fuser.frozen(axis, moments.mean, moments.variance), changes_outputs=True)
    site.mode, site.epsilon = "train", norm.epsilon
    settle(site, "calibrated", "Mul + Add")
    return Drift(site.place, moments.count, None, None)
