"""onnxruntime sessions for stored models, on one provider."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir

from normfold.errors import InputError, LoadError, RunError
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Tensor, is_float
from normfold.options import Feeds, Settings
from normfold.runners.onnxruntime.prepare import runnable
from normfold.runners.onnxruntime.process import Worker
from normfold.runners.scratch import Scratch

_MAX_OPEN_FILES = 16  # onnxruntime holds each data file open.
_SMALL = 1 << 20  # Elements, below which one thread is the fastest.


def _trivial(opset: int = 17) -> bytes:
    opsets = [onnx.helper.make_opsetid("", opset)]
    graph = onnx.parser.parse_graph("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    version = onnx.helper.find_min_ir_version_for(opsets)
    return bytes(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version).SerializeToString()
    )


@dataclass
class Session:
    """A model that is loaded in the worker."""

    worker: Worker
    key: int
    load_seconds: float
    ops_on_cpu: list[str]

    def run(self, feeds: Feeds) -> Feeds:
        return self.sample(feeds, (), ())[0]

    def sample(
        self, feeds: Feeds, sampled: Sequence[str], whole: Sequence[str]
    ) -> tuple[Feeds, Feeds]:
        outputs, samples = self.worker.call("run", self.key, widened(feeds), sampled, whole)
        return outputs, samples


def widened(feeds: Feeds) -> Feeds:
    """With float32 for bfloat16, as `prepare.runnable` leaves the model."""
    return {
        name: value.astype(np.float32) if is_float(value) and value.dtype.kind != "f" else value
        for name, value in feeds.items()
    }


class Runtime:
    """Starts its worker when it is first needed. Weights reach it as ranges of files."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._cleanup = ExitStack()
        self._keys = itertools.count()
        self.scratch = Scratch(self._cleanup)

    def __enter__(self) -> Self:
        for library in self.settings.custom_ops:
            try:
                self.worker.call("run_once", _trivial(), [], custom_ops=[library])
            except RunError as error:
                self._cleanup.close()
                raise InputError(f"cannot load {library}: {error}; check --custom-ops") from None
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @cached_property
    def worker(self) -> Worker:
        worker = Worker.take()
        self._cleanup.callback(worker.stop)
        return worker

    def require_opset(self, opset: int) -> None:
        try:
            self.worker.call("run_once", _trivial(opset), [])
        except RunError:
            version = self.worker.call("version")
            raise InputError(
                f"onnxruntime {version} does not load opset {opset}; give a lower --opset"
            ) from None

    def missing_provider(self) -> str | None:
        """Why a provider that was asked for cannot be had, and how to get it."""
        if "cuda" not in self.settings.providers:
            return None
        try:
            advice: str | None = self.worker.call("why_no_cuda", _trivial())
        except RunError as error:
            return f"CUDA is not available: {error}; reinstall onnxruntime-gpu"
        return advice

    @contextmanager
    def session(self, stored: StoredModel, provider: str, **options: Any) -> Iterator[Session]:
        model, options = self._prepared(stored, provider, options)
        key = next(self._keys)
        try:
            opened = self.worker.call("open", key, model, **options)
        except RunError as error:
            raise (LoadError(str(error)) if type(error) is RunError else error) from None
        try:
            yield Session(self.worker, key, *opened)
        finally:
            if self.worker.is_running:
                self.worker.call("close", key)

    def run(
        self, stored: StoredModel, provider: str, samples: Sequence[Feeds], **options: Any
    ) -> list[Feeds]:
        """Outputs from a fresh session, in which random ops start over."""
        sizes = (np.size(value) for feeds in samples for value in feeds.values() if is_float(value))
        if not stored.weights and sum(sizes) < _SMALL:  # Starting threads would take longer.
            options["threads"] = 1
        model, options = self._prepared(stored, provider, options)
        outputs: list[Feeds] = self.worker.call(
            "run_once", model, [*map(widened, samples)], **options
        )
        return outputs

    def _prepared(
        self, stored: StoredModel, provider: str, options: dict[str, Any]
    ) -> tuple[bytes, dict[str, Any]]:
        model = runnable(stored, self.settings.seed, widen=not options.get("timed"))
        folder = self._locate_weights(model, stored) if stored.weights else ""
        shared = {"provider": provider, "folder": folder, "custom_ops": self.settings.custom_ops}
        return model.SerializeToString(), options | shared

    def ops_after_loading(self, stored: StoredModel) -> set[str]:
        """The ops that onnxruntime's own optimizer turns the model into."""
        dump = self.scratch.folder / "loaded.onnx"
        with self.session(stored, "cpu", dump=str(dump)):
            loaded = onnx.load(dump, load_external_data=False)
        return {node.op_type for node in protos.all_nodes(loaded)}

    def _locate_weights(self, model: onnx.ModelProto, stored: StoredModel) -> str:
        external = list(filter(protos.is_external, protos.all_tensors(model)))
        weights = [stored.tensor(tensor) for tensor in external]
        files = {weight.path for weight in weights if isinstance(weight, ir.ExternalTensor)}
        places = [self._place(weight, gather=len(files) > _MAX_OPEN_FILES) for weight in weights]
        folder = os.path.commonpath([file.parent for file, _ in places] or [Path()])
        for tensor, weight, (file, offset) in zip(external, weights, places):
            protos.point_at(tensor, file.relative_to(folder).as_posix(), offset, weight.nbytes)
        return folder

    def _place(self, weight: Tensor, *, gather: bool) -> tuple[Path, int]:
        if isinstance(weight, ir.ExternalTensor) and not gather:
            file = Path(weight.path)
            # All need one common folder, and a name that protobuf takes as text.
            if file.drive == Path(tempfile.gettempdir()).drive and str(file).isprintable():
                return file, weight.offset or 0
        return self.scratch.spill(weight)
