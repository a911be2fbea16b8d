"""Write which ops and types the CUDA provider has kernels for, from its own registry.

It needs onnxruntime-gpu, which crashes here unless it can load TensorRT's libraries too.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as state

from normfold.ops.onnxruntime import DOMAIN
from normfold.ops.record import CHANNELS_LAST_DOMAIN
from tools.matrix.registry import serves

_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_TYPES = ("bool", *_INTEGERS, "float16", "bfloat16", "float", "double", "string")
# Functions that onnxruntime replaces by their bodies, all of whose nodes have kernels.
_INLINED = ("CastLike", "GroupNormalization", "Mish", "Swish")
_DOMAINS = ("", DOMAIN, CHANNELS_LAST_DOMAIN)


def _lacking(schema: Any, kernels: list[Any]) -> dict[int, str]:
    """For the first input of each type parameter, the common types that no kernel takes."""
    allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
    lacking = {}
    for index, slot in enumerate(schema.inputs):
        valid = allowed.pop(slot.typeStr, ())
        taken = {name for k in kernels for name in k.type_constraints.get(slot.typeStr, valid)}
        missing = set(valid) - taken
        if names := [name for name in _TYPES if f"tensor({name})" in missing]:
            lacking[index] = " ".join(names)
    return lacking


def table() -> dict[str, dict[int, dict[int, str] | None]]:
    registered = defaultdict(list)
    for kernel in state.get_all_opkernel_def():
        registered[kernel.provider, kernel.domain, kernel.op_name].append(kernel)
    ops: dict[str, dict[int, dict[int, str] | None]] = defaultdict(dict)
    schemas = [s for s in state.get_all_operator_schema() if s.domain in _DOMAINS]
    for schema in sorted(schemas, key=lambda s: (s.domain, s.name, s.since_version)):
        on_cuda, on_cpu = (
            [
                k
                for k in registered[p, schema.domain, schema.name]
                if serves(k, schema.since_version)
            ]
            for p in ("CUDAExecutionProvider", "CPUExecutionProvider")
        )
        is_inlined = not on_cpu and schema.name in _INLINED
        entry = _lacking(schema, on_cuda) if on_cuda else {} if is_inlined else None
        versions = ops[f"{schema.domain} {schema.name}".strip()]
        if entry != next(reversed(versions.values()), None):
            versions[schema.since_version] = entry
    return {name: versions for name, versions in ops.items() if versions}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    lines = ",\n".join(f" {json.dumps(op)}: {json.dumps(row)}" for op, row in table().items())
    path.write_text(f'{{"onnxruntime": "{ort.__version__}", "ops": {{\n{lines}\n}}}}\n', "utf-8")
