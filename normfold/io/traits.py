"""Read off a model what decides where it runs."""

import onnx

from normfold.io import protos
from normfold.ops import table
from normfold.targets.target import LAYER_NORM, Traits


def traits_of(model: onnx.ModelProto) -> Traits:
    functions = {(function.domain, function.name) for function in model.functions}
    standard, foreign, layer_norms = set(), set(), []
    modes: set[str] = set()
    with_axes = set()
    for node in protos.all_nodes(model):
        if table.is_standard(node) or node.domain == "ai.onnx.ml":
            standard.add(node.op_type)
        elif (node.domain, node.op_type) not in functions:
            foreign.add(node.op_type)
        if node.op_type == LAYER_NORM:
            layer_norms.append(node)
        elif node.op_type == "GridSample":
            modes.update(a.s.decode(errors="replace") for a in node.attribute if a.name == "mode")
        elif (node.op_type == "Pad" and any(node.input[3:])) or (
            node.op_type == "Resize" and any(a.name == "axes" for a in node.attribute)
        ):
            with_axes.add(node.op_type)
    return Traits(
        protos.standard_opset(model),
        model.ir_version,
        frozenset(standard),
        frozenset(foreign),
        has_layer_norm_without_bias=any(not any(node.input[2:]) for node in layer_norms),
        has_layer_norm_statistics=any(any(node.output[1:]) for node in layer_norms),
        has_functions=bool(functions),
        grid_sample_modes=frozenset(modes),
        ops_with_axes=frozenset(with_axes),
    )
