"""Compare a model layer by layer with a fresh export of the module that it is held to."""

from dataclasses import dataclass

from normfold.errors import RunError
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.records import Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.verify import limits
from normfold.verify.gate import Rigour, gate
from normfold.verify.measure import metrics
from normfold.verify.outcome import Outcome


@dataclass
class Twin:
    """The export and the candidate, with one interface; or else the `obstacle` to that."""

    models: tuple[StoredModel, StoredModel] | None
    submodules: dict[str, tuple[str, str]]  # The name and the class, by the export's tensors.
    obstacle: str = ""

    def layers(
        self, module: Runner, like: ModelRunner, implied: Implied, *, lossy: bool
    ) -> Outcome | None:
        """What the module's own outputs cannot show."""
        if self.models is None:
            return None
        export, candidate = map(like.of, self.models)
        found = gate(export, candidate, implied, Rigour(lossy=lossy))
        if found.feeds is None:
            self.obstacle = f"with its export, {found.comparisons[0].detail}"
        elif found.has(Verdict.DIFFER) and _sides_with(candidate, module, export, found.feeds):
            self.obstacle = "its export computes something else"
        found.comparisons = [
            item
            for item in found.comparisons
            if item.scope in ("layer", "loss") or item.verdict is Verdict.DIFFER
        ]
        return None if self.obstacle else found


def _sides_with(candidate: Runner, module: Runner, export: Runner, feeds: Feeds) -> bool:
    try:
        (truth,), (own,), (fresh,) = (runner.run([feeds]) for runner in (module, candidate, export))
    except RunError:
        return False
    near, far = (
        metrics.widest(*(metrics.gap(truth[name], other[name]) for name in fresh)).error
        for other in (own, fresh)
    )
    return far > max(limits.CLEARLY_MORE * near, metrics.WHOLE_MODEL_ERROR)
