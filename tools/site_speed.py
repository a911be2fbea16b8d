"""The speed-up of each kind of rewrite alone, under the default target. None may be below 1."""

import argparse
from collections.abc import Callable, Iterator

import numpy as np

import normfold
from tests.cases.builder import Builder, ints, rms_scale, standardize
from tools.tables import print_table

IMAGE, TOKENS = (1, 64, 56, 56), (1, 256, 768)


def affine_between(g: Builder, *shape: int) -> str:
    return g.Tanh(g.affine(g.Tanh(g.input(*shape)), shape[1], *[1] * (len(shape) - 2)))


def before_padded_conv(g: Builder, affine: Callable[[str], str], group: int) -> str:
    x = g.Relu(g.conv(g.input(*IMAGE), 64, 64, (1, 1)))
    return g.conv(affine(x), 64, 64, pads=[1] * 4, group=group)


def group_norm(g: Builder) -> str:
    y = standardize(g, g.Reshape(g.input(*IMAGE), ints(1, 8, -1)), (2,))
    return g.affine(g.Reshape(y, ints(*IMAGE)), 64, 1, 1)


def after_add(g: Builder, norm: Callable[[str], str]) -> list[str]:
    x = g.Add(g.input(*TOKENS), g.input(*TOKENS, name="other"))
    return [g.Neg(norm(x)), g.Neg(x)]


def hard_swish(g: Builder) -> str:
    x = g.conv(g.input(*IMAGE), 64, 64, (1, 1))
    return g.conv(g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0), 64, 64, (1, 1))


def half_rms(g: Builder) -> str:
    g.dtype = np.float16
    x, gain = g.input(*TOKENS), g.const(g.gain(768))
    g.dtype = np.float32
    return g.Mul(g.Cast(rms_scale(g, g.Cast(x, to=1)), to=10), gain)


SITES: dict[str, Callable[[Builder], str | list[str]]] = {
    "Mul + Add on [1,64,56,56]": lambda g: affine_between(g, *IMAGE),
    "Mul + Add on [8,512,7,7]": lambda g: affine_between(g, 8, 512, 7, 7),
    "Mul + Add on [64,512,1,1]": lambda g: affine_between(g, 64, 512, 1, 1),
    "Mul + Add on [1,256,400]": lambda g: affine_between(g, 1, 256, 400),
    "BatchNorm before padded Conv": lambda g: before_padded_conv(g, lambda x: g.bn(x, 64), 1),
    "BatchNorm before padded depthwise": lambda g: before_padded_conv(g, lambda x: g.bn(x, 64), 64),
    "Mul + Add before padded depthwise": lambda g: before_padded_conv(
        g, lambda x: g.affine(x, 64, 1, 1), 64
    ),
    "scalars before padded depthwise": lambda g: before_padded_conv(
        g, lambda x: g.affine(x, 1), 64
    ),
    "hard swish": hard_swish,
    "LayerNorm": lambda g: g.affine(standardize(g, g.input(*TOKENS)), 768),
    "LayerNorm, no scale": lambda g: standardize(g, g.input(*TOKENS)),
    "LayerNorm after Add": lambda g: after_add(g, lambda x: g.affine(standardize(g, x), 768)),
    "LayerNorm over 8": lambda g: g.affine(standardize(g, g.input(16, 1024, 8)), 8),
    "RMSNorm": lambda g: g.Mul(rms_scale(g, g.input(*TOKENS)), g.gain(768)),
    "RMSNorm over 64": lambda g: g.Mul(rms_scale(g, g.input(1, 8, 256, 64)), g.gain(64)),
    "RMSNorm after Add": lambda g: after_add(g, lambda x: g.Mul(rms_scale(g, x), g.gain(768))),
    "RMSNorm, no scale": lambda g: rms_scale(g, g.input(*TOKENS)),
    "RMSNorm, float16": half_rms,
    "LayerNorm over channels": lambda g: g.affine(standardize(g, g.input(*IMAGE), (1,)), 64, 1, 1),
    "RMSNorm over channels": lambda g: g.Mul(rms_scale(g, g.input(*IMAGE), (1,)), g.gain(64, 1, 1)),
    "RMSNorm over channels, no scale": lambda g: rms_scale(g, g.input(*IMAGE), (1,)),
    "InstanceNorm": lambda g: g.affine(standardize(g, g.input(*IMAGE), (2, 3)), 64, 1, 1),
    "InstanceNorm, NHWC": lambda g: g.affine(standardize(g, g.input(1, 56, 56, 64), (1, 2)), 64),
    "GroupNorm": group_norm,
    "batch statistics": lambda g: g.affine(
        standardize(g, g.input(8, 64, 28, 28), (0, 2, 3)), 64, 1, 1
    ),
    "batch statistics on [256,512]": lambda g: g.affine(
        standardize(g, g.input(256, 512), (0,)), 512
    ),
}


def rows(words: list[str], provider: str) -> Iterator[list[str]]:
    for name, build in SITES.items():
        if not words or any(word in name for word in words):
            g = Builder(name)
            model = g.model(build(g))
            result = normfold.optimize(model, check=False).model
            timing = normfold.bench(model, result, provider=provider, seconds=1).timings[1]
            after = " ".join(node.op_type for node in result.graph.node)
            noise = " (within noise)" if timing.within_noise else ""
            yield [name, "unchanged" if result == model else after, f"{timing.speedup:.2f}×{noise}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the sites with one of these in their name")
    parser.add_argument("--provider", default="cpu")
    arguments = parser.parse_args()
    print_table(["site", "becomes", "speed-up"], rows(arguments.words, arguments.provider))


if __name__ == "__main__":
    main()
