"""Count a model's kernels and bytes, and add up their times from the table. Nothing is measured.

The file is taken as it is written, so what onnxruntime would fuse at load is not seen.
Against 62 times from an H200, the median miss is 21% for large inputs (0.08 to 1.7 times the
measured time) and 69% for small ones.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from normfold.analysis.placement import Placement
from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.io.load import load
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.lower.biases import CONV_SITES
from normfold.passes.lower.layout_gaps import POOL_FORMS
from normfold.passes.lower.pricing import TRANSPOSE
from normfold.runners.kernels import with_expansions
from normfold.targets.cuda import CUDA
from tools.cuda import forms, nets
from tools.tables import print_table

_TARGET = list(CUDA.releases.values())[-1]
_VIEWS = nodes.RESHAPES | {"Identity", "Shape", "Size"}  # They launch nothing.
_PICKS_ROWS = ("Gather", "Slice")  # They read only as much as they write.
_CHANNELS = 256  # Of the image that stands for any tensor of as many elements.
_ELEMENTWISE = "elementwise, movement, pool"
_FORMS = {
    **{op: op for op in ("Sigmoid", "Tanh", "Erf", "Clip", "BatchNormalization")},
    "Pow": "Pow by 2",
    "Pad": "Pad by 1",
    "Transpose": TRANSPOSE,
    "ReduceMean": POOL_FORMS["ReduceMean"],
}


class Estimate(NamedTuple):
    """`unsized` counts the kernels whose shapes are unknown, and which count as tiny."""

    kernels: int
    megabytes: float
    captured_ms: float  # The kernels alone.
    ms: float  # Or their launches, if those take longer.
    unsized: int
    can_be_captured: bool


class _Node:
    """One kernel's shapes, and what the table says of them."""

    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self._node = node
        read, written = nodes.data_operands(node), [v for v in node.outputs if nodes.is_used(v)]
        shapes = {value: dims.static(facts.shape(value)) for value in (*read, *written)}
        self.is_sized = None not in shapes.values()
        self._inputs, self._outputs = ([shapes[v] or () for v in side] for side in (read, written))
        types = {value: facts.dtype(value) or ir.DataType.FLOAT16 for value in shapes}
        self._dtype = "float" if ir.DataType.FLOAT in map(types.get, read[:1]) else "float16"
        moved = 2 * written if node.op_type in _PICKS_ROWS else (*read, *written)
        self.bytes = sum(math.prod(shapes[v] or ()) * types[v].itemsize for v in moved)
        is_conv = node.op_type in ("Conv", "NhwcConv")
        self.kernels = 2 if is_conv and len(read) > 2 else 1  # cuDNN adds the bias by itself.

    def _time(self, sites: str, form: str, *axes: int) -> float:
        assert _TARGET.timings is not None
        return _TARGET.timings.time(sites, form, self._dtype, *axes)

    def launch(self) -> float:
        kind = self._node.op_type
        form = "MatMul" if Trait.LINEAR in table.of(self._node) else "Add"
        if kind in ("Conv", "NhwcConv"):
            form = "Conv with bias" if self.kernels > 1 else "Conv"
        return self._time("launch without a graph", form, 8)

    def microseconds(self) -> float:
        known = self._by_its_own_site() if self.is_sized else math.inf
        if known < math.inf:
            return known
        # As a Relu that moves as many bytes.
        return self._elementwise("Relu", self.bytes / (8 if self._dtype == "float" else 4))

    def _elementwise(self, form: str, count: float) -> float:
        side = round(math.sqrt(count / _CHANNELS)) or 1
        return self._time(_ELEMENTWISE, form, 1, _CHANNELS, side)

    def _by_its_own_site(self) -> float:
        node, kind, record = self._node, self._node.op_type, table.of(self._node)
        (x, *others), y = self._inputs or [()], self._outputs[0] if self._outputs else ()
        if kind in ("Conv", "NhwcConv"):
            is_last = kind == "NhwcConv"
            filters, kernel = others[0][0], others[0][1 if is_last else 2]
            stride, groups = (
                nodes.attribute(node, "strides", [1])[0],
                nodes.attribute(node, "group", 1),
            )
            form = f"{kind} with bias" if self.kernels > 1 else kind
            return self._time(
                CONV_SITES, form, *_image(x, is_last), filters, kernel, stride, groups
            )
        if kind in ("MatMul", "FusedMatMul", "Gemm"):
            form = "Gemm with bias" if others[1:] else "MatMul"
            return self._time("product", form, math.prod(y[:-1]), x[-1], y[-1])
        if kind in ("GroupNorm", "SkipGroupNorm"):
            form = kind if kind == "GroupNorm" else "SkipGroupNorm with bias and sum"
            return self._time("group norm", form, *_image(x, is_last=True))
        if kind == "InstanceNormalization":
            return self._time("instance norm", kind, *_image(x, is_last=False))
        if kind.endswith("Pool") and kind in POOL_FORMS:
            form = POOL_FORMS[kind] + (", channels last" if node.domain else "")
            return self._time("pool", form, *_image(x, is_last=bool(node.domain)))
        if record.norm:
            return self._time("residual norm, narrow norm", kind, 1, math.prod(x[:-1]), x[-1])
        if "Gelu" in kind:
            return self._time("activation", kind, 1, math.prod(x[:-1]), x[-1])
        if Trait.ATTENTION in record and len(x) == 3:
            return self._attention(x, others[0])
        return self._elementwise(_FORMS[kind], math.prod(x)) if kind in _FORMS else math.inf

    def _attention(self, query: Sequence[int], key: Sequence[int]) -> float:
        """As `MultiHeadAttention` with a mask, which lies between the other forms."""
        batch, length, width = query
        heads = nodes.attribute(self._node, "num_heads") or nodes.attribute(
            self._node, "q_num_heads"
        )
        keys = key[1] if len(key) == 3 else length
        form, axes = "MultiHeadAttention, added mask", (batch, length, heads, width // heads)
        return self._time("attention", form, *axes) * keys / length


def _image(shape: Sequence[int], is_last: bool) -> tuple[int, int, int]:
    batch, *rest = shape
    channels = rest.pop(-1 if is_last else 0)
    return batch, channels, round(math.sqrt(math.prod(rest)))


def _sized(model: onnx.ModelProto) -> Facts:
    """With the shapes behind the ops that only CUDA has, which their expansions tell."""
    facts, standard = (EditableModel(m).facts for m in (load(model), with_expansions(load(model))))
    shapes = {v.name: standard.shape(v) for node in standard.model.graph for v in node.outputs}
    for value in (value for node in facts.model.graph for value in node.outputs):
        facts.shapes[value] = shapes.get(value.name)
    return facts


def estimate(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> Estimate:
    assert _TARGET.device is not None
    obstacles = Placement(EditableModel(load(model)).facts, _TARGET.device).obstacles()
    can_be_captured = next(obstacles, None) is None
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for item in fixed.graph.input:
        for dim, size in zip(item.type.tensor_type.shape.dim, shapes.get(item.name, ())):
            dim.dim_value = size
    facts = _sized(fixed)
    placement = Placement(facts, _TARGET.device)
    launched = [
        _Node(node, facts)
        for node in placement.nodes
        if node not in placement.host_nodes and nodes.op(node) not in _VIEWS
    ]
    working, launching = (sum(map(f, launched)) / 1e3 for f in (_Node.microseconds, _Node.launch))
    return Estimate(
        sum(node.kernels for node in launched),
        sum(node.bytes for node in launched) / 1e6,
        working,
        max(working, launching),
        sum(not node.is_sized for node in launched),
        can_be_captured,
    )


def estimates(folder: Path, name: str, form: str) -> dict[str, Estimate]:
    """By size; none if that form was not written."""
    if not (path := forms.path_of(folder, name, form)).exists():
        return {}
    model, found = onnx.load(path), {}
    for size in nets.SIZES:
        with np.load(nets.inputs_of(folder, name, size)) as feeds:
            found[size] = estimate(model, {key: array.shape for key, array in feeds.items()})
    return found


def print_estimates(folder: Path, names: Sequence[str], chosen: Sequence[str]) -> None:
    def row(name: str, form: str, small: Estimate, large: Estimate) -> list[object]:
        captured = f"{small.captured_ms:.2f}" if small.can_be_captured else "no"
        counts = large.kernels, large.unsized or "", round(large.megabytes)
        return [name, form, *counts, f"{large.ms:.1f}", f"{small.ms:.1f}", captured]

    print("Estimates from the table of kernel costs. None of these is a measurement.")
    times = (f"Estimated ms, {case}" for case in ("large", "small", "small, captured"))
    found = ((name, form, estimates(folder, name, form)) for name in names for form in chosen)
    print_table(
        ["Net", "Form", "Kernels", "Of unknown size", "MB moved, large", *times],
        (row(name, form, **sizes) for name, form, sizes in found if sizes),
    )
