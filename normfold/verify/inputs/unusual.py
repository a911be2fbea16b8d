"""Inputs that nobody makes up by chance, for differences that only they can show."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np

from normfold.errors import Crash, RunError
from normfold.graph import epsilons
from normfold.graph.dataflow import Dataflow
from normfold.inputs import generate, roles
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import protos, tensors
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.runner import Runner
from normfold.verify.inputs.probes import WHITE
from normfold.verify.measure import padding
from normfold.verify.pair.side import Models, Side

Change = tuple[str, Array, str]
"""An input, its new value, and a clause that describes that."""


def extreme_sizes(reference: Runner, samples: Samples) -> list[Sample]:
    """Inputs at the ends of what the model accepts: one row, one token, a long text."""
    found, running = [], None
    with ExitStack() as stack:
        for choices in samples.extremes:
            for feeds in choices:
                try:
                    running = running or stack.enter_context(reference.open(budget=samples.budget))
                    outputs = running.run(feeds)
                except RunError as error:  # It does not take these sizes.
                    running = None if isinstance(error, Crash) else running
                    continue
                if not tensors.has_nan(list(outputs.values())):
                    found.append(Sample(feeds, outputs))
                    break
    return found


def changes(models: Models, feeds: Feeds, read: set[str], budget: int) -> Iterator[Change]:
    """`read` are those of the model's inputs that the differing nodes read."""
    old, new = models.old, models.new
    free = {name: feeds[name] for name in sorted(read - old.settings.ranges.keys())}
    yield from _other_masks(old, free)
    yield from _past_guards(old, new, feeds, budget)
    yield from _other_integers(old, free)
    yield from _other_weights(old, new)


def _other_masks(side: Side, feeds: Feeds) -> Iterator[Change]:
    """Made-up masks have these layouts already."""
    for name in padding.mask_inputs(side, feeds) if side.settings.inputs is not None else ():
        for number, layout in ((2, "pads on the left"), (3, "has holes")):
            mask = generate.mask(feeds[name].shape, number).astype(feeds[name].dtype)
            yield name, mask, f"'{name}' {layout}, which --range {name}:1,1 rules out"


def _past_guards(old: Side, new: Side, feeds: Feeds, budget: int) -> list[Change]:
    """Of zeros, pixels and NaN, those that spoil a candidate which may have lost a guard."""
    (guards, unsafe), (own_guards, own_unsafe) = _risks(old), _risks(new)
    floats = (n for n, v in feeds.items() if tensors.is_float(v) and not tensors.looks_exact(v))
    if not (guards - own_guards or own_unsafe - unsafe) or not (names := list(floats)):
        return []
    found = []
    with suppress(RunError), new.runner.open(budget=budget) as running:
        for name, like in ((name, feeds[name]) for name in names):
            choices = {"is all zeros": np.zeros_like(like)}
            if not new.halves:  # There a pixel may overflow a sound model.
                choices[f"reaches {WHITE:g}"] = np.abs(like) * (WHITE / float(np.abs(like).max()))
            if any(old.nodes[index].op_type == "IsNaN" for index in old.readers.get(name, ())):
                choices["holds NaN"] = np.where(like == like.max(), np.nan, like)
            ends = old.settings.ranges.get(name, (-np.inf, np.inf))
            for how, choice in choices.items():
                value = np.asarray(np.clip(choice, *ends), like.dtype)
                outputs = tensors.arrays_in([*running.run(feeds | {name: value}).values()])
                if not all(np.isfinite(array).all() for array in filter(tensors.is_float, outputs)):
                    found.append((name, value, f"'{name}' {how}"))
    return found


def _risks(flow: Dataflow) -> tuple[Counter[str], Counter[str]]:
    """Its guards, and the ops that need one."""
    tests = sum(node.op_type == "IsNaN" for node in flow.nodes)
    unsafe = (node.op_type for node in protos.walk(flow.nodes) if Trait.UNSAFE in table.of(node))
    return Counter({"ε": len(epsilons.within(flow)), "NaN": tests}), Counter(unsafe)


def _other_integers(flow: Dataflow, feeds: Feeds) -> Iterator[Change]:
    """For inputs that are plain numbers: negative ones, and ones too large for a narrower type."""
    masks = padding.mask_inputs(flow, feeds)
    for name, like in ((name, like) for name, like in feeds.items() if name not in masks):
        is_signed = isinstance(like, np.ndarray) and like.dtype.kind == "i" and like.size
        if is_signed and roles.use_of(name, flow).role is roles.Role.OTHER:
            counts = 1 + np.arange(like.size).reshape(like.shape) % np.iinfo(like.dtype).max
            huge = np.iinfo(like.dtype).max // 2 ** (like.itemsize * 2) - counts
            yield (
                name,
                np.asarray(-counts, like.dtype),
                f"'{name}' is negative, which --range rules out",
            )
            yield name, np.asarray(huge, like.dtype), f"'{name}' is huge, which --range rules out"


def _other_weights(old: Dataflow, new: Dataflow) -> Iterator[Change]:
    """If both let the caller replace a weight, and use it in different places."""
    uses, own_uses = _replaceable(old), _replaceable(new)
    for name in sorted(name for name in uses if uses[name] != own_uses.get(name, uses[name])):
        before, after = (tensors.read(f.model.tensor(f.initializers[name])) for f in (old, new))
        if tensors.is_float(before) and np.array_equal(before, after):
            other = np.asarray(before * 1.5 + 0.25, before.dtype)
            yield name, other, f"the caller replaces the default of '{name}'"


def _replaceable(flow: Dataflow) -> dict[str, Counter[tuple[str, int]]]:
    """Each such weight that is not fed, with the ops that read it and as which of their inputs."""
    proto, uses = flow.model.proto, defaultdict[str, Counter[tuple[str, int]]](Counter)
    listed = {info.name for info in proto.graph.input if proto.ir_version >= 4} - flow.inputs
    for name in listed & flow.initializers.keys() & flow.readers.keys():
        for node in (flow.nodes[index] for index in flow.readers[name]):
            uses[name].update((node.op_type, at) for at, n in enumerate(node.input) if n == name)
    return uses
