"""A runner for a torch module. Only this file imports torch."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from normfold.errors import InputError, RunError
from normfold.options import Feeds
from normfold.runners import rounding
from normfold.runners.runner import Runner, Running
from normfold.runners.runtime import Placement


class TorchRunner(Runner):
    """A copy of the module, in eval mode on the CPU, under the names of its export."""

    provider = "cpu"

    def __init__(self, module: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._module, self._inputs, self._outputs = _copied(module).cpu().eval(), inputs, outputs

    def open(self, *, optimized: bool = False, budget: int = 0) -> AbstractContextManager[Running]:
        return nullcontext(_Call(self._module, self._inputs, self._outputs))

    def variants(self, rng: np.random.Generator) -> Iterator[Runner]:
        """Two libraries round differently inside every product, so all weights are moved."""
        for _ in range(2):
            variant = TorchRunner(self._module, self._inputs, self._outputs)
            for parameter in variant._module.parameters():
                if parameter.is_floating_point():
                    moved = rounding.nudged(_to_numpy(parameter, widen=False), rng)
                    parameter.data = _to_torch(moved)
            yield variant


class _Call:
    """Calls a module as a session is run."""

    def __init__(self, module: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._module, self._inputs, self._outputs = module, inputs, outputs

    def placement(self) -> Placement:
        return Placement()

    def run(self, feeds: Feeds) -> Feeds:
        import torch

        module, outputs = self._module, self._outputs
        given = {name: _to_torch(feeds[name]) for name in self._inputs}
        is_script = isinstance(module, torch.jit.ScriptModule)  # It has no signature.
        by_name = not is_script and given.keys() <= {*inspect.signature(module.forward).parameters}
        try:
            with torch.no_grad():
                result = module(**given) if by_name else module(*given.values())
        except Exception as error:  # The user's own code.
            raise RunError(f"the module raises {type(error).__name__}: {error}") from error
        arrays = [_to_numpy(tensor) for tensor in _flattened(result)]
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
