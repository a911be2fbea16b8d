"""What keeps a model from being captured as a CUDA graph, and the rules that remove it."""

from typing import NamedTuple

import numpy as np
import onnxruntime as ort
import pytest

import normfold
from normfold.analysis.placement import Placement
from normfold.graph.editable_model import EditableModel
from normfold.io.load import load
from normfold.targets.cuda import CUDA
from tests.helpers import graph, noise, op_types, run

TARGET = "onnxruntime-cuda"
ROWS, IMAGE, HALVES = "float[n,t]", "float[n,2,5,5]", "float16[n,t]"
SHAPES = {ROWS: (3, 7), HALVES: (3, 7), IMAGE: (3, 2, 5, 5), "int32[n,t]": (3, 7)}
NUMBERS = {
    "zero": 0,
    "one": 1,
    "last": [-1],
    "margins": [0, 1, 0, 2],
    "low": np.float16(-0.5),
    "high": np.float16(0.5),
    "W": noise(2, 2, 3, 3),
    "ones": np.ones(2),
    "cell": noise(1, 12, 4),
}
LENGTH = "h = Neg(x) s = Shape(h) t = Gather(s, one)"
POOL = "y = MaxPool<kernel_shape=[2,2]>(x)"


class Case(NamedTuple):
    """`obstacle` is part of what is said of the model as it is; `writes` is an op that mends it."""

    x: str
    body: str
    obstacle: str
    writes: str = ""
    opset: int = 17
    y: str = ""

    def model(self):
        y = self.y or self.x.partition("[")[0] + ("[a,b,c,d]" if self.x == IMAGE else "[a,b]")
        used = {name: v for name, v in NUMBERS.items() if name in self.body}
        return graph(f"({self.x} x) => ({y} y) {{ {self.body} }}", self.opset, **used)

    def feed(self, seed):
        dtype = {HALVES: np.float16, "int32[n,t]": np.int32}.get(self.x, np.float32)
        return (4 * noise(*SHAPES[self.x], seed=seed)).astype(dtype)


MENDED = {
    "a size times data": Case(
        ROWS,
        f"{LENGTH} i = Cast<to=7>(h) m = Mul(i, t) y = Cast<to=1>(m)",
        "reads 't', which is computed on the CPU",
        "Range",
    ),
    "a float from a size": Case(
        ROWS, f"{LENGTH} f = Cast<to=1>(t) r = Sqrt(f) y = Div(h, r)", "reads 'r'", "Range"
    ),
    "a size as an index": Case(
        ROWS,
        f"{LENGTH} i = Sub(t, one) y = Gather<axis=1>(h, i)",
        "reads 'i'",
        "Range",
        y="float[a]",
    ),
    "a list of sizes": Case(
        ROWS,
        "h = Neg(x) s = Shape(h) f = Cast<to=1>(s) u = Unsqueeze(h, last) y = Mul(u, f)",
        "reads 'f'",
        "Concat",
        y="float[a,b,c]",
    ),
    "a size and an input": Case(
        ROWS,
        "s = Shape(x) t = Gather(s, one) f = Cast<to=1>(t) y = Mul(x, f)",
        "reads only sizes and inputs",
        "Range",
    ),
    "an old Clip": Case(HALVES, "y = Clip(x, low, high)", "for float16 at opset 11", "Min", 11),
    "a GridSample in float16": Case(
        IMAGE,
        "h = Cast<to=10>(x) g = Transpose<perm=[0,2,3,1]>(h) "
        "w = GridSample(h, g) y = Cast<to=1>(w)",
        "for float16",
        "GridSample",
    ),
    "a Pad of integers": Case("int32[n,t]", "y = Pad(x, margins)", "for int32", "Cast"),
    "an ArgMax of integers": Case(
        "int32[n,t]", "y = ArgMax<axis=1>(x)", "for int32", "Cast", y="int64[a,b]"
    ),
    "a Mean": Case(ROWS, "h = Sin(x) y = Mean(x, h, h)", "has no CUDA kernel", "Sum"),
    "uneven pads": Case(
        IMAGE, "y = ConvTranspose<pads=[0,2,1,1], strides=[2,2]>(x, W)", "both ends", "Slice"
    ),
    **{
        mode: Case(
            IMAGE, f'y = ConvTranspose<auto_pad="{mode}", strides=[2,2]>(x, W)', "ends", "Slice"
        )
        for mode in ("SAME_UPPER", "SAME_LOWER")
    },
    "a new MaxPool": Case(IMAGE, POOL, "has no CUDA kernel at opset 23", "MaxPool", 23),
    "a new InstanceNorm": Case(
        IMAGE, "y = InstanceNormalization(x, ones, ones)", "opset 22", "InstanceNormalization", 22
    ),
}
FINE = {
    "a size as a shape": Case(ROWS, f"{LENGTH} c = Concat<axis=0>(s) y = Expand(h, c)", ""),
    "positions": Case(
        ROWS, f"{LENGTH} p = Range(zero, t, one) f = Cast<to=1>(p) y = Add(h, f)", ""
    ),
    "a newer Clip": Case(HALVES, "y = Clip(x, low, high)", "", opset=12),
    "even pads": Case(IMAGE, "y = ConvTranspose<pads=[1,2,1,2]>(x, W)", ""),
    "an older MaxPool": Case(IMAGE, POOL, "", opset=21),
    "sizes without a kernel": Case(
        ROWS, "s = Shape(x) p = ReduceProd(s) y = Reshape(x, p)", "", y="float[a]"
    ),
}
STUCK = {
    "a length from data": Case(
        ROWS,
        "a = Abs(x) m = ReduceMax<keepdims=0>(a) i = Cast<to=7>(m) y = Range(zero, i, one)",
        "the Range that gives 'y' needs 'i' on the CPU",
        y="int64[a]",
    ),
    "NonZero": Case(ROWS, "y = NonZero(x)", "depends on the data", y="int64[a,b]"),
    "no kernel": Case(ROWS, "y = Atan(x)", "has no CUDA kernel at opset 17"),
    "no type holds int64": Case(
        ROWS, "i = Cast<to=7>(x) y = Pad(i, margins)", "for int64", y="int64[a,b]"
    ),
    "noise": Case(ROWS, "r = RandomNormalLike(x) y = Add(x, r)", "same numbers"),
    "a shape as an output": Case(ROWS, "y = Shape(x)", "output on the CPU", y="int64[2]"),
    "a GRU": Case(
        "float[n,1,4]", "y = GRU<hidden_size=4>(x, cell, cell)", "no such cell", y="float[a,b,c,d]"
    ),
    "a MaxPool beside a new attribute": Case(
        IMAGE,
        'i = Cast<to=6, round_mode="down">(x) h = Cast<to=1>(i) y = MaxPool<kernel_shape=[2,2]>(h)',
        "the MaxPool",
        opset=24,
    ),
    "a branch": Case(
        ROWS,
        """m = ReduceSum<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <
        then_branch = a () => (float[n,t] p) { p = Neg(x) },
        else_branch = b () => (float[n,t] q) { q = Abs(x) }>""",
        "is control flow",
    ),
}


def obstacles(model, version="1.32"):
    placement = Placement(EditableModel(load(model)).facts, CUDA.at(version).device)
    return [obstacle.because for obstacle in placement.obstacles()]


def note(result):
    (found,) = (text for text in result.report.notes if "CUDA graph" in text)
    return found


def rules(result):
    return {rewrite.rule for rewrite in result.report.rewrites}


@pytest.mark.parametrize("name", MENDED)
def test_the_obstacle_is_removed(name):
    case = MENDED[name]
    assert case.obstacle in obstacles(case.model())[0]
    result = normfold.optimize(case.model(), target=TARGET)
    assert result.report, result.report.explanation
    assert "device" in rules(result) and case.writes in op_types(result.model)
    assert obstacles(result.model) == [] and note(result).startswith("Nothing")
    before, after = (run(model, x=case.feed(0)) for model in (case.model(), result.model))
    np.testing.assert_allclose(after[0], before[0], 2e-3, 1e-4, strict=True)
    assert "device" not in rules(normfold.optimize(result.model, target=TARGET, check=False))


@pytest.mark.parametrize("name", FINE)
def test_a_near_miss_is_left_alone(name):
    result = normfold.optimize(FINE[name].model(), target=TARGET)
    assert "device" not in rules(result) and note(result).startswith("Nothing")


@pytest.mark.parametrize("name", STUCK)
def test_the_summary_names_what_remains(name):
    result = normfold.optimize(STUCK[name].model(), target=TARGET, check=False)
    assert "device" not in rules(result)
    assert "cannot be captured" in note(result) and STUCK[name].obstacle in note(result)


@pytest.mark.parametrize("options", [{"opset": "keep"}, {"skip": "device"}])
def test_the_opset_stays_on_request(options):
    result = normfold.optimize(MENDED["a new MaxPool"].model(), target=TARGET, **options)
    assert result.model.opset_import[0].version == 23 and "cannot" in note(result)


def test_a_fixed_size_of_an_open_shape_is_still_computed():
    body = f"{LENGTH} f = Cast<to=1>(t) y = Mul(h, f)"
    assert obstacles(Case("float[n,7]", body, "").model())
    assert not obstacles(Case("float[3,7]", body, "").model())


def test_an_older_release_lacks_more():
    model = Case(ROWS, "y = Sin(x)", "", opset=22).model()
    assert not obstacles(model) and obstacles(model, "1.26")


@pytest.mark.parametrize("target", ["onnxruntime", [TARGET, "generic"]])
def test_other_targets_hear_nothing_of_it(target):
    result = normfold.optimize(MENDED["a size times data"].model(), target=target)
    assert "device" not in rules(result)
    assert not any("CUDA graph" in text for text in result.report.notes)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*MENDED, *FINE])
def test_a_replay_sees_new_inputs(name, gpu):
    case = (MENDED | FINE)[name]
    model = normfold.optimize(case.model(), target=TARGET, check=False).model
    ort.preload_dlls()
    provider = "CUDAExecutionProvider", {"enable_cuda_graph": "1", "use_tf32": "0"}
    session = ort.InferenceSession(model.SerializeToString(), None, [provider], enable_fallback=0)
    x, binding = ort.OrtValue.ortvalue_from_numpy(case.feed(0), "cuda", 0), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda", 0)
    for seed in range(4):
        x.update_inplace(case.feed(seed))
        session.run_with_iobinding(binding)
    wanted = run(case.model(), x=case.feed(3))[0]
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], wanted, 2e-3, 1e-4)
