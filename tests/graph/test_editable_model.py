"""Everything that normfold has no business with survives."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import normfold
from tests.cases import judge
from tests.cases.builder import rms_scale
from tests.helpers import case_of, op_types, parse

MODEL = """
g (float[batch, 2] x, int64[length] unused) => (float[batch, 2] second, float[batch, 2] first)
<float[2, 2] w = {1, 2, 3, 4}, float[2] p = {1, 2}, float[1] spare = {7}> {
    [dense] z = Gemm(x, w)
    first = BatchNormalization(z, p, p, p, p)
    [wrapper] kept = local.Squash(first)
    [idle] idle = Neg(x)
    second = Mul(kept, kept)
}
<domain: "local", opset_import: ["": 17]> Squash (a) => (b) { b = Tanh(a) }
"""


def annotate(proto, label):
    proto.doc_string = f"about {label}"
    proto.metadata_props.add(key="of", value=label)


@pytest.mark.parametrize("opset", ["auto", 21])
def test_interface_metadata_and_bystanders_survive(opset, tmp_path):
    model = parse(MODEL, ir_version=10)
    graph = model.graph
    graph.value_info.append(helper.make_tensor_value_info("kept", 1, ["batch", 2]))
    graph.initializer.append(numpy_helper.from_array(np.ones(2000, np.float32), "large"))
    graph.quantization_annotation.add(tensor_name="kept").quant_parameter_tensor_names.add(
        key="S", value="p"
    )
    model.producer_name, model.model_version, model.domain = "exporter", 3, "org.example"
    for proto in (
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.node,
        *graph.initializer[2:],
        graph,
        *model.functions,
    ):
        annotate(proto, proto.name)
    annotate(model, "the model")
    onnx.save(model, tmp_path / "in.onnx")
    normfold.optimize(tmp_path / "in.onnx", opset=opset).save(tmp_path / "out.onnx")
    result = onnx.load(tmp_path / "out.onnx")

    assert op_types(result) == ["Gemm", "Squash", "Neg", "Mul"] and not judge.validity_errors(
        result
    )
    for field in ("doc_string", "metadata_props", "producer_name", "model_version", "domain"):
        assert getattr(result, field) == getattr(model, field)
    for field in (
        "input",
        "output",
        "value_info",
        "doc_string",
        "metadata_props",
        "quantization_annotation",
    ):
        assert getattr(result.graph, field) == getattr(graph, field)
    assert all(tensor in result.graph.initializer for tensor in graph.initializer[2:])
    for new, old in zip(
        (*result.graph.node, *result.functions),
        (graph.node[0], *graph.node[2:], *model.functions),
        strict=True,
    ):
        assert (new.name, new.doc_string, new.metadata_props) == (
            old.name,
            old.doc_string,
            old.metadata_props,
        )


def test_tensor_keeps_its_name_exactly_when_it_keeps_its_value():
    outputs = {
        name for node in normfold.optimize(parse(MODEL)).model.graph.node for name in node.output
    }
    assert "first" in outputs and "z" not in outputs


def test_model_with_nothing_to_do_comes_back_as_it_was():
    model = parse(MODEL.replace("BatchNormalization(z, p, p, p, p)", "Relu(z)"))
    assert normfold.optimize(model).model == model


def test_map_outputs_and_sparse_initializers_survive():
    model = parse(MODEL.replace("Neg(x)", "Add(x, sparse)"))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    graph = model.graph
    graph.node.append(
        helper.make_node(
            "ZipMap", ["first"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[4, 9]
        )
    )
    scores = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, [])
    )
    graph.output.append(helper.make_value_info("scores", helper.make_sequence_type_proto(scores)))
    parts = (
        numpy_helper.from_array(np.float32([3]), "sparse"),
        numpy_helper.from_array(np.int64([1])),
    )
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    result = normfold.optimize(model)
    assert result.report and "BatchNormalization" not in op_types(result.model)
    for field in ("input", "output", "sparse_initializer"):
        assert getattr(result.model.graph, field) == getattr(graph, field)


def test_sizes_from_before_the_inputs_became_dynamic_are_dropped():
    model = case_of(lambda g: rms_scale(g, g.Tanh(g.input("N", "T"), out="inner"))).model
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("inner", 1, [2, 5]))
    result = normfold.optimize(model)
    assert result.report and result.report.rewrites
