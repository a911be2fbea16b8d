import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import normfold
from normfold.graph import functions
from normfold.io import validate
from tests.cases import judge
from tests.helpers import DEMO, op_types, parse


def archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("model/data.pkl", b"")
    return content.getvalue()


def from_the_future():
    model = onnx.load(DEMO)
    model.opset_import[0].version = 99
    return model.SerializeToString()


BAD_FILES = {
    "is empty": b"",
    "truncated": DEMO.read_bytes()[:50_000],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "zip archive, such as a PyTorch checkpoint": archive(),
    "pickle, such as a PyTorch checkpoint": pickle.dumps({"weight": 1}, 2),
    "safetensors": (16).to_bytes(8, "little") + b'{"weight": null}',
    ".ort format": b"\x14\0\0\0ORTM" + bytes(64),
    "not an ONNX model": b"<!DOCTYPE html><html>Not Found</html>",
    "opset 99": from_the_future(),
}


def refused(cli, path, cause):
    before = set(path.parent.iterdir())
    status, output = cli("optimize", path)
    assert status == 2 and cause in output and output.count("\n") == 1, output
    assert set(path.parent.iterdir()) == before


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_gets_one_message_and_no_output(cause, tmp_path, cli):
    (tmp_path / "model.onnx").write_bytes(BAD_FILES[cause])
    refused(cli, tmp_path / "model.onnx", cause)


def test_missing_file(tmp_path, cli):
    refused(cli, tmp_path / "model.onnx", "does not exist")


def test_short_or_missing_data_file_is_named(external, cli):
    data = external.with_name("weights.bin")
    os.truncate(data, 1000)
    refused(cli, external, "weights.bin is too short")
    data.unlink()
    refused(cli, external, "weights.bin is missing")


@pytest.mark.parametrize("typed", ["absolute", "bare", "dotted"])
@pytest.mark.parametrize("way_out", ["parent", "absolute", "link", "linked folder"])
def test_data_outside_the_models_folder_is_never_read(way_out, typed, external, cli, monkeypatch):
    outside = external.with_name("weights.bin").rename(external.parent.parent / "private.bin")
    external.with_name("link").symlink_to(outside)
    external.with_name("up").symlink_to(outside.parent)
    locations = {
        "parent": "../private.bin",
        "absolute": str(outside),
        "link": "link",
        "linked folder": "up/private.bin",
    }
    model = onnx.load(external, load_external_data=False)
    for entry in (
        e for t in model.graph.initializer for e in t.external_data if e.key == "location"
    ):
        entry.value = locations[way_out]
    external.write_bytes(model.SerializeToString())
    monkeypatch.chdir(external.parent)
    path = {"absolute": external, "bare": "model.onnx", "dotted": "../in/./model.onnx"}[typed]
    status, output = cli("optimize", path, "--no-check")
    assert status == 2 and "outside its folder" in output


def test_linked_cache(external, wide, tmp_path, cli):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(external.parent.iterdir())):
        file.rename(blobs / f"{number:040}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number:040}")
    assert cli("optimize", snapshot / "model.onnx", tmp_path / "out.onnx")[0] == 0
    assert judge.parity_errors(wide, onnx.load(tmp_path / "out.onnx")) == []
    assert cli("check", snapshot / "model.onnx", tmp_path / "out.onnx")[0] == 0


def test_awkward_names_and_a_read_only_folder(external, tmp_path, cli):
    folder = external.parent.rename(tmp_path / "мои модели [v2]")
    source = (folder / "model.onnx").rename(folder / "模型 1.ONNX")
    folder.chmod(0o555)
    assert cli("optimize", source, "-o", tmp_path / "résultat 1.ONNX")[0] == 0
    assert "BatchNormalization" not in op_types(onnx.load(tmp_path / "résultat 1.ONNX", "protobuf"))
    assert len(list(folder.iterdir())) == 2


def test_unsorted_unnamed_nodes_and_stale_shapes():
    model = onnx.shape_inference.infer_shapes(onnx.load(DEMO))
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node][::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    for node in model.graph.node:
        node.name = ""
    for info in model.graph.value_info[:8]:
        for dim in info.type.tensor_type.shape.dim[1:2]:
            dim.dim_value = 5
    assert judge.validity_errors(model)
    result = normfold.optimize(model)
    assert {site.outcome for site in result.report.sites} == {"folded", "fused"}
    assert normfold.check(DEMO, result.model)


def test_proto_without_its_external_data_is_refused(external):
    with pytest.raises(normfold.InputError, match="pass the model's path"):
        normfold.optimize(onnx.load(external, load_external_data=False))


def calls(depth, per_level):
    def function(level):
        step = f"local.F{level + 1}" if level + 1 < depth else "Relu"
        body = " ".join(f"v{i + 1} = {step}(v{i})" for i in range(per_level))
        header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
        return f"{header} F{level} (v0) => (v{per_level}) {{ {body} }}"

    return "g (float[1] x) => (float[1] y) { y = local.F0(x) }" + "".join(
        map(function, range(depth))
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (calls(functions.MAX_DEPTH + 1, 1), "limits are"),
        (calls(40, 2), "limits are"),
        (calls(2, 1).replace("Relu", "local.F0"), "calls itself"),
        ("g (float[1] x) => (float[1] y) { y = Relu(z) z = Relu(y) }", "cycle"),
        ("g (float[1] x) => (float[1] y) { y = Relu(z) }", "nothing produces 'z'"),
        ("g (float[1] x) => (float[1] y) { y = Conv(x) }", "does not fit"),
    ],
    ids=["deep", "exponential", "recursive", "cycle", "dangling", "arity"],
)
def test_structure_past_a_limit_or_damaged_is_refused(text, cause):
    with pytest.raises(normfold.InputError, match=cause):
        normfold.optimize(parse(text))


def test_subgraphs_nested_past_the_limit_are_refused():
    graph = helper.make_graph([], "leaf", [], [helper.make_tensor_value_info("x", 1, [1])])
    for level in range(validate.MAX_SUBGRAPH_DEPTH + 1):
        other = helper.make_graph([], "leaf", [], [helper.make_tensor_value_info("x", 1, [1])])
        node = helper.make_node("If", ["x"], [f"y{level}"], then_branch=graph, else_branch=other)
        graph = helper.make_graph(
            [node], "g", [], [helper.make_tensor_value_info(f"y{level}", 1, [1])]
        )
    graph.input.append(helper.make_tensor_value_info("x", 1, [1]))
    with pytest.raises(normfold.InputError, match="nests subgraphs"):
        normfold.optimize(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))


def test_depth_of_the_graph_needs_no_recursion():
    copies = " ".join(f"p{i + 1} = Identity(p{i}) x{i + 1} = Relu(x{i})" for i in range(3000))
    text = f"""g (float[1, 2] x0) => (float[1, 2] y)
        <float[2] p0 = {{1, 2}}, float[2, 2] w = {{1, 2, 3, 4}}>
        {{ {copies} z = Gemm(x3000, w) y = BatchNormalization(z, p3000, p0, p0, p0) }}"""
    model = normfold.optimize(parse(text), inputs={"x0": np.float32([[1, 3]])}).model
    assert set(op_types(model)) == {"Relu", "Gemm"}


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_text_formats_are_read_but_not_written(suffix, wide, tmp_path, cli):
    source = tmp_path / f"model{suffix}"
    onnx.save(wide.model, source)
    source.write_text(source.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert cli("optimize", source)[0] == 0
    assert judge.parity_errors(wide, onnx.load(tmp_path / "model.opt.onnx")) == []
    status, message = cli("optimize", source, source)
    assert status == 2 and "binary" in message
    source.write_text("graph {{")
    status, message = cli("optimize", source)
    assert status == 2 and "format" in message
