"""Where a model runs, and where a result no longer runs as well as its input did."""

import re
from collections.abc import Mapping

from normfold.targets import onnxruntime
from normfold.targets.catalog import FAMILIES
from normfold.targets.target import Target, Traits, version_of

NARROWED = "Unlike the input, the result"  # How that note begins; the summary leads with it.


def oldest_onnxruntime(model: Traits, before: Traits | None = None) -> str:
    """The release from which on the model loads, and has every kernel that it had `before`."""
    releases = onnxruntime.BEFORE_TARGETS | dict(onnxruntime.ONNXRUNTIME.releases)
    loading = [version for version, target in releases.items() if not any(target.objections(model))]
    # What even the newest release lacks was asked for with --opset, and has a note of its own.
    lost = {version: _lost(releases[version], model, before) for version in loading}
    good = (version for version in loading if lost[version] <= lost[loading[-1]])
    return next(good, f"newer than {list(releases)[-1]}")


def release_of(target: Target) -> str:
    """The one that a target was resolved for. Its own ops may be wrong in an older one."""
    return ".".join(map(str, min(map(version_of, re.findall(r":([\d.]+)", target.name)))))


def narrowed(before: Traits, after: Traits) -> str | None:
    """A sentence on the runtimes that took the input and do not take the result, or less well."""
    places, flags = [], []
    for name, family in FAMILIES.items():
        is_a_provider = bool(family.engine)  # Its engine's family speaks for it.
        newest = None if is_a_provider else _newest_harmed(family.releases, before, after)
        if newest is not None:
            versions = list(family.releases)
            later = versions[versions.index(newest) + 1 :]
            places.append(f"{family.label} before {later[0]}" if later else family.label)
            flags.append(f"--target {name}:{newest}" if newest else f"--target {name}")
    if not places:
        return None
    listed = " or ".join(filter(None, (", ".join(places[:-1]), places[-1])))
    return (
        f"{NARROWED} does not load or loses kernels in {listed}; "
        f"to prevent that, name your runtime, as in {flags[0]}."
    )


def _lost(target: Target, model: Traits, before: Traits | None) -> set[str]:
    if before is None:
        return set()
    op_types = {call.op_type for call in model.calls if not call.domain}
    lost = target.kernels_lost(op_types, before.opset, model.opset)
    return {f"{kernel.kind} {kernel.op_type}" for kernel in lost}


def _newest_harmed(releases: Mapping[str, Target], before: Traits, after: Traits) -> str | None:
    had_own_norms = bool(before.foreign_ops - after.foreign_ops)  # Those of onnxruntime.
    harmed = (
        version
        for version, target in reversed(list(releases.items()))
        if not any(target.objections(before))
        and (target.takes_onnxruntime_ops or not had_own_norms)
        and (any(target.objections(after)) or _lost(target, after, before))
    )
    return next(harmed, None)
