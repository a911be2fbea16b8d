"""The nodes that `--keep-float32` names."""

import difflib

import onnx
import onnx_ir as ir

from normfold.errors import InputError
from normfold.passes.jobs import Context


def nodes_of(context: Context) -> set[ir.Node]:
    """By an op's type, a node's name, or an output's, which is how reports name a node."""
    every, found = context.nodes(), set[ir.Node]()
    for wish in context.recipe.keep_float32:
        named = {node for node in every if wish in _names(node)}
        if not named and not onnx.defs.has(wish):
            choices = {name for node in every for name in _names(node) if name}
            close = "".join(
                f" Did you mean '{name}'?" for name in difflib.get_close_matches(wish, choices, 1)
            )
            raise InputError(
                f"--keep-float32: no op or node is called '{wish}' once the norms are folded "
                f"and fused; name one of the result without --precision.{close}"
            )
        if not named:
            context.findings.note(f"--keep-float32 {wish} did nothing, as there is no such op.")
        found |= named
    return found


def _names(node: ir.Node) -> tuple[str | None, ...]:
    return node.op_type, node.name, *(value.name for value in node.outputs)
