"""The values that a model's tensors have on one real input, while the model is being edited."""

from collections.abc import Iterable
from typing import Any

from normfold.errors import RunError
from normfold.graph.editable_model import EditableModel
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.runners.scratch import fetched
from normfold.verify.pair.side import Side


class RealValues:
    """Each is computed from the nearest that are known, as a name stays only with its value."""

    def __init__(self, model: EditableModel, runtime: Runtime, feeds: Feeds) -> None:
        self._model, self._runtime, self._inputs = model, runtime, list(feeds)
        self._known: dict[str, Any] = dict(feeds)

    def of(self, names: Iterable[str]) -> Feeds:
        """Raises `RunError` if one cannot be had, as inside an If, a Loop or a Scan."""
        wanted, known = list(names), self._known
        if missing := [name for name in wanted if name not in known]:
            runner = ModelRunner(self._runtime, HOME, self._model.snapshot(as_declared=True))
            if not (side := Side(runner, self._inputs)).position.keys() >= set(missing):
                raise RunError("it is not in the main graph")
            found = side.computed(missing, known, lambda name: fetched(known[name]))
            known |= {name: self._runtime.scratch.keep_if_large(found[name]) for name in found}
        return {name: fetched(known[name]) for name in wanted}
