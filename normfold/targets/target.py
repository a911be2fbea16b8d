"""A target: what one runtime can run, and what it runs fastest. Rules read it, never its name."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

OLDEST_RUNNABLE_OPSET = 7  # onnxruntime, which runs every check, has dropped the ones before.

FIRST_OPSET = {
    "InstanceNormalization": 6,
    "LayerNormalization": 17,
    "GroupNormalization": 21,  # Version 18 is deprecated, and the checker rejects it.
    "RMSNormalization": 23,
}


@dataclass(frozen=True)
class Target:
    """The facts about a runtime that decide which form a rewrite takes."""

    name: str
    missing_ops: frozenset[str] = frozenset()
    """Standard ops for which it has no kernel of its own."""
    lost_kernels: Mapping[str, Mapping[int, frozenset[str]]] = field(default_factory=dict)
    """By device, then by opset: the ops that have no kernel there from that opset on."""
    costs: Mapping[str, float] = field(default_factory=lambda: {"BatchNormalization": 1.5})
    """In passes over the activation, for ops that take more or less than one."""
    prefers_batch_norm: bool = False
    """One BatchNormalization runs faster than a Mul and an Add."""
    prefers_hard_sigmoid: bool = False
    """One HardSigmoid runs faster than an Add and a Clip."""
    fuses_textbook_norms: bool = False
    """It fuses the commonest spelling of LayerNorm and RMSNorm as it loads a model."""
    last_opset_with_attention_fusion: int | None = None
    needs_stored_parameters: bool = False
    """A parameter behind a CastLike keeps its layer from the fastest kernels."""
    needs_safeguards: bool = False
    """Its norm kernels fail on empty axes, and its InstanceNormalization is off on flat images."""

    def kernels_lost(self, op_types: Set[str], old: int, new: int) -> dict[str, list[str]]:
        """By device, the ops that have a kernel at opset `old` and none at `new`."""
        lost = {
            device: sorted(
                op for at, ops in table.items() if old < at <= new for op in ops & op_types
            )
            for device, table in self.lost_kernels.items()
        }
        return {device: ops for device, ops in lost.items() if ops}
