"""The pass that removes clamps at the ends of float16's range, where scaling can take their place.

T5 exported in float16 has one behind each block. It keeps NaN away, and cuts the stream off.
"""

from collections.abc import Iterator

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch
from normfold.io.tensors import LARGEST_HALF
from normfold.passes.half import fills
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import Regions
from normfold.passes.jobs import Context, Job, Proposal

_NEAR_THE_END = 64000  # Some stay 1,000 below it.
_SIGNS = {"Clip": (-1, 1), "Min": (1,), "Max": (-1,)}  # Of each op's bounds.


def remove_clamps(context: Context) -> Iterator[Job]:
    patches = _removals(context.facts) if context.recipe.precision else []
    if patches and _scaling_will_do(context):
        context.findings.note(
            f"The clamps that cut '{patches[0].anchor.name}' and the like off at float16's limit "
            "were removed, as it now fits. The result computes what the model would without them."
        )
        yield Job(lambda: Proposal(patches, is_on_purpose=True))


def _removals(facts: Facts) -> list[Patch]:
    guards = (node for node in nodes.walk(facts.model.graph) if _is_guard(node, facts))
    return [Patch({node.outputs[0]: nodes.operand(node)}) for node in guards]


def _scaling_will_do(context: Context) -> bool:
    """Found out on a copy of the model that has none."""
    trial = EditableModel(context.model.snapshot())
    patches = _removals(trial.facts)
    for patch in patches:
        trial.editor.apply(patch)
    flow, ranges = Flow(trial.facts), Ranges(trial, context.runtime)
    regions = Regions(flow, ranges, fills.reach(fills.found(flow, ranges)))
    return all(_fits_for_sure(trial.facts.current(patch.anchor), regions) for patch in patches)


def _fits_for_sure(value: ir.Value, regions: Regions) -> bool:
    """Whether it is in a scaled stream that only norms and layers read, and no Div writes."""
    region = regions.of.get(value)
    if region is None or not region.exponent or not region.normalized:
        return False
    return (
        regions.pinned.isdisjoint(region.members)
        and all(regions.ranges[member].is_finite for member in region.members)
        and all(nodes.op(member.producer()) != "Div" for member in region.members)
    )


def _is_guard(node: ir.Node, facts: Facts) -> bool:
    if (signs := _SIGNS.get(nodes.op(node))) is None or len(node.inputs) > len(signs) + 1:
        return False
    x, bounds = nodes.operand(node), [(v, s) for v, s in zip(node.inputs[1:], signs) if v]
    if not bounds or facts.dtype(x) != ir.DataType.FLOAT16 or not facts.is_activation(x):
        return False
    # A lower bound alone is how masks are kept finite.
    is_of_a_stream = any(sign > 0 for _, sign in bounds) or any(
        nodes.op(reader) == "Min" and _is_guard(reader, facts)
        for reader in nodes.readers(node.outputs[0])
    )
    return is_of_a_stream and all(_is_an_end(*bound, facts) for bound in bounds)


def _is_an_end(value: ir.Value, sign: int, facts: Facts) -> bool:
    """Whether a scalar is near the largest float16 of that sign, however it is chosen."""
    if (number := facts.scalar(value)) is not None:
        return facts.rank(value) == 0 and _NEAR_THE_END <= sign * number <= LARGEST_HALF
    if (node := value.producer()) is None:
        return False
    if nodes.op(node) == "Where":
        return all(_is_an_end(choice, sign, facts) for choice in nodes.operands(node)[1:])
    if nodes.op(node) in nodes.CASTS | {"Neg", "Identity"}:
        return _is_an_end(nodes.operand(node), -sign if node.op_type == "Neg" else sign, facts)
    return False
