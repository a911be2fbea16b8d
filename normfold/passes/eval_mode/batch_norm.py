"""Switch BatchNormalization from the statistics of the batch to its running ones."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine.batch_norm import is_batch_norm, untracked
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, copy_of
from normfold.io import tensors
from normfold.passes.jobs import Context, Job, Proposal
from normfold.remarks import Reason, Refusal

_COPIES = nodes.LAYOUT_OPS | nodes.CASTS | {"Tile", "Expand"}  # These only repeat a parameter.


def freeze_batch_norms(context: Context) -> Iterator[Job]:
    facts = context.facts

    def plan(node: ir.Node, kind: str) -> Proposal:
        patch, updates = freeze(node, facts), running_updates(node, facts)
        return Proposal([patch], "converted", node.op_type, mode_change=kind, obsolete=updates)

    for node in context.walk("Switching to eval mode", partial(is_batch_norm, facts=facts)):
        if nodes.is_training(node):
            site = context.findings.batch_norm(node)
            yield Job(partial(plan, node, site.kind), [site])


def freeze(batch_norm: ir.Node, facts: Facts, statistics: list[Operand] | None = None) -> Patch:
    """The node in eval mode, with its stored statistics or with these."""
    if statistics is None:
        require_running_statistics(batch_norm, facts)
    step = copy_of(batch_norm, dict(zip((3, 4), statistics or ())), training_mode=None)
    step.outputs = 1
    return Patch({batch_norm.outputs[0]: Made(step)})


def has_own_statistics(batch_norm: ir.Node, facts: Facts) -> bool:
    """False where eval-mode statistics come from elsewhere in the graph, as a style's do."""
    sources = (nodes.origin(nodes.operand(batch_norm, index), _COPIES) for index in (3, 4))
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
    sources = [nodes.origin(nodes.operand(batch_norm, index), _COPIES) for index in (3, 4)]
    if all(value.is_graph_input() and value.const_value is None for value in sources):
        return  # The caller supplies them.
    if stored_statistics(batch_norm, facts) is None:
        tiled = [facts.small(value) for value in sources]
        if any(array is None for array in tiled) or _are_placeholders(*tiled):  # type: ignore[arg-type]
            raise untracked(batch_norm, facts)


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
