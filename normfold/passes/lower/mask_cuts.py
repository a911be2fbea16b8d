"""The pass that fills a mask once, where each layer slices it and then fills its own part."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, make
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower.sharing import Shared


def fill_before_cuts(context: Context) -> Iterator[Job]:
    if not context.target.own_ops:
        return
    shared = Shared()
    for where in context.walk("Lowering", lambda node: nodes.op(node) == "Where"):
        yield (job := Job(partial(alone, _filled_first(where, shared, context.facts))))
        shared.note(job)
    yield from shared.merges(context)


def _filled_first(where: ir.Node, shared: Shared, facts: Facts) -> Patch | None:
    """Where(Slice(x), a, b) == Slice(Where(x, a, b)), for numbers a and b."""
    condition, *choices = nodes.operands(where)
    cut, y = condition.producer(), where.outputs[0]
    if cut is None or nodes.op(cut) != "Slice" or not facts.is_activation(y):
        return None
    if any(facts.scalar(value) is None for value in choices):
        return None
    if not facts.rank(y) or facts.rank(y) != facts.rank(condition):
        return None
    filled = make("Where", nodes.operand(cut), *choices)
    sliced = make("Slice", filled, *cut.inputs[1:], **cut.attributes)
    return shared.offer(Patch({y: sliced}), [filled])
