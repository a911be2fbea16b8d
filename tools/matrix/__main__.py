"""Take small models through each runtime. Wherever the original works, the result must too.

It must load, agree and stay on the device, or normfold must refuse it. The exit status is 1 if not.
It needs the `runtimes` extra, and installs RKNN and old releases of onnxruntime in FOLDER. WebGPU
needs a Vulkan driver; for SwiftShader, set VK_ICD_FILENAMES and
ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1. That has no float16, so some results stay untried.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

import normfold
from models.corpus.catalog import built, inputs_of
from normfold.options import Feeds
from tests.cases import REGISTRY, judge
from tools.matrix import runtimes
from tools.matrix.judging import STILL_WORKS, WORKS, decibels
from tools.matrix.runtimes import PLACES, Ran, Run
from tools.tables import print_table

Subjects = dict[str, tuple[onnx.ModelProto, Feeds]]
VARIANTS = {
    "plain": {},
    "simplify": {"simplify": True},
    "float16-safe": {"precision": "float16-safe"},
    "float16": {"precision": "float16"},
}
_CORPUS = """keras_tf2onnx flax_jax2onnx paddle_cls densenet_ts13 style_ts11 style_tracked_dynamo
    unet_ts17 unet_dynamo gemma3_ts17 qwen3_dynamo_raw convnext_ts13"""
# onnxruntime leaves these on the CPU by choice, where they work on sizes.
_ON_SIZES = {"Shape", "Gather", "Concat", "Unsqueeze", "Squeeze", "Slice", "Max"}
_NO_HALF = "requires f16 but the device does not support it"  # As a software adapter of WebGPU.
_TARGETED = [name for name, place in PLACES.items() if place.target]
_COLUMNS = ("passed", "refused", "untried", "failed")


def _nets() -> Subjects:
    from tools.matrix import nets  # It imports torch.

    return nets.exported()


def _cases() -> Subjects:
    return {name: (case.model, case.feeds[0]) for name in REGISTRY for case in [REGISTRY[name]()]}


def _corpus() -> Subjects:
    paths = {name: built(name) for name in _CORPUS.split()}
    return {name: (onnx.load(path), dict(np.load(inputs_of(path)))) for name, path in paths.items()}


GROUPS = {"nets": _nets, "cases": _cases, "corpus": _corpus}


def _fault(ran: Ran, model: onnx.ModelProto, feeds: Feeds, least: float) -> str:
    if ran.problem or not ran.outputs:
        return ran.problem
    kept = decibels(judge.run(model, [feeds])[0], ran.outputs)
    return f"it keeps {kept:.0f} dB" if kept < least else ""


def outcomes(
    run: Run, target: str, model: onnx.ModelProto, feeds: Feeds, variants: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """For each variant, a column of the table and what is wrong. Nothing if the original fails."""
    before = run(model, feeds)
    if _fault(before, model, feeds, WORKS):
        return
    faults = {model.SerializeToString(): ""}
    for variant in variants:
        try:
            result = normfold.optimize(model, target=target, check=False, **VARIANTS[variant]).model
        except normfold.InputError:
            yield "refused", ""
            continue
        if (key := result.SerializeToString()) not in faults:
            after = run(result, feeds)
            old, new = ([op for op in ran.on_cpu if op not in _ON_SIZES] for ran in (before, after))
            moved = sorted(set(new) - set(old)) if len(new) > len(old) else []
            faults[key] = _fault(after, result, feeds, STILL_WORKS) or (
                f"{', '.join(moved)} went to the CPU" if moved else ""
            )
        if _NO_HALF in faults[key]:
            yield "untried", ""
        else:
            yield ("failed", f"{variant}: {faults[key]}") if faults[key] else ("passed", "")


def row(name: str, subjects: Subjects, variants: Sequence[str], folder: Path) -> list[object]:
    tally: Counter[str] = Counter()
    with runtimes.opened(name, folder) as run:
        for label, (model, feeds) in subjects.items():
            found = list(outcomes(run, PLACES[name].target, model, feeds, variants))
            tally.update(["works"] if found else [])
            tally.update(column for column, _ in found)
            for fault in (fault for _, fault in found if fault):
                print(f"{name}, {label}, {fault[:300]}", file=sys.stderr, flush=True)
    return [name, *(tally[column] for column in ("works", *_COLUMNS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runtimes that need an environment")
    parser.add_argument("--runtime", action="append", choices=_TARGETED, help="default: all")
    parser.add_argument("--group", action="append", choices=GROUPS, help="default: all")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("--only", default="", help="the models whose names have this in them")
    arguments = parser.parse_args()
    groups = (GROUPS[name]().items() for name in arguments.group or GROUPS)
    subjects = {name: item for group in groups for name, item in group if arguments.only in name}
    variants, names = arguments.variant or list(VARIANTS), arguments.runtime or _TARGETED
    rows = [row(name, subjects, variants, arguments.folder) for name in names]
    print_table(
        ["Runtime", f"Originals that work, of {len(subjects)}", *map(str.title, _COLUMNS)], rows
    )
    sys.exit(any(failed or not works for _, works, *_, failed in rows))


if __name__ == "__main__":
    main()
