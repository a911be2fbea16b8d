"""How each op is respelled for a newer opset. An op not listed here only gained abilities."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Step, constant, copy_of, ints, make, outputs_of
from normfold.remarks import Reason, Refusal

Results: TypeAlias = dict[ir.Value, Operand]
Adapter: TypeAlias = Callable[[ir.Node, Facts, range], Results | None]
"""Gets the opsets being entered, and returns the node's outputs anew, or None if it is fine."""

ADAPTERS: dict[str, Adapter] = {}
# Ops whose arithmetic changed between versions, not only their spelling.
CHANGED_MEANING = frozenset(
    {"Softmax", "LogSoftmax", "Hardmax", "Upsample", "Resize", "AveragePool", "GroupNormalization"}
)


def _adapts(*op_types: str, at: int | None = None) -> Callable[[Adapter], Adapter]:
    """With `at`, the adapter is asked only where that opset is entered."""

    def register(adapter: Adapter) -> Adapter:
        def adapt(node: ir.Node, facts: Facts, entered: range) -> Results | None:
            return adapter(node, facts, entered) if at is None or at in entered else None

        ADAPTERS.update(dict.fromkeys(op_types, adapt))
        return adapter

    return register


def obstacle(node: ir.Node, what: str) -> Refusal:
    return Refusal(Reason.OPSET_TOO_LOW, f"the {node.op_type} at '{nodes.place(node)}' {what}")


def _lists_to_inputs(node: ir.Node, *names: str, **attributes: Any) -> Step:
    given = {i: nodes.attribute(node, name) for i, name in enumerate(names, start=1)}
    inputs = {i: ints(items) for i, items in given.items() if items}
    return copy_of(node, inputs, **dict.fromkeys(names), **attributes)


def _like_input(node: ir.Node, facts: Facts, name: str) -> Operand | None:
    if (number := nodes.attribute(node, name)) is None:
        return None
    if (dtype := facts.dtype(nodes.operand(node))) is None:
        raise obstacle(node, "has an input of unknown type")
    with np.errstate(over="ignore"):
        return constant(number, dtype)


@_adapts("ReduceSum", "Squeeze", "Unsqueeze", at=13)
@_adapts(*nodes.REDUCTIONS - {"ReduceSum"}, at=18)
def _axes(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    return outputs_of(_lists_to_inputs(node, "axes")) if "axes" in node.attributes else None


@_adapts("Split")
def _split(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    if nodes.attribute(node, "split"):
        return outputs_of(_lists_to_inputs(node, "split")) if 13 in entered else None
    if 18 in entered and nodes.optional_operand(node, 1) is None:
        return outputs_of(copy_of(node, split=None, num_outputs=len(node.outputs)))
    return None


@_adapts("Slice", at=10)
def _slice(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    return outputs_of(_lists_to_inputs(node, "starts", "ends", "axes"))


@_adapts("TopK", at=10)
def _top_k(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    return outputs_of(copy_of(node, {1: ints([nodes.attribute(node, "k")])}, k=None))


@_adapts("Clip", at=11)
def _clip(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    bounds = {1: _like_input(node, facts, "min"), 2: _like_input(node, facts, "max")}
    return outputs_of(copy_of(node, bounds, min=None, max=None))


@_adapts("Pad", at=11)
def _pad(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    inputs = {1: ints(nodes.attribute(node, "pads")), 2: _like_input(node, facts, "value")}
    return outputs_of(copy_of(node, inputs, pads=None, value=None))


@_adapts("Softmax", "LogSoftmax", "Hardmax", at=13)
def _softmax(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    """Before opset 13, these work on all axes from `axis` on."""
    x, axis = nodes.operand(node), nodes.attribute(node, "axis", 1)
    if abs(axis) > (facts.rank(x) or 32):
        raise obstacle(node, "has an axis that its input lacks")
    if axis == -1 or axis + 1 == facts.rank(x):
        return outputs_of(copy_of(node, axis=axis))
    rows = make(node.op_type, make("Flatten", x, axis=axis), axis=-1)
    exact = {"allowzero": 1} if 14 in entered else {}
    return {node.outputs[0]: make("Reshape", rows, make("Shape", x), **exact)}


@_adapts("Upsample", "Resize")
def _resize(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    if entered.start > 11:
        return _resize_11(node, facts) if 13 in entered else None
    scales: Operand | None = nodes.optional_operand(node, 1)
    if scales is None:
        if 9 not in entered:
            return None
        scales = constant(nodes.attribute(node, "scales"), ir.DataType.FLOAT)
    if 11 not in entered:
        step = copy_of(node, {1: scales}, scales=None)
    else:
        no_region = None if 13 in entered else constant([], ir.DataType.FLOAT)
        step = copy_of(
            node,
            {1: no_region, 2: scales},
            scales=None,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=_old_rounding(node, facts),
        )
    step.op_type = "Resize" if entered.stop > 10 else "Upsample"
    return outputs_of(step)


def _old_rounding(node: ir.Node, facts: Facts) -> str | None:
    """Resize-10 rounds down on axes that grow and up on axes that shrink."""
    if nodes.attribute(node, "mode", "nearest") != "nearest":
        return None
    scales = np.ones(1) if node.op_type == "Upsample" else facts.small(node.inputs[1])
    if scales is not None and (scales >= 1).all():
        return "floor"
    if scales is not None and (scales <= 1).all():
        return "ceil"
    raise obstacle(node, "may both grow and shrink, which newer versions round differently")


def _resize_11(node: ir.Node, facts: Facts) -> Results | None:
    if nodes.attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise obstacle(node, "uses tf_half_pixel_for_nn, which opset 13 removed")
    has_sizes = nodes.optional_operand(node, 3) is not None
    empty = [i for i in (1, 2) if facts.shape(nodes.operand(node, i)) == (0,)]
    return outputs_of(copy_of(node, dict.fromkeys(empty))) if has_sizes and empty else None


@_adapts("AveragePool")
def _average_pool(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    # Nothing to respell, but a window that overhangs may be counted differently: have it checked.
    changed = 19 in entered or 22 in entered
    return outputs_of(copy_of(node)) if changed and nodes.attribute(node, "ceil_mode") else None


@_adapts("BatchNormalization")
def _batch_norm(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    if 9 in entered and not nodes.attribute(node, "spatial", 1):
        raise obstacle(node, "has spatial=0, which opset 9 removed")
    step = copy_of(node, **({"spatial": None} if 9 in entered else {}))
    if 14 in entered and nodes.is_training(node):
        if any(map(nodes.is_used, node.outputs[3:])):
            raise obstacle(node, "gives out its saved statistics, which opset 14 removed")
        step.outputs, step.attributes["training_mode"] = 3, 1
    return outputs_of(step) if step.attributes.keys() != node.attributes.keys() else None


@_adapts("Dropout")
def _dropout(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    if (10 in entered or 12 in entered) and any(map(nodes.is_used, node.outputs[1:])):
        raise obstacle(node, "gives out a mask, whose type changed in opset 10 and its value in 12")
    if 12 not in entered or (ratio := nodes.attribute(node, "ratio")) is None:
        return None
    return outputs_of(copy_of(node, {1: constant(ratio, ir.DataType.FLOAT)}, ratio=None))


@_adapts("GroupNormalization", at=21)
def _group_norm(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    """Scale and bias were per group, and are per channel from opset 21."""
    shape, groups = facts.shape(nodes.operand(node)), nodes.attribute(node, "num_groups")
    if not shape or len(shape) < 2 or not isinstance(shape[1], int) or groups < 1:
        raise obstacle(node, "has an unknown number of channels")
    group_of = np.arange(groups).repeat(shape[1] // groups)
    inputs = {i: make("Gather", node.inputs[i], ints(group_of)) for i in (1, 2)}
    return outputs_of(copy_of(node, inputs))


@_adapts("MeanVarianceNormalization", at=18)
def _mean_variance(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    # From opset 18, onnx's checker does not fill in this default.
    return None if "axes" in node.attributes else outputs_of(copy_of(node, axes=[0, 2, 3]))


@_adapts("Scatter", at=11)
def _scatter(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    step = copy_of(node)
    step.op_type = "ScatterElements"
    return outputs_of(step)


@_adapts("RoiAlign", at=16)
def _roi_align(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    return outputs_of(copy_of(node, coordinate_transformation_mode="output_half_pixel"))


@_adapts("GridSample", at=20)
def _grid_sample(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    mode = nodes.attribute(node, "mode", "bilinear")
    # Bilinear is the default in every version, and TensorRT misreads its new name.
    new = None if mode == "bilinear" else mode.removeprefix("bi")
    return outputs_of(copy_of(node, mode=new))


@_adapts("DFT", at=20)
def _dft(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    return outputs_of(copy_of(node, {2: ints(nodes.attribute(node, "axis", 1))}, axis=None))


@_adapts("Scan", at=9)
def _scan(node: ir.Node, facts: Facts, entered: range) -> Results | None:
    raise obstacle(node, "has a batch axis, which opset 9 removed")


def adapt_to_7(node: ir.Node, facts: Facts) -> Results | None:
    """Opsets 1 to 6, which onnxruntime no longer runs, spelled modes and broadcasts otherwise."""
    kind, gone = node.op_type, ["consumed_inputs", "broadcast", "is_test", "output_sequence"]
    inputs: dict[int, Operand] = {}
    added: dict[str, Any] = {}
    if kind in ("Upsample", "Tile", "GlobalLpPool", "LpPool") or "paddings" in node.attributes:
        if kind == "Upsample" or facts.opset < (6 if kind == "Tile" else 2):
            raise obstacle(node, "is of a version too old to convert")
    elif kind == "Reshape" and "shape" in node.attributes:
        inputs[1], added["shape"] = ints(nodes.attribute(node, "shape")), None
    elif kind == "Concat" and "axis" not in node.attributes:
        added["axis"] = 1
    elif kind == "Cast" and isinstance(to := nodes.attribute(node, "to"), str):
        if to not in ir.DataType.__members__:
            raise obstacle(node, "casts to an unknown type")
        added["to"] = int(ir.DataType[to])
    elif kind == "PRelu" or ("broadcast" in node.attributes and "axis" in node.attributes):
        rank, own = facts.rank(nodes.operand(node)), facts.rank(nodes.operand(node, 1))
        if not rank or own is None:
            raise obstacle(node, "broadcasts over an unknown rank")
        if (missing := rank - nodes.attribute(node, "axis", 1) % rank - own) > 0:
            inputs[1] = make("Unsqueeze", node.inputs[1], axes=list(range(own, own + missing)))
        added["axis"] = None
    step = copy_of(node, inputs, **dict.fromkeys(gone), **added)
    if kind == "BatchNormalization":
        step.outputs = 1 if nodes.attribute(node, "is_test") else 5
    unchanged = step.attributes.keys() == node.attributes.keys() and not inputs and not added
    return None if unchanged and step.outputs == len(node.outputs) else outputs_of(step)
