"""Print the races of many nets, with normfold's gain over the faster peer that works."""

import statistics
from collections.abc import Mapping

from tools.cuda import forms, nets
from tools.cuda.race import Cell, Results, captured
from tools.tables import print_table

_LEAST_DECIBELS = 20  # Below this an output is a tenth wrong.
_LISTED_KERNELS = 8


def works(cell: Cell) -> bool:
    return "ms" in cell and (cell.get("dB") or 0) >= _LEAST_DECIBELS


def gain(cells: Mapping[str, Cell], form: str) -> float | None:
    """Over the faster peer that works, or over float32 if neither does."""
    peers = [cells[peer] for peer in forms.PEERS if works(cells.get(peer, {}))]
    rivals = [cell["ms"] for cell in peers or [cells.get(forms.REFERENCE, {})] if "ms" in cell]
    return min(rivals) / cells[form]["ms"] if rivals and works(cells.get(form, {})) else None


def captured_where_allowed(results: Results, size: str) -> dict[str, Cell]:
    """A form that cannot be captured competes with its plain time."""
    replayed = results.get(captured(size), {})
    return {
        form: replayed[form] if works(replayed.get(form, {})) else cell | {"is_plain": True}
        for form, cell in results[size].items()
    }


def _shown(cell: Cell | None, form: str) -> str:
    if cell is None:
        return ""
    if "ms" not in cell:
        return "fails"
    text = f"{cell['ms']:.2f}" + ("*" if cell.get("is_plain") else "")
    if form == forms.REFERENCE or "dB" not in cell:
        return text
    return f"{text} (NaN)" if cell["dB"] is None else f"{text} ({cell['dB']:.0f} dB)"


def _print_case(title: str, table: Mapping[str, Mapping[str, Cell]]) -> None:
    labels = list(dict.fromkeys([*forms.FORMS, *(f for cells in table.values() for f in cells)]))
    ours = [form for form in labels if form not in (forms.REFERENCE, *forms.PEERS)]
    gains = {form: {name: gain(cells, form) for name, cells in table.items()} for form in ours}
    rows = [
        [name, *(_shown(cells.get(form), form) for form in labels)]
        + [f"{gains[form][name]:.2f}×" if gains[form][name] else "" for form in ours]
        for name, cells in table.items()
    ]
    known = [[value for value in gains[form].values() if value] for form in ours]
    summaries = {"Geometric mean": statistics.geometric_mean, "Median": statistics.median}
    for label, summary in (summaries | {"Worst": min}).items():
        figures = [f"{summary(values):.2f}×" if values else "" for values in known]
        rows.append([label, *[""] * len(labels), *figures])
    counts = [f"{len(values)} of {len(table)}" for values in known]
    rows.append(["Nets counted", *[""] * len(labels), *counts])
    print_table([title, *labels, *(f"Gain of {form}" for form in ours)], rows)


def _print_kernels(title: str, kernels: list[tuple[str, int, float]]) -> None:
    total = sum(spent for *_, spent in kernels)
    print(f"\n{title}: {sum(count for _, count, _ in kernels)} kernels, {total:.0f} µs")
    for kernel, count, spent in kernels[:_LISTED_KERNELS]:
        print(f"{spent / total:5.0%} {count:4} × {kernel[:120]}")


def print_standings(races: Mapping[str, Results]) -> None:
    problems: dict[str, None] = {}
    for name, results in races.items():
        for case, cells in results.items():
            for form, cell in cells.items():
                if cell.get("kernels"):
                    _print_kernels(f"{name}, {form}, {case}", cell["kernels"])
                if "error" in cell and (case in nets.SIZES or forms.is_ours(form)):
                    problems[f"{name}, {form}: {cell['error'][:200]}"] = None
                elif forms.is_ours(form) and not works(cell):
                    problems[f"{name}, {form}, {case}: not shown to be accurate"] = None
    print("", *problems, sep="\n")
    for size in nets.SIZES:
        if any(captured(size) in results for results in races.values()):
            table = {name: captured_where_allowed(results, size) for name, results in races.items()}
            _print_case(f"ms, {captured(size)} (* is not)", table)
    for size in nets.SIZES:
        _print_case(f"ms, {size}", {name: results[size] for name, results in races.items()})
