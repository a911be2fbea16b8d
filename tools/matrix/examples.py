"""Try each op alone, on onnx's own examples, in each opset that has a new version of it."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from normfold.io.tensors import Array
from normfold.options import Feeds
from tools.matrix.judging import STILL_WORKS, decibels
from tools.matrix.runtimes import Run

FIRST, HIGHEST_WRITTEN = 13, 23  # Opsets: the usual export's, and RMSNormalization's.
_EXAMPLES = 3  # Kinds of them, for each op.
_INVALID = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)
_SCHEMAS = onnx.defs.get_all_schemas_with_history()
_RANDOM = ("Bernoulli", "Dropout")


class Example(NamedTuple):
    """One node. All but its first input are stored, as weights and axes are in real models."""

    model: onnx.ModelProto
    feeds: Feeds
    expected: list[Array]


@cache
def examples() -> dict[str, list[Example]]:
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        (inputs, outputs), graph = case.data_sets[0], case.model.graph
        arrays = [np.asarray(a) if isinstance(a, np.generic) else a for a in (*inputs, *outputs)]
        is_plain = all(
            isinstance(a, np.ndarray) and a.size and a.dtype.kind in "fiub" for a in arrays
        )
        if len(graph.node) == 1 and not graph.node[0].domain and inputs and is_plain:
            stored = zip(arrays[1 : len(inputs)], graph.input[1:])
            graph.initializer.extend(onnx.numpy_helper.from_array(a, i.name) for a, i in stored)
            del graph.input[1:]
            example = Example(case.model, {graph.input[0].name: arrays[0]}, arrays[len(inputs) :])
            found[graph.node[0].op_type].append(example)
    return found


def _in_each_opset(example: Example, highest: int) -> dict[int, onnx.ModelProto]:
    """Also in the highest that normfold writes, as a runtime may go by the opset itself."""
    op_type = example.model.graph.node[0].op_type
    versions = {max(schema.since_version, FIRST) for schema in _SCHEMAS if schema.name == op_type}
    opsets = sorted(v for v in versions | {HIGHEST_WRITTEN} if v <= highest)
    return {opset: model for opset in opsets if (model := _in_opset(example.model, opset))}


def _in_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    """As it stands if it is valid so, and otherwise as onnx converts it."""
    imports = [onnx.helper.make_opsetid("", opset)]
    for spelled in (lambda: model, lambda: onnx.version_converter.convert_version(model, opset)):
        with suppress(RuntimeError, *_INVALID):
            found = onnx.helper.make_model(spelled().graph, opset_imports=imports, ir_version=8)
            onnx.checker.check_model(found, full_check=True)
            return found
    return None


def _works(run: Run, model: onnx.ModelProto, example: Example) -> bool:
    ran = run(model, example.feeds)
    is_judged = ran.outputs and not model.graph.node[0].op_type.startswith(_RANDOM)
    agrees = not is_judged or decibels(example.expected, ran.outputs) >= STILL_WORKS
    return agrees and not ran.problem and not ran.on_cpu


def lost(run: Run, highest: int) -> Iterator[tuple[int, str]]:
    """Each opset at which an example of an op stops working."""
    for op_type, own in sorted(examples().items()):
        ladders = sorted(((_in_each_opset(e, highest), e) for e in own), key=lambda p: -len(p[0]))
        kinds = {_kind(example): (ladder, example) for ladder, example in reversed(ladders)}
        for ladder, example in sorted(kinds.values(), key=lambda p: -len(p[0]))[:_EXAMPLES]:
            rungs = ladder.items() if len(ladder) > 1 else ()
            works = {opset: _works(run, model, example) for opset, model in rungs}
            yield from (
                (new, op_type) for old, new in pairwise(works) if works[old] and not works[new]
            )


def _kind(example: Example) -> tuple[object, ...]:
    """Examples of one kind differ only in their numbers."""
    node = example.model.graph.node[0]
    return len(node.input), *(attribute.SerializeToString() for attribute in node.attribute)
