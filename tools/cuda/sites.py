"""What is timed: for each kind of site, its shapes and the forms in which it can be written."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tools.forms import attention, convs, norms, simple
from tools.forms.graphs import Form


class Site(NamedTuple):
    """`forms` takes the numbers of one shape, which `axes` names."""

    axes: str
    forms: Callable[..., dict[str, Form]]
    shapes: list[tuple[int, ...]]
    copies: int = 16  # In one CUDA graph.
    options: Mapping[str, str] = {}  # Of the provider.


def shapes(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, shape.split("x"))) for shape in text.split()]


_CONV = "batch, channels, side, filters, kernel, stride, groups"
_BIASED = shapes("""
    1x64x56x256x1x1x1 1x256x14x256x3x1x1 32x64x56x256x1x1x1 32x256x56x256x1x1x1
    32x256x14x1024x1x1x1 32x64x56x64x3x1x1 32x256x14x256x3x1x1 1x128x512x128x3x1x1
    1x96x56x96x3x1x96 32x96x56x96x3x1x96""")
_DENSE = shapes("""
    1x3x224x64x7x2x1 32x3x224x64x7x2x1 32x3x224x32x3x2x1 1x64x56x64x3x1x1 32x128x56x128x3x2x1
    32x512x7x512x3x1x1 32x256x56x512x1x2x1 32x1024x14x256x1x1x1 1x512x7x2048x1x1x1
    2x320x64x320x3x1x1 1x512x64x512x3x1x1 1x128x512x3x3x1x1 8x32x256x64x1x1x1
    32x12x56x18x3x1x1 32x128x56x128x3x1x32""")
_DEPTHWISE = shapes("""
    1x32x112x32x3x1x32 32x32x112x32x3x1x32 32x96x112x96x3x2x96 32x240x28x240x5x1x240
    1x384x14x384x7x1x384 32x96x56x96x7x1x96 32x384x14x384x7x1x384 32x512x14x512x3x1x512
    8x64x256x64x3x1x64 32x42x28x42x3x1x42""")
_IMAGE = "batch, channels, side"
_IMAGES = shapes("1x8x4 1x64x56 2x320x64 32x512x7 32x256x28 32x256x56 1x128x512")
_ROWS = "batch, length, width"
_TOKENS = shapes("1x1x4096 1x128x768 32x128x384 32x128x768 32x512x768 8x512x4096")
_HEADS = "batch, length, heads, size"

SITES = {
    "launch": Site("channels", simple.launches, [(8,)], 64),
    "launch without a graph": Site(
        "channels", simple.launches, [(8,)], 64, {"enable_cuda_graph": "0"}
    ),
    "narrow norm": Site(
        _ROWS,
        norms.narrow,
        shapes("1x65536x32 8x65536x32 8x16384x64 32x3136x96 8x4096x128 32x784x192 1x4096x256"),
    ),
    "attention": Site(
        _HEADS,
        attention.plain,
        shapes("""
            1x128x12x64 32x128x12x64 32x128x12x32 32x197x6x64 8x512x12x64 8x1024x12x64
            1x1500x6x64 2x4096x8x40 8x512x16x128 1x4096x1x512"""),
    ),
    "conv bias": Site(_CONV, convs.biases, _BIASED, 4),
    "residual conv bias": Site(_CONV, convs.residuals, [_BIASED[i] for i in (0, 2, 4, 7)], 4),
    "dense conv": Site(_CONV, convs.layouts, _DENSE, 4),
    "elementwise": Site(_IMAGE, simple.elementwise, _IMAGES),
    "movement": Site(_IMAGE, simple.movement, _IMAGES),
    "pool": Site(_IMAGE, simple.pools, _IMAGES),
    "residual norm": Site(_ROWS, norms.residual, _TOKENS),
    "group norm": Site(
        _IMAGE,
        norms.groups,
        shapes("""
            2x1280x16 1x256x56 2x320x64 1x512x64 1x256x256 1x128x512 32x2048x7 32x64x56
            32x256x56"""),
    ),
    "instance norm": Site(
        _IMAGE, norms.instances, shapes("1x512x44 1x128x128 8x64x128 1x32x512 4x32x512 1x32x940")
    ),
    "channel norm": Site(_IMAGE, norms.channels, shapes("1x256x64 1x32x256 8x32x256 32x96x56")),
    "activation": Site(_ROWS, simple.activations, shapes("1x128x3072 32x128x3072 2x4096x2560")),
    "product": Site(
        "rows, width, outputs",
        simple.products,
        shapes("1x576x576 1x4096x4096 128x768x768 4096x768x768 4096x768x3072 4096x4096x4096"),
    ),
    "softmax": Site(
        "batch, heads, length", simple.softmaxes, shapes("1x12x128 32x12x128 32x6x197 8x9x512")
    ),
    "grouped attention": Site(
        "batch, length, past, heads, key heads, size",
        attention.grouped,
        shapes("""
            1x16x0x9x3x64 8x512x0x9x3x64 8x512x0x16x8x128 1x1x128x9x3x64 1x1x1024x9x3x64
            8x1x1024x32x8x128"""),
    ),
    "rotary": Site(
        _HEADS, attention.rotary, shapes("1x1x32x128 1x16x9x64 8x512x9x64 8x512x16x128")
    ),
    "depthwise conv": Site(_CONV, convs.layouts, _DEPTHWISE, 4),
    "fused conv bias": Site(
        _CONV, convs.own_biases, _BIASED + _DENSE + _DEPTHWISE, 4, {"fuse_conv_bias": "1"}
    ),
}
