"""Send two models through the gate on each provider, and put the verdict into a report."""

from collections.abc import Sequence
from dataclasses import replace

from normfold import providers
from normfold.commands import reporting
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.providers import HOME
from normfold.records import Comparison, Report, Verdict
from normfold.runners import kernels
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.runners.runtime import Runtime
from normfold.verify import explain
from normfold.verify.exported import Twin
from normfold.verify.gate import Rigour, gate
from normfold.verify.outcome import Outcome, first


def judge(
    report: Report,
    runtime: Runtime,
    reference: StoredModel | Runner,
    candidate: StoredModel,
    implied: Implied,
    rigour: Rigour,
    *,
    found: Sequence[Comparison] = (),
    reference_provider: str | None = None,
    twin: Twin | None = None,
) -> list[Outcome]:
    """One outcome for each provider. Comparisons `found` before count towards the verdict too."""
    outcomes, asked = [], runtime.settings.providers
    # Without a second graph there are no layers, and so no need for another provider.
    exact = providers.for_layers(asked) if isinstance(reference, StoredModel) else asked
    exported = None
    if twin and isinstance(reference, Runner):
        first_exact = ModelRunner(runtime, providers.for_layers(asked)[0], candidate)
        exported = twin.layers(reference, first_exact, implied, lossy=rigour.lossy)
        rigour = replace(rigour, has_twin=exported is not None)
    names = list(dict.fromkeys([*(exact if rigour.layers else ()), *asked]))
    for provider in names:
        new = ModelRunner(runtime, provider, candidate)
        old = (
            ModelRunner(runtime, (provider in asked and reference_provider) or provider, reference)
            if isinstance(reference, StoredModel)
            else reference
        )
        script = rigour.script if provider in asked else None
        own = replace(rigour, layers=rigour.layers and provider in exact, script=script)
        outcomes.append(gate(old, new, implied, own))
    if exported is not None:
        outcomes[0].put_first(exported)
        outcomes[0].feeds = exported.feeds if exported.has(Verdict.DIFFER) else outcomes[0].feeds
    comparisons = [*found, *(item for outcome in outcomes for item in outcome.comparisons)]
    report.comparisons += comparisons
    reporting.note_providers(report, runtime)
    if reference_provider not in (None, HOME):
        reporting.note_version(report, runtime, reference_provider)
    report.notes += explain.grouped(note for outcome in outcomes for note in outcome.notes)
    report.losses = [loss for outcome in outcomes for loss in outcome.losses]
    report.fidelity = [item for outcome in outcomes for item in outcome.fidelity]
    report.generations = [item for outcome in outcomes for item in outcome.generations]
    places = [_place(runtime, *item) for item in zip(names, outcomes)]
    where = " and ".join(places)
    if reference_provider not in (None, HOME):
        where += f", against {reference_provider}"
    _conclude(report, comparisons, where, isinstance(reference, StoredModel) or rigour.has_twin)
    say_what_stood_in(report, runtime, [reference, candidate])
    return outcomes


def say_what_stood_in(
    report: Report, runtime: Runtime, sides: Sequence[StoredModel | Runner]
) -> None:
    models = (side.proto for side in sides if isinstance(side, StoredModel))
    ops = ", ".join(sorted({op for model in models for op in kernels.missing(model)}))
    sentence = f" The CPU ran the standard expansions of {ops}, not their kernels."
    is_on_cpu = any(providers.of(name).is_plain_cpu for name in runtime.settings.providers)
    if ops and is_on_cpu and sentence not in report.explanation:
        report.explanation += sentence


def refuse(report: Report, runtime: Runtime, found: list[Comparison]) -> None:
    """For models that cannot even be run side by side."""
    reporting.note_providers(report, runtime)
    report.comparisons += found
    _conclude(report, found, "", False)


def has_providers(report: Report, runtime: Runtime, further: str | None = None) -> bool:
    """If one is absent, the report says so and why."""
    if missing := runtime.missing_provider(further):
        report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"{missing}."
    return not missing


def _place(runtime: Runtime, provider: str, outcome: Outcome) -> str:
    """The provider, with its device, its options and the share of the candidate that ran there."""
    on_device, on_cpu, behind = map(len, outcome.placement)
    share = f"{on_device} of {on_device + on_cpu + behind} nodes" if on_device else ""
    rest = f"{behind} on {providers.of(provider).behind}" if behind else ""
    options = reporting.options_text(runtime, provider)
    facts = ", ".join(filter(None, (runtime.device(provider), options, share, rest)))
    return f"{provider} ({facts})" if facts else provider


def _conclude(report: Report, comparisons: list[Comparison], where: str, has_layers: bool) -> None:
    """A failure outweighs a doubt, and a doubt any number of passes."""
    for verdict, lead in (
        (Verdict.DIFFER, "The models differ at"),
        (Verdict.INCONCLUSIVE, "Could not judge"),
    ):
        if found := first(comparisons, verdict):
            report.verdict, report.explanation = verdict, f"{lead} {found.describe()}."
            return
    report.verdict = Verdict.AGREE
    outputs = [item for item in comparisons if item.is_of_an_output]
    if report.losses or any(item.limit is None for item in outputs):
        layers = (
            f": layer '{c.name}' is closest, at {c.detail}"
            for c in comparisons
            if c.scope == "loss"
        )
        lost = "loses no more than its number formats must" if has_layers else "meets the demands"
        report.explanation = f"The candidate {lost} on {where}{next(layers, '')}."
        return
    closest = max(outputs, key=Comparison.share)
    report.explanation = (
        f"The models agree on {where}: output error {closest.error:.2g}, limit {closest.limit:.2g}."
    )
