"""Choose the opset: the lowest that the fusions need, and only if nothing is lost by it."""

from collections.abc import Set
from functools import cached_property

from normfold.errors import InputError
from normfold.graph import nodes
from normfold.pipeline.driver import Driver
from normfold.remarks import Reason, Refusal
from normfold.target import Target, lost_kernels
from normfold.verify.process import RunError

_LAST_OPSET_WITH_ATTENTION_FUSION = 12


class OpsetChooser:
    def __init__(self, driver: Driver, wish: str | int) -> None:
        self._driver, self._facts, self._wish = driver, driver.facts, wish
        self._obstacles: dict[int, Refusal] = {}

    def choose(self, wanted: Set[int], new_ops: Set[str]) -> None:
        """Raise the opset to the highest safe one of those that some fusion wants."""
        if isinstance(self._wish, int):
            self._force(self._wish, new_ops)
            return
        for version in sorted((v for v in wanted if v > self._facts.opset), reverse=True):
            try:
                if self._wish == "keep":
                    raise Refusal(
                        Reason.OPSET_TOO_LOW, "--opset keep was given", "use --opset auto"
                    )
                self._require_no_loss(version, new_ops)
                self._driver.raise_opset(version)
                return
            except Refusal as refusal:
                self._obstacles[version] = refusal

    def why_not(self, op_type: str, version: int) -> Refusal:
        obstacle = self._obstacles.get(version) or Refusal(
            Reason.OPSET_TOO_LOW, f"the opset is {self._facts.opset}", f"use --opset {version}"
        )
        because = f"{op_type} needs opset {version}, but {obstacle.because}"
        return Refusal(Reason.OPSET_TOO_LOW, because, obstacle.remedy)

    def _force(self, version: int, new_ops: Set[str]) -> None:
        if version < self._facts.opset:
            raise InputError(
                f"the model has opset {self._facts.opset}, and normfold does not lower opsets; "
                "use --opset keep"
            )
        if version == self._facts.opset:
            return
        self._driver.runtime.require_opset(version)
        try:
            self._require_no_loss(version, new_ops)
        except Refusal as refusal:
            self._driver.notes.append(f"Opset {version} was asked for, but {refusal.because}.")
        try:
            self._driver.raise_opset(version)
        except Refusal as refusal:
            raise InputError(
                f"the model cannot have opset {version}: {refusal.because}; use --opset auto"
            ) from None

    def _require_no_loss(self, version: int, new_ops: Set[str]) -> None:
        old, for_onnxruntime = self._facts.opset, self._driver.target is Target.ONNXRUNTIME
        op_types = {nodes.op(node) for node in self._driver.nodes()} | set(new_ops)
        force = f"--opset {version} raises it anyway"
        # Other targets run on their own kernels, but the result must still load to be checked.
        on_cuda = for_onnxruntime or "cuda" in self._driver.runtime.settings.providers
        for cuda in (False, True) if on_cuda else (False,):
            if lost := lost_kernels(op_types, old, version, cuda=cuda):
                kernel = "CUDA" if cuda else "CPU"
                because = f"onnxruntime has no {kernel} kernel for {', '.join(lost)} there"
                raise Refusal(Reason.OPSET_TOO_LOW, because, force)
        crosses = old <= _LAST_OPSET_WITH_ATTENTION_FUSION < version
        if for_onnxruntime and crosses and self._gets_attention_fusion:
            because = "onnxruntime fuses this model's attention only up to opset 12"
            raise Refusal(Reason.OPSET_TOO_LOW, because, force)

    @cached_property
    def _gets_attention_fusion(self) -> bool:
        present = self._driver.nodes()
        masked = (
            nodes.op(nodes.operand(node).producer()) in ("Add", "Where")
            for node in present
            if nodes.op(node) == "Softmax" and self._facts.rank(node.outputs[0]) in (4, None)
        )
        if not any(masked) or any(node.op_type == "Attention" for node in present):
            return False
        try:
            loaded = self._driver.runtime.ops_after_loading(self._driver.workspace.snapshot())
        except RunError:
            return False
        return "Attention" in loaded
