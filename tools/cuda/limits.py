"""Find the shapes and types for which onnxruntime's own CUDA ops give the right result.

Each is run on CUDA, and compared with its expansion in float32 on the CPU. The table lists, for
each op, type and outcome, the shapes that had it. Needs onnxruntime-gpu.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from normfold.errors import RunError
from normfold.graph.editable_model import EditableModel
from normfold.graph.expand import expanded
from normfold.graph.patch import Patch
from normfold.io.load import load
from normfold.io.stored_model import StoredModel
from normfold.options import Settings
from normfold.runners import half
from normfold.runners.runtime import Runtime
from tools.cuda import machine
from tools.forms.graphs import Form, Graph

TABLE = Path(__file__).with_name("limits.json")
AGREES = "agrees"
# As a share of the largest result: a few last places of float16, and of long sums in float32.
_MOST_ERROR = {"float16": 4e-3, "float32": 2e-5}


class Probe(NamedTuple):
    """`build` takes a graph and the numbers of one shape, which `axes` names."""

    axes: str
    build: Callable[..., Any]
    shapes: list[tuple[int, ...]]


def group_norm(g: Graph, c: int, groups: int, *sides: int, **given: Any) -> Any:
    x = g.input(2, *sides, c) if given.get("channels_last", 1) else g.input(2, c, *sides)
    vectors = [g.weight(c, dtype=given.get("vectors", "float32")) for _ in range(2)]
    attributes = {"activation": 1, "epsilon": 0.1} | given | {"vectors": None}
    return g.own("GroupNorm", x, *vectors, groups=groups, **attributes)


def skip_group_norm(g: Graph, c: int, groups: int, *sides: int, skip: int = 4) -> Any:
    """A `skip` of rank 2 or 0 is one number for each sample and channel, in 2 or 4 axes."""
    x, vectors = g.input(2, *sides, c), [g.weight(c, dtype="float32") for _ in range(2)]
    other = g.input(2, *{4: sides, 2: (), 0: (1, 1)}[skip], c)
    attributes = {"groups": groups, "activation": 1, "epsilon": 0.1}
    return g.own("SkipGroupNorm", x, *vectors, other, g.weight(c), outputs=(0, 1), **attributes)


def skip_norm(op: str, g: Graph, *shape: int, skip: tuple[int, ...] = ()) -> Any:
    vectors = [g.weight(shape[-1]) for _ in range(2 if "Simplified" in op else 3)]
    both = g.input(*shape), g.input(*(skip or shape))
    return g.own(op, *both, *vectors, epsilon=0.1, outputs=(0, 3))


def nhwc_conv(g: Graph, c: int, filters: int, k: int, groups: int, **given: Any) -> Any:
    weight, bias = g.weight(filters, k, k, c // groups), g.weight(filters)
    sizes = {"kernel_shape": [k, k], "group": groups} | (given or {"pads": [k // 2] * 4})
    return g.own("NhwcConv", g.input(2, 12, 9, c), weight, bias, **sizes)


def bias_add(g: Graph, width: int) -> Any:
    return g.own("BiasAdd", g.input(2, 5, width), g.weight(width), g.input(2, 5, width))


def bias_split_gelu(g: Graph, width: int) -> Any:
    return g.own("BiasSplitGelu", g.input(2, 5, width), g.weight(width))


def _probes() -> Iterator[tuple[str, Probe]]:
    axes, usual = "channels, groups, height, width", [(64, 32, 6, 5)]
    sizes = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 30, 40, 48, 64, 80, 96, 128, 256, 512, 1024)
    grouped = [(size * groups, groups, 6, 5) for groups in (1, 2, 3, 8, 32, 64) for size in sizes]
    images = [(64, 32, *sides) for sides in ((1, 1), (1, 1031), (37, 41), (256, 256))]
    shapes = [shape for shape in grouped if shape[0] <= 8192] + images
    yield "GroupNorm", Probe(axes, group_norm, shapes)
    yield "GroupNorm without SiLU", Probe(axes, partial(group_norm, activation=0), usual)
    yield "GroupNorm, channels first", Probe(axes, partial(group_norm, channels_last=0), usual)
    yield "GroupNorm, float16 gain", Probe(axes, partial(group_norm, vectors="float16"), usual)
    yield "SkipGroupNorm", Probe(axes, skip_group_norm, shapes)
    yield "SkipGroupNorm, skip NxC", Probe(axes, partial(skip_group_norm, skip=2), usual)
    yield "SkipGroupNorm, skip Nx1x1xC", Probe(axes, partial(skip_group_norm, skip=0), usual)

    widths = (1, 2, 3, 7, 8, 30, 32, 100, 129, 320, 576, 768, 1023, 1025, 2050, 4096, 8192, 16384)
    rows = [*((2, 5, width) for width in widths), (5, 64), (2, 3, 5, 64), (2, 70000, 8)]
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield op, Probe("the input's", partial(skip_norm, op), rows)
        for skip in ((1, 5, 64), (5, 64), (2, 1, 64), (64,)):
            build = partial(skip_norm, op, skip=skip)
            yield f"{op}, skip {_text(skip)}", Probe("the input's", build, [(2, 5, 64)])

    axes = "channels, filters, kernel, groups"
    dense = [(1, 1, 3, 1), (3, 8, 7, 1), (5, 7, 3, 1), (16, 3, 1, 1), (16, 32, 3, 1), (8, 8, 2, 1)]
    split = [(16, 32, 3, 4), (6, 9, 3, 3), (16, 16, 3, 16), (7, 7, 5, 7), (8, 16, 3, 8)]
    yield "NhwcConv", Probe(axes, nhwc_conv, dense + split)
    for label, given in {
        "strides": {"strides": [2, 1]},
        "dilations": {"dilations": [2, 3]},
        "uneven pads": {"pads": [0, 0, 1, 1]},
        "pads by axis": {"pads": [2, 0, 2, 0]},
        "SAME_UPPER": {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
        "SAME_LOWER": {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
    }.items():
        yield f"NhwcConv, {label}", Probe(axes, partial(nhwc_conv, **given), [dense[4], split[2]])

    widths = (6, 64, 320, 640, 768, 1280, 1536, 2560, 3072, 4096, 5120, 6144, 10240, 12288)
    yield "BiasAdd", Probe("width", bias_add, [(width,) for width in widths])
    yield "BiasSplitGelu", Probe("width", bias_split_gelu, [(width,) for width in widths])


def _text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


PROBES = dict(_probes())


def _expansion(stored: StoredModel) -> StoredModel:
    model = EditableModel(stored)
    (node,) = model.model.graph
    model.editor.apply(Patch(expanded(node, model.facts)))
    return half.in_float32(model.snapshot(as_declared=True))


def outcome(runtime: Runtime, form: Form, dtype: str, provider: str = "cuda") -> str:
    """Of a form that is one node."""
    g = Graph(dtype)
    stored, feeds = load(g.model(form(g))), g.feeds()
    try:
        with runtime.session(stored, provider) as session:
            actual = session.run(feeds)
            if session.placement().on_cpu:
                return "runs on the CPU"
    except RunError as error:
        return f"refused: {machine.reason(error)}"
    try:
        (expected,) = runtime.run(_expansion(stored), "cpu", [feeds])
    except RunError as error:
        return f"runs, but its expansion does not: {error}"
    for name, truth in expected.items():
        if actual[name].shape != truth.shape:
            return "wrong shape"
        gap = np.abs(actual[name].astype(np.float64) - truth).max()
        if not gap <= _MOST_ERROR[dtype] * np.abs(truth).max():
            return "wrong values"
    return AGREES


def form_of(name: str, shape: tuple[int, ...]) -> Form:
    return lambda g: PROBES[name].build(g, *shape)


def _outcomes(cases: list[tuple[str, str, tuple[int, ...]]]) -> list[str]:
    with Runtime(Settings.of({"provider": "cuda"})) as runtime:
        return [outcome(runtime, form_of(name, shape), dtype) for name, dtype, shape in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help=f"a JSON file, such as {TABLE.name} beside this")
    parser.add_argument("--processes", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    arguments = parser.parse_args()
    cases = [
        (name, dtype, shape)
        for name, probe in PROBES.items()
        for dtype in _MOST_ERROR
        for shape in probe.shapes
    ]
    shares = [cases[start :: arguments.processes] for start in range(arguments.processes)]
    with ProcessPoolExecutor(arguments.processes) as pool:
        pairs = zip(shares, pool.map(_outcomes, shares))
        found = {case: result for share, results in pairs for case, result in zip(share, results)}
    ops: dict[str, Any] = {name: {"axes": probe.axes} for name, probe in PROBES.items()}
    for name, dtype, shape in cases:
        shapes = ops[name].setdefault(dtype, {}).setdefault(found[name, dtype, shape], [])
        shapes.append(_text(shape))
    machine.save({"machine": machine.described(), "ops": ops}, arguments.table)


if __name__ == "__main__":
    main()
