"""A 1×1 layer whose border holds its bias merges with the branches beside it."""

import io

import numpy as np
import onnx
import pytest

import normfold
from tests.helpers import graph, noise, op_types, reasons, run

C, END = 8, 2**63 - 1
BIAS = noise(C, seed=1)
SIDES = [(2, 0, 1), (2, -1, END), (3, 0, 1), (3, -1, END)]
FRONT = {2: [2, 1, 0, 3], 3: [3, 1, 2, 0]}  # Each undoes itself.


def block(border, shape="n,8,h,w", **constants):
    """`border` makes `filled` of `p`."""
    text = f"""(float[{shape}] x) => (float[n,8,h,w] y) {{
        a = Conv<pads=[1,1,1,1]>(x, W) p = Conv(x, P, B) {border}
        b = Conv(filled, V) y = Add(a, b) }}"""
    weights = {"W": noise(C, C, 3, 3), "P": noise(C, C, 1, 1), "V": noise(C, C, 3, 3, seed=2)}
    constants = {"B": BIAS, "fill": BIAS.reshape(1, C, 1, 1), "zero": 0, "one": 1} | constants
    constants = {"pads": [0, 0, 1, 1] * 2, "last": [-1]} | constants
    return graph(text, **weights, **constants)


def assigned(sides=SIDES, **constants):
    """Slice assignments, with positions that are counted at run time."""
    lines = ["z0 = Pad(p, pads)"]
    for i, (axis, start, stop) in enumerate(sides):
        constants = {f"axis{i}": axis, f"start{i}": [start], f"stop{i}": [stop]} | constants
        lines.append(f"""
            size{i} = Shape(z{i}) length{i} = Gather(size{i}, axis{i})
            all{i} = Range(zero, length{i}, one) some{i} = Slice(all{i}, start{i}, stop{i})
            at{i} = Unsqueeze(some{i}, last) front{i} = Transpose<perm={FRONT[axis]}>(z{i})
            side{i} = Slice(front{i}, start{i}, stop{i}) like{i} = Shape(side{i})
            new{i} = Expand(fill, like{i}) set{i} = ScatterND(front{i}, at{i}, new{i})
            z{i + 1} = Transpose<perm={FRONT[axis]}>(set{i})""")
    return block(" ".join(lines) + f" filled = Identity(z{len(sides)})", **constants)


def listed(change=lambda ring: ring):
    """One ScatterND that lists every position."""
    ring = np.pad(np.zeros((2, C, 5, 7)), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=1)
    at = np.argwhere(change(ring))
    text = "z = Pad(p, pads) filled = ScatterND(z, at, numbers)"
    return block(text, "2,8,5,7", at=at, numbers=BIAS[at[:, 1]])


def flipped(*position):
    def change(ring):
        ring[position] = 1 - ring[position]
        return ring

    return change


def selected(rows=(2, C, 1, 9)):
    """One index for each side. `rows` is the part of the top and the bottom that is written."""
    lines, constants = ["z0 = Pad(p, pads)"], {}
    for i, (axis, position, _) in enumerate(SIDES):
        shape = rows if axis == 2 else (2, C, 7, 1)
        constants[f"at{i}"] = np.full(shape, position)
        constants[f"new{i}"] = np.broadcast_to(BIAS.reshape(C, 1, 1), shape)
        lines.append(f"z{i + 1} = ScatterElements<axis={axis}>(z{i}, at{i}, new{i})")
    return block(" ".join(lines) + " filled = Identity(z4)", "2,8,5,7", **constants)


def joined(fill=BIAS):
    text = """size = Shape(p) row_size = Where(wide, size, ones)
        row = Expand(fill, row_size) tall = Concat<axis=2>(row, p, row)
        tall_size = Shape(tall) repeats = Where(free, tall_size, ones)
        column = Tile(fill, repeats) filled = Concat<axis=-1>(column, tall, column)"""
    masks = {"wide": [True, True, False, True], "free": [True, False, True, False]}
    return block(text, fill=fill.reshape(1, C, 1, 1), ones=[1] * 4, **masks)


def shifted(fill=BIAS):
    text = "centred = Sub(p, fill) z = Pad(centred, pads) filled = Add(z, fill)"
    return block(text, fill=fill.reshape(1, C, 1, 1))


def steps_off(count):
    return BIAS * np.float32(1 + count * 2.0**-23)


def assert_same(before, after):
    is_fixed = before.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    for shape in [(2, C, 5, 7), *([] if is_fixed else [(1, C, 1, 1), (3, C, 120, 2)])]:
        old, new = (run(model, x=noise(*shape, seed=3)) for model in (before, after))
        np.testing.assert_allclose(new, old, atol=2e-4)


MERGED = {
    "assigned": assigned,
    "assigned in another order": lambda: assigned(SIDES[::-1]),
    "listed": listed,
    "selected": selected,
    "joined": joined,
    "shifted": shifted,
    "off by rounding": lambda: joined(steps_off(2)),
    "one number": lambda: block("filled = Pad(p, pads, half)", B=np.full(C, 0.5), half=0.5),
}
KEPT = {
    "a side is missing": lambda: assigned(SIDES[:3]),
    "a side twice": lambda: assigned([*SIDES[:3], SIDES[2]]),
    "too wide": lambda: assigned([(2, 0, 2), *SIDES[1:]]),
    "also a row of large images": lambda: assigned([*SIDES, (2, 100, 101)]),
    "other numbers": lambda: assigned(fill=BIAS[::-1].reshape(1, C, 1, 1)),
    "a position is missing": lambda: listed(flipped(1, 3, 0, 4)),
    "only one image of the batch": lambda: selected((1, C, 1, 9)),
    "a position inside": lambda: listed(flipped(1, 3, 2, 4)),
    "off by more than rounding": lambda: joined(steps_off(100)),
    "shifted by something else": lambda: shifted(-BIAS),
}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("name", MERGED)
def test_border_of_the_bias_merges(name, check):
    before = MERGED[name]()
    result = normfold.optimize(before, check=check, strict=check)
    assert op_types(result.model) == ["Conv"] and reasons(result) == []
    assert_same(before, result.model)


@pytest.mark.parametrize("name", KEPT)
def test_other_border_stays_and_is_reported(name):
    """Unchecked, so that the check cannot hide a wrong merge."""
    result = normfold.optimize(KEPT[name](), check=False)
    assert op_types(result.model).count("Conv") == 3
    assert ("Branches", "padding") in [(site.kind, site.reason) for site in result.report.sites]


def test_border_that_something_else_reads_stays():
    model = assigned()
    model.graph.output.append(onnx.helper.make_tensor_value_info("side2", 1, [None] * 4))
    assert reasons(normfold.optimize(model, check=False)) == ["activation-shared"]


def exported(exporter, is_dynamic, border):
    """A Diverse Branch Block with a stride and groups, behind a strided Conv."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)

    class PaddedNorm(nn.BatchNorm2d):
        def forward(self, x):
            fill = (
                self.bias - self.running_mean * self.weight / (self.running_var + self.eps).sqrt()
            )
            return border(torch, super().forward(x), fill.view(1, -1, 1, 1))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.wide = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 16, 3, 2, 1, groups=2)
            self.others = nn.ModuleList(
                nn.Sequential(nn.Conv2d(16, 16, 1, groups=2, bias=False), PaddedNorm(16), last)
                for last in (nn.AvgPool2d(3, 2), nn.Conv2d(16, 16, 3, 2, groups=2))
            )

        def forward(self, x):
            x = self.stem(x).relu()
            return self.wide(x) + self.others[0](x) + self.others[1](x)

    module, inputs = Block().eval(), (torch.randn(2, 3, 20, 28),)
    for _, norm, _ in module.others:
        for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            vector.data.uniform_(0.5, 2)
    if exporter == "script":
        axes, file = {"x": {0: "n", 2: "h", 3: "w"}} if is_dynamic else None, io.BytesIO()
        torch.onnx.export(module, inputs, file, dynamo=False, input_names=["x"], dynamic_axes=axes)
        return onnx.load_from_string(file.getvalue())
    axes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),) if is_dynamic else None
    options = {"dynamic_shapes": axes, "optimize": exporter == "dynamo", "verbose": False}
    return torch.onnx.export(module, inputs, input_names=["x"], **options).model_proto


def by_assignment(torch, y, fill):
    y = torch.nn.functional.pad(y, [1] * 4)
    y[:, :, :1, :] = y[:, :, -1:, :] = y[:, :, :, :1] = y[:, :, :, -1:] = fill
    return y


def by_cat(torch, y, fill):
    row = fill.expand(y.size(0), -1, 1, y.size(3))
    column = fill.expand(y.size(0), -1, y.size(2) + 2, 1)
    return torch.cat([column, torch.cat([row, y, row], 2), column], 3)


def without_a_side(torch, y, fill):
    y = torch.nn.functional.pad(y, [1] * 4)
    y[:, :, :1, :] = y[:, :, -1:, :] = y[:, :, :, :1] = y[:, :, :1, -1:] = fill
    return y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("exporter", ["script", "dynamo", "unoptimized"])
@pytest.mark.parametrize("border", [by_assignment, by_cat])
def test_export_of_torch_merges(border, exporter, is_dynamic):
    model = exported(exporter, is_dynamic, border)
    # The tracer fixes the sizes of an assigned constant, even along dynamic axes.
    result = normfold.optimize(model, strict=True, shape="x:2,3,20,28")
    assert op_types(result.model) == ["Conv", "Relu", "Conv"] and reasons(result) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["script", "unoptimized"])
def test_export_with_a_corner_for_a_side_stays(exporter):
    result = normfold.optimize(exported(exporter, True, without_a_side), check=False)
    assert op_types(result.model).count("Conv") == 5 and "padding" in reasons(result)
