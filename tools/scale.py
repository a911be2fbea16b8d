"""Time and memory on a 2.5 GB model, and on graphs of 2,000 and 20,000 nodes."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tools import peers
from tools.measure import Usage, measure
from tools.tables import print_table

_BARE = "import sys, onnx_ir; onnx_ir.save(onnx_ir.load(sys.argv[1]), sys.argv[2])"


class Stack:
    """Layers in a row. Large weights go straight into a data file."""

    def __init__(self, path: Path) -> None:
        self.path, self.last, self.rng = path, "x", np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def constant(self, values: np.ndarray | float) -> str:
        array, name = np.asarray(values, np.float32), f"w{len(self.weights)}"
        if array.nbytes < 2**20:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=1, data_location=1)
        with self.path.with_suffix(".data").open("ab") as file:
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(array.nbytes))
            array.tofile(file)
        self.weights.append(tensor)
        return name

    def add(self, op_type: str, *inputs: str, **attributes: object) -> str:
        self.last = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [self.last], **attributes))
        return self.last

    def vector(self, width: int, centre: float) -> str:
        return self.constant(centre + self.rng.uniform(-0.05, 0.05, width))

    def batch_norm(self, width: int) -> None:
        self.add("BatchNormalization", self.last, *(self.vector(width, c) for c in (1, 0, 0, 1)))

    def layer_norm(self, width: int) -> None:
        x = self.last
        centred = self.add("Sub", x, self.add("ReduceMean", x, axes=[-1]))
        variance = self.add("ReduceMean", self.add("Pow", centred, self.constant(2)), axes=[-1])
        self.add("Div", centred, self.add("Sqrt", self.add("Add", variance, self.constant(1e-5))))
        self.add("Add", self.add("Mul", self.last, self.vector(width, 1)), self.vector(width, 0))

    def save(self, *shape: int) -> Path:
        ends = [[helper.make_tensor_value_info(name, 1, shape)] for name in ("x", self.last)]
        graph = helper.make_graph(self.nodes, "stack", *ends, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self.path.write_bytes(model.SerializeToString())
        return self.path


def large(path: Path, norm: str) -> Path:
    stack, width = Stack(path), 4096
    weight = stack.rng.standard_normal((width, width), np.float32) / 64
    for layer in range(38):
        stack.add("Gemm", stack.last, stack.constant(np.roll(weight, layer, 0)))
        stack.batch_norm(width) if norm == "BatchNorm" else stack.layer_norm(width)
    return stack.save(4, width)


def deep(path: Path, norm: str, count: int) -> Path:
    stack = Stack(path)
    while len(stack.nodes) < count:
        if norm == "BatchNorm":
            stack.add(
                "Conv", stack.last, stack.constant(np.eye(8)[stack.rng.permutation(8), :, None])
            )
            stack.batch_norm(8)
        else:
            stack.layer_norm(8)
    return stack.save(2, 8, 8)


def optimized(source: Path, *flags: str) -> Usage:
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        usage = measure(peers.command("normfold", source, Path(folder, "out.onnx"), *flags))
    if usage.status:
        sys.exit(f"normfold exited with {usage.status} on {source}")
    return usage


def fastest(usages: list[Usage]) -> Usage:
    return min(usages, key=lambda usage: usage.seconds)


def size_rows() -> Iterator[list[str]]:
    for norm in ("LayerNorm", "BatchNorm"):
        with tempfile.TemporaryDirectory() as folder:
            source = large(Path(folder, "large.onnx"), norm)
            data, copy = str(source.with_suffix(".data")), str(Path(folder, "copy"))
            measure(["sync"])
            copies, unchecked = [], []
            for _ in range(3):
                copies.append(measure(["sh", "-c", 'cp "$0" "$1" && sync "$1"', data, copy]))
                Path(copy).unlink()
                unchecked.append(optimized(source, "--no-check"))
            copying, usages = fastest(copies), [fastest(unchecked), optimized(source)]
            usages.insert(1, optimized(source, "--no-check", "--precision", "float16"))
            figures = [f"{usage.seconds:.1f} s, {usage.megabytes:.0f} MB" for usage in usages]
            yield [
                norm,
                f"{Path(data).stat().st_size / 1e6:.0f} MB",
                f"{copying.seconds:.1f} s",
                *figures,
            ]


def depth_rows() -> Iterator[list[str]]:
    for norm in ("LayerNorm", "BatchNorm"):
        for count in (2_000, 20_000):
            with tempfile.TemporaryDirectory() as folder:
                source = deep(Path(folder, "deep.onnx"), norm, count)
                bare = measure([sys.executable, "-c", _BARE, str(source), f"{folder}/bare.onnx"])
                usages = bare, optimized(source, "--no-check"), optimized(source)
            yield [norm, f"{count:,}", *(f"{usage.seconds:.1f} s" for usage in usages)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("size", "depth"))
    only = parser.parse_args().only
    if only != "depth":
        print_table(
            ["38 × Gemm +", "weights", "synced cp", "--no-check", "and float16", "checked"],
            size_rows(),
        )
    if only != "size":
        print_table(
            ["norm", "nodes", "onnx-ir load and save", "--no-check", "checked"], depth_rows()
        )


if __name__ == "__main__":
    main()
