"""Rounding may tip a level or a near tie, and detections come in any order."""

import numpy as np
import pytest

import normfold
from tests.helpers import graph, noise

W = noise(16, 16)
# Each column twice, so that every rank is a tie that only rounding decides.
TWINS = np.repeat(W[:, :8], 2, axis=1)


def model(tail, outputs, *, weight=W, rescaled=False, **more):
    """With `rescaled`, the same scores by other roundings."""
    wobble = 1 + np.arange(16, dtype=np.float32) / 7 if rescaled else np.ones(16, np.float32)
    body = f"h = MatMul(x, W) s = Div(h, wobble) {tail}"
    text = f"(float[32768,16] x) => ({outputs}) {{ {body} }}"
    return graph(text, W=weight * wobble, wobble=wobble, **more)


def pixels(rounding="Round", **options):
    tail = f"m = Mul(s, gain) c = Clip(m, low, high) r = {rounding}(c) y = Cast<to=2>(r)"
    return model(tail, "uint8[32768,16] y", gain=40.0, low=0.0, high=255.0, **options)


def ranks(op, **options):
    lines = {"ArgMax": "y = ArgMax<axis=1>(s)", "TopK": "v, y = TopK(s, k)"}
    return model(lines.get(op, op), "int64[32768,?] y", weight=TWINS, k=[3], **options)


def routed(**options):
    tail = "i = ArgMax<axis=1, keepdims=0>(s) e = Gather(E, i) y = Add(e, x)"
    return model(tail, "float[32768,16] y", weight=TWINS, E=noise(16, 16, seed=1), **options)


@pytest.mark.parametrize(
    "make", [pixels, lambda **o: ranks("ArgMax", **o), lambda **o: ranks("TopK", **o), routed]
)
def test_tipped_decision_agrees(make):
    report = normfold.check(make(), make(rescaled=True))
    assert report and any("near tie" in note for note in report.notes), report.explanation


def test_other_decision_differs():
    assert normfold.check(pixels(), pixels("Floor")).verdict == "differ"
    assert normfold.check(ranks("TopK"), ranks("v, y = TopK<largest=0>(s, k)")).verdict == "differ"


def detector(boxes, labels):
    body = f"""v, i = TopK(scores, k) turned = Gather(i, backwards)
        found = Gather(boxes, {boxes}) labels = Mod({labels}, classes)"""
    text = (
        f"(float[40] scores, float[40,4] boxes) => (float[9,4] found, int64[9] labels) {{ {body} }}"
    )
    return graph(text, k=[9], backwards=np.arange(9)[::-1].copy(), classes=5)


def test_detections_match_in_any_order_but_keep_their_labels():
    assert normfold.check(detector("i", "i"), detector("turned", "turned"))
    assert normfold.check(detector("i", "i"), detector("turned", "i")).verdict == "differ"
