"""The gate has few tuned numbers, and none can move far without failing a test."""

from normfold.verify import limits
from tests.verify import test_limits_exact, test_limits_lossy

NAMES = {name for name in vars(limits) if not name.startswith("__")}


def test_every_number_has_a_case_on_either_side():
    tests = [*vars(test_limits_exact).values(), *vars(test_limits_lossy).values()]
    assert {test.limit_name for test in tests if hasattr(test, "limit_name")} == NAMES


def test_there_are_at_most_40_numbers():
    assert all(isinstance(getattr(limits, name), int | float) for name in NAMES)
    assert len(NAMES) <= 40
