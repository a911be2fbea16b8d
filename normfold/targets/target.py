"""A target: what one runtime can run, and what that costs. Passes ask it, and never its name."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from normfold.targets.costs import NO_KERNEL, USUAL, Cost
from normfold.targets.device import Device
from normfold.targets.rules import UNKNOWN, Call, Rule, Sizes
from normfold.targets.timings import Timings

OLDEST_RUNNABLE_OPSET = 7  # onnxruntime, which runs every check, has dropped the ones before.

FIRST_OPSET = {
    "InstanceNormalization": 6,
    "LayerNormalization": 17,
    "GroupNormalization": 21,  # Version 18 is deprecated, and the checker rejects it.
    "RMSNormalization": 23,
}


@dataclass(frozen=True)
class Traits:
    """What it is about a model that decides where it runs."""

    opset: int
    ir_version: int
    calls: Sequence[Call]  # One for all nodes that are alike, without types and shapes.
    foreign_ops: frozenset[str]  # Those outside the standard.
    has_functions: bool
    data_types: frozenset[str]  # Of its stored tensors.


class LostKernel(NamedTuple):
    """An op that has no kernel of some kind, such as `CUDA`, from an opset on."""

    kind: str
    op_type: str
    since: int


class Fusion(Enum):
    """A spelling that a runtime's own optimizer fuses, and that is therefore worth having."""

    TEXTBOOK_NORM = auto()  # The commonest one of LayerNorm and RMSNorm.
    TORCH_GROUP_NORM = auto()
    OLD_ATTENTION = auto()  # With the Softmax of opset 12 and before.


@dataclass(frozen=True)
class Target:
    """The facts about a runtime that decide which form a rewrite takes."""

    name: str
    max_opset: int | None = None
    max_ir_version: int | None = None
    takes_onnxruntime_ops: bool = False  # SimplifiedLayerNormalization and the like.
    own_ops: frozenset[str] = frozenset()  # Those of onnxruntime's that are written for it.
    takes_functions: bool = True  # Those that the model defines itself.
    lacking_types: frozenset[str] = frozenset()
    rules: tuple[Rule, ...] = ()  # No result breaks these.
    risks: tuple[Rule, ...] = ()  # An input may break these, but no rewrite leads into one.
    lost_kernels: frozenset[LostKernel] = frozenset()
    costs: Mapping[str, Cost] = field(default_factory=dict)  # By op type or `Pattern`.
    timings: Timings | None = None  # Of the forms among which its own ops are chosen.
    device: Device | None = None  # Where all of a model's work is to stay.
    fusions: frozenset[Fusion] = frozenset()
    unstable_ops: frozenset[str] = frozenset()  # Their variance is E[x²] − E[x]².
    # What the user is told, by the --precision that it goes with; "" is for any.
    advice: Mapping[str, str] = field(default_factory=dict)
    refused_precisions: Mapping[str, str] = field(default_factory=dict)  # With the way out.

    @property
    def any_name(self) -> str:
        """For a sentence about what one of several targets lacks."""
        return self.name.replace(" and ", " or ")

    def allows(self, opset: int) -> bool:
        return self.max_opset is None or opset <= self.max_opset

    def broken_rules(self, call: Call) -> list[Rule]:
        return [rule for rule in self.rules if rule.forbids(call)]

    def legal(self, call: Call) -> bool:
        return not self.broken_rules(call)

    def cost(self, op: str, dtype: str = "", shape: Sizes | None = None) -> float:
        """Of an op type or a `Pattern`, in passes over its result."""
        cost = self.costs.get(op, USUAL.get(op, 1))
        return cost(dtype, shape or ()) if callable(cost) else cost

    def runs_well(self, call: Call) -> bool:
        """Whether it is legal, and has a kernel."""
        x = call.inputs[0] or UNKNOWN
        return self.legal(call) and self.cost(call.op_type, x.dtype, x.shape) < NO_KERNEL

    def kernels_lost(self, op_types: Set[str], old: int, new: int) -> list[LostKernel]:
        """Those that these ops have at opset `old`, and not at `new`."""
        lost = (kernel for kernel in self.lost_kernels if old < kernel.since <= new)
        return sorted(kernel for kernel in lost if kernel.op_type in op_types)

    def objections(self, model: Traits) -> Iterator[str]:
        """Why the model does not load here, or means something else."""
        if not self.allows(model.opset):
            yield f"it has opset {model.opset}, and the highest there is {self.max_opset}"
        if model.ir_version > (self.max_ir_version or model.ir_version):
            yield f"it has IR version {model.ir_version}, which is above {self.max_ir_version}"
        if model.has_functions and not self.takes_functions:
            yield "it has local functions"
        for name in sorted(model.data_types & self.lacking_types):
            yield f"it has tensors of {name}"
        for rule in self.rules:
            if any(map(rule.forbids, model.calls)):
                yield f"the target {rule.because}"


def intersect(targets: Sequence[Target]) -> Target:
    """A target whose results suit every one of these: all their rules, and the worst costs."""

    def worst(op: str, dtype: str, shape: Sizes) -> float:
        return max(target.cost(op, dtype, shape) for target in targets)

    return Target(
        " and ".join(target.name for target in targets),
        max_opset=min((t.max_opset for t in targets if t.max_opset), default=None),
        max_ir_version=min((t.max_ir_version for t in targets if t.max_ir_version), default=None),
        takes_onnxruntime_ops=all(target.takes_onnxruntime_ops for target in targets),
        own_ops=frozenset.intersection(*(target.own_ops for target in targets)),
        takes_functions=all(target.takes_functions for target in targets),
        rules=tuple(dict.fromkeys(rule for target in targets for rule in target.rules)),
        risks=tuple(dict.fromkeys(rule for target in targets for rule in target.risks)),
        lost_kernels=frozenset(kernel for target in targets for kernel in target.lost_kernels),
        costs={op: partial(worst, op) for target in targets for op in target.costs},
        timings=targets[0].timings if len({t.timings for t in targets}) == 1 else None,
        device=targets[0].device if all(target.device for target in targets) else None,
        fusions=frozenset(fusion for target in targets for fusion in target.fusions),
        unstable_ops=frozenset(op for target in targets for op in target.unstable_ops),
        lacking_types=frozenset(name for target in targets for name in target.lacking_types),
        advice={name: text for target in targets for name, text in target.advice.items()},
        refused_precisions={k: why for t in targets for k, why in t.refused_precisions.items()},
    )


@dataclass(frozen=True)
class Family:
    """The releases of one runtime. Each entry holds from its version until the next one's."""

    label: str
    source: str  # What ran there: inference, a simulator, a parser or nothing.
    releases: Mapping[str, Target]
    engine: str = ""  # Whose installed version is meant, if the family has another name.
    usual: str = ""  # The oldest release in common use; the first, if this is empty.

    def at(self, version: str) -> Target | None:
        """None if the version is older than all that are known."""
        reached = [since for since in self.releases if version_of(since) <= version_of(version)]
        return self.releases[reached[-1]] if reached else None


def version_of(text: str) -> tuple[int, ...]:
    """The first two numbers of a version, which are all that facts depend on; () if it has none."""
    found = re.match(r"(\d+)(?:\.(\d+))?", text)
    return (int(found[1]), int(found[2] or 0)) if found else ()
