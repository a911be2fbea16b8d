"""Ties a test to one of the gate's tuned numbers."""

import pytest


def either_side(name, cases):
    """Runs a test on two values, one on each side of that number, each with its wanted result."""
    first, second = cases.values()
    assert first != second

    def decorate(test):
        test.limit_name = name
        ids = [f"{name}={value}" for value in cases]
        return pytest.mark.parametrize(("value", "wanted"), list(cases.items()), ids=ids)(test)

    return decorate
