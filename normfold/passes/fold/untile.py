"""An InstanceNorm with tracked statistics, exported as a BatchNorm of a view, is a plain one."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis.affine.batch_norm import is_batch_norm, is_instance_norm
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Operand, Patch, make
from normfold.passes.fold.jobs import Folding
from normfold.passes.jobs import Context, Job, Proposal


def untile_batch_norms(context: Context) -> Iterator[Job]:
    for node in context.walk("Folding", partial(is_batch_norm, facts=context.facts)):
        if not nodes.is_training(node) and (patch := untiled(node, context.facts)):
            sites = context.shared(Folding).sites
            job = Job(partial(Proposal, [patch], "respelled", node.op_type), sites[node])
            yield job
            sites.update(dict.fromkeys(job.added, job.sites))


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
    return Patch({back.outputs[0]: result})


def _period(vector: ir.Value, length: int, facts: Facts) -> Operand | None:
    if (array := facts.small(vector, 1 << 24)) is not None:
        repeats = array.ndim == 1 and array.size and not array.size % length
        is_periodic = repeats and (array.reshape(-1, length) == array[:length]).all()
        return Constant(ir.Tensor(array[:length].copy())) if is_periodic else None
    if (tile := vector.producer()) is None or nodes.op(tile) != "Tile":
        return None
    return tile.inputs[0] if facts.shape(nodes.operand(tile)) == (length,) else None
