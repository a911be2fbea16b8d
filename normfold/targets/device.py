"""A device beside the CPU: which nodes it has kernels for, and what those want from the host."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from normfold.targets.rules import Call, Rule


@dataclass(frozen=True)
class Device:
    """Ops are named by their type, which follows their domain and a space if they have one.

    `table` is as `tools/cuda/kernels.py` writes it: for each op and from each of some opsets on,
    the types that each input must not have, or null where there is no kernel at all.
    """

    table: Path
    lost_since: Mapping[str, int]  # What an older release lacks beyond that, by the opset.
    declined: tuple[Rule, ...]  # Nodes that it leaves to the CPU, though it has their kernel.
    host_inputs: Mapping[str, Container[int]]  # Those that a kernel reads on the host.
    sizing_ops: Container[str]  # The size of their result depends on the data.

    @cached_property
    def _ops(self) -> dict[str, dict[str, Any]]:
        return dict(json.loads(self.table.read_bytes())["ops"])

    def lacking_inputs(self, call: Call) -> list[int] | None:
        """The inputs whose types no kernel takes. None if there is none for any type."""
        name = name_of(call.domain, call.op_type)
        reached = [
            row for since, row in self._ops.get(name, {}).items() if int(since) <= call.opset
        ]
        is_lost = name in self.lost_since and self.lost_since[name] <= call.opset
        if is_lost or not reached or reached[-1] is None:
            return None
        return [
            index
            for index, given in enumerate(call.inputs)
            if given and given.dtype in reached[-1].get(str(index), "").split()
        ]

    def has_kernel(self, call: Call) -> bool:
        return self.lacking_inputs(call) == [] and self.refusal(call) is None

    def refusal(self, call: Call) -> Rule | None:
        return next((rule for rule in self.declined if rule.forbids(call)), None)


def name_of(domain: str, op_type: str) -> str:
    return f"{domain} {op_type}" if domain else op_type
