"""Hold every row of each lookup table to its number format, as one input reads only a few."""

from collections.abc import Iterator

from normfold.graph import ifs
from normfold.graph.dataflow import Dataflow
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.verify.measure import formats, metrics, tables
from normfold.verify.measure.metrics import Gap
from normfold.verify.measure.tables import Table
from normfold.verify.pair import codes


def failures(reference: ModelRunner, candidate: ModelRunner, feeds: Feeds) -> Iterator[Comparison]:
    old, new = (_all_of(runner, feeds) for runner in (reference, candidate))
    for table in new:
        faults = []
        for other in sorted(old, key=lambda item: item.place != table.place):
            gap, limit, is_whole = _judged(other, table)
            if is_whole:
                break
            faults += [(other.place, gap, limit)] if gap.error else []
        else:
            for place, gap, limit in faults[:1]:
                subject = Comparison("layer", place, candidate.provider, Verdict.DIFFER)
                yield metrics.judge(subject, gap, limit)


def _all_of(runner: ModelRunner, feeds: Feeds) -> list[Table]:
    flow = Dataflow(codes.with_real_values(ifs.opened(runner.model)), feeds)
    return tables.read_by(runner, flow, range(len(flow.nodes)))


def _judged(old: Table, new: Table) -> tuple[Gap, float, bool]:
    """The gap, its limit, and whether every row is as good as the format lets it be."""
    stated = formats.of_model(old.reader.model) | formats.of_model(new.reader.model)
    # Two float32 tables of sines may be further apart than that, by how they were computed.
    used = formats.coarsest({formats.Format.FLOAT16, *stated})
    if (rows := tables.compared(old, new)) is None:
        return Gap(), used.step, False
    is_clear = rows.rms_apart * 10 ** (used.least_snr / 20) < rows.rms
    # One scale for a whole table leaves its faint rows few levels.
    changed = ~is_clear & (rows.rms_apart > used.step * rows.peak.max())
    return rows.gap(changed, is_clear), used.step, not changed.any()
