"""`--simplify` behind the gate: its result is used only if it computes what its input does."""

from collections import Counter
from dataclasses import replace

from normfold import providers
from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.io.validate import root_cause
from normfold.passes.recipe import Recipe
from normfold.providers import HOME
from normfold.records import Comparison, Report, Rewrite, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.gate import Rigour, gate
from normfold.verify.outcome import first
from normfold.verify.pair import interface


def simplified(
    given: StoredModel, implied: Implied, recipe: Recipe, runtime: Runtime, report: Report
) -> StoredModel | None:
    """None if nothing changes, or if the step is dropped; then a note says why."""
    from normfold.passes.simplify.steps import simplify  # It imports onnxscript, which is slow.

    runtime.settings.progress("Simplifying", 0, 1)
    try:
        result = simplify(given)
    except (RuntimeError, ValueError) as error:
        report.notes.append(f"--simplify was dropped, as it failed: {root_cause(error)}.")
        return None
    if result is given:
        return None
    if recipe.check and (problem := _problem(given, result, implied, recipe, runtime, report)):
        report.notes.append(f"--simplify was dropped, as {problem}.")
        return None
    old, new = (Counter(n.op_type for n in protos.all_nodes(m.proto)) for m in (given, result))
    removed, added = (sorted(ops.elements()) for ops in (old - new, new - old))
    report.rewrites.append(Rewrite("simplify", "the whole model", removed, added))
    return result


def _problem(
    given: StoredModel,
    result: StoredModel,
    implied: Implied,
    recipe: Recipe,
    runtime: Runtime,
    report: Report,
) -> str | None:
    if error := interface.new_checker_error(given, result):
        return f"its result fails onnx's checker: {error}"
    # Until the later passes have run, the model may not load on the providers.
    may_not_load = any(recipe.target.objections(given.traits)) or given.traits.foreign_ops
    if given.proto.functions:  # A layer can be run alone only without them.
        given, result = (EditableModel(m).snapshot(as_declared=True) for m in (given, result))
    for provider in [HOME] if may_not_load else runtime.settings.providers:
        old, new = (ModelRunner(runtime, provider, model) for model in (given, result))
        found = gate(old, new, implied, Rigour()).comparisons
        if failure := first(found, Verdict.DIFFER):
            return f"its result differs at {failure.describe()}"
        # Chaotic outputs cannot be judged, but each changed layer has been, as any rewrite is.
        found = [c for c in found if c.verdict is Verdict.AGREE or not c.is_of_an_output]
        if doubt := first(found, Verdict.INCONCLUSIVE):
            return f"it could not be checked at {doubt.describe()}; --no-check applies it unchecked"
        if closest := max(found, key=Comparison.share, default=None):
            own = replace(
                closest, scope="rewrite", name="--simplify", provider=providers.of(provider).name
            )
            report.comparisons.append(own)
    return None
