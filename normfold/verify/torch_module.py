"""The whole-model check with a torch module as the reference. Only this file imports torch."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from normfold.errors import InputError
from normfold.graph.snapshot import Snapshot
from normfold.options import Feeds
from normfold.verify import data, jitter
from normfold.verify.inputs import Sample
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime
from normfold.verify.whole import WholeCheck


class ModuleCheck(WholeCheck):
    """The candidate declares the inputs; a copy of the module, in eval mode, gives the answers."""

    def __init__(self, runtime: Runtime, provider: str, module: Any, candidate: Snapshot) -> None:
        super().__init__(runtime, provider, candidate, candidate)
        self._module = _copied(module).cpu().eval()

    def _run_reference(self) -> list[str]:
        on_cpu = super()._run_reference()
        self._samples = [Sample(s.feeds, self._call(self._module, s.feeds)) for s in self._samples]
        return on_cpu

    def _reference_as_shipped(self) -> list[Feeds]:
        return [sample.outputs for sample in self._samples]

    def _plain_and_nudged(self, feeds: list[Feeds]) -> tuple[list[Feeds], list[Feeds]]:
        if self._jitter_runs > 2:  # Only the graph can be made to add in other ways.
            return self._run(self._reference, feeds), super()._plain_and_nudged(feeds)[1]
        # Two libraries round differently inside every product, so all weights are moved.
        module = _copied(self._module)
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.data = _to_torch(
                    jitter.nudged(_to_numpy(parameter, widen=False), self._rng)
                )
        return self._reference_as_shipped(), [self._call(module, item) for item in feeds]

    def _call(self, module: Any, feeds: Feeds) -> Feeds:
        import torch

        names = [info.name for info in data.required_inputs(self._candidate.proto)]
        given = {name: _to_torch(feeds[name]) for name in names}
        is_script = isinstance(module, torch.jit.ScriptModule)  # It has no signature.
        by_name = not is_script and given.keys() <= {*inspect.signature(module.forward).parameters}
        try:
            with torch.no_grad():
                result = module(**given) if by_name else module(*given.values())
        except Exception as error:  # The user's own code.
            raise RunError(f"the module raises {type(error).__name__}: {error}") from error
        arrays = [_to_numpy(tensor) for tensor in _flattened(result)]
        outputs = [info.name for info in self._candidate.proto.graph.output]
        if len(arrays) != len(outputs):
            raise InputError(
                f"the module returns {len(arrays)} tensors and the model has {len(outputs)} "
                "outputs; pass the module that was exported"
            )
        return dict(zip(outputs, arrays))


def _copied(module: Any) -> Any:
    # torch refuses to copy a tensor that was computed from others, as weight_norm's weight is.
    held = (value for part in module.modules() for value in vars(part).values())
    computed = (value for value in held if getattr(value, "is_leaf", None) is False)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, Mapping | list | tuple):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _flattened(item)
    elif result is not None:
        yield result


def _to_torch(array: Any) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def _to_numpy(tensor: Any, *, widen: bool = True) -> Any:
    if "bfloat16" not in str(tensor.dtype):
        return tensor.detach().numpy()
    array = tensor.detach().float().numpy()
    return array if widen else array.astype("bfloat16")
