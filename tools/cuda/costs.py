"""Measure the microseconds that each form of each site takes on CUDA. Needs onnxruntime-gpu.

The table has, for each site, type and form, one entry for each of the site's shapes: the time, or
the key of a refusal, or null where the form does not apply or has not been measured.
What the file has already is kept, so a run that was stopped can go on.

Each time is the median of 15 replays of a CUDA graph that holds 4 to 64 copies of the form, less
the time of an idle graph, for one copy. The optimizer is off and the provider's options are the
defaults, so float32 uses TF32. The copies share their inputs and weights. On a second H100, half
of the times were within 0.5%, 95% within 5%, and the worst 66% off.

Seen beside the table, on that card:
- `fuse_conv_bias` does nothing for a float16 Conv with the channels first, and slows a NhwcConv
  on an RGB image up to 2.4 times. On seven whole nets it gave 0.91 to 1.15 times the speed of
  Adds, and added 1 to 7 s to the first run. So no result relies on it.
- onnxruntime's optimizer folds an Add back into a Conv's bias, but not into a NhwcConv's.
- FusedConv runs only in float32, and GroupQueryAttention only in half precision.
- With the channels last, a large Pad takes about 30 times as long, and a linear Resize can end in
  an illegal memory access. Pools have such kernels only in an internal domain.
"""

import argparse
import json
import math
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from normfold.targets import cuda
from tools.cuda import machine
from tools.cuda.replay import Trial, timed, with_idle_node
from tools.cuda.sites import SITES
from tools.forms.graphs import Graph

TABLE = cuda.TABLE
TYPES = ("float16", "float32")
_LARGE = 4_000_000  # Elements, from which a few copies outweigh the timer's noise.
_FEW_COPIES = 4


class Cell(NamedTuple):
    """One entry of the table."""

    site: str
    dtype: str
    form: str
    shape: tuple[int, ...]


def trial(cell: Cell) -> Trial:
    site, g = SITES[cell.site], Graph(cell.dtype)
    results = site.forms(*cell.shape)[cell.form](g)
    is_large = any(math.prod(shape) > _LARGE for shape, _ in g.inputs.values())
    copies = _FEW_COPIES if is_large else site.copies
    return Trial(with_idle_node(g.model(results, copies)), g.feeds(), copies, site.options)


def cells(names: list[str], types: list[str]) -> list[Cell]:
    return [
        Cell(name, dtype, form, shape)
        for dtype in types
        for name in names
        for shape in SITES[name].shapes
        for form in SITES[name].forms(*shape)
    ]


def _place(table: dict[str, Any], cell: Cell) -> tuple[list[Any], int]:
    """The cell's row, which is added if need be, and its column."""
    site = SITES[cell.site]
    head = {"axes": site.axes, "shapes": ["x".join(map(str, shape)) for shape in site.shapes]}
    if table["sites"].get(cell.site, {}).get("shapes") != head["shapes"]:
        table["sites"][cell.site] = head
    rows = table["sites"][cell.site].setdefault(cell.dtype, {})
    return rows.setdefault(cell.form, [None] * len(site.shapes)), site.shapes.index(cell.shape)


def entry(table: dict[str, Any], cell: Cell) -> float | str | None:
    row, column = _place(table, cell)
    return row[column]


def record(table: dict[str, Any], cell: Cell, found: float | str) -> None:
    row, column = _place(table, cell)
    if isinstance(found, str):
        keys = {reason: key for key, reason in table["refusals"].items()}
        row[column] = keys.get(found, f"r{len(keys) + 1}")
        table["refusals"][row[column]] = found
    else:
        row[column] = round(found, 1) if found < 100 else round(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help=f"a JSON file, such as {TABLE.name} beside this")
    parser.add_argument("--site", action="append", choices=SITES, help="default: all")
    parser.add_argument("--type", action="append", choices=TYPES, help="default: both")
    parser.add_argument("--processes", type=int, default=max(1, (os.cpu_count() or 1) * 3 // 4))
    arguments = parser.parse_args()
    here, path = machine.described(), arguments.table
    table: dict[str, Any] = {"machine": here, "sites": {}, "refusals": {}}
    if path.exists() and (table := json.loads(path.read_bytes()))["machine"] != here:
        parser.error(f"{path} was measured on {table['machine']}; name a new file")
    asked = cells(arguments.site or list(SITES), arguments.type or list(TYPES))
    wanted = [cell for cell in asked if entry(table, cell) is None]
    for found in timed([partial(trial, cell) for cell in wanted], arguments.processes):
        for index, result in found.items():
            record(table, wanted[index], result)
        machine.save(table, path)
        left = [cell for cell in wanted if entry(table, cell) is None]
        print(f"{len(left)} of {len(asked)} are left", flush=True)


if __name__ == "__main__":
    main()
