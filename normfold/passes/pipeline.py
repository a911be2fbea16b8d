"""Take a model through `PASSES`, and keep each state of it that the gate is to compare."""

import copy
from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis import calls
from normfold.graph import functions
from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.passes.driver import Driver
from normfold.passes.recipe import Recipe
from normfold.passes.registry import PASSES, Relation
from normfold.records import Report
from normfold.runners.runtime import Runtime
from normfold.targets.rules import Call
from normfold.targets.target import OLDEST_RUNNABLE_OPSET


class Rewritten(NamedTuple):
    """Each state is to compute what the one before does; `rounded`, but for its number formats."""

    reference: StoredModel  # The input, with only what was changed on purpose.
    exact: StoredModel
    rounded: StoredModel
    result: StoredModel
    implied: Implied
    switched: Report  # As far as it tells how the reference came about.
    driver: Driver
    calls: list[Call]  # Of the input, as `calls.of_norms` gives them.


def rewrite(source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report) -> Rewritten:
    report.target = recipe.target.name
    model = EditableModel(source, _functions_to_inline(source, recipe, runtime, report))
    driver, implied = Driver(model, recipe, runtime, report), Implied.of(model.facts)
    given = calls.of_norms(model.facts)
    if 0 < source.opset < OLDEST_RUNNABLE_OPSET and recipe.opset == "keep":
        report.notes.append(f"Nothing was done: opset {source.opset} must be raised to 7 first.")
        return Rewritten(source, source, source, source, implied, report, driver, given)
    driver.run(item for item in PASSES if item.relation is Relation.OTHER)
    is_switched = driver.has_changed_outputs or source.opset < OLDEST_RUNNABLE_OPSET
    reference = model.snapshot() if recipe.check and is_switched else source
    # The sites that remain in the graph would be found a second time.
    gone = [site for site in report.sites if site.outcome == "removed"]
    switched = copy.deepcopy(replace(report, sites=gone))
    driver.run(item for item in PASSES if item.relation is Relation.EQUAL)
    model = driver.context.model
    must_inline = source.proto.functions and (recipe.converts or not recipe.target.takes_functions)
    states = [model.snapshot() if model.editor.changed or must_inline else model.source]
    for relation in (Relation.ROUNDED, Relation.LOWERED):
        count = len(report.rewrites)
        driver.run(item for item in PASSES if item.relation is relation)
        states.append(model.snapshot() if len(report.rewrites) > count else states[-1])
    exact, rounded, result = states
    if rounded is exact:  # Then one comparison spans all the rewrites.
        exact = rounded = result
    return Rewritten(reference, exact, rounded, result, implied, switched, driver, given)


def _functions_to_inline(
    source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report
) -> Set[ir.OperatorIdentifier] | None:
    """Those in which a trial run changes something. The others stay functions."""
    needs_all = recipe.runs_the_model or recipe.target.own_ops or not recipe.target.takes_functions
    if not source.proto.functions or needs_all:
        return None
    trial, unread = EditableModel(source), Report(report.command, report.reference)
    Driver(trial, replace(recipe, check=False, simplify=False), runtime, unread).run(PASSES)
    return functions.homes(trial.editor.removed)
