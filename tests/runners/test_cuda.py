"""`pytest -m cuda` runs the tests that need a GPU. The others here check what happens without."""

from functools import cache
from types import SimpleNamespace

import pytest

import normfold
from normfold import providers
from normfold.options import Settings
from normfold.runners.child import onnxruntime_engine as engine
from normfold.runners.runtime import Runtime
from tests.cases import REGISTRY
from tests.cases.builder import F16, F32, standardize
from tests.helpers import DEMO, ROOT, case_of, reasons

SMALL_MODELS = [DEMO, *sorted((ROOT / "models" / "corpus" / "prebuilt").glob("*.onnx"))]
# The CUDA provider refuses training_mode=1, and the last case overflows on made-up inputs.
NOT_ON_CUDA = ("trap_train_bn", "trap_fp16_fold_overflow")


@cache
def why_no_cuda():
    with Runtime(Settings.of({"provider": "cuda"})) as runtime:
        return runtime.missing_provider()


@pytest.fixture
def gpu():
    if reason := why_no_cuda():
        pytest.skip(reason)


def assert_agrees_on_cuda(model, **options):
    result = normfold.optimize(model, provider="cuda", **options)
    assert result.report, result.report.explanation
    assert {item.provider for item in result.report.comparisons} == {"cuda"}
    assert not {"check-failed", "check-impossible"} & set(reasons(result))
    return result


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in REGISTRY if not name.startswith(NOT_ON_CUDA)])
def test_case_on_cuda(name, gpu):
    assert_agrees_on_cuda(REGISTRY[name]().model)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("axes", [(3,), (1,), (2, 3)])
def test_norm_on_cuda(axes, dtype, gpu):
    case = case_of(
        lambda g: g.affine(standardize(g, g.input("N", 8, 6, 8), axes, eps=1e-3), 8), dtype=dtype
    )
    assert assert_agrees_on_cuda(case.model).report.rewrites


@pytest.mark.cuda
@pytest.mark.parametrize("path", SMALL_MODELS, ids=lambda path: path.stem)
def test_small_model_on_cuda(path, gpu):
    result = assert_agrees_on_cuda(path)
    assert normfold.check(path, result.model, provider=["cpu", "cuda"])
    assert len(normfold.bench(path, result.model, provider="cuda", seconds=0.2).timings) == 2


@pytest.mark.cuda
def test_node_pushed_to_the_cpu_is_reported(gpu):
    case = case_of(lambda g: g.MaxPool(g.Relu(g.input("N", 3, 8, 8)), kernel_shape=[2, 2]))
    assert any(
        "1 MaxPool" in note for note in assert_agrees_on_cuda(case.model, opset=22).report.notes
    )


@pytest.mark.parametrize("command", ["optimize", "check", "bench"])
def test_absent_cuda_is_exit_3_with_advice(command, tmp_path, cli):
    if why_no_cuda() is None:
        pytest.skip("CUDA is present")
    second = tmp_path / "out.onnx" if command == "optimize" else DEMO
    status, output = cli(command, DEMO, second, "--provider", "cuda")
    assert status == 3 and "onnxruntime-gpu" in output and not any(tmp_path.iterdir())


def test_overwritten_packages_are_named():
    assert "overwritten" in engine.absence("CUDA", ["onnxruntime", "onnxruntime-gpu"])


def stand_in(provider, calls):
    """What onnxruntime's session looks like from outside."""

    def session(model, options, providers, **flags):
        calls.append((providers, flags))
        part = SimpleNamespace(
            ep_name="CPUExecutionProvider", get_nodes=lambda: [SimpleNamespace(op_type="MaxPool")]
        )
        return SimpleNamespace(
            disable_fallback=lambda: None,
            get_providers=lambda: [provider],
            get_provider_graph_assignment_info=lambda: [part],
        )

    return session


def test_cuda_session_is_exact_and_never_falls_back(monkeypatch):
    calls = []
    monkeypatch.setattr(engine, "_load_nvidia_libraries", lambda: calls.append("libraries"))
    monkeypatch.setattr(engine.ort, "InferenceSession", stand_in("CUDAExecutionProvider", calls))
    settings = providers.of("cuda").exact_options
    assert engine.Session(b"", "cuda", settings=settings).placement() == ([], ["MaxPool"])
    exact = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert calls == ["libraries", ([("CUDAExecutionProvider", exact)], {"enable_fallback": 0})]
    monkeypatch.setattr(engine.ort, "InferenceSession", stand_in("CPUExecutionProvider", calls))
    with pytest.raises(RuntimeError, match="not cuda"):
        engine.Session(b"", "cuda")
