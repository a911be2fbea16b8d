"""--provider-option, plugin providers, and a provider with another behind it."""

import json
import sys
import textwrap
from importlib import util

import pytest

import normfold
from normfold.options import Settings
from normfold.runners.runtime import Runtime
from tests.helpers import DEMO, graph, noise

needs_openvino = pytest.mark.skipif(not util.find_spec("openvino"), reason="needs OpenVINO")
needs_qnn = pytest.mark.skipif(
    not util.find_spec("onnxruntime_qnn"), reason="needs onnxruntime-qnn"
)
HEXAGON = {"backend_type": "htp", "soc_model": 57, "htp_arch": 75}


def net(epsilon=1e-5):
    body = f"h = Conv(x, W) n = BatchNormalization<epsilon={epsilon}>(h, v, v, v, v) y = Relu(n)"
    ports = "(float[1,4,6,6] x) => (float[1,4,6,6] y)"
    return graph(f"{ports} {{ {body} }}", W=noise(4, 4, 1, 1), v=noise(4) ** 2 + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider_option": "use_tf32=0"}, "cpu has no option 'use_tf32'"),
        ({"provider_option": "cuda:use_tf32=0"}, "names cuda"),
        ({"provider_option": "use_tf32"}, "KEY=VALUE"),
        ({"provider_option": ["a=1", "a=2"]}, "both 1 and 2"),
        pytest.param(
            {"provider": "openvino", "provider_option": "NUM_STREAM=1"},
            "no option 'NUM_STREAM'",
            marks=needs_openvino,
        ),
        pytest.param(
            {"provider": "openvino", "provider_option": "NUM_STREAMS=many"},
            "with its options",
            marks=needs_openvino,
        ),
        pytest.param(
            {"provider": "qnn", "provider_option": HEXAGON | {"soc_modle": 57}},
            "no option 'soc_modle'",
            marks=needs_qnn,
        ),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(normfold.InputError, match=message):
        normfold.check(DEMO, DEMO, **options)


@needs_openvino
def test_every_command_reports_the_options(tmp_path):
    options = {"provider": ["openvino"], "provider_option": {"NUM_STREAMS": 1}}
    reports = (
        normfold.check(net(), net(), **options | {"provider": ["cpu", "openvino"]}),
        normfold.optimize(net(), **options).report,
        normfold.record(net(), tmp_path / "outputs", **options),
        normfold.bench(net(), seconds=0.01, **options),
    )
    assert [report.versions["openvino options"] for report in reports] == ["NUM_STREAMS=1"] * 4


def test_an_option_replaces_ours_and_a_graph_is_captured_only_as_shipped():
    given = {"use_tf32": True, "enable_cuda_graph": 1}
    runtime = Runtime(Settings.of({"provider": "cuda", "provider_option": given}))
    plain, shipped = (runtime._provider_options("cuda", is_shipped=s) for s in (False, True))
    assert plain["settings"]["use_tf32"] == "1" and "enable_cuda_graph" not in plain["settings"]
    assert shipped["settings"] == plain["settings"] | {"enable_cuda_graph": "1"}


@needs_qnn
def test_a_plugin_in_float16_has_its_layers_checked_on_the_cpu():
    options = {"provider": "qnn", "provider_option": HEXAGON}
    result = normfold.optimize(net(), **options)
    assert result.report and "on qnn (backend_type=htp" in result.report.explanation
    assert {c.provider for c in result.report.comparisons if c.scope == "rewrite"} == {"cpu"}
    assert normfold.check(net(), result.model, reference_provider="cpu", **options)
    assert normfold.check(net(1e-3), result.model, **options).verdict == "differ"


# Plays a build with TensorRT, which takes the ops in TAKEN, and runs everything on the CPU.
STAND_IN = """
    import json, os, types, onnx, onnxruntime as ort

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            super().__init__(model, options, ["CPUExecutionProvider"])
            self.wanted, self.graph = providers, onnx.load_from_string(model).graph
            open(os.environ["SEEN"], "w").write(json.dumps(providers))

        def get_providers(self):
            return [name for name, _ in self.wanted]

        def get_provider_graph_assignment_info(self):
            names, taken = self.get_providers(), os.environ["TAKEN"].split()
            part = types.SimpleNamespace
            return [
                part(ep_name=names[n.op_type not in taken], get_nodes=[n].copy)
                for n in self.graph.node
            ]

    ort.InferenceSession, ort.get_available_providers = Session, ort.get_all_providers
"""


@pytest.mark.parametrize(
    ("taken", "verdict", "words"),
    [
        ("Conv Relu", "agree", "tensorrt (2 of 3 nodes, 1 on cuda)"),
        ("Relu", "inconclusive", "the work ran on cuda"),
    ],
)
def test_tensorrt_has_cuda_behind_it(taken, verdict, words, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(STAND_IN))
    for name, value in {"PYTHONPATH": tmp_path, "SEEN": tmp_path / "seen", "TAKEN": taken}.items():
        monkeypatch.setenv(name, str(value))
    options = {"provider": "tensorrt", "provider_option": "cuda:prefer_nhwc=1"}
    report = normfold.check(net(), net(), python=sys.executable, **options)
    assert report.verdict == verdict and words in report.explanation
    (first, _), (second, settings) = json.loads((tmp_path / "seen").read_text())
    assert (first, second) == ("TensorrtExecutionProvider", "CUDAExecutionProvider")
    assert settings["prefer_nhwc"] == "1"


@pytest.mark.cuda
def test_a_captured_graph_sees_each_input(gpu):
    options = {"provider": "cuda", "provider_option": {"enable_cuda_graph": 1}}
    assert normfold.optimize(net(), **options).report
    assert normfold.bench(net(), seconds=0.1, **options).timings
