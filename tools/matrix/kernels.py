"""Write the table of what each runtime loses as the opset rises, and what old releases lack.

Each op is run alone. For onnxruntime its registry is read too, which is all that tells of CUDA.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from normfold.targets import catalog, measured
from normfold.targets.onnxruntime import BEFORE_TARGETS, ONNXRUNTIME
from tools.forms.graphs import Graph
from tools.matrix import examples, runtimes
from tools.matrix.runtimes import PLACES, Run

_RELEASES = {f"onnxruntime:{v}": own for v, own in (BEFORE_TARGETS | ONNXRUNTIME.releases).items()}
_CODES = ("int4", "uint4", "int2", "uint2", "float8e4m3fn", "float8e5m2")


def _by_opset(pairs: Iterable[tuple[int, str]]) -> dict[str, str]:
    found = defaultdict(list)
    for opset, op_type in sorted(set(map(tuple, pairs))):
        found[str(opset)].append(op_type)
    return {opset: " ".join(ops) for opset, ops in found.items()}


def _registry(python: Path | str) -> dict[str, Any]:
    return json.loads(subprocess.check_output([python, Path(__file__).with_name("registry.py")]))


def _dequantizes(run: Run, name: str, opset: int) -> bool:
    codes = helper.make_tensor("codes", getattr(TensorProto, name.upper()), [4], [1] * 4)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": {min(opset, 25)}]>
        g (float x) => (float[4] y) {{ y = DequantizeLinear(codes, x) }}"""
    )
    model.graph.initializer.append(codes)
    return not run(model, {"x": np.array(1, np.float32)}).problem


def _multiplies(run: Run, bits: int) -> bool:
    g = Graph("float32")
    weights = g.constant(np.ones((4, 1, 4 * bits)), "uint8"), g.weight(4)
    model = g.model(
        g.own("MatMulNBits", g.input(1, 32), *weights, K=32, N=4, bits=bits, block_size=32)
    )
    model.ir_version, model.opset_import[0].version = 8, examples.FIRST
    return not run(model, g.feeds()).problem


def _knows(run: Run, op_type: str) -> bool:
    """The node is not valid, but an op that is there gets another complaint."""
    g = Graph("float32")
    model = g.model(g.own(op_type, g.input(1)))
    model.ir_version, model.opset_import[0].version = 8, examples.FIRST
    return "not a registered" not in run(model, g.feeds()).problem


def _lacks(run: Run, newest: Iterable[str], opset: int) -> dict[str, str]:
    found = {
        "ops": [op_type for op_type in newest if not _knows(run, op_type)],
        "types": [name for name in _CODES if not _dequantizes(run, name, opset)],
        "bits": [str(bits) for bits in (2, 8) if not _multiplies(run, bits)],
    }
    return {kind: " ".join(names) for kind, names in found.items() if names}


def measure(name: str, folder: Path) -> dict[str, dict[str, str]]:
    """Its rows of the table."""
    target = _RELEASES.get(name) or catalog.resolve([PLACES[name].target], lambda engine: None)
    highest = target.max_opset or examples.HIGHEST_WRITTEN
    with runtimes.opened(name, folder) as run:
        lost = list(examples.lost(run, highest))
        if name not in _RELEASES:
            return {"lost": _by_opset(lost)}
        lacks = _lacks(run, _registry(sys.executable)["own ops"], highest)
    if PLACES[name].target:  # Older wheels do not show their registry.
        lost += _registry(runtimes.python_of(name, folder))["lost"].get("CPU", [])
    return {"lost": _by_opset(lost), "lacks": lacks}


def record(name: str, rows: dict[str, dict[str, str]]) -> None:
    print(name, rows, flush=True)
    table = json.loads(measured.TABLE.read_bytes())
    for part, row in rows.items():
        table[part][name] = row
    measured.TABLE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runtimes that need an environment")
    parser.add_argument("--runtime", action="append", choices=PLACES, help="default: all")
    parser.add_argument(
        "--gpu-python", action="append", default=[], help="one with onnxruntime-gpu; repeatable"
    )
    arguments = parser.parse_args()
    for found in map(_registry, arguments.gpu_python):
        name = "onnxruntime-gpu:" + found["version"].rpartition(".")[0]
        record(name, {"lost": _by_opset(found["lost"]["CUDA"])})
    for name in arguments.runtime or PLACES:
        record(name, measure(name, arguments.folder))


if __name__ == "__main__":
    main()
