"""The pass that takes a Gemm out from between its Reshapes, so that the next op adds its bias."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, make
from normfold.passes.jobs import Context, Job, alone

_PLAIN = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}


def unflatten_products(context: Context) -> Iterator[Job]:
    """On CUDA a Gemm first copies its bias all over the output, which is slower than an Add."""
    if context.target.own_ops:
        for gemm in context.walk("Lowering", lambda node: nodes.op(node) == "Gemm"):
            yield Job(partial(alone, _unflattened(gemm, context.facts)))


def _unflattened(gemm: ir.Node, facts: Facts) -> Patch | None:
    rows, weight, *bias = nodes.operands(gemm)
    before, after = rows.producer(), nodes.sole_reader(gemm.outputs[0])
    if before is None or after is None or {nodes.op(before), nodes.op(after)} != {"Reshape"}:
        return None
    if any(nodes.attribute(gemm, name, usual) != usual for name, usual in _PLAIN.items()):
        return None
    x, y = nodes.operand(before), after.outputs[0]
    given, made, matrix = facts.shape(x), facts.shape(y), facts.shape(weight)
    if not (given and made and matrix and bias) or None in given or facts.rank(bias[0]) != 1:
        return None
    if given[:-1] != made[:-1] or (given[-1], made[-1]) != tuple(matrix):
        return None
    return Patch({y: make("Add", make("MatMul", x, weight), bias[0])})
