"""Count the normalization layers that ONNX files leave undone, without using normfold.

    python -m models.census MODEL.onnx ...

Undone means: a BatchNormalization node, a constant Mul + Add after a linear op, a decomposed
norm, or a GroupNorm spelled through InstanceNormalization.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "GlobalAveragePool"}
GLUE = {"Cast", "CastLike", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Expand"}
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Max", "Pow", "Relu", "Clip"}
LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def all_nodes(graph: Any) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from all_nodes(attribute.g)


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = list(all_nodes(model.graph))
        self.producer = {name: node for node in self.nodes for name in node.output if name}
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.static = {tensor.name for tensor in model.graph.initializer} | {""}
        for node in self.nodes:
            if node.op_type in ("Shape", "Size"):
                self.static.update(node.output)
                continue
            inputs = node.input[:1] if node.op_type == "CastLike" else node.input
            for name in set(inputs):
                self.users[name].append(node)
            if all(name in self.static for name in inputs):
                self.static.update(node.output)

    def sources(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The producers of a node's data inputs, looking through casts and reshapes."""
        names = node.input[:1] if node.op_type in GLUE else node.input
        found = []
        for name in names:
            if name not in self.static and (source := self.producer.get(name)):
                found += self.sources(source) if source.op_type in GLUE else [source]
        return found

    def reaches(self, node: onnx.NodeProto, targets: set[str], depth: int) -> bool:
        return depth > 0 and any(
            source.op_type in targets
            or (source.op_type in ARITHMETIC and self.reaches(source, targets, depth - 1))
            for source in self.sources(node)
        )

    def constant_op(self, node: onnx.NodeProto, *ops: str) -> bool:
        return node.op_type in ops and sum(name in self.static for name in node.input) == 1

    def scales(self, node: onnx.NodeProto) -> bool:
        """Whether a node's only use is a multiplication by a constant, followed by a shift."""
        chain = ""
        while len(users := self.users[node.output[0]]) == 1:
            node = users[0]
            if self.constant_op(node, "Mul", "Add", "Sub", "Div"):
                chain += node.op_type
            elif node.op_type not in ("Transpose", "Identity", "ReorderOutput"):
                break
        return "MulAdd" in chain


def census(model: onnx.ModelProto) -> dict[str, Any]:
    """Count norms left undone. A decomposed norm is a square root of a reduced activation."""
    graph = Graph(model)
    left: Counter[str] = Counter()
    fused: Counter[str] = Counter()
    for node in graph.nodes:
        op = node.op_type
        if op == "BatchNormalization":
            training = any(a.name == "training_mode" and a.i for a in node.attribute)
            left["bn_train" if training or len([o for o in node.output if o]) > 1 else "bn"] += 1
        elif op == "Sqrt" and graph.reaches(node, REDUCTIONS, 5):
            left["decomposed"] += 1
        elif op == "InstanceNormalization" and is_grouped(graph, node):
            left["gn_via_in"] += 1
        elif "Normaliz" in op or op.endswith("Norm"):
            fused[op] += 1
        elif op in LINEAR and node.input[1] in graph.static and graph.scales(node):
            left["affine"] += 1
    ops = Counter(f"{n.domain}.{n.op_type}".lstrip(".") for n in graph.nodes)
    local = {(f.domain, f.name) for f in model.functions}
    foreign = {
        f"{n.domain}.{n.op_type}".lstrip(".")
        for n in graph.nodes
        if (n.domain, n.op_type) not in local and not onnx.defs.has(n.op_type, n.domain)
    }
    return {"left": dict(left), "fused": dict(fused), "foreign": sorted(foreign), "ops": dict(ops)}


def is_grouped(graph: Graph, node: onnx.NodeProto) -> bool:
    before = graph.producer.get(node.input[0])
    after = [user.op_type for user in graph.users[node.output[0]]]
    return before is not None and before.op_type == "Reshape" and after == ["Reshape"]


def norms_left(path: str | Path) -> int:
    return sum(census(onnx.load(path, load_external_data=False))["left"].values())


if __name__ == "__main__":
    total = 0
    for path in sys.argv[1:]:
        found = census(onnx.load(path, load_external_data=False))
        total += sum(found["left"].values())
        print(f"{path}: left {found['left']}, fused {found['fused']}, foreign {found['foreign']}")
    print(f"{total} left")
