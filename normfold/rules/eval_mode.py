"""Switch BatchNormalization and Dropout from training to eval mode."""

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes, tensors
from normfold.graph.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, Patch, copy_of, make
from normfold.remarks import Reason, Refusal
from normfold.rules import catalog

_CALIBRATE = "to freeze it, measure statistics with --calibrate DATA"


def freeze(batch_norm: ir.Node, facts: Facts, statistics: list[Operand] | None = None) -> Patch:
    """The node in eval mode, with its stored statistics or with these."""
    if statistics is None:
        require_running_statistics(batch_norm, facts)
    step = copy_of(batch_norm, dict(zip((3, 4), statistics or ())), training_mode=None)
    step.outputs = 1
    return Patch(catalog.BATCH_NORM, {batch_norm.outputs[0]: Made(step)})


def is_instance_norm(batch_norm: ir.Node, facts: Facts) -> bool:
    """Whether it works on a view [1, N·C, …], in which each channel is one instance's."""
    x, reader = nodes.operand(batch_norm), nodes.sole_reader(batch_norm.outputs[0])
    shape = facts.shape(x) or ()
    viewed = nodes.op(x.producer()) == "Reshape" and nodes.op(reader) == "Reshape"
    return viewed and len(shape) > 2 and shape[0] == 1


def untiled(batch_norm: ir.Node, facts: Facts) -> Patch | None:
    """Parameters repeated for each instance of [1, N·C, …] are one BatchNorm of [N, C, …]."""
    if not is_instance_norm(batch_norm, facts):
        return None
    view, back = nodes.operand(batch_norm), nodes.sole_reader(batch_norm.outputs[0])
    flatten = view.producer()
    assert back is not None and flatten is not None
    x = nodes.operand(flatten)
    shape = facts.shape(x) or ()
    is_undone = shape == facts.shape(back.outputs[0]) and shape[2:] == (facts.shape(view) or ())[2:]
    if not is_undone or not isinstance(shape[1], int) or not shape[1]:
        return None
    vectors = [_period(nodes.operand(batch_norm, index), shape[1], facts) for index in range(1, 5)]
    if any(vector is None for vector in vectors):
        return None
    result = make("BatchNormalization", x, *vectors, epsilon=nodes.epsilon(batch_norm))
    return Patch(catalog.FOLD, {back.outputs[0]: result})


def _period(vector: ir.Value, length: int, facts: Facts) -> Operand | None:
    if (array := facts.small(vector, 1 << 24)) is not None:
        repeats = array.ndim == 1 and array.size and not array.size % length
        is_periodic = repeats and (array.reshape(-1, length) == array[:length]).all()
        return Constant(ir.Tensor(array[:length].copy())) if is_periodic else None
    if (tile := vector.producer()) is None or nodes.op(tile) != "Tile":
        return None
    return tile.inputs[0] if facts.shape(nodes.operand(tile)) == (length,) else None


def has_own_statistics(batch_norm: ir.Node, facts: Facts) -> bool:
    """False where eval-mode statistics come from elsewhere in the graph, as a style's do."""
    sources = (_source(nodes.operand(batch_norm, index)) for index in (3, 4))
    stored = all(value.is_graph_input() or facts.is_constant(value) for value in sources)
    return stored or nodes.is_training(batch_norm)


def require_per_channel(batch_norm: ir.Node) -> None:
    if not nodes.attribute(batch_norm, "spatial", 1):
        raise Refusal(Reason.NOT_PER_CHANNEL, "its statistics are not one number per channel")


def stored_statistics(batch_norm: ir.Node, facts: Facts) -> list[tensors.Array] | None:
    """Mean and variance as the file has them, unless they are only placeholders."""
    arrays = []
    for value in (nodes.operand(batch_norm, 3), nodes.operand(batch_norm, 4)):
        default = None if value.const_value is None else tensors.read(value.const_value)
        if (array := default if value.is_graph_input() else facts.small(value, 1 << 24)) is None:
            return None
        arrays.append(array.astype(np.float64))
    return None if _are_placeholders(*arrays) else arrays


def _are_placeholders(mean: tensors.Array, variance: tensors.Array) -> bool:
    return not mean.any() and bool((variance == 1).all() or not variance.any())


def require_running_statistics(batch_norm: ir.Node, facts: Facts) -> None:
    sources = [_source(nodes.operand(batch_norm, index)) for index in (3, 4)]
    if all(value.is_graph_input() and value.const_value is None for value in sources):
        return  # The caller supplies them.
    if stored_statistics(batch_norm, facts) is None:
        tiled = [facts.small(value) for value in sources]
        if any(array is None for array in tiled) or _are_placeholders(*tiled):  # type: ignore[arg-type]
            raise _untracked(batch_norm, facts)


def _untracked(batch_norm: ir.Node, facts: Facts) -> Refusal:
    return Refusal(
        Reason.BATCH_STATISTICS,
        "it has no running statistics, so it uses those of its input in eval mode too",
        "" if is_instance_norm(batch_norm, facts) else _CALIBRATE,
    )


def explained(batch_norm: ir.Node, refusal: Refusal, facts: Facts) -> Refusal:
    """A mean that is computed from the node's own input is that of the batch."""
    layer = {nodes.operand(batch_norm, 3)}
    for _ in range(6 if refusal.reason is Reason.WEIGHT_IS_COMPUTED else 0):
        layer = {v for item in layer if (source := item.producer()) for v in nodes.operands(source)}
        if batch_norm.inputs[0] in layer:
            return _untracked(batch_norm, facts)
    return refusal


def _source(value: ir.Value) -> ir.Value:
    """What a parameter is a copy of, repeated once for each instance or cast."""
    while (node := value.producer()) is not None and nodes.op(node) in _COPIES:
        value = nodes.operand(node)
    return value


_COPIES = nodes.LAYOUT_OPS | nodes.CASTS | {"Tile", "Expand"}


def running_updates(batch_norm: ir.Node, facts: Facts) -> list[ir.Value]:
    """The running statistics and what is made of them alone. Refuses if the model needs them."""
    derived = list(batch_norm.outputs[1:])
    for value in derived:
        for reader in nodes.readers(value):
            others = (item for item in nodes.data_operands(reader) if item not in derived)
            if any(facts.is_activation(item) and not item.is_initializer() for item in others):
                raise _in_use()
            derived += [output for output in reader.outputs if output not in derived]
    outputs = [value for value in derived if value.is_graph_output()]
    main = facts.model.graph
    if any(value.graph is not main for value in outputs) or set(main.outputs) <= set(outputs):
        raise _in_use()
    return derived


def _in_use() -> Refusal:
    return Refusal(
        Reason.STATISTICS_IN_USE,
        "the model computes with the statistics that it gives out",
        "call module.eval() before exporting",
    )


def is_active(dropout: ir.Node, facts: Facts) -> bool:
    mode = nodes.optional_operand(dropout, 2)
    if mode is not None and (mode.is_graph_input() or facts.scalar(mode) is None):
        raise Refusal(
            Reason.MODE_IS_INPUT,
            f"the caller chooses its mode at run time, through '{mode.name}'",
            "feed False, or export with a fixed mode",
        )
    return bool(facts.scalar(mode))


def remove_dropout(dropout: ir.Node, facts: Facts) -> Patch:
    """In eval mode, Dropout passes its input on and keeps every element."""
    x = nodes.operand(dropout)
    results: dict[ir.Value, Operand] = {dropout.outputs[0]: x}
    for mask in filter(nodes.is_used, dropout.outputs[1:]):
        if facts.opset < 12:  # onnxruntime gives all false there, and other runtimes all true.
            raise Refusal(Reason.OPSET_TOO_LOW, "its mask is read, and has no defined eval value")
        kept = ir.Tensor(np.ones(1, bool))
        results[mask] = make("ConstantOfShape", make("Shape", x), value=kept)
    return Patch(catalog.DROPOUT, results)
