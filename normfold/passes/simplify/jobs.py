"""The pass for `--simplify`, which proposes a whole model."""

from collections.abc import Iterator

from normfold.io.validate import root_cause
from normfold.passes.jobs import Context, Job, Proposal


def simplify(context: Context) -> Iterator[Job]:
    if not (context.recipe.simplify or context.target.own_ops):
        return
    from normfold.passes.simplify.steps import simplified  # It imports onnxscript, which is slow.

    context.runtime.settings.progress("Simplifying", 0, 1)
    given = context.model.stored()
    try:
        result = simplified(given)
    except (RuntimeError, ValueError) as error:
        context.findings.note(f"--simplify was dropped, as it failed: {root_cause(error)}.")
        return
    yield (job := Job(lambda: None if result is given else Proposal([], models=(given, result))))
    if job.refusal is not None:
        context.findings.note(f"--simplify was dropped, as {job.refusal.because}.")
