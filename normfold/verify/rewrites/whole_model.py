"""Check a rewrite that comes as a whole model: it is used only if it passes the gate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from normfold import providers
from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.records import Comparison, Verdict
from normfold.remarks import Reason, Refusal
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.gate import Rigour, gate
from normfold.verify.outcome import first
from normfold.verify.pair import interface


def check(
    runtime: Runtime,
    models: tuple[StoredModel, StoredModel],
    implied: Implied,
    places: Sequence[str],
    name: str,
) -> Iterator[Comparison]:
    """The closest comparison on each provider. Raises `Refusal` unless the models agree."""
    if error := interface.new_checker_error(*models):
        raise Refusal(Reason.CHECK_FAILED, f"its result fails onnx's checker: {error}")
    given, result = models
    if given.proto.functions:  # A layer can be run alone only without them.
        given, result = (EditableModel(model).snapshot(as_declared=True) for model in models)
    for provider in places:
        old, new = (ModelRunner(runtime, provider, model) for model in (given, result))
        found = gate(old, new, implied, Rigour()).comparisons
        if failure := first(found, Verdict.DIFFER):
            raise Refusal(Reason.CHECK_FAILED, f"its result differs at {failure.describe()}")
        # Chaotic outputs cannot be judged, but each changed layer has been, as any rewrite is.
        found = [c for c in found if c.verdict is Verdict.AGREE or not c.is_of_an_output]
        if doubt := first(found, Verdict.INCONCLUSIVE):
            because = f"it could not be checked at {doubt.describe()}"
            raise Refusal(Reason.CHECK_IMPOSSIBLE, f"{because}; --no-check applies it unchecked")
        if closest := max(found, key=Comparison.share, default=None):
            yield replace(closest, scope="rewrite", name=name, provider=providers.of(provider).name)
