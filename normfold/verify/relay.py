"""Run a very long model in stretches: onnxruntime's load time is quadratic in its constants."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

from normfold.graph.snapshot import Snapshot
from normfold.options import Feeds
from normfold.verify.flow import Flow, is_list_of_sizes
from normfold.verify.runtime import Runtime, Session

MANY_CONSTANTS = 8000
_NODES_PER_STRETCH = 1000


class Relay:
    """Stands in for one unoptimized session on the CPU."""

    def __init__(self, runtime: Runtime, flow: Flow, cleanup: ExitStack) -> None:
        self._runtime, self._flow, self._cleanup = runtime, flow, cleanup
        self._sessions: dict[Hashable, Session] = {}
        self._stretches = []
        self.ops_on_cpu: list[str] = []
        for start in range(0, len(flow.nodes), _NODES_PER_STRETCH):
            span = range(start, min(start + _NODES_PER_STRETCH, len(flow.nodes)))
            made = dict.fromkeys(
                name for index in span for name in flow.nodes[index].output if name
            )
            read = dict.fromkeys(n for index in span for n in flow.reads[index] if n not in made)
            ends = {name: flow.readers.get(name, [0])[-1] >= span.stop for name in made}
            kept = [name for name, is_read in ends.items() if is_read or name in flow.outputs]
            self._stretches += [(span, [*read], kept)] if kept else []

    def run(self, feeds: Feeds) -> Feeds:
        flow, live = self._flow, dict(feeds)
        for span, read, kept in self._stretches:
            given = {name: live[name] for name in read if name in live}
            key = span, *(value.shape for value in given.values() if is_list_of_sizes(value))
            if key not in self._sessions:
                opening = self._runtime.session(flow.piece(span, given, kept), "cpu")
                self._sessions[key] = self._cleanup.enter_context(opening)
            live |= self._sessions[key].run(given)
            for name in given:
                if name not in flow.outputs and flow.readers[name][-1] < span.stop:
                    del live[name]
        return {name: live[name] for name in flow.outputs}


@contextmanager
def session(
    runtime: Runtime, model: Snapshot, provider: str, budget: int = 0
) -> Iterator[Session | Relay]:
    """An unoptimized session, or what stands in for one if the model is very long."""
    is_long = len(model.proto.graph.initializer) > MANY_CONSTANTS
    with ExitStack() as cleanup:
        if is_long and provider == "cpu" and not model.proto.functions:
            flow = Flow(model, ())
            is_sorted = all(flow.position.get(n, -1) < at[0] for n, at in flow.readers.items())
            if is_sorted and flow.position.keys() >= flow.outputs.keys():
                yield Relay(runtime, flow, cleanup)
                return
        yield cleanup.enter_context(runtime.session(model, provider, budget=budget))
