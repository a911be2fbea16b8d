"""A layer that writes to a changed stream is judged alone, though the stream is far louder."""

import numpy as np
import pytest

import normfold
from tests.helpers import graph, noise

WIDTH, DEPTH, FAULTY = 64, 6, 3
BLOCK = """m{0} = LayerNormalization<epsilon=1e-9>(s{0}, G) u{0} = MatMul(m{0}, W{0})
    h{0} = Tanh(u{0}) o{0} = MatMul(h{0}, V{0}) s{1} = Add(s{0}, o{0}) """
ROWS = f"float[n,32,{WIDTH}]"


def weights():
    found = {"G": np.ones(WIDTH), "E": noise(WIDTH, WIDTH)}
    for at in range(DEPTH):
        found[f"W{at}"] = noise(WIDTH, WIDTH, seed=at + 1) / 8
        found[f"V{at}"] = (noise(WIDTH, WIDTH, seed=at + 11) + noise(WIDTH, 1, seed=at)) / 6
    return found


def body(start):
    blocks = "".join(BLOCK.format(at, at + 1) for at in range(DEPTH))
    return f"s0 = MatMul({start}, E) {blocks} z = LayerNormalization<epsilon=1e-9>(s{DEPTH}, G)"


def reference(text=None, **further):
    text = f"({ROWS} x) => ({ROWS} y) {{ {text or body('x')} y = Identity(z) }}"
    return graph(text, 23, **weights() | further)


def candidate(factor, is_centred, fault=1):
    """In float16, with the stream changed in all that writes to it."""
    numbers, text = weights(), body("a")
    numbers[f"V{FAULTY}"] = numbers[f"V{FAULTY}"] * fault
    for name in (name for name in numbers if name[0] in "EV"):
        mean = numbers[name].mean(1, keepdims=True) if is_centred else 0
        numbers[name] = (numbers[name] - mean) * factor
    if is_centred:
        text = text.replace("LayerNormalization", "RMSNormalization")
    text = f"({ROWS} x) => ({ROWS} y) {{ a = Cast<to=10>(x) {text} y = Cast<to=1>(z) }}"
    return graph(text, 23, **{name: np.float16(value) for name, value in numbers.items()})


CHANGES = [(1 / 8, False), (1, True), (1 / 8, True)]


@pytest.mark.parametrize("fault", [1.02, 1 + 0.02 * noise(WIDTH, WIDTH)], ids=["gain", "noise"])
@pytest.mark.parametrize(("factor", "is_centred"), CHANGES)
def test_a_fault_of_two_percent_is_found_and_placed(factor, is_centred, fault):
    report = normfold.check(reference(), candidate(factor, is_centred, fault), lossy=True)
    assert report.verdict == "differ" and f"at layer 'o{FAULTY}'" in report.explanation


@pytest.mark.parametrize(("factor", "is_centred"), [*CHANGES, (1 / 7.8, False), (1 / 7.8, True)])
def test_a_stream_may_have_any_factor_and_lose_its_mean(factor, is_centred):
    report = normfold.check(reference(), candidate(factor, is_centred), lossy=True)
    assert report, report.explanation


def test_a_small_branch_that_was_merged_into_the_layer_is_no_fault():
    whole, small = weights()[f"V{FAULTY}"], noise(WIDTH, WIDTH, seed=99) / 150
    branch = "t = Add(s{0}, o{0}) e = MatMul(h{0}, small) s{1} = Add(t, e)"
    plain = "s{1} = Add(s{0}, o{0})"
    text = body("x").replace(*(own.format(FAULTY, FAULTY + 1) for own in (plain, branch)))
    branched = reference(text, small=small, **{f"V{FAULTY}": whole - small})
    report = normfold.check(branched, candidate(1 / 8, is_centred=True), lossy=True)
    assert report, report.explanation


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fault", [0, 6e4], ids=["dead", "overflows"])
def test_a_layer_that_fits_nothing_fails_with_its_stream(fault):
    broken = candidate(1 / 2, is_centred=True, fault=fault)
    assert normfold.check(reference(), broken, lossy=True).verdict == "differ"
