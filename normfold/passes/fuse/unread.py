"""Drop a norm's reciprocal deviation that nothing reads, as in ONNX's own expansion of the op."""

from collections.abc import Iterator
from functools import partial

from normfold.graph import nodes
from normfold.passes.jobs import Context, Job, Proposal


def drop_unread_statistics(context: Context) -> Iterator[Job]:
    """It would keep the primitives alive behind the fused op."""
    if "fuse" in context.recipe.skip:
        return
    for node in context.walk("Recognising norms", lambda node: nodes.op(node) == "Reciprocal"):
        is_of_a_root = nodes.op(nodes.operand(node).producer()) == "Sqrt"
        if is_of_a_root and not nodes.is_used(node.outputs[0]):
            yield Job(partial(Proposal, [], obsolete=node.outputs))
