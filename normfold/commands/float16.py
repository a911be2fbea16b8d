"""What `optimize` and `inspect` do about float16, once the norms are fused."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from normfold.errors import InputError, RunError
from normfold.graph import ifs
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.passes.half import clamps
from normfold.passes.half.constants import scaled_name
from normfold.passes.half.safety import LEFT, Safety
from normfold.passes.recipe import Recipe
from normfold.records import Comparison, Report, Rewrite, Risk
from normfold.runners.runtime import Runtime
from normfold.verify.rewrites import scaling


class Lowered(NamedTuple):
    """`safe` computes what the fused model does; `converted` is that in float16, if asked for."""

    safe: StoredModel
    converted: StoredModel | None = None
    checks: tuple[Comparison, ...] = ()
    is_unclamped: bool = False  # Then it computes what the model does without its clamps.


def lower(fused: StoredModel, recipe: Recipe, runtime: Runtime, report: Report) -> Lowered:
    if recipe.precision is None:
        return Lowered(fused)
    try:
        safety, clamped = _safety(fused, runtime)
        safe, exponents = safety.rescaled
        scaled = {name: (scaled_name(name, e), 2.0**e) for name, e in exponents.items()}
        ways = zip(ifs.ways(safety.unscaled), ifs.ways(safe), safety.ranges.feeds)
        checks = [
            scaling.check(runtime, (old, new), feeds, scaled)
            for old, new, feeds in (ways if scaled and recipe.check else ())
        ]
        risks = list(safety.risks())
        converted, kept = safety.converted() if recipe.precision == "float16" else (None, [])
    except RunError as error:
        raise InputError(
            f"--precision must run the model to see its ranges, and {error}; "
            "try --inputs or --shape"
        ) from None
    report.rewrites += [
        Rewrite("rescale", risk.tensor, [], []) for risk in risks if risk.action != LEFT
    ]
    if converted is not None:
        report.rewrites.append(Rewrite("convert", "the whole model", [], []))
    report.float16 = [risk for risk in risks if converted is None or risk.action != LEFT] + kept
    report.notes += _notes(safety, clamped, risks if converted is None else [])
    is_changed = exponents or any(risk.action != LEFT for risk in risks)
    return Lowered(
        ifs.closed(safe) if is_changed else fused, converted, tuple(checks), bool(clamped)
    )


def _notes(safety: Safety, clamped: list[str], unconverted: list[Risk]) -> Iterator[str]:
    yield _basis(safety)
    if clamped:
        yield (
            f"The clamps that cut '{clamped[0]}' and the like off at float16's limit were removed, "
            "as it now fits. The result computes what the model would without them."
        )
    if least := safety.least_room():
        yield (
            f"'{least[0]}' has room for only {least[1]:.0f} times its peak, "
            "as smaller numbers would underflow if it were scaled further."
        )
    if left := [risk for risk in unconverted if risk.action == LEFT and risk.peak > LARGEST_HALF]:
        yield (
            f"'{left[0].tensor}' still passes float16's range; keep it in float32 in your runtime, "
            "or give --precision float16, which does."
        )


def _safety(fused: StoredModel, runtime: Runtime) -> tuple[Safety, list[str]]:
    """Without the model's own clamps against overflow, if scaling takes the place of each."""
    free, clamped = clamps.removed(fused)
    if clamped:
        safety = Safety(free, runtime)
        if all(map(safety.fits_for_sure, clamped)):
            return safety, clamped
    return Safety(fused, runtime), []


def describe(given: StoredModel, fused: StoredModel, runtime: Runtime, report: Report) -> None:
    """For `inspect`: whether the model is safe as it is, and what --precision would do."""
    try:
        after, _ = _safety(fused, runtime)
        before = after if fused is given else Safety(given, runtime)
    except RunError as error:
        report.notes.append(f"Whether it is safe in float16 is not known: {error}; try --inputs.")
        return
    remaining = list(after.risks())
    kept = {name for node in protos.all_nodes(fused.proto) for name in (*node.input, *node.output)}
    gone = (r for r in before.risks() if r.kind in ("squares", "ε") and r.tensor not in kept)
    fused_away = [replace(risk, action="fused into its norm") for risk in gone]
    report.float16 = [risk for risk in fused_away if _spoils(risk)] + remaining
    if spoiling := [risk for risk in report.float16 if _spoils(risk)]:
        kinds = ", ".join(dict.fromkeys(risk.kind for risk in spoiling))
        verdict = f"It is not safe in float16 ({kinds}); see --precision."
    else:
        verdict = "Nothing in it passed float16's range."
    report.notes.append(f"{verdict} {_basis(before)}")


def _spoils(risk: Risk) -> bool:
    return not SMALLEST_HALF <= risk.peak <= LARGEST_HALF or risk.kind == "ε"


def _basis(safety: Safety) -> str:
    ranges = safety.ranges
    advice = "" if ranges.is_given else "; real --inputs may drive them higher"
    has_bodies = any(any(protos.subgraphs(node)) for node in ranges.flow.nodes)
    unseen = " Those inside some If, Loop or Scan were not measured." * has_bodies
    return f"The peaks are from {ranges.basis}{advice}.{unseen}"
