"""Tiny models that carry a state from step to step."""

import numpy as np
import onnx

from tests.helpers import graph, noise

VOCABULARY, WIDTH, POSITIONS = 40, 8, 300
WORDS = ["<s>", "<b>bold</b>", *(f"w{number}" for number in range(VOCABULARY - 2))]
_ATTEND = """h = Add(e, place) new = MatMul(h, keys) present = Concat<axis=1>(old, new)
    g = Transpose<perm=[0,2,1]>(present) scores = MatMul(h, g)
    on = Cast<to=9>(mask) wide = Unsqueeze(on, second) shown = Where(wide, scores, fill)
    a = Softmax(shown) mixed = MatMul(a, present) y = Add(h, mixed) logits = MatMul(y, head)"""


def _constants():
    return {
        "table": noise(VOCABULARY, WIDTH),
        "places": noise(POSITIONS, WIDTH, seed=1),
        "keys": noise(WIDTH, WIDTH, seed=2) / 3,
        "head": noise(WIDTH, VOCABULARY, seed=3),
        "second": [1],
        "fill": -1e9,
    }


def language_model(old="old = Identity(past)", counts=False, **constants):
    """One head with a cache. One that `counts` has no input for its positions."""
    positions = "" if counts else "int64[b,t] positions,"
    counting = """a_ = Shape(past) b_ = Shape(mask) from_ = Gather(a_, one) to_ = Gather(b_, one)
        positions = Range(from_, to_, one)"""
    text = f"""(int64[b,t] ids, int64[b,n] mask, {positions} float[b,p,{WIDTH}] past)
        => (float[b,t,{VOCABULARY}] logits, float[b,n,{WIDTH}] present) {{
        {counting * counts} e = Gather(table, ids) place = Gather(places, positions)
        {old} {_ATTEND} }}"""
    return graph(text, 18, **_constants() | ({"one": 1} if counts else {}) | constants)


def rounded_weights(steps=8):
    """The language model with a head of int8 codes, on so many steps to the unit."""
    model = language_model(codes=np.int8(np.rint(_constants()["head"] * steps)), step=1 / steps)
    model.graph.initializer.remove(next(t for t in model.graph.initializer if t.name == "head"))
    model.graph.node.insert(
        0, onnx.helper.make_node("DequantizeLinear", ["codes", "step"], ["head"])
    )
    return model


def merged_decoder(**constants):
    """As optimum writes one: only the first step computes the keys of the encoder's states."""
    rest = """{p}g = Transpose<perm=[0,2,1]>({keys}) {p}s = MatMul(e, {p}g) {p}a = Softmax({p}s)
        {p}x = MatMul({p}a, {keys}) {p}m = ReduceMean({p}own, second) {p}h = Add({p}x, {p}m)
        {p}y = Add({p}h, e) {p}logits = MatMul({p}y, head)"""
    text = f"""(int64[b,t] ids, float[b,s,{WIDTH}] states, float[b,p,{WIDTH}] past,
        float[b,s,{WIDTH}] cross, bool[1] later) => (float[b,t,{VOCABULARY}] logits,
        float[b,n,{WIDTH}] present, float[b,s,{WIDTH}] present_cross) {{
        e = Gather(table, ids)
        logits, present, present_cross = If(later) <
        then_branch = later_step () => (float[] l_logits, float[] l_own, float[] l_cross) {{
            l_new = MatMul(e, keys) l_own = Concat<axis=1>(past, l_new) l_cross = Identity(nothing)
            {rest.format(p="l_", keys="cross")} }},
        else_branch = first_step () => (float[] f_logits, float[] f_own, float[] f_cross) {{
            f_own = MatMul(e, keys) f_cross = MatMul(states, others)
            {rest.format(p="f_", keys="f_cross")} }}> }}"""
    own = {name: _constants()[name] for name in ("table", "keys", "head", "second")}
    own |= {"nothing": np.zeros((0, 1, WIDTH)), "others": noise(WIDTH, WIDTH, seed=4) / 3}
    return graph(text, 18, **own | constants)


def grouped_attention(window=-1, rows=2048, zero_from=2048):
    """onnxruntime's op, with rotary tables."""
    text = f"""(float[1,s,32] q, float[1,s,16] k, float[1,s,16] v, int64[1,t] mask,
        float[1,1,p,16] pk, float[1,1,p,16] pv)
        => (float[1,s,32] y, float[1,1,t,16] nk, float[1,1,t,16] nv) {{
        seen = ReduceSum<keepdims=0>(mask, one) last = Sub(seen, one) lengths = Cast<to=6>(last)
        size = Shape(mask) wide = Gather(size, second) total = Cast<to=6>(wide)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1,
            local_window_size={window}>(q, k, v, pk, pv, lengths, total, cos, sin) }}"""
    angles = np.arange(rows)[:, None] * 1e4 ** (-np.arange(8) / 8)
    sin = np.sin(angles) * (np.arange(rows) < zero_from)[:, None]
    model = graph(text, 21, one=[1], second=1, cos=np.cos(angles), sin=sin)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def recurrent(update="kept = Mul(state, keep) next = Add(kept, h)", keep=0.999):
    text = f"""(float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] next) {{
        h = MatMul(x, W) {update} y = Tanh(next) }}"""
    return graph(text, W=noise(8, 8) / 30, keep=keep)


def write_tokenizer(path):
    import tokenizers

    own = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0")
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    own.add_special_tokens(["<s>"])
    own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    own.enable_truncation(2)
    own.save(str(path))
    return path
