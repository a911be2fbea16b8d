"""What the passes that choose a form for a LayerNorm or an RMSNorm of the last axis share."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, ints, make
from normfold.passes.jobs import Context
from normfold.passes.lower import sums
from normfold.passes.lower.pricing import Pricing
from normfold.passes.lower.sums import Sum
from normfold.targets.rules import TensorType

SKIP_FORMS = {
    "LayerNormalization": "SkipLayerNormalization",
    "RMSNormalization": "SkipSimplifiedLayerNormalization",
    "SimplifiedLayerNormalization": "SkipSimplifiedLayerNormalization",
}
SITES = "residual norm, narrow norm"
_ZEROS_OPSET = 14  # From here a Reshape can take a size of 0 as it is.


def is_of_rows(norm: ir.Node, facts: Facts) -> bool:
    """Whether it is of a fixed last axis, has stored vectors and gives no statistics."""
    x, *affine = nodes.operands(norm)
    shape = facts.shape(x) or ()
    is_of_last_axis = len(shape) > 1 and nodes.attribute(norm, "axis", -1) in (-1, len(shape) - 1)
    return (
        is_of_last_axis
        and isinstance(shape[-1], int)
        and shape[-1] > 1
        and all(facts.shape(v) == shape[-1:] and facts.dtype(v) == facts.dtype(x) for v in affine)
        and all(map(facts.is_constant, affine))
        and not any(map(nodes.is_used, norm.outputs[1:]))
    )


def skipped(x: ir.Value, facts: Facts) -> Sum:
    """The parts of x, as far as a Skip norm can add them."""
    found = sums.parts(x, -1, facts)
    is_broadcast = found.other is not None and not facts.have_one_shape(found.other, x)
    return Sum(x, None, None) if is_broadcast else found


def is_read_again(x: ir.Value, facts: Facts) -> bool:
    """Whether a Skip norm that does the Adds must give their sum."""
    return skipped(x, facts).x is not x and nodes.sole_reader(x) is None


def adds(found: Sum, like: ir.Value, pricing: Pricing) -> float:
    """What the Adds of a sum take as nodes of their own."""
    bias = 0 if found.bias is None else pricing.one_pass(like)
    return bias + (0 if found.other is None else pricing.one_pass(like, "Add"))


def time_alone(op_type: str, x: ir.Value, context: Context) -> float:
    """Of such a norm of x, and of the Adds before it."""
    pricing = context.shared(Pricing)
    before = adds(skipped(x, context.facts), x, pricing)
    return before + pricing.time(SITES, op_type, x, *pricing.rows(x))


def time_as_a_skip_norm(op_type: str, x: ir.Value, context: Context) -> float:
    pricing, kind = context.shared(Pricing), SKIP_FORMS[op_type]
    if not pricing.allows(kind, TensorType(pricing.dtype(x))):
        return math.inf
    form = f"{kind} with sum" if is_read_again(x, context.facts) else kind
    return pricing.time(SITES, form, x, *pricing.rows(x))


def least_time(op_type: str, x: ir.Value, context: Context) -> float:
    return min(time_alone(op_type, x, context), time_as_a_skip_norm(op_type, x, context))


def shaped_like(flat: Iterable[Operand], value: ir.Value, facts: Facts) -> list[Operand]:
    """By constant sizes, if at most one is open."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in facts.shape(value) or ()]
    if sizes.count(-1) < 2:
        return [make("Reshape", own, ints(sizes)) for own in flat]
    given, zeros = make("Shape", value), {"allowzero": 1} if facts.opset >= _ZEROS_OPSET else {}
    return [make("Reshape", own, given, **zeros) for own in flat]
