"""A target: what one runtime can run, and what it runs fastest. Rules read it, never its name."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

OLDEST_RUNNABLE_OPSET = 7  # onnxruntime, which runs every check, has dropped the ones before.

FIRST_OPSET = {
    "InstanceNormalization": 6,
    "LayerNormalization": 17,
    "GroupNormalization": 21,  # Version 18 is deprecated, and the checker rejects it.
    "RMSNormalization": 23,
}


LAYER_NORM, GROUP_NORM, RMS_NORM = "LayerNormalization", "GroupNormalization", "RMSNormalization"

ByOpset: TypeAlias = Mapping[int, frozenset[str]]


@dataclass(frozen=True)
class Traits:
    """What it is about a model that decides where it runs."""

    opset: int
    ir_version: int
    op_types: frozenset[str]
    foreign_ops: frozenset[str] = frozenset()  # Those outside the standard.
    has_layer_norm_without_bias: bool = False
    has_layer_norm_statistics: bool = False  # Its second or third output.
    has_functions: bool = False
    grid_sample_modes: frozenset[str] = frozenset()  # As they are spelled out.
    ops_with_axes: frozenset[str] = frozenset()  # Of Pad and Resize, those that name their axes.


@dataclass(frozen=True)
class Target:
    """The facts about a runtime that decide which form a rewrite takes."""

    name: str
    source: str = ""
    """Where the facts come from."""
    was_run: bool = False
    """Whether they were tried, or only read."""

    # What it loads.
    max_opset: int | None = None
    max_ir_version: int | None = None
    refused_ops: frozenset[str] = frozenset()
    takes_onnxruntime_ops: bool = False
    """SimplifiedLayerNormalization and the like."""
    takes_functions: bool = True
    """Those that the model defines itself."""
    broadcasts_layer_norm_scale: bool = False
    """Otherwise its scale and bias must have just the shape of the normalized axes."""
    needs_layer_norm_bias: bool = False
    gives_layer_norm_statistics: bool = True
    knows_new_grid_sample_modes: bool = True
    """From opset 20 on, `bilinear` and `bicubic` are spelled `linear` and `cubic`."""
    needs_all_axes: frozenset[str] = frozenset()
    """Of Pad and Resize, those that it cannot read with the `axes` of opset 18."""

    # What it runs well.
    slow_ops: frozenset[str] = frozenset()
    """Those that it loads, but has no kernel for."""
    lost_kernels: Mapping[str, ByOpset] = field(default_factory=dict)
    """By the kind of kernel, then by opset: the ops that have no such kernel from there on."""
    costs: Mapping[str, float] = field(default_factory=lambda: {"BatchNormalization": 1.5})
    """In passes over the activation, for ops that take more or less than one."""
    prefers_batch_norm: bool = False
    """One BatchNormalization runs faster than a Mul and an Add."""
    prefers_hard_activations: bool = False
    """HardSwish and HardSigmoid run faster than their spellings with a Clip."""
    has_slow_hard_sigmoid: bool = False
    """With its Mul, that is slower than a HardSwish."""
    keeps_channels_last: bool = False
    """Its Convs do, and a copy into the layout of a fused norm costs more than that saves."""
    shortest_transposed_set: int = 0
    """With fewer elements to a set, primitives are faster than a norm between Transposes."""
    needs_stored_parameters: bool = False
    """A parameter behind a CastLike keeps its layer from the fastest kernels."""

    # What it fuses by itself.
    fuses_textbook_norms: bool = False
    """The commonest spelling of LayerNorm and RMSNorm, as it loads a model."""
    fuses_torch_group_norm: bool = False
    """Its transformer optimizer knows GroupNorm only as torch exports it."""
    cancels_transposes_across_splits: bool = False
    """Two Transposes around a Reshape that only splits an axis, if all sizes are fixed."""
    last_opset_with_attention_fusion: int | None = None

    # Its traps.
    last_opset_with_signed_activations: int | None = None
    """After it, its optimizer breaks a model that quantizes them to int8."""
    unstable_ops: frozenset[str] = frozenset()
    """The norms that take the variance as E[x²] − E[x]², which is off far from zero."""

    @property
    def any_name(self) -> str:
        """For a sentence about what one of several targets lacks."""
        return self.name.replace(" and ", " or ")

    @property
    def missing_ops(self) -> frozenset[str]:
        """The ops that are never written for it."""
        return self.refused_ops | self.slow_ops

    def allows(self, opset: int) -> bool:
        return self.max_opset is None or opset <= self.max_opset

    def kernels_lost(self, op_types: Set[str], old: int, new: int) -> dict[str, list[str]]:
        """By the kind of kernel, the ops that have one at opset `old` and none at `new`."""
        lost = {
            kind: sorted(
                op for at, ops in table.items() if old < at <= new for op in ops & op_types
            )
            for kind, table in self.lost_kernels.items()
        }
        return {kind: ops for kind, ops in lost.items() if ops}

    def objections(self, model: Traits) -> Iterator[str]:
        """Why the model does not load here, or means something else."""
        if not self.allows(model.opset):
            yield f"it has opset {model.opset}, and the highest there is {self.max_opset}"
        if model.ir_version > (self.max_ir_version or model.ir_version):
            yield f"it has IR version {model.ir_version}, which is above {self.max_ir_version}"
        yield from (f"it has {op}" for op in sorted(self.refused_ops & model.op_types))
        for op in sorted(self.needs_all_axes & model.ops_with_axes):
            yield f"it has a {op} with `axes`"
        if model.has_functions and not self.takes_functions:
            yield "it has local functions"
        if self.needs_layer_norm_bias and model.has_layer_norm_without_bias:
            yield "it has a LayerNormalization without a bias"
        if model.has_layer_norm_statistics and not self.gives_layer_norm_statistics:
            yield "it reads the statistics of a LayerNormalization"
        if not self.knows_new_grid_sample_modes:
            for mode in sorted(model.grid_sample_modes & {"linear", "cubic"}):
                yield f"it has a GridSample in mode `{mode}`"


# For several targets, these hold only if they do for each. Other flags hold if any has them.
_FOR_ALL = {"was_run", "takes_onnxruntime_ops", "gives_layer_norm_statistics"}
_FOR_ALL |= {"knows_new_grid_sample_modes", "prefers_batch_norm"}
_FOR_ALL |= {"cancels_transposes_across_splits", "takes_functions", "broadcasts_layer_norm_scale"}


def intersect(targets: Sequence[Target]) -> Target:
    """A target whose results suit every one of these."""
    merged: dict[str, Any] = {"name": " and ".join(target.name for target in targets), "source": ""}
    for item in fields(Target):
        values = [getattr(target, item.name) for target in targets]
        if isinstance(values[0], bool):
            merged[item.name] = all(values) if item.name in _FOR_ALL else any(values)
        elif isinstance(values[0], frozenset):
            merged[item.name] = frozenset().union(*values)
        elif item.name == "shortest_transposed_set":
            merged[item.name] = max(values)
        elif item.name == "costs":
            merged[item.name] = {
                op: max(own.get(op, 1) for own in values) for own in values for op in own
            }
        elif item.name == "lost_kernels":
            merged[item.name] = {
                kind: merge_by_opset(*(own.get(kind, {}) for own in values))
                for own in values
                for kind in own
            }
        elif item.name not in merged:  # A highest opset or version.
            merged[item.name] = min(filter(None, values), default=None)
    return Target(**merged)


def merge_by_opset(*tables: ByOpset) -> ByOpset:
    opsets = sorted({opset for table in tables for opset in table})
    return {at: frozenset().union(*(table.get(at, ()) for table in tables)) for at in opsets}


@dataclass(frozen=True)
class Family:
    """The releases of one runtime. Each entry holds from its version until the next one's."""

    label: str
    releases: Mapping[str, Target]
    usual: str = ""  # The oldest release in common use; the first, if this is empty.

    def since(self) -> list[tuple[tuple[int, ...], Target]]:
        return [(version_of(version), target) for version, target in self.releases.items()]


def version_of(text: str) -> tuple[int, ...]:
    """The first two numbers of a version, which are all that facts depend on; () if it has none."""
    found = re.match(r"(\d+)(?:\.(\d+))?", text)
    return (int(found[1]), int(found[2] or 0)) if found else ()
