"""Excuse the failures that a later layer undoes, as when a tool rescales a tensor on purpose.

The candidate goes on from its own result of each failing layer. That is a fault unless the
difference is gone again before it reaches an output.
"""

from dataclasses import dataclass, replace
from typing import Any

from normfold.graph.dataflow import Dataflow
from normfold.verify.measure import noise
from normfold.verify.measure.losses import Judge, Layer
from normfold.verify.pair.segments import FORGETFUL
from normfold.verify.pair.steps import Steps

_CANCELLED = 20  # dB by which one op must lift the ratio for a difference to count as cancelled.
_CLEAN = 45  # dB from which that is told apart from a fault that other noise drowns.
_ROUNDS = 3  # Each settles one fault, whose noise kept the layers after it from being excused.


@dataclass
class _Taint:
    """Of a tensor that was computed from the candidate's own results of failing layers."""

    sources: frozenset[str]
    snr: float
    limit: float


@dataclass
class Undoing:
    """`order` has the index and the outputs of each node; `layers` is by the candidate's names."""

    flow: Dataflow
    order: list[tuple[int, list[str]]]
    steps: Steps
    judge: Judge
    partner: dict[str, str]
    layers: dict[str, Layer]

    def run(self) -> dict[str, Layer]:
        """The layers without the excused ones."""
        failing = [name for name, layer in self.layers.items() if not layer.passes]
        for _ in range(_ROUNDS):
            spreading = self._reaching_an_output(set(failing))
            for name in set(failing) - spreading:
                self._excuse(name)
            guilty = [name for name in failing if name in spreading]
            failing = [name for name in guilty[1:] if self.layers[name].cause != noise.CLIPPED]
            if not failing:
                break
        return self.layers

    def _excuse(self, name: str) -> None:
        layer = self.layers.pop(name)
        if layer.cause == noise.OVERFLOW:  # As in the cube of a Gelu, which a Tanh then flattens.
            cause = f"{layer.cause}, without effect"
            self.layers[name] = replace(layer, snr=layer.limit, passes=True, cause=cause)

    def _reaching_an_output(self, failing: set[str]) -> set[str]:
        steps, taints = self.steps.fork(), dict[str, _Taint]()
        for index, outputs in self.order:
            reads = [taints[name] for name in self.flow.reads[index] if name in taints]
            if not reads and failing.isdisjoint(outputs):
                continue
            taint = _Taint(
                frozenset(failing.intersection(outputs)).union(*(item.sources for item in reads)),
                min((item.snr for item in reads), default=noise.MOST_DB),
                min((item.limit for item in reads), default=noise.MOST_DB),
            )
            taints |= dict.fromkeys(outputs, taint)
            for name, value in (
                steps.run(outputs).items() if steps.is_worth_running(outputs) else ()
            ):
                measured = self._measured(name, value, taint)
                if reads and measured is not taint and self._is_healed(name, taint, measured):
                    del taints[name]
                else:
                    taints[name] = measured
                    steps.keep(name, value)
        at_outputs = (taints[name].sources for name in self.flow.outputs if name in taints)
        constants = failing - self.flow.varying  # Nothing comes after these to undo them.
        return constants.union(*at_outputs)

    def _measured(self, name: str, value: Any, taint: _Taint) -> _Taint:
        layer = self.layers.get(name)
        partner = layer.name if layer else self.partner.get(name)
        snr = None if partner is None else self.judge.snr(partner, value)
        limit = min(taint.limit, layer.limit) if layer else taint.limit
        return taint if snr is None else _Taint(taint.sources, snr, limit)

    def _is_healed(self, name: str, before: _Taint, after: _Taint) -> bool:
        is_undone = name in before.sources  # On the reference's inputs it failed.
        op_type = self.flow.nodes[self.flow.position[name]].op_type
        is_cancelled = op_type in FORGETFUL and after.snr >= max(_CLEAN, before.snr + _CANCELLED)
        causes = {self.layers[source].cause for source in before.sources}
        is_harmless = causes <= {noise.UNDERFLOW, noise.OVERFLOW}
        return after.snr >= after.limit and (is_undone or is_cancelled or is_harmless)
