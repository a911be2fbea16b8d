"""The pass that keeps onnxruntime's optimizer from fusing the Adds that are faster alone."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Patch, make
from normfold.passes.jobs import Context, Job, alone

_FUSING = ("LayerNormalization", "Gelu", "FastGelu")  # It would have these do the Add before them.
_BROADCASTING_SUM_OPSET = 8  # Before, its inputs must have one shape.


def hide_adds(context: Context) -> Iterator[Job]:
    """A Sum is as fast as an Add on the CPU, and no fusion looks for one."""
    target = context.target
    if target.own_ops and not target.device and context.facts.opset >= _BROADCASTING_SUM_OPSET:
        for add in context.walk("Lowering", lambda node: nodes.op(node) == "Add"):
            yield Job(partial(alone, _as_a_sum(add)))


def _as_a_sum(add: ir.Node) -> Patch | None:
    reader = nodes.sole_reader(add.outputs[0])
    if reader is None or reader.op_type not in _FUSING:
        return None
    # Behind any other layer, a quantized one too, the optimizer has a better use for a bias.
    makers = {nodes.op(value.producer()) for value in nodes.operands(add)}
    if reader.op_type != "LayerNormalization" and "MatMul" not in makers:
        return None
    return Patch({add.outputs[0]: make("Sum", *add.inputs)})
