"""Tell a quantized model's real values from its integer codes, and expose more real ones."""

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait

_CODES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def with_real_values(stored: StoredModel) -> StoredModel:
    """Between two ops on codes, a DequantizeLinear and a QuantizeLinear, which change nothing."""
    scaled = (n for n in stored.proto.graph.node if table.of(n).output_scale is not None)
    on_codes = [node for node in scaled if not protos.is_quantizer(node)]
    if not on_codes:
        return stored
    dequantized = {n.input[0] for n in stored.proto.graph.node if n.op_type == "DequantizeLinear"}
    # Each tensor of codes that these read is followed by its scale and its zero point.
    read = {
        name: node.input[at + 1 : at + 3]
        for node in on_codes
        for at, name in enumerate(node.input)
        if (node.op_type, at) != ("QLinearWhere", 0)
    }
    model = protos.copied(stored.proto)
    del model.graph.node[:]
    for node in map(protos.copied, stored.proto.graph.node):
        codes = node.output[0]
        is_looked_up = node.op_type == "Gather" and codes in read and all(read[codes])
        steps = list(read[codes]) if is_looked_up else _steps(node)
        if not steps or (codes in dequantized and codes not in read):
            model.graph.node.append(node)
            continue
        node.output[0], real = f"{codes}/codes", f"{codes}/real"
        model.graph.node.append(node)
        model.graph.node.append(
            onnx.helper.make_node("DequantizeLinear", [node.output[0], *steps], [real])
        )
        model.graph.node.append(onnx.helper.make_node("QuantizeLinear", [real, *steps], [codes]))
    return StoredModel(model, stored.weights)


def _steps(node: onnx.NodeProto) -> list[str]:
    """The scale and the zero point of its output, if that is codes of one scale."""
    at = table.of(node).output_scale
    if at is None or any(a.name == "block_size" and a.i for a in node.attribute):
        return []
    steps = [name for name in node.input[at : at + 2] if name]
    return steps if len(steps) == 2 else []


def raw_tensors(flow: Dataflow) -> set[str]:
    """Codes, sums of their products, and scales: no tensor of a float model is like these."""
    codes, scales = set[str](), set[str]()
    for node, reads in zip(flow.nodes, flow.reads):
        data = flow.varying.intersection(reads)
        if node.op_type == "DynamicQuantizeLinear":
            codes.add(node.output[0])
            scales.update(node.output[1:])
        elif _gives_codes(node, flow):
            codes.update(node.output)
        elif data and data <= scales:
            scales.update(node.output)
        elif data and data <= codes | scales and not _scales_back(node):
            codes.update(node.output)
    return codes | scales


def picks_codes(node: onnx.NodeProto, flow: Dataflow) -> bool:
    """Whether it looks rows up in a quantized table."""
    stored = flow.initializers.get(node.input[0]) if node.op_type == "Gather" else None
    return stored is not None and len(stored.dims) > 1 and stored.data_type in _CODES


def _gives_codes(node: onnx.NodeProto, flow: Dataflow) -> bool:
    is_summed = Trait.INTEGER_SUMS in table.of(node)
    is_rounded = bool(_steps(node)) or node.op_type == "QuantizeLinear"
    return is_summed or is_rounded or picks_codes(node, flow)


def _scales_back(node: onnx.NodeProto) -> bool:
    return node.op_type in ("DequantizeLinear", "Mul") or node.domain not in protos.STANDARD_DOMAINS
