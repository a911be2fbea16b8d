"""`pytest -m cuda` runs the tests that need a GPU. The others here check what happens without."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import normfold
from normfold import providers
from normfold.errors import Crash, RunError
from normfold.io.load import load
from normfold.ops.record import CHANNELS_LAST_DOMAIN
from normfold.options import Settings
from normfold.runners.child import onnxruntime_engine as engine
from normfold.runners.runtime import Runtime
from tests.cases import REGISTRY
from tests.cases.builder import F16, F32, standardize
from tests.helpers import DEMO, ROOT, case_of, graph, noise, reasons, why_no_cuda
from tools.cuda import limits

SMALL_MODELS = [DEMO, *sorted((ROOT / "models" / "corpus" / "prebuilt").glob("*.onnx"))]
LOSES_ITS_KERNEL = "trap_gn_inner_affine"  # An InstanceNormalization, at opset 23.
# The CUDA provider refuses training_mode=1, and the second case overflows on made-up inputs.
NOT_ON_CUDA = ("trap_train_bn", "trap_fp16_fold_overflow", LOSES_ITS_KERNEL)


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
def test_no_verdict_where_the_opset_has_no_kernel_for_the_work(gpu):
    model = REGISTRY[LOSES_ITS_KERNEL]().model
    report = normfold.optimize(model, provider="cuda").report
    assert report.verdict == "inconclusive"
    assert "no kernel here for InstanceNormalization" in report.explanation
    model.opset_import[0].version = 21
    assert assert_agrees_on_cuda(model).report.rewrites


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


def convs(channels_last, dtype, bias=0.1):
    """Two Convs and a Tanh, on an image with the channels last. One weight is a large one."""
    weights = {"V": noise(4, 3, 3, 3) / 5, "W": noise(96, 4, 3, 3) / 6, "b": np.full(96, bias)}
    sizes = "<kernel_shape=[3,3], pads=[1,1,1,1]>"
    if channels_last:
        weights |= {name: weights[name].transpose(0, 2, 3, 1) for name in "VW"}
        conv = f"com.microsoft.NhwcConv{sizes}"
        body = f"h = {conv}(x, V) t = Tanh(h) y = {conv}(t, W, b)"
    else:
        body = f"""f = Transpose<perm=[0,3,1,2]>(x) g = Conv{sizes}(f, V) u = Tanh(g)
            z = Conv{sizes}(u, W, b) y = Transpose<perm=[0,2,3,1]>(z)"""
    kind = "float16" if dtype == F16 else "float"
    weights = {name: weight.astype(dtype) for name, weight in weights.items()}
    model = graph(f"({kind}[n,6,5,3] x) => ({kind}[n,6,5,96] y) {{ {body} }}", **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("is_reference_last", [False, True])
def test_nhwc_conv_raises_no_false_alarm(is_reference_last, dtype, gpu):
    reference = convs(is_reference_last, dtype)
    report = normfold.check(reference, convs(True, dtype), provider="cuda")
    assert report, report.explanation
    faulty = convs(True, dtype, bias=0.2)
    assert normfold.check(reference, faulty, provider="cuda").verdict == "differ"


def blocks(dtype, epsilon=1e-5, gain=1.0):
    """Three residual blocks of one kind. The arguments other than the type change the second."""
    body, weights = f"h0 = Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)", {}
    for i, (own_epsilon, own_gain) in enumerate([(1e-5, 1), (epsilon, gain), (1e-5, 1)]):
        body += f""" n{i} = LayerNormalization<epsilon={own_epsilon:.1e}>(h{i}, g{i})
            p{i} = MatMul(n{i}, W{i}) t{i} = Tanh(p{i}) h{i + 1} = Add(h{i}, t{i})"""
        weights[f"g{i}"] = (1 + noise(64, seed=i) / 9).astype(dtype)
        weights[f"W{i}"] = (own_gain * noise(64, 64, seed=i) / 8).astype(dtype)
    return graph(
        f"(float[n,7,64] x) => (float[n,7,64] y) {{ {body} y = Cast<to=1>(h3) }}", **weights
    )


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("fault", "said"), [({}, "no more"), ({"gain": 1.05}, "'p1'"), ({"epsilon": 0.1}, "'n1'")]
)
def test_lossy_verdict_is_the_same_with_shared_sessions(
    fault, said, provider, request, monkeypatch
):
    if provider == "cuda":
        request.getfixturevalue("gpu")
    pair = blocks(F32), blocks(F16, **fault)
    shared = normfold.check(*pair, lossy=True, provider=provider)
    assert shared.verdict == ("differ" if fault else "agree") and said in shared.explanation
    monkeypatch.setattr("normfold.runners.runtime.template_of", lambda piece: None)
    alone = normfold.check(*pair, lossy=True, provider=provider)
    assert (alone.explanation, alone.losses) == (shared.explanation, shared.losses)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w, b)", (32, 32, 3, 3)),
        ("Conv<group=32>(x, w, b)", (32, 1, 3, 3)),
        ("ConvTranspose(x, w, b)", (32, 32, 2, 2)),
        ("BatchNormalization(x, w, b, b, w)", (32,)),
        ("InstanceNormalization(x, w, b)", (32,)),
    ],
)
def test_kept_session_remembers_no_weights(body, shape, gpu):
    text = f"(float[n,32,5,5] x) => (float[] y) {{ y = {body} }}"
    with Runtime(Settings.of({"provider": "cuda"})) as runtime:
        for seed, batch in enumerate([2, 2, 3]):
            weights = {"w": 0.1 + abs(noise(*shape, seed=seed)), "b": noise(32, seed=seed)}
            piece, feeds = load(graph(text, **weights)), {"x": noise(batch, 32, 5, 5, seed=seed)}
            with runtime.session(piece, "cuda") as alone:
                expected = alone.run(feeds)["y"]
            assert np.array_equal(runtime.run(piece, "cuda", [feeds])[0]["y"], expected)


@pytest.fixture(scope="module")
def runtime():
    with Runtime(Settings.of({})) as started:
        yield started


# Each op that has an expansion, as `tools.cuda.limits` builds it, at shapes that its kernel takes.
EXPANDED = {
    "GroupNorm": [(2, 1, 6, 5), (320, 32, 6, 5), (64, 32, 37, 41), (4096, 8, 6, 5)],
    "GroupNorm without SiLU": [(64, 32, 6, 5), (32768, 1024, 1, 1), (37632, 784, 1, 1)],
    "SkipGroupNorm": [(64, 32, 6, 5), (320, 32, 6, 5)],
    "SkipGroupNorm, skip NxC": [(64, 32, 6, 5)],
    "SkipGroupNorm, skip Nx1x1xC": [(64, 32, 6, 5)],
    "SkipLayerNormalization": [(2, 5, 7), (2, 5, 768), (5, 64)],
    "SkipLayerNormalization, skip 5x64": [(2, 5, 64)],
    "SkipSimplifiedLayerNormalization": [(2, 5, 7), (2, 5, 4096), (5, 64)],
    "NhwcConv": [(3, 8, 7, 1), (16, 32, 3, 4), (16, 16, 3, 16)],
    "NhwcConv, strides": [(16, 32, 3, 1)],
    "NhwcConv, dilations": [(16, 32, 3, 1)],
    "BiasAdd": [(320,), (1280,)],
    "BiasSplitGelu": [(2560,)],
}
STANDARD = {
    "LayerNormalization": lambda g: g.LayerNormalization(
        g.input(2, 5, 8), g.weight(5, 8), g.weight(5, 8), axis=1, epsilon=0.1
    ),
    "RMSNormalization": lambda g: g.RMSNormalization(g.input(2, 5, 8), g.weight(8), epsilon=0.1),
    "Gelu": lambda g: g.Gelu(g.input(2, 50)),
    "Gelu by tanh": lambda g: g.Gelu(g.input(2, 50), approximate="tanh"),
}
POOLS = {
    "MaxPool": {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "strides": [2, 1]},
    "AveragePool": {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1},
    "GlobalAveragePool": {},
}


def pool_with_channels_last(op_type, g):
    return getattr(g, op_type)(g.input(2, 9, 7, 6), domain=CHANNELS_LAST_DOMAIN, **POOLS[op_type])


FORMS = (
    STANDARD
    | {name: partial(pool_with_channels_last, name) for name in POOLS}
    | {
        f"{name} {shape}": limits.form_of(name, shape)
        for name in EXPANDED
        for shape in EXPANDED[name]
    }
)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", FORMS)
def test_expansion_agrees_with_the_cuda_kernel(name, dtype, gpu, runtime):
    assert limits.outcome(runtime, FORMS[name], dtype) == limits.AGREES


@pytest.mark.parametrize("name", FORMS)
def test_expansion_agrees_with_the_cpu(name, runtime):
    assert limits.outcome(runtime, FORMS[name], "float32", "cpu") == limits.AGREES


@pytest.mark.parametrize("command", ["optimize", "check", "bench"])
def test_absent_cuda_is_exit_3_with_advice(command, tmp_path, cli):
    if why_no_cuda() is None:
        pytest.skip("CUDA is present")
    second = tmp_path / "out.onnx" if command == "optimize" else DEMO
    status, output = cli(command, DEMO, second, "--provider", "cuda")
    assert status == 3 and "onnxruntime-gpu" in output and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("said", "is_spoiled"),
    [
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", True),
        ("CUDA error cudaErrorMisalignedAddress:misaligned address", True),
        ("CUDA failure 1: invalid argument ; GPU=0", False),
    ],
)
def test_worker_starts_anew_once_cuda_is_spoiled(said, is_spoiled, runtime, monkeypatch):
    worker = runtime.worker("cpu")
    assert worker.call("has", "numpy")
    with monkeypatch.context() as patched:
        reply = worker._next_reply
        patched.setattr(worker, "_next_reply", lambda deadline: reply(deadline) and (False, said))
        with pytest.raises(RunError, match=said[:20]) as caught:
            worker.call("has", "numpy")
    assert isinstance(caught.value, Crash) == is_spoiled != worker.is_running
    assert worker.call("has", "numpy")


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
    assert engine.Session(b"", "cuda", settings=settings).placement() == ([], ["MaxPool"], [])
    exact = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    exact |= {"use_ep_level_unified_stream": "1"}
    assert calls == ["libraries", ([("CUDAExecutionProvider", exact)], {"enable_fallback": 0})]
    monkeypatch.setattr(engine.ort, "InferenceSession", stand_in("CPUExecutionProvider", calls))
    with pytest.raises(RuntimeError, match="not cuda"):
        engine.Session(b"", "cuda")
