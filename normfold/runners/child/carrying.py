"""Run a model step by step. Its state stays where it runs, and need not be sent back and forth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def handed_on(
    state: dict[str, Any], outputs: dict[str, Any], links: dict[str, str]
) -> dict[str, Any]:
    """The next state. Where a merged decoder gives an empty tensor, the old one still holds."""
    made = {name: outputs[o] for o, name in links.items() if np.size(outputs.get(o, ()))}
    return {**state, **{n: v.astype(state[n].dtype, copy=False) for n, v in made.items()}}


class Carrier:
    """`links` has the input that each output becomes."""

    def __init__(
        self, run: Callable[[dict[str, Any]], dict[str, Any]], links: dict[str, str]
    ) -> None:
        self._run, self._links = run, links
        self._lanes: dict[int, dict[str, Any]] = {0: {}}

    def step(self, feeds: dict[str, Any], lane: int = 0) -> dict[str, Any]:
        """The outputs that are no state, if there are such.

        Feeds that hold a state start anew. Another `lane` branches off lane 0 at its first step.
        """
        if start := {name: feeds[name] for name in self._links.values() if name in feeds}:
            self._lanes = {0: start}
        state = self._lanes.get(lane, self._lanes[0])
        outputs = self._run({**feeds, **state})
        self._lanes[lane] = handed_on(state, outputs, self._links)
        return {name: own for name, own in outputs.items() if name not in self._links} or outputs

    def state(self) -> dict[str, Any]:
        return self._lanes[0]
