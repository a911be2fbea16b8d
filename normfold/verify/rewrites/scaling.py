"""Hold each tensor that was scaled on purpose to its relation: new == k·old."""

from collections.abc import Mapping

import numpy as np

from normfold import providers
from normfold.graph.dataflow import Dataflow
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners import half, stepwise
from normfold.runners.runtime import Runtime
from normfold.verify.measure import formats, metrics


def check(
    runtime: Runtime,
    models: tuple[StoredModel, StoredModel],
    feeds: Feeds,
    scaled: Mapping[str, tuple[str, float]],
) -> Comparison:
    """`scaled` has each such tensor's new name and factor. Both models run in float32."""

    def samples(model: StoredModel) -> Feeds:
        flow = Dataflow(half.in_float32(model), feeds)
        traced = (
            item
            for found in stepwise.trace(runtime, HOME, flow, feeds, None)
            for item in found.items()
        )
        return {
            name.removesuffix(half.INNER): values.astype(np.float64) for name, (_, values) in traced
        }

    old, new = map(samples, models)
    gaps = {
        name: metrics.gap(old[name] * factor, new[renamed])
        for name, (renamed, factor) in scaled.items()
        if name in old and renamed in new
    }
    worst = max(gaps, key=lambda name: gaps[name].error, default=next(iter(scaled)))
    subject = Comparison(
        "rewrite",
        worst,
        providers.of(HOME).name,
        Verdict.INCONCLUSIVE,
        detail="against its scaled self",
    )
    limit = formats.limit(models[0])
    return metrics.judge(subject, gaps.get(worst, metrics.Gap()), limit)
