"""A runner for a torch module."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from normfold.errors import InputError, RunError
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.runners import rounding
from normfold.runners.child.server import sampled_places
from normfold.runners.runner import Call, Runner, Running
from normfold.runners.runtime import Placement
from normfold.runners.torch.calling import Calling, Returned, plainly, tensors_in


class TorchRunner(Runner):
    """A copy of the module, in eval mode on the CPU, under the names of its export."""

    provider = "cpu"

    def __init__(
        self,
        module: Any,
        inputs: Sequence[str],
        outputs: Sequence[onnx.ValueInfoProto],
        judged: Sequence[str],
    ) -> None:
        self.module, self._inputs, self._outputs = _copied(module).cpu().eval(), inputs, outputs
        self._judged = judged
        self.calling: Calling = plainly

    def open(self, *, optimized: bool = False, budget: int = 0) -> AbstractContextManager[Running]:
        return nullcontext(_Session(self))

    def variants(self, rng: np.random.Generator) -> Iterator[Runner]:
        """Two libraries round differently inside every product, so all weights are moved."""
        for _ in range(2):
            variant = copy.copy(self)
            variant.module = _copied(self.module)
            for parameter in variant.module.parameters():
                if parameter.is_floating_point():
                    moved = rounding.nudged(_to_numpy(parameter, widen=False), rng)
                    parameter.data = _to_torch(moved)
            yield variant

    def tensors(self, feeds: Feeds) -> dict[str, Any]:
        return {name: _to_torch(feeds[name]) for name in self._inputs}

    def arrays(self, feeds: Feeds) -> list[Array]:
        """All that the module returns."""
        return [_to_numpy(tensor) for _, tensor in self._forward(feeds)]

    def places(self, feeds: Feeds) -> dict[str, int]:
        """Where among those each judged output is."""
        return self._places(self._forward(feeds))

    def outputs(self, feeds: Feeds) -> Feeds:
        returned = self._forward(feeds)
        return {name: _to_numpy(returned[at][1]) for name, at in self._places(returned).items()}

    def _places(self, returned: Returned) -> dict[str, int]:
        found = _matched(returned, self._outputs)
        if not found.keys() & self._judged:
            raise InputError(
                "no tensor that the module returns fits an output of the model; "
                "pass the module that was exported"
            )
        self.notes, self.unjudged = [], [name for name in self._judged if name not in found]
        if spare := len(returned) - len(found):
            self.notes.append(f"The model has no output for {spare} of the module's tensors.")
        return {name: found[name] for name in self._judged if name in found}

    def calls(self, feeds: Feeds) -> list[Call]:
        """Those that return a float tensor, in the order in which they end."""
        found: list[Call] = []
        alive = []  # So that no two tensors get the same id.

        def note(name: str, part: Any, arguments: Any, result: Any) -> None:
            tensor = next((t for _, t in tensors_in(result)), None)
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                alive.append(tensor)
                values = _to_numpy(tensor).reshape(-1)
                sample = values[sampled_places(values.size)].astype(np.float32)
                given = {id(t) for _, t in tensors_in(arguments)}
                found.append(
                    Call(name, type(part).__name__, given, id(tensor), values.size, sample)
                )

        with ExitStack() as hooks:
            for name, part in self.module.named_modules():
                if name and not hasattr(part, "_c"):  # A scripted module takes no hooks.
                    hooks.enter_context(part.register_forward_hook(partial(note, name)))
            self._forward(feeds)
        return found

    def _forward(self, feeds: Feeds) -> Returned:
        import torch

        given = self.tensors(feeds)
        try:
            with torch.no_grad():
                return self.calling(self.module, given)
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


def _matched(returned: Returned, infos: Sequence[onnx.ValueInfoProto]) -> dict[str, int]:
    """By name; the others in order, past any tensor of another rank or size if there are more."""
    names = [info.name for info in infos]
    found = {name: at for at, (name, _) in enumerate(returned) if name in names}
    rest = [at for at, (name, _) in enumerate(returned) if name not in names]
    wanted = [info for info in infos if info.name not in found]
    is_complete = len(rest) == len(wanted)
    for info in wanted:
        fitting = (at for at in rest if is_complete or _fits(returned[at][1], info))
        if (place := next(fitting, None)) is not None:
            found[info.name], rest = place, [at for at in rest if at > place]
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
