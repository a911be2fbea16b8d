"""Read off a model what decides where it runs."""

from collections.abc import Hashable

import onnx

from normfold.io import protos
from normfold.ops import table
from normfold.targets.rules import UNKNOWN, Call
from normfold.targets.target import Traits


def traits_of(model: onnx.ModelProto) -> Traits:
    functions = {(function.domain, function.name) for function in model.functions}
    opset, calls, foreign = protos.standard_opset(model), dict[Hashable, Call](), set()
    for node in protos.all_nodes(model):
        is_standard = table.is_standard(node) or node.domain == "ai.onnx.ml"
        if not is_standard and (node.domain, node.op_type) not in functions:
            foreign.add(node.op_type)
        inputs = tuple(UNKNOWN if name else None for name in node.input)
        outputs = tuple(UNKNOWN if name else None for name in node.output)
        attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
        domain = "" if table.is_standard(node) else node.domain
        alike = domain, node.op_type, inputs, outputs, *attributes.items()
        calls[alike] = Call(node.op_type, opset, inputs, outputs, attributes, domain)
    numbers = {tensor.data_type for tensor in protos.all_tensors(model)}
    types = frozenset(name.lower() for name, n in onnx.TensorProto.DataType.items() if n in numbers)
    return Traits(
        opset, model.ir_version, [*calls.values()], frozenset(foreign), bool(functions), types
    )


def _value(attribute: onnx.AttributeProto) -> Hashable:
    """None for what no rule is about, such as a tensor or a graph."""
    match attribute.type:
        case onnx.AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case onnx.AttributeProto.INT:
            return attribute.i
        case onnx.AttributeProto.INTS:
            return tuple(attribute.ints)
    return None
