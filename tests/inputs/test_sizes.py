"""Made-up sizes coincide only where the model needs that."""

import pytest

import normfold
from tests.helpers import graph
from tests.inputs.test_inputs import made_up

HEIGHT, WIDTH = 2, 3


def padded(side, window, stride=1):
    """Pads the width by what `side` lacks to a whole window. Takes multiples of `stride`."""
    text = f"""(float[n,1,h,w] x) => (float[n,1,h,v] y, float[n,?,?,?] blocks) {{
        s = Shape(x) d = Gather(s, side) r = Mod(d, window) k = Sub(window, r) m = Mod(k, window)
        pads = Concat<axis=0>(zeros, m) y = Pad(x, pads)
        blocks = SpaceToDepth<blocksize={stride}>(x) }}"""
    return graph(text, side=[side], window=[window], zeros=[0] * 7)


@pytest.mark.parametrize(
    ("window", "stride"), [(2, 1), (7, 1), (8, 1), (32, 1), (4, 2), (16, 8), (32, 16)]
)
def test_padding_by_the_wrong_side_differs(window, stride):
    right, wrong = (padded(side, window, stride) for side in (WIDTH, HEIGHT))
    assert normfold.check(right, wrong).verdict == "differ"
    assert normfold.check(right, padded(-1, window, stride))


def test_sides_are_equal_where_they_must_be():
    square = graph("(float[n,1,h,w] x) => (float[n,1,h,w] y) { y = MatMul(x, x) }")
    sides = {feeds["x"].shape[2:] for feeds in made_up(square)}
    assert sides == {(32, 32), (48, 48), (33, 33)}


def test_images_that_must_be_alike_are_not_all_square():
    both = graph("(float[n,1,h,w] a, float[n,1,i,j] b) => (float[n,1,h,w] y) { y = Add(a, b) }")
    assert any(feeds["a"].shape[HEIGHT] != feeds["a"].shape[WIDTH] for feeds in made_up(both))


def mean_score(count, rows):
    """Divides the summed scores of all keys by the number of rows in `count`."""
    text = f"""(float[{rows[0]},4] q, float[{rows[1]},4] k, float[{rows[2]},4] bias)
        => (float[?,1] y) {{
        keys = Add(k, bias) t = Transpose(keys) s = MatMul(q, t) total = ReduceSum(s, last)
        n = Shape<end=1>({count}) f = Cast<to=1>(n) y = Div(total, f) }}"""
    return graph(text, last=[1])


@pytest.mark.parametrize("rows", ["mnn", "mno", "???"])
def test_mixed_up_first_axes_differ(rows):
    assert normfold.check(mean_score("k", rows), mean_score("q", rows)).verdict == "differ"
    assert normfold.check(mean_score("k", rows), mean_score("bias", rows))


def test_first_axes_of_one_name_stay_equal():
    assert normfold.check(mean_score("k", "nnn"), mean_score("q", "nnn"))


@pytest.mark.parametrize("rows", ["mn", "??"])
def test_first_axes_are_equal_where_they_must_be(rows):
    text = f"(float[{rows[0]},4] a, float[{rows[1]},4] b) => (float[?,4] y) {{ y = Add(a, b) }}"
    assert [len(feeds["b"]) for feeds in made_up(graph(text))] == [2, 3, 2, 2]
