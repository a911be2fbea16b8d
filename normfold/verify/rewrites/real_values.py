"""The values that a model's tensors have on one real input, while the model is being edited."""

from collections.abc import Iterable
from typing import Any

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners.runtime import Runtime
from normfold.runners.scratch import fetched


class RealValues:
    """Each is computed from the nearest that are known, as a name stays only with its value."""

    def __init__(self, model: EditableModel, runtime: Runtime, feeds: Feeds) -> None:
        self._model, self._runtime, self._inputs = model, runtime, list(feeds)
        self._known: dict[str, Any] = dict(feeds)

    def of(self, names: Iterable[str]) -> Feeds:
        """Raises `RunError` if one cannot be had, as inside an If, a Loop or a Scan."""
        wanted = list(names)
        if missing := [name for name in wanted if name not in self._known]:
            flow = Dataflow(self._model.snapshot(as_declared=True), self._inputs)
            if not flow.position.keys() >= set(missing):
                raise RunError("it is not in the main graph")
            nodes, starts = flow.behind(missing, self._known)
            feeds = self.of(starts)
            (found,) = self._runtime.run(flow.piece(nodes, feeds, missing), HOME, [feeds])
            self._known |= {k: self._runtime.scratch.keep_if_large(v) for k, v in found.items()}
        return {name: fetched(self._known[name]) for name in wanted}
