"""Call a module with the inputs of its export, and find the tensors in what it returns."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

Returned: TypeAlias = list[tuple[str, Any]]
"""Tensors, each with the key or field that holds it alone."""


class Calling(Protocol):
    """A way to call a module with tensors by name."""

    def __call__(self, module: Any, given: dict[str, Any]) -> Returned: ...


def plainly(module: Any, given: dict[str, Any]) -> Returned:
    """By name if `forward` has all those names, and otherwise in order."""
    import torch

    is_script = isinstance(module, torch.jit.ScriptModule)  # It has no signature.
    by_name = not is_script and given.keys() <= {*inspect.signature(module.forward).parameters}
    return list(tensors_in(module(**given) if by_name else module(*given.values())))


@dataclass
class AsDecoder:
    """For a model of transformers, whose cache is an object.

    `cache` has an output with its input for the keys of each layer, and then for its values. The
    keys of an encoder's states are computed anew in each step. A first step, which takes no cache,
    gives those too, layer by layer.
    """

    parameters: dict[str, str]  # Of `forward`, by input.
    cache: list[tuple[str, str]] | None = None  # None gives the new cache without names.

    def __call__(self, module: Any, given: dict[str, Any]) -> Returned:
        import transformers

        arguments = {parameter: given[name] for name, parameter in self.parameters.items()}
        past = own = transformers.DynamicCache()
        cache = self.cache or []
        for layer, ((_, keys), (_, values)) in enumerate(zip(cache[::2], cache[1::2])):
            own.update(given[keys], given[values], layer)
        if "encoder_outputs" in arguments:
            output = transformers.modeling_outputs.BaseModelOutput
            arguments["encoder_outputs"] = output(arguments["encoder_outputs"])
            past = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        result = module(**arguments, past_key_values=past, use_cache=True)
        caches = [own, past.cross_attention_cache] if self.cache == [] else [own]
        layers = (layer for same in zip(*(c.layers for c in caches)) for layer in same)
        present = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        names = [output for output, _ in cache] or [""] * len(present)
        first = next(tensors_in(result))  # The others are the encoder's states, as they were given.
        return [first, *zip(names, present)]


def tensors_in(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Caches and other objects are skipped."""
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
            yield from tensors_in(item, str(key))
    elif isinstance(result, list | tuple):
        for item in result:
            yield from tensors_in(item)
