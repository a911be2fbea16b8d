"""The shapes that a model's tensors really have in one run, to hold the derived facts against.

A rewrite and its check both build on `Facts`, so a wrong fact would fool them both.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import onnx_ir as ir

from normfold.errors import RunError
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts.dims import Dim
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime

_PREFIX = "normfold/shape_of/"


class Observed:
    """Knows nothing of a model that does not run, nor of tensors inside If, Loop and Scan."""

    def __init__(self, editable: EditableModel, runtime: Runtime) -> None:
        self._facts = facts = editable.facts
        self._seen: Feeds = {}
        runner = ModelRunner(runtime, HOME, editable.snapshot(as_declared=True))
        graph = runner.model.proto.graph
        outputs = {info.name for info in graph.output}
        stored = list(graph.node)
        graph.ClearField("node")
        for node, proto in zip(facts.model.graph, stored, strict=True):
            graph.node.append(proto)
            for value in node.outputs:  # Measured at once, or a run in stretches holds them all.
                if value in facts.sizes and value.name not in outputs:
                    graph.output.add(name=value.name)
                elif value.name and facts.is_activation(value) and facts.shape(value) is not None:
                    graph.output.add(name=(shape := _PREFIX + value.name))
                    graph.node.add(op_type="Shape", input=[value.name], output=[shape])
        with suppress(RunError):
            self._seen = gather(runner, Implied.of(facts), count=1).usual[0].outputs

    def sizes(self, values: Iterable[ir.Value]) -> dict[Dim, int]:
        """What the dimensions of these values came to."""
        return {
            dim: int(size)
            for value in values
            for dim, size in zip(
                self._facts.shape(value) or (), self._seen.get(f"{_PREFIX}{value.name}", ())
            )
        }

    def contradiction(self, values: Iterable[ir.Value], assumed: Mapping[Dim, int]) -> str | None:
        """What is wrong with the facts about these values, if anything was seen to be."""
        sizes = dict(assumed)
        for value in values:
            name, is_sizes = value.name or "", value in self._facts.sizes
            seen = self._seen.get(name if is_sizes else _PREFIX + name)
            claimed = list(self._facts.sizes[value].flat) if is_sizes else self._facts.shape(value)
            if seen is None or claimed is None or value.graph is not self._facts.model.graph:
                continue
            real = seen.reshape(-1).tolist()
            expected = [
                size
                if dim is None
                else dim
                if isinstance(dim, int)
                else sizes.setdefault(dim, size)
                for dim, size in zip(claimed, real)
            ]
            if len(claimed) != len(real) or expected != real:
                return f"it rests on a wrong idea of the sizes of '{name}', which are {real}"
        return None
