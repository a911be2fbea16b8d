"""Time the forms of one net in interleaved runs, and compare their outputs with the reference's."""

import statistics
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tools.cuda import forms, nets
from tools.cuda.workers import Crew, Failure, Worker

_ROUNDS = 3

Cell = dict[str, Any]
"""For one form and case: `ms` and `dB` (None for NaN) and perhaps `kernels`, or else `error`."""
Results = dict[str, dict[str, Cell]]
"""By case, such as "small" or "large, captured", and then by form."""


@dataclass(frozen=True)
class Settings:
    """`seconds` is for each round of each cell, and `patience` for loading one form."""

    folder: Path
    forms: tuple[str, ...]
    device: str
    seconds: float
    patience: float
    captures: bool
    profiles: bool


def captured(size: str) -> str:
    return f"{size}, captured"


def signal_to_noise(reference: np.ndarray, candidate: np.ndarray) -> float | None:
    """In decibels, and at most 200."""
    if not (np.isfinite(reference).all() and np.isfinite(candidate).all()):
        return None
    signal = np.square(reference, dtype=float).sum() + 1e-100
    noise = np.square(reference.astype(float) - candidate).sum()
    return round(float(-10 * np.log10(max(noise / signal, 1e-20))), 1)


class Race:
    """One net. `results` fills as it runs."""

    def __init__(self, name: str, settings: Settings, crew: Crew) -> None:
        self._name, self._settings, self._crew = name, settings, crew
        self._inputs = {size: nets.inputs_of(settings.folder, name, size) for size in nets.SIZES}
        self._workers: dict[str, Worker] = {}
        self._references: dict[str, np.ndarray] = {}
        self.results: Results = {size: {} for size in nets.SIZES}

    def run(self) -> None:
        settings = self._settings
        try:
            for form in settings.forms:
                if forms.path_of(settings.folder, self._name, form).exists():
                    with_torch = settings.profiles and forms.is_ours(form)
                    self._workers[form] = self._crew.borrow(with_torch)
                elif forms.applies(self._name, form):
                    for cells in self.results.values():
                        cells[form] = {"error": forms.why_absent(settings.folder, self._name, form)}
            self._time(self._workers, is_captured=False)
            if settings.captures:
                self._time(self._that_ran(), is_captured=True)
            if settings.profiles:
                self._profile({f: w for f, w in self._that_ran().items() if forms.is_ours(f)})
        finally:
            for worker in self._workers.values():
                self._crew.give_back(worker)

    def _that_ran(self) -> dict[str, Worker]:
        return {
            form: worker
            for form, worker in self._workers.items()
            if any("ms" in self.results[size][form] for size in nets.SIZES)
        }

    def _load(self, workers: Mapping[str, Worker], is_captured: bool) -> dict[str, dict[str, Any]]:
        """For each form and size, a sample of the output or a `Failure`."""
        settings = self._settings

        def load(form: str) -> dict[str, Any]:
            path = forms.path_of(settings.folder, self._name, form)
            request = "load", path, settings.device, self._inputs, is_captured
            answer = workers[form].ask(*request, patience=settings.patience)
            if isinstance(answer, Failure):
                return dict.fromkeys(nets.SIZES, answer)
            if any(isinstance(sample, Failure) for sample in answer.values()):
                workers[form].is_reusable = False
            return dict(answer)

        with ThreadPoolExecutor(len(workers) or 1) as pool:
            return dict(zip(workers, pool.map(load, workers)))

    def _time(self, workers: Mapping[str, Worker], is_captured: bool) -> None:
        samples = self._load(workers, is_captured)
        with self._crew.only(workers.values()):
            for size in nets.SIZES:
                outcomes = {form: samples[form][size] for form in workers}
                case = captured(size) if is_captured else size
                cells = self.results.get(case, {}) | self._cells(size, outcomes)
                self.results = self.results | {case: cells}

    def _cells(self, size: str, outcomes: dict[str, Any]) -> dict[str, Cell]:
        times: dict[str, list[float]] = {form: [] for form in outcomes}
        for form in [*outcomes] * _ROUNDS:
            if not isinstance(outcomes[form], Failure):
                answer = self._workers[form].ask("time", size, self._settings.seconds)
                if isinstance(answer, Failure):
                    outcomes[form] = answer
                else:
                    times[form] += answer
        if isinstance(outcomes.get(forms.REFERENCE), np.ndarray):
            self._references.setdefault(size, outcomes[forms.REFERENCE])
        cells: dict[str, Cell] = {}
        for form, outcome in outcomes.items():
            if isinstance(outcome, Failure):
                cells[form] = {"error": outcome.reason}
                continue
            cells[form] = {"ms": round(statistics.median(times[form]), 4)}
            if size in self._references:
                cells[form]["dB"] = signal_to_noise(self._references[size], outcome)
        return cells

    def _profile(self, workers: Mapping[str, Worker]) -> None:
        if self._settings.captures:
            self._load(workers, is_captured=False)
        for worker in workers.values():  # The profiler is slow to start, so others may go on.
            worker.ask("kernels", nets.SIZES[0], patience=self._settings.patience)
        with self._crew.only(workers.values()):
            for size in nets.SIZES:
                for form, worker in workers.items():
                    answer = worker.ask("kernels", size)
                    if not isinstance(answer, Failure):
                        self.results[size][form] = self.results[size][form] | {"kernels": answer}
