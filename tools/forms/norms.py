"""Forms of each kind of norm."""

from collections.abc import Callable

import numpy as np

from normfold.ops.expansions import TO_FIRST, TO_LAST
from tools.forms.graphs import Form, Graph
from tools.forms.simple import on_input, silu

_GROUPS = 32


def _standardized(g: Graph, x: str, *axes: int, centred: bool = True) -> str:
    c = g.Sub(x, g.ReduceMean(x, g.ints(*axes))) if centred else x
    return g.Div(c, g.Sqrt(g.Add(g.ReduceMean(g.Mul(c, c), g.ints(*axes)), g.constant(1e-3))))


def _affine(g: Graph, x: str, *shape: int) -> str:
    return g.Add(g.Mul(x, g.weight(*shape)), g.weight(*shape))


def _vectors(g: Graph, size: int, count: int = 2, dtype: str = "") -> list[str]:
    return [g.weight(size, dtype=dtype) for _ in range(count)]


def _transposed(g: Graph, x: str, norm: Callable[[Graph, str], str]) -> str:
    return g.Transpose(norm(g, g.Transpose(x, perm=TO_LAST)), perm=TO_FIRST)


def _of_rows(width: int) -> dict[str, Callable[[Graph, str], str]]:
    return {
        "LayerNorm in primitives": lambda g, x: _affine(g, _standardized(g, x, -1), width),
        "LayerNormalization": lambda g, x: g.LayerNormalization(x, *_vectors(g, width)),
        "RMSNorm in primitives": lambda g, x: g.Mul(
            _standardized(g, x, -1, centred=False), g.weight(width)
        ),
        "RMSNormalization": lambda g, x: g.RMSNormalization(x, g.weight(width)),
        "SimplifiedLayerNormalization": lambda g, x: g.SimplifiedLayerNormalization(
            x, g.weight(width)
        ),
    }


def _skip(op: str, vectors: int, outputs: tuple[int, ...], shape: tuple[int, ...]) -> Form:
    return lambda g: g.own(
        op, g.input(*shape), g.input(*shape), *_vectors(g, shape[-1], vectors), outputs=outputs
    )


def residual(*shape: int) -> dict[str, Form]:
    """The norms alone, and Skip norms, which also do the Add before them."""
    layer, rms = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
    return on_input(shape, _of_rows(shape[-1])) | {
        "Add": lambda g: g.Add(g.input(*shape), g.input(*shape)),
        layer: _skip(layer, 2, (0,), shape),
        f"{layer} with sum": _skip(layer, 2, (0, 3), shape),
        f"{layer} with bias and sum": _skip(layer, 3, (0, 3), shape),
        rms: _skip(rms, 1, (0,), shape),
        f"{rms} with sum": _skip(rms, 1, (0, 3), shape),
    }


def narrow(*shape: int) -> dict[str, Form]:
    width = shape[-1]

    def by_product(g: Graph, x: str) -> str:
        moment = g.MatMul(g.Mul(x, x), g.constant(np.full((width, 1), 1 / width)))
        return g.Div(x, g.Sqrt(g.Add(moment, g.constant(1e-3))))

    def as_groups(g: Graph) -> str:
        rows = 2 ** int(np.log2(512 // width))  # As many as fill a block of that kernel.
        x = g.input(shape[0] * shape[1] // rows, 1, 1, rows * width)
        vectors = _vectors(g, rows * width, dtype="float32")
        return g.own("GroupNorm", x, *vectors, groups=rows, activation=0)

    bare = {
        "RMSNorm in primitives, no gain": lambda g, x: _standardized(g, x, -1, centred=False),
        "RMSNorm with the mean as a MatMul, no gain": by_product,
    }
    return (
        residual(*shape) | on_input(shape, bare) | {"LayerNorm as a GroupNorm of rows": as_groups}
    )


def groups(n: int, c: int, side: int) -> dict[str, Form]:
    """A GroupNorm of 32 groups, and its SiLU unless the form is bare."""
    first, last = (n, c, side, side), (n, side, side, c)

    def in_groups(norm: Callable[[Graph, str], str]) -> Callable[[Graph, str], str]:
        def form(g: Graph, x: str) -> str:
            y = g.Reshape(norm(g, g.Reshape(x, g.ints(n, _GROUPS, -1))), g.ints(*first))
            return silu(g, _affine(g, y, c, 1, 1))

        return form

    def own(g: Graph, x: str, *more: str, activation: int = 1, **given: object) -> str:
        op, vectors = "SkipGroupNorm" if more else "GroupNorm", _vectors(g, c, dtype="float32")
        return g.own(op, x, *vectors, *more, groups=_GROUPS, activation=activation, **given)

    channels_first = {
        "as torch exports it": in_groups(
            lambda g, x: g.InstanceNormalization(x, *_vectors(g, _GROUPS))
        ),
        "by LayerNormalization": in_groups(
            lambda g, x: g.LayerNormalization(x, g.weight(c // _GROUPS * side**2))
        ),
        "primitives": in_groups(lambda g, x: _standardized(g, x, -1)),
        "GroupNormalization": lambda g, x: silu(
            g, g.GroupNormalization(x, *_vectors(g, c), num_groups=_GROUPS)
        ),
        "GroupNorm between Transposes": lambda g, x: _transposed(g, x, own),
    }
    channels_last = {
        "GroupNorm": own,
        "GroupNorm, bare": lambda g, x: own(g, x, activation=0),
        "SkipGroupNorm with bias and sum": lambda g, x: own(
            g, x, g.input(*last), g.weight(c), outputs=(0, 1)
        ),
        "SkipGroupNorm with a skip per channel": lambda g, x: own(g, x, g.input(n, c)),
    }
    return on_input(first, channels_first) | on_input(last, channels_last)


def instances(n: int, c: int, side: int) -> dict[str, Form]:
    first = {
        "InstanceNormalization": lambda g, x: g.InstanceNormalization(x, *_vectors(g, c)),
        "primitives": lambda g, x: _affine(g, _standardized(g, x, 2, 3), c, 1, 1),
        "by LayerNormalization": lambda g, x: _affine(
            g, g.LayerNormalization(x, g.weight(side, side), axis=2), c, 1, 1
        ),
    }
    last = {"primitives, channels last": lambda g, x: _affine(g, _standardized(g, x, 1, 2), c)}
    return on_input((n, c, side, side), first) | on_input((n, side, side, c), last)


def channels(n: int, c: int, side: int) -> dict[str, Form]:
    """A LayerNorm over the C of NCHW."""
    fused = _of_rows(c)["LayerNormalization"]
    first = {
        "primitives": lambda g, x: _affine(g, _standardized(g, x, 1), c, 1, 1),
        "LayerNormalization between Transposes": lambda g, x: _transposed(g, x, fused),
    }
    last = {"LayerNormalization, channels last": fused}
    return on_input((n, c, side, side), first) | on_input((n, side, side, c), last)
