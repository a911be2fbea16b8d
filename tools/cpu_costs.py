"""Measure the microseconds that each form of each site takes on the CPU.

Each is the geometric mean of the medians on one thread and on two. The optimizer is off, so that
each form runs as it is written.
"""

import argparse
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import onnxruntime as ort

from normfold.targets import cpu
from tools.cuda import machine
from tools.cuda.sites import SITES, shapes
from tools.forms.graphs import Form, Graph

_ROWS = "1x1x576 1x20x576 1x128x384 8x128x768 1x1500x384"
_IMAGES = "1x8x4 1x256x14 1x256x40"
SHAPES = {
    "attention": "1x16x12x32 1x128x12x32 8x128x12x64 1x512x12x64 1x1500x6x64 1x1024x1x512",
    "grouped attention": """1x16x0x9x3x64 1x512x0x9x3x64 1x1x32x9x3x64 1x1x1024x9x3x64
        8x1x256x12x12x64""",
    "rotary": "1x1x9x64 1x16x9x64 1x512x9x64",
    "residual norm": _ROWS,
    "narrow norm": "1x4096x32 1x3136x96",
    "activation": "1x1x1536 1x20x1536 1x128x1536 1x1500x1536",
    "product": "1x576x576 20x576x576 128x384x384 1500x384x384 1024x768x768",
    "elementwise": _IMAGES,
    "movement": _IMAGES,
}
_COPIES, _ROUNDS = 4, 15


def _loaded(form: Form, threads: int) -> tuple[ort.InferenceSession, dict[str, Any]] | None:
    g, options = Graph("float32"), ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = g.model(form(g), _COPIES)
    try:
        session = ort.InferenceSession(model.SerializeToString(), options)
        session.run(None, g.feeds())
    except Exception:  # onnxruntime's exceptions share no narrower base class.
        return None
    return session, g.feeds()


def _medians(forms: dict[str, Form], threads: int) -> dict[str, float]:
    """Of those that run, in turns, so that a slow spell of the machine hits them all."""
    loaded = {name: found for name, form in forms.items() if (found := _loaded(form, threads))}
    times: dict[str, list[float]] = {name: [] for name in loaded}
    for _ in range(_ROUNDS):
        for name, (session, feeds) in loaded.items():
            session.run(None, feeds)
            start = time.perf_counter()
            session.run(None, feeds)
            times[name].append(1e6 * (time.perf_counter() - start) / _COPIES)
    return {name: statistics.median(own) for name, own in times.items()}


def timed(forms: dict[str, Form]) -> dict[str, float]:
    one, two = _medians(forms, 1), _medians(forms, 2)
    return {name: round(statistics.geometric_mean([one[name], two[name]]), 1) for name in one}


def measured(name: str) -> dict[str, Any]:
    site, sizes = SITES[name], shapes(SHAPES[name])
    columns = [timed(site.forms(*shape)) for shape in sizes]
    forms = dict.fromkeys(form for column in columns for form in column)
    return {
        "axes": site.axes,
        "shapes": SHAPES[name].split(),
        "float32": {form: [column.get(form) for column in columns] for form in forms},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help=f"a JSON file, such as {cpu.TABLE.name}")
    parser.add_argument("--processor", default=platform.machine(), help="its name, for the table")
    arguments = parser.parse_args()
    here = {"processor": arguments.processor, "onnxruntime": ort.__version__}
    machine.save({"machine": here, "sites": {n: measured(n) for n in SHAPES}}, arguments.table)


if __name__ == "__main__":
    main()
