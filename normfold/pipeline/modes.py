"""The stage that turns a training graph into an inference graph."""

from collections import Counter

import onnx_ir as ir

from normfold.graph import nodes, protos
from normfold.graph.patch import Patch
from normfold.pipeline.driver import Driver, leave, settle
from normfold.records import Site
from normfold.remarks import Reason, Refusal
from normfold.rules import catalog, eval_mode, random_masks


def remove_dropouts(driver: Driver) -> None:
    for node in driver.nodes():
        if node.graph is not None and nodes.op(node) == "Dropout":
            _remove_dropout(driver, node)
        elif node.graph is not None and nodes.op(node) in random_masks.SOURCES:
            _remove_mask(driver, node)
    left = Counter(nodes.op(node) for node in driver.nodes())
    if random := sorted(left.keys() & protos.RANDOM_OPS - {"Dropout"}):
        listed = ", ".join(f"{left[kind]} {kind}" for kind in random)
        driver.notes.append(f"The model stays random: it has {listed}.")


def freeze_batch_norms(driver: Driver) -> None:
    for node in driver.nodes():
        if is_batch_norm(driver, node) and nodes.is_training(node):
            site = batch_norm_site(driver, node)
            try:
                driver.require_rule(catalog.BATCH_NORM)
                switch(driver, node, eval_mode.freeze(node, driver.facts))
            except Refusal as refusal:
                leave(site, refusal)
            else:
                settle(site, "converted", "BatchNormalization")
                driver.count_mode_change(site.kind)


def is_batch_norm(driver: Driver, node: ir.Node) -> bool:
    return nodes.op(node) == "BatchNormalization" and driver.facts.is_activation(node.outputs[0])


def batch_norm_site(driver: Driver, node: ir.Node) -> Site:
    is_instance = eval_mode.is_instance_norm(node, driver.facts)
    site = driver.site("InstanceNorm" if is_instance else "BatchNorm", node.outputs[0])
    rank = driver.facts.rank(node.outputs[0])
    site.axes = (
        [axis for axis in range(rank) if axis > 1 or not (axis or is_instance)] if rank else None
    )
    site.epsilon = nodes.epsilon(node)
    site.mode = "train" if nodes.is_training(node) else site.mode
    return site


def switch(driver: Driver, batch_norm: ir.Node, patch: Patch) -> None:
    """Apply a patch that ends a node's training mode, and drop what updated its statistics."""
    editor = driver.workspace.editor
    updates = eval_mode.running_updates(batch_norm, driver.facts)
    outputs = [value for value in updates if value.is_graph_output()]
    driver.dropped_outputs += [value.name or "" for value in outputs]
    editor.drop_outputs(outputs)
    editor.discard(updates)
    driver.apply(patch, changes_outputs=True)


def _remove_dropout(driver: Driver, node: ir.Node) -> None:
    if not any(map(nodes.is_used, node.outputs)):
        return
    site = driver.site("Dropout", node.outputs[0])
    try:
        site.mode = "train"
        site.mode = "train" if eval_mode.is_active(node, driver.facts) else "eval"
        driver.apply(eval_mode.remove_dropout(node, driver.facts), changes_outputs=True)
    except Refusal as refusal:
        site.mode = "input" if refusal.reason is Reason.MODE_IS_INPUT else site.mode
        leave(site, refusal)
    else:
        settle(site, "removed")
        if site.mode == "train":
            driver.count_mode_change("Dropout")


def _remove_mask(driver: Driver, source: ir.Node) -> None:
    def site() -> Site:
        found = driver.site("Random mask", source.outputs[0])
        found.mode = "train"
        return found

    try:
        for patch in random_masks.remove(source, driver.facts):
            settled = site()
            driver.apply(patch, changes_outputs=True)
            settle(settled, "removed")
            driver.count_mode_change(settled.kind)
    except Refusal as refusal:
        leave(site(), refusal)
