"""Run a model one stretch of nodes after another.

That bounds memory when every tensor is wanted, lets calibration change the model on the way, and
spares onnxruntime a load whose time is quadratic in the number of constants.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow, is_list_of_sizes
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.runners.runtime import Placement, Runtime, Session
from normfold.runners.scratch import Scratch, fetched

MANY_CONSTANTS = 8000  # From about here on, loading takes longer than running in stretches.
_NODES_PER_LOAD = 250  # The time for each node is least from 200 to 400.
WEIGHTS_PER_STRETCH = 96 << 20  # Bytes. A session keeps in memory each weight that it has read.
_NODES_PER_TRACE = 48  # Bounds the activations that are alive at once.


class Stepwise:
    """Holds, for each batch, the tensors that later stretches need; on disk if given a scratch."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        self._scratch = scratch
        self.batches: list[dict[str, Any]] = []

    def add_batch(self, feeds: Feeds) -> None:
        self.batches.append({name: self._held(value) for name, value in feeds.items()})

    def advance(
        self,
        load: Callable[[Feeds], AbstractContextManager[Session]],
        inputs: Iterable[str],
        kept: Sequence[str],
        sampled: Sequence[str] = (),
    ) -> Iterator[tuple[Feeds, Feeds]]:
        """Run one stretch, which `load` makes from its first inputs, and hold what is `kept`.

        Yields for each batch the outputs, and some elements of those that are only `sampled`.
        """
        with ExitStack() as stack:
            session, lengths = None, None
            for batch in self.batches:
                feeds = {name: fetched(batch[name]) for name in inputs}
                if session is None or _lengths(feeds) != lengths:
                    stack.close()
                    session, lengths = stack.enter_context(load(feeds)), _lengths(feeds)
                outputs, samples = session.sample(feeds, sampled, kept)
                batch.update((name, self._held(outputs[name])) for name in kept)
                yield outputs, samples

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            for batch in self.batches:
                if isinstance(held := batch.pop(name, None), Path):
                    held.unlink()

    def _held(self, value: Any) -> Any:
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
        return self._scratch.keep(value) if self._scratch and is_numeric else value


def _lengths(feeds: Feeds) -> tuple[int, ...]:
    """Of the lists of sizes, which a piece declares and so takes in no other length."""
    return tuple(len(value) for value in feeds.values() if is_list_of_sizes(value))


class _Stretch(NamedTuple):
    """Nodes in a row. Later stretches read what is `passed_on`, and no longer what is `done`."""

    nodes: list[int]
    inputs: list[str]
    made: list[str]
    passed_on: list[str]
    done: list[str]


def _stretches(flow: Dataflow, ends: Collection[str], length: int) -> Iterator[_Stretch]:
    """Constants are computed anew in each stretch that reads them."""
    needed, _ = flow.behind(ends, ())
    active = [
        i for i in needed if any(n in flow.dynamic or n in ends for n in flow.nodes[i].output)
    ]
    last_read = {name: index for index in active for name in flow.reads[index]}
    live = set(flow.inputs)
    for own in _groups(flow, active, length):
        outputs = (name for index in own for name in flow.nodes[index].output if name)
        made = [name for name in outputs if name in last_read or name in ends]
        nodes, starts = flow.behind(made, live)
        passed_on = [name for name in made if last_read.get(name, -1) > own[-1]]
        done = [name for name in live - flow.inputs if last_read[name] <= own[-1]]
        live = (live | set(passed_on)) - set(done)
        yield _Stretch(nodes, sorted(starts), made, passed_on, done)


def _groups(flow: Dataflow, active: list[int], length: int) -> Iterator[list[int]]:
    """At most `length` nodes at a time, and fewer where their weights are large."""
    sizes = {name: _nbytes(flow, tensor) for name, tensor in flow.initializers.items()}
    for node, reads in zip(flow.nodes, flow.reads):
        if flow.dynamic.isdisjoint(node.output):
            own = sum(_nbytes(flow, a.t) for a in node.attribute if a.name == "value")
            sizes |= dict.fromkeys(node.output, max([own, *(sizes.get(n, 0) for n in reads)]))
    group, held = list[int](), 0
    for index in active:
        size = sum(sizes.get(name, 0) for name in flow.reads[index])
        if len(group) == length or (held and size and held + size > WEIGHTS_PER_STRETCH):
            yield group
            group, held = [], 0
        group.append(index)
        held += size
    yield from filter(None, [group])


def _nbytes(flow: Dataflow, proto: onnx.TensorProto) -> int:
    return flow.model.tensor(proto).nbytes if protos.is_external(proto) else 0


def trace(
    runtime: Runtime,
    provider: str,
    flow: Dataflow,
    feeds: Feeds,
    whole: Collection[str] | None,
    *more: Feeds,
    budget: int = 0,
) -> Iterator[Feeds]:
    """The tensors in `whole`, some at a time; or, for None, a few elements of every activation.

    Any `more` inputs share each session.
    """

    def load(stretch: _Stretch, wanted: list[str], like: Feeds) -> AbstractContextManager[Session]:
        return runtime.session(flow.piece(stretch.nodes, like, wanted), provider, budget=budget)

    steps = Stepwise()
    for batch in (feeds, *more):
        steps.add_batch(batch)
        yield {name: value for name, value in batch.items() if name in (whole or ())}
    for stretch in _stretches(flow, flow.outputs if whole is None else whole, _NODES_PER_TRACE):
        asked = [
            name for name in stretch.made if name in (flow.varying if whole is None else whole)
        ]
        sampled = asked if whole is None else []
        kept = list(dict.fromkeys([*stretch.passed_on, *([] if whole is None else asked)]))
        if wanted := list(dict.fromkeys([*kept, *asked])):
            loader = partial(load, stretch, wanted)
            for outputs, samples in steps.advance(loader, stretch.inputs, kept, sampled):
                yield samples if whole is None else {name: outputs[name] for name in asked}
        steps.forget([*stretch.done, *set(kept).difference(stretch.passed_on)])


def is_too_long(model: StoredModel) -> bool:
    """Whether a `LongSession` is faster than one session, and can run this model."""
    return len(model.proto.graph.initializer) > MANY_CONSTANTS and has_stretches(model)


def has_stretches(model: StoredModel) -> bool:
    if model.proto.functions:
        return False
    graph = model.proto.graph
    read, made = set[str](), set[str]()
    for node in graph.node:
        read.update(protos.reads(node))
        if not read.isdisjoint(outputs := node.output[:]):  # The nodes are not sorted.
            return False
        made.update(outputs)
    return made.issuperset(info.name for info in graph.output)


class LongSession:
    """Stands in for one unoptimized session on the CPU.

    Each stretch is loaded once and kept until `cleanup`; without one, anew for each run.
    """

    def __init__(
        self,
        runtime: Runtime,
        provider: str,
        model: StoredModel,
        cleanup: ExitStack | None,
        budget: int = 0,
    ) -> None:
        self._runtime, self._model, self._cleanup = runtime, model, cleanup
        self._provider, self._budget = provider, budget
        self._plans: dict[frozenset[str], tuple[Dataflow, list[_Stretch]]] = {}
        self._sessions: dict[Hashable, Session] = {}

    def placement(self) -> Placement:
        return Placement()

    def run(self, feeds: Feeds) -> Feeds:
        if (fed := frozenset(feeds)) not in self._plans:
            flow = Dataflow(self._model, fed)
            self._plans[fed] = flow, list(_stretches(flow, flow.outputs, _NODES_PER_LOAD))
        flow, stretches = self._plans[fed]
        steps, results = Stepwise(), dict[str, Any]()
        steps.add_batch(feeds)
        for stretch in stretches:
            ends = [name for name in stretch.made if name in flow.outputs]
            load = partial(self._load, flow, stretch, list(dict.fromkeys(stretch.passed_on + ends)))
            ((outputs, _),) = steps.advance(load, stretch.inputs, stretch.passed_on)
            results |= {name: outputs[name] for name in ends}
            steps.forget(stretch.done)
        return {name: results[name] for name in flow.outputs}

    def _load(
        self, flow: Dataflow, stretch: _Stretch, outputs: list[str], like: Feeds
    ) -> AbstractContextManager[Session]:
        if self._cleanup is None:
            piece = flow.piece(stretch.nodes, like, outputs)
            return self._runtime.session(piece, self._provider, budget=self._budget)
        if (key := (id(stretch), _lengths(like))) not in self._sessions:
            piece = flow.piece(stretch.nodes, like, outputs)
            opening = self._runtime.session(piece, self._provider, budget=self._budget)
            self._sessions[key] = self._cleanup.enter_context(opening)
        return nullcontext(self._sessions[key])
