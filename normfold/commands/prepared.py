"""A model made ready for comparing."""

from dataclasses import replace
from typing import NamedTuple

from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.passes.driver import Driver
from normfold.passes.recipe import Recipe
from normfold.passes.registry import MAKE_RUNNABLE, PASSES, Relation
from normfold.records import Report
from normfold.runners.runtime import Runtime


class Prepared(NamedTuple):
    """A model that is sorted, has no functions, and has an opset that runs."""

    model: StoredModel
    implied: Implied
    is_training: bool


def prepared(source: StoredModel, runtime: Runtime, report: Report, to_eval: bool) -> Prepared:
    model = EditableModel(source)
    own = replace(report, sites=[], rewrites=[], notes=[])  # Only the change of mode is reported.
    passes = (
        [item for item in PASSES if item.relation is Relation.OTHER] if to_eval else [MAKE_RUNNABLE]
    )
    Driver(model, Recipe(), runtime, own).run(passes)
    return Prepared(model.snapshot(as_declared=True), Implied.of(model.facts), model.is_training)
