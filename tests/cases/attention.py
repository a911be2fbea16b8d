"""Spellings of attention and of rotary positions. Each takes a Builder and returns the outputs.

The open sizes are N for the batch, T for the queries, H for the keys and W for a cache.
"""

from functools import partial

import numpy as np

from tests.cases.builder import elem_type, ints

HEADS, SIZE, SWAP = 4, 16, [0, 2, 1, 3]


def heads(g, x, count=HEADS, size=SIZE, perm=SWAP):
    return g.Transpose(g.Reshape(x, ints(0, 0, count, size)), perm=perm)


def joined(g, y):
    return g.Reshape(g.Transpose(y, perm=SWAP), ints(0, 0, -1))


def qkv(g, size=SIZE, width=None, shared=HEADS, keys="H", length="T"):
    """With the heads first."""
    q = heads(g, g.input("N", length, HEADS * size, name="q"), HEADS, size)
    k = heads(g, g.input("N", keys, shared * size, name="k"), shared, size)
    width = width or size
    return q, k, heads(g, g.input("N", keys, shared * width, name="v"), shared, width)


def attend(g, q, k, v, before=None, after=None, size=SIZE, axis=-1):
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), size**-0.5)
    weights = g.Softmax(before(g, scores) if before else scores, axis=axis)
    return joined(g, g.MatMul(after(g, weights) if after else weights, v))


def plain(g, before=None, after=None, **sizes):
    return attend(g, *qkv(g, **sizes), before, after, sizes.get("size", SIZE))


def visible(g, *dims):
    """An input of booleans, by default one for each key of each request."""
    return g.input(*(dims or ("N", 1, 1, "H")), name="mask", values=[np.ones(1, bool)] * 2)


def own_type(g):
    return elem_type(g.dtype)


def lowest(g):
    return float(np.finfo(g.like).min)


def added(g, scores, *dims):
    hidden = g.Cast(g.Not(visible(g, *dims)), to=own_type(g))
    return g.Add(scores, g.Mul(hidden, lowest(g)))


def infinite(g, scores, *dims):
    return g.Add(scores, g.Where(visible(g, *dims), 0.0, -np.inf))


def biased(g, scores):
    return g.Add(scores, g.input(1, HEADS, "T", "H", name="bias"))


def looked_up(g, scores):
    """A bias from a table, by the key's position."""
    keys = g.Range(np.int64(0), g.Gather(g.Shape(scores), 3), np.int64(1))
    return g.Add(scores, g.Gather(g.weight(HEADS, 1, 300), keys, axis=2))


def guard(g, weights, fill=0.0):
    return g.Where(g.IsNaN(weights), fill, weights)


def triangle(count, above=0):
    return np.where(np.tri(count, k=above), 0, -1e4)


def repeated(g, x, shared):
    wide = g.Expand(g.Unsqueeze(x, ints(2)), ints(1, 1, HEADS // shared, 1, 1))
    return g.Reshape(wide, ints(0, HEADS, -1, SIZE))


def grouped(g, shared=2, before=added, after=None):
    q, k, v = qkv(g, shared=shared)
    return attend(g, q, repeated(g, k, shared), repeated(g, v, shared), before, after)


def whole_mask(g, scores, keys):
    return infinite(g, scores, "N", 1, "T", "H")


def sliced_mask(
    g,
    scores,
    keys,
):
    """As optimum has it: one mask for all layers, of which each takes a column for each key."""
    bias = g.Where(visible(g, "N", 1, "T", "H"), 0.0, lowest(g))
    count = g.Gather(g.Shape(keys), ints(2))
    return g.Add(scores, g.Slice(bias, ints(0), count, ints(3)))


def sliced_flags(g, scores, keys):
    shown = g.Slice(
        visible(g, "N", 1, "T", "H"), ints(0), g.Gather(g.Shape(keys), ints(2)), ints(3)
    )
    return g.Add(scores, g.Where(shown, 0.0, -np.inf))


def cached(g, shared=2, mask=whole_mask):
    """The mask has a column for each key, old or new."""
    q, *new = qkv(g, shared=shared, keys="T")
    old = (g.input("N", shared, "W", SIZE, name=name) for name in ("old_k", "old_v"))
    cache = [g.Concat(a, b, axis=2) for a, b in zip(old, new)]
    k, v = (repeated(g, x, shared) for x in cache)
    return [attend(g, q, k, v, mask and partial(mask, keys=k), guard), *cache]


def capped(g, scores):
    return g.Mul(g.Tanh(g.Div(scores, 2.0)), 2.0)


def einsum(g):
    q, k, v = (
        g.Reshape(g.input("N", length, HEADS * SIZE, name=name), ints(0, 0, HEADS, SIZE))
        for name, length in zip("qkv", "THH")
    )
    scores = g.Einsum(k, g.Div(q, 4.0), equation="bkhd,bqhd->bhkq")
    y = g.Einsum(g.Softmax(scores, axis=2), v, equation="bhkq,bkhd->bqhd")
    return g.Reshape(y, ints(0, 0, -1))


def packed(g, pick):
    x = g.Reshape(g.input("N", "T", 3 * HEADS * SIZE), ints(0, 0, 3, HEADS, SIZE))
    return attend(g, *pick(g, g.Transpose(x, perm=[2, 0, 3, 1, 4])))


def heads_in_the_batch(g):
    """As torch's own module has it, with the length first."""
    q, k, v = (
        g.Transpose(
            g.Reshape(g.input(length, "N", HEADS * SIZE, name=name), ints(0, -1, SIZE)),
            perm=[1, 0, 2],
        )
        for name, length in zip("qkv", "THH")
    )
    weights = g.Softmax(g.MatMul(g.Mul(q, 0.25), g.Transpose(k, perm=[0, 2, 1])))
    return g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[1, 0, 2]), ints(0, -1, HEADS * SIZE))


def windows(g):
    """A bias for each head, and a mask for each window of every image."""
    q, k, v = (
        heads(g, g.Reshape(g.input("N", 3, 8, HEADS * SIZE, name=name), ints(-1, 8, HEADS * SIZE)))
        for name in "qkv"
    )

    def masks(g, scores):
        apart = g.Reshape(g.Add(scores, g.weight(HEADS, 8, 8)), ints(-1, 3, HEADS, 8, 8))
        return g.Reshape(g.Add(apart, g.weight(3, 1, 8, 8)), ints(-1, HEADS, 8, 8))

    return attend(g, q, k, v, masks)


def learned_queries(g):
    k, v = (heads(g, g.input("N", "H", HEADS * SIZE, name=name)) for name in "kv")
    return attend(g, heads(g, g.input(1, 3, HEADS * SIZE, name="q")), k, v)


def two_layers(g):
    q, k, v = qkv(g)
    bias = g.Where(visible(g), 0.0, lowest(g))
    mask = lambda g, scores: g.Add(scores, bias)  # noqa: E731
    return attend(g, heads(g, attend(g, q, k, v, mask)), k, v, mask)


def sized_by_the_mask(g):
    """As torch's dynamo writes it: only the last weight tells how many heads there are."""
    x, mask = g.input("N", "T", HEADS * SIZE), g.input("N", "T", name="like")
    shape = g.Concat(g.Shape(x, end=1), g.Shape(mask, start=1), ints(-1, SIZE), axis=0)
    q, k, v = (g.Transpose(g.Reshape(part, shape), perm=SWAP) for part in (x, g.Sin(x), g.Cos(x)))
    return g.MatMul(attend(g, q, k, v), np.eye(HEADS * SIZE)[::-1])


def loud_keys(g):
    """They fit in float16 only once they are scaled."""
    q, _, v = qkv(g)
    k = g.Mul(g.Cast(g.input("N", "H", HEADS * SIZE, name="loud"), to=1), np.float32(2**17))
    k = g.Mul(heads(g, g.Relu(k)), np.float32(2**-17))
    return attend(g, q, g.Cast(k, to=own_type(g)), v)


def fixed(g, bias):
    return plain(g, lambda g, scores: g.Add(scores, bias), keys=8, length=8)


ATTENTIONS = {
    "plain": plain,
    "einsum": einsum,
    "heads in the batch": heads_in_the_batch,
    "packed, gathered": partial(packed, pick=lambda g, x: [g.Gather(x, i) for i in range(3)]),
    "packed, split": partial(
        packed, pick=lambda g, x: [g.Squeeze(part, ints(0)) for part in g.Split(x, out=3)]
    ),
    "wider values": partial(plain, before=added, width=32),
    "smallest heads": partial(plain, before=added, size=8),
    "heads of 40": partial(plain, before=added, size=40),
    "largest heads": partial(plain, before=added, size=256),
    "largest heads, no mask": partial(plain, size=256),
    "added mask": partial(plain, before=added),
    "mask of pairs": partial(plain, before=lambda g, x: added(g, x, "N", 1, "T", "H")),
    "one mask for all": partial(plain, before=lambda g, x: added(g, x, "T", "H")),
    "mask, then a scale": partial(plain, before=lambda g, x: g.Mul(added(g, x), 0.5)),
    "where": partial(plain, before=lambda g, x: g.Where(visible(g), x, -1e4)),
    "where not": partial(plain, before=lambda g, x: g.Where(g.Not(visible(g)), lowest(g), x)),
    "guarded": partial(plain, before=infinite, after=guard),
    "relative bias": partial(plain, before=biased),
    "relative bias, where": partial(
        plain, before=lambda g, x: g.Where(visible(g), looked_up(g, x), -1e4)
    ),
    "softmax in float32": partial(
        plain,
        before=lambda g, x: g.Cast(added(g, x), to=1),
        after=lambda g, x: g.Cast(x, to=own_type(g)),
    ),
    "causal": partial(fixed, bias=triangle(8)),
    "nearly causal": partial(fixed, bias=triangle(8, above=1)),
    "zeros": partial(fixed, bias=np.zeros((8, 8))),
    "windows": windows,
    "learned queries": learned_queries,
    "grouped": grouped,
    "one head of keys": partial(grouped, shared=1),
    "one head of keys, guarded": partial(grouped, shared=1, before=infinite, after=guard),
    "cache": cached,
    "cache, no mask": partial(cached, shared=HEADS, mask=None),
    "cache, sliced mask": partial(cached, mask=sliced_mask),
    "cache, sliced flags": partial(cached, mask=sliced_flags),
    "grouped, guarded": partial(grouped, before=infinite, after=guard),
    "sized by the mask": sized_by_the_mask,
    "loud keys": loud_keys,
    "two layers": two_layers,
}
CAPPED = {
    "soft cap": partial(plain, before=lambda g, x: added(g, capped(g, x))),
    "soft cap, then a scale": partial(plain, before=lambda g, x: g.Mul(capped(g, x), 3.0)),
}


def rotate_halves(g, x, size=SIZE, sign="Neg"):
    low, high = (g.Slice(x, ints(at), ints(at + size // 2), ints(-1)) for at in (0, size // 2))
    return g.Concat(getattr(g, sign)(high), low, axis=-1)


def rotate_pairs(g, x, size=SIZE):
    even, odd = (g.Slice(x, ints(at), ints(size), ints(3), ints(2)) for at in (0, 1))
    pairs = g.Concat(*(g.Unsqueeze(part, ints(-1)) for part in (g.Neg(odd), even)), axis=-1)
    return g.Reshape(pairs, ints(0, 0, 0, size))


def twice(g, angles, size=SIZE):
    return g.Concat(angles, angles, axis=-1)


def each_twice(g, angles, size=SIZE):
    return g.Reshape(g.Expand(g.Unsqueeze(angles, ints(-1)), ints(2)), ints(0, 0, size))


def rotated(g, rotate=rotate_halves, widen=twice, batch=1, size=SIZE, norm=False):
    """Queries and keys, turned by the same angles, and their attention."""
    x = g.input("N", "T", HEADS * size)
    q, k, v = (heads(g, part, HEADS, size) for part in (x, g.Sin(x), g.Cos(x)))
    angles = widen(g, g.input(batch, "T", size // 2, name="angles"), size)
    cos, sin = (g.Unsqueeze(wave(angles), ints(1)) for wave in (g.Cos, g.Sin))
    if norm:
        q, k = (g.LayerNormalization(x, g.gain(size), g.weight(size)) for x in (q, k))
    q, k = (g.Add(g.Mul(x, cos), g.Mul(rotate(g, x, size), sin)) for x in (q, k))
    return attend(g, q, k, v, size=size)


def stored_tables(g, columns=None):
    q, k, v = qkv(g, keys=8, length=8)
    angles = g.weight(8, SIZE)[:, np.arange(SIZE) % (columns or SIZE // 2)]
    turn = lambda x: g.Add(g.Mul(np.sin(angles), rotate_halves(g, x)), g.Mul(x, np.cos(angles)))  # noqa: E731
    return attend(g, turn(q), turn(k), v)


ROTATIONS = {
    "halves": rotated,
    "pairs": partial(rotated, rotate=rotate_pairs, widen=each_twice),
    "positions for each request": partial(rotated, batch="N"),
    "positions of an open batch of 1": partial(rotated, batch="one"),
    "behind a norm": partial(rotated, norm=True),
    "smallest rotation": partial(rotated, size=8),
    "largest rotation": partial(rotated, size=256),
    "stored tables": stored_tables,
}
