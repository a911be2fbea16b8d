"""Forms of attention and of rotary positions, from and to tensors of batch × length × width."""

from functools import partial

import numpy as np

from tools.forms.graphs import Form, Graph

_SWAP = [0, 2, 1, 3]


def _heads(g: Graph, x: str, size: int, perm: list[int] = _SWAP) -> str:
    return g.Transpose(g.Reshape(x, g.ints(0, 0, -1, size)), perm=perm)


def _attend(g: Graph, q: str, turned_keys: str, v: str, size: int, mask: str = "") -> str:
    """Less its last Reshape, which is free within a model and a copy at its end."""
    scores = g.Mul(g.MatMul(q, turned_keys), g.constant(size**-0.5))
    return g.Transpose(g.MatMul(g.Softmax(g.Add(scores, mask) if mask else scores), v), perm=_SWAP)


def plain(n: int, length: int, heads: int, size: int) -> dict[str, Form]:
    def qkv(g: Graph) -> list[str]:
        return [g.input(n, length, heads * size) for _ in range(3)]

    def mask(g: Graph) -> str:
        return g.input(n, 1, length, length)

    def primitives(g: Graph, bias: str = "") -> str:
        q, k, v = qkv(g)
        keys = _heads(g, k, size, [0, 2, 3, 1])
        return _attend(g, _heads(g, q, size), keys, _heads(g, v, size), size, bias)

    def standard(g: Graph, *more: str, **given: int) -> str:
        return g.Attention(*qkv(g), *more, q_num_heads=heads, kv_num_heads=heads, **given)

    def own(g: Graph, *more: str, **given: int) -> str:
        return g.own("MultiHeadAttention", *qkv(g), *more, num_heads=heads, **given)

    return {
        "primitives": primitives,
        "primitives, added mask": lambda g: primitives(g, mask(g)),
        "Attention": standard,
        "Attention, added mask": lambda g: standard(g, mask(g)),
        "Attention, causal": partial(standard, is_causal=1),
        "MultiHeadAttention": own,
        "MultiHeadAttention, added mask": lambda g: own(g, "", "", mask(g)),
        "MultiHeadAttention, causal": partial(own, unidirectional=1),
        "MultiHeadAttention, mask of keys": lambda g: own(
            g, "", g.constant(np.ones((n, length)), "int32")
        ),
        "MultiHeadAttention, lengths": lambda g: own(g, "", g.constant([length] * n, "int32")),
        "MultiHeadAttention, biases": lambda g: own(g, g.weight(3 * heads * size)),
        "MultiHeadAttention, packed": lambda g: g.own(
            "MultiHeadAttention", g.input(n, length, heads, 3, size), num_heads=heads
        ),
    }


def grouped(n: int, length: int, past: int, heads: int, shared: int, size: int) -> dict[str, Form]:
    """Causal, with `shared` heads of keys. Each form also gives out a new, longer cache."""
    total = past + length

    def inputs(g: Graph) -> list[str]:
        new = [g.input(n, length, count * size) for count in (heads, shared, shared)]
        return new + [g.input(n, shared, past, size) if past else "" for _ in range(2)]

    def mask(g: Graph) -> str:
        return g.input(n, 1, length, total)

    def repeated(g: Graph, x: str) -> str:
        wide = g.Expand(g.Unsqueeze(x, g.ints(2)), g.ints(1, 1, heads // shared, 1, 1))
        return g.Reshape(wide, g.ints(n, heads, total, size))

    def primitives(g: Graph) -> list[str]:
        given = inputs(g)
        q, *cache = (_heads(g, x, size) for x in given[:3])
        if past:
            cache = [g.Concat(old, new, axis=2) for old, new in zip(given[3:], cache)]
        k, v = (repeated(g, x) for x in cache)
        return [_attend(g, q, g.Transpose(k, perm=[0, 1, 3, 2]), v, size, mask(g)), *cache]

    def standard(g: Graph, bias: str = "", **given: int) -> list[str]:
        q, k, v, *cache = inputs(g)
        counts = {"q_num_heads": heads, "kv_num_heads": shared}
        return g.Attention(q, k, v, bias, *cache, outputs=(0, 1, 2), **counts, **given)

    def own(g: Graph, *more: str, **given: int) -> list[str]:
        lengths = g.constant([total - 1] * n, "int32"), g.constant(total, "int32")
        given |= {"num_heads": heads, "kv_num_heads": shared}
        return g.own("GroupQueryAttention", *inputs(g), *lengths, *more, outputs=(0, 1, 2), **given)

    return {
        "primitives, added mask": primitives,
        "Attention, causal": partial(standard, is_causal=1),
        "Attention, added mask": lambda g: standard(g, mask(g)),
        "GroupQueryAttention": own,
        "GroupQueryAttention, added mask": lambda g: own(g, "", "", "", mask(g)),
        "GroupQueryAttention, rotary": lambda g: own(
            g, g.weight(total, size // 2), g.weight(total, size // 2), do_rotary=1
        ),
    }


def rotary(n: int, length: int, heads: int, size: int) -> dict[str, Form]:
    def primitives(g: Graph) -> str:
        x = g.input(n, heads, length, size)
        low, high = (
            g.Slice(x, g.ints(start), g.ints(start + size // 2), g.ints(3))
            for start in (0, size // 2)
        )
        cos, sin = (g.input(n, 1, length, size) for _ in range(2))
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=3), sin))

    def tables(g: Graph, *rows: int) -> list[str]:
        return [g.input(*rows, size // 2) for _ in range(2)]

    def own(g: Graph, *shape: int) -> str:
        positions = g.constant(np.tile(np.arange(length), (n, 1)), "int64")
        return g.own("RotaryEmbedding", g.input(*shape), positions, *tables(g, length))

    return {
        "primitives, heads first": primitives,
        "RotaryEmbedding": lambda g: g.RotaryEmbedding(
            g.input(n, length, heads * size), *tables(g, n, length), num_heads=heads
        ),
        "onnxruntime's RotaryEmbedding": lambda g: own(g, n, length, heads * size),
        "onnxruntime's RotaryEmbedding, heads first": lambda g: own(g, n, heads, length, size),
    }
