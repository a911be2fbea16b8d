"""The pass that keeps onnxruntime from crashing as it loads a float16 model.

It tries to fuse a Transpose of the first axis into the MatMul behind, and crashes if the MatMul's
operands differ in rank. An axis of length 1 in front hides the Transpose, and moves no data.
"""

from collections.abc import Iterator

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, copy_of, ints, make
from normfold.passes.jobs import Context, Job, rule


def hide_transposed_batches(context: Context) -> Iterator[Job]:
    if context.recipe.converts:
        yield from rule(_hidden)(context)


def _hidden(node: ir.Node, facts: Facts) -> Patch | None:
    """A @ B == Squeeze(Unsqueeze(A) @ B), where A has more axes than B."""
    if nodes.op(node) != "MatMul" or not facts.is_activation(node.outputs[0]):
        return None
    ranks = [facts.rank(value) or 0 for value in nodes.operands(node)]
    index = ranks.index(max(ranks))
    source = nodes.origin(nodes.operand(node, index), {"Identity"}).producer()
    if source is None or nodes.op(source) != "Transpose" or not 0 < min(ranks) < max(ranks) > 2:
        return None
    if nodes.permutation(source, max(ranks))[0] != 1:
        return None

    def first_axis(op_type: str, x: Operand) -> Made:
        return make(op_type, x, ints([0])) if facts.opset >= 13 else make(op_type, x, axes=[0])

    product = copy_of(node, {index: first_axis("Unsqueeze", nodes.operand(node, index))})
    product.twin = None  # Its result has another shape.
    return Patch({node.outputs[0]: first_axis("Squeeze", Made(product))})
