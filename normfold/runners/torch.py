"""A runner for a torch module. Only this file imports torch."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from normfold.errors import InputError, RunError
from normfold.options import Feeds
from normfold.runners import rounding
from normfold.runners.child.server import sampled_places
from normfold.runners.runner import Call, Runner, Running
from normfold.runners.runtime import Placement


class TorchRunner(Runner):
    """A copy of the module, in eval mode on the CPU, under the names of its export."""

    provider = "cpu"

    def __init__(
        self, module: Any, inputs: Sequence[str], outputs: Sequence[onnx.ValueInfoProto]
    ) -> None:
        self._module, self._inputs, self._outputs = _copied(module).cpu().eval(), inputs, outputs
        self.judged = [info.name for info in outputs]

    def open(self, *, optimized: bool = False, budget: int = 0) -> AbstractContextManager[Running]:
        return nullcontext(_Session(self))

    def variants(self, rng: np.random.Generator) -> Iterator[Runner]:
        """Two libraries round differently inside every product, so all weights are moved."""
        for _ in range(2):
            variant = TorchRunner(self._module, self._inputs, self._outputs)
            for parameter in variant._module.parameters():
                if parameter.is_floating_point():
                    moved = rounding.nudged(_to_numpy(parameter, widen=False), rng)
                    parameter.data = _to_torch(moved)
            yield variant

    def outputs(self, feeds: Feeds) -> Feeds:
        returned = list(_tensors(self._forward(feeds)))
        found = _matched(returned, self._outputs)
        if not found.keys() & self.judged:
            raise InputError(
                "no tensor that the module returns fits an output of the model; "
                "pass the module that was exported"
            )
        self.notes = []
        if left := ", ".join(f"'{name}'" for name in self.judged if name not in found):
            self.notes.append(f"The module returns no tensor for {left}, which was not judged.")
        if spare := len(returned) - len(found):
            self.notes.append(f"The model has no output for {spare} of the module's tensors.")
        return {name: found[name] for name in self.judged if name in found}

    def calls(self, feeds: Feeds) -> list[Call]:
        """Those that return a float tensor, in the order in which they end."""
        found: list[Call] = []
        alive = []  # So that no two tensors get the same id.

        def note(name: str, part: Any, arguments: Any, result: Any) -> None:
            tensor = next((t for _, t in _tensors(result)), None)
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                alive.append(tensor)
                values = _to_numpy(tensor).reshape(-1)
                sample = values[sampled_places(values.size)].astype(np.float32)
                given = {id(t) for _, t in _tensors(arguments)}
                found.append(
                    Call(name, type(part).__name__, given, id(tensor), values.size, sample)
                )

        with ExitStack() as hooks:
            for name, part in self._module.named_modules():
                if name and not hasattr(part, "_c"):  # A scripted module takes no hooks.
                    hooks.enter_context(part.register_forward_hook(partial(note, name)))
            self._forward(feeds)
        return found

    def _forward(self, feeds: Feeds) -> Any:
        import torch

        module = self._module
        given = {name: _to_torch(feeds[name]) for name in self._inputs}
        is_script = isinstance(module, torch.jit.ScriptModule)  # It has no signature.
        by_name = not is_script and given.keys() <= {*inspect.signature(module.forward).parameters}
        try:
            with torch.no_grad():
                return module(**given) if by_name else module(*given.values())
        except Exception as error:  # The user's own code.
            raise RunError(f"the module raises {type(error).__name__}: {error}") from error


@dataclass
class _Session:
    """Calls a module as a session is run."""

    runner: TorchRunner

    def placement(self) -> Placement:
        return Placement()

    def run(self, feeds: Feeds) -> Feeds:
        return self.runner.outputs(feeds)


def _matched(returned: list[tuple[str, Any]], infos: Sequence[onnx.ValueInfoProto]) -> Feeds:
    """By name; the others in order, past any tensor of another rank or size if there are more."""
    names = [info.name for info in infos]
    found = {name: _to_numpy(tensor) for name, tensor in returned if name in names}
    rest = [tensor for name, tensor in returned if name not in names]
    wanted = [info for info in infos if info.name not in found]
    is_complete = len(rest) == len(wanted)
    for info in wanted:
        at = next((i for i, tensor in enumerate(rest) if is_complete or _fits(tensor, info)), None)
        if at is not None:
            found[info.name], rest = _to_numpy(rest[at]), rest[at + 1 :]
    return found


def _fits(tensor: Any, info: onnx.ValueInfoProto) -> bool:
    kind = info.type.tensor_type
    sizes = [dim.dim_value for dim in kind.shape.dim]
    is_like = len(sizes) == tensor.ndim and all(a in (0, b) for a, b in zip(sizes, tensor.shape))
    return is_like or not kind.HasField("shape")


def _copied(module: Any) -> Any:
    # torch refuses to copy a tensor that was computed from others, as weight_norm's weight is.
    held = (value for part in module.modules() for value in vars(part).values())
    computed = (value for value in held if getattr(value, "is_leaf", None) is False)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})


def _tensors(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each with the key or field that holds it alone. Caches and other objects are skipped."""
    import torch

    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict") or is_dataclass(result):
        fields = (
            result
            if isinstance(result, Mapping)
            else getattr(result, "_asdict", partial(vars, result))()
        )
        for key, item in fields.items():
            yield from _tensors(item, str(key))
    elif isinstance(result, list | tuple):
        for item in result:
            yield from _tensors(item)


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
