"""Export a module afresh, so that it has layers to compare."""

import ast
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

import onnx_ir as ir

from normfold.errors import InputError, RunError
from normfold.io.load import load
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.runners.torch.runner import TorchRunner

_HOLDER = "module"  # The attribute under which the module is exported.


class Export(NamedTuple):
    """`submodules` has the name and the class of the one that computes each tensor."""

    model: StoredModel
    submodules: dict[str, tuple[str, str]]


def export(runner: TorchRunner, feeds: Feeds, open_axes: dict[str, dict[int, str]]) -> Export:
    """With the runner's inputs and judged outputs, and these names for axes. Raises `RunError`."""
    import torch

    given, places = runner.tensors(feeds), runner.places(feeds)

    def forward(self: Any, *tensors: Any) -> tuple[Any, ...]:
        returned = runner.calling(getattr(self, _HOLDER), dict(zip(given, tensors)))
        return tuple(returned[at][1] for at in places.values())

    holder = type("Exported", (torch.nn.Module,), {"forward": forward})()
    setattr(holder, _HOLDER, runner.module)
    sizes = tuple(dict.fromkeys(open_axes[name], torch.export.Dim.AUTO) for name in given)
    try:
        with quiet():
            program = torch.onnx.export(
                holder.eval(),
                tuple(given.values()),
                dynamo=True,
                optimize=False,  # Its optimizer folds norms, and would be trusted unchecked.
                verbose=False,
                input_names=list(given),
                output_names=list(places),
                dynamic_shapes=(sizes,),
            )
        for value in program.model.graph.inputs:
            value.shape = _named(value.shape, open_axes[value.name])
        return Export(load(program), dict(_submodules(program.model)))
    except InputError as error:
        raise RunError(str(error)) from None
    except Exception as error:  # The user's own code, or the exporter's.
        cause = error.__cause__ or error
        raise RunError(f"{type(cause).__name__}: {first_line(cause)}") from None


def _named(shape: ir.Shape, names: dict[int, str]) -> ir.Shape:
    """The exporter gives each axis a name of its own, also those that must be equal."""
    return ir.Shape(
        dim if isinstance(dim, int) else names[at] or None for at, dim in enumerate(shape)
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def quiet() -> Iterator[None]:
    """torch and transformers print, warn and log as they work."""
    before, nowhere = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            yield
    finally:
        logging.disable(before)


def _submodules(model: ir.Model) -> Iterator[tuple[str, tuple[str, str]]]:
    for node in model.graph:
        keys = ("pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy")
        names, classes = (ast.literal_eval(node.metadata_props.get(key, "[]")) for key in keys)
        # The last of each is the op itself.
        if len(names) > 1 and names[-2].startswith(f"{_HOLDER}."):
            owner = names[-2].removeprefix(f"{_HOLDER}."), classes[-2].rpartition(".")[2]
            yield from ((value.name or "", owner) for value in node.outputs)
