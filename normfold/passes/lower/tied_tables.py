"""The pass that stores a table once, where a last layer has the same numbers transposed."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, copy_of, make, outputs_of
from normfold.io import tensors
from normfold.passes.jobs import Context, Job, alone


def share_tables(context: Context) -> Iterator[Job]:
    """onnxruntime evaluates the Transpose as it loads, so the result is as fast."""
    if not context.target.own_ops:
        return
    facts = context.facts
    lookups = (nodes.operand(node) for node in context.nodes() if nodes.op(node) == "Gather")
    tables = [value for value in dict.fromkeys(lookups) if _is_stored_matrix(value, facts)]
    for product in context.walk("Lowering", lambda node: nodes.op(node) == "MatMul"):
        yield Job(partial(alone, _from_a_table(product, tables, facts)))


def _is_stored_matrix(value: ir.Value, facts: Facts) -> bool:
    return value.is_initializer() and facts.is_constant(value) and facts.rank(value) == 2


def _from_a_table(product: ir.Node, tables: list[ir.Value], facts: Facts) -> Patch | None:
    weight = nodes.operand(product, 1)
    if not _is_stored_matrix(weight, facts):
        return None
    for table in tables:
        is_in_reach = table.graph in (product.graph, facts.model.graph) and table is not weight
        if is_in_reach and _is_transposed(facts.tensor(table), facts.tensor(weight)):
            return Patch(outputs_of(copy_of(product, {1: make("Transpose", table, perm=[1, 0])})))
    return None


def _is_transposed(table: tensors.Tensor, weight: tensors.Tensor) -> bool:
    if table.dtype != weight.dtype or tensors.dims(table) != tensors.dims(weight)[::-1]:
        return False
    whole = tensors.read(weight)
    return all(np.array_equal(rows, whole[:, span].T) for span, rows in tensors.pieces(table))
