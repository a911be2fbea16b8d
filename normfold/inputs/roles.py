"""What an input is for, told from what the graph does with it, never from its name."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io import tensors

_CARRIERS = frozenset(
    {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"Expand", "Tile", "Slice", "Split", "Gather", "Concat", "Pad", "Clip", "Min", "Max", "Where"}
)
_MAX_VISITS = 200  # An input shows its role within its first few ops.


class Role(Enum):
    """What the numbers of an input mean. Earlier members win over later ones."""

    INDICES = auto()
    POSITIONS = auto()
    MASK = auto()
    SIGNAL = auto()  # Goes into a linear op.
    OTHER = auto()


@dataclass
class Use:
    """An input's role, with what it takes to make up values for it."""

    role: Role
    rows: int = 0  # Of the smallest table that it indexes.
    table: onnx.TensorProto | None = None  # A stored one whose rows it picks, as they are numbered.


def use_of(name: str, flow: Dataflow) -> Use:
    tables: list[int] = []
    table = None
    found: set[Role] = set()
    pending, seen = [(name, 0.0, False)], {name}
    while pending and len(seen) < _MAX_VISITS:
        current, offset, multiplied = pending.pop()
        for node in (flow.nodes[index] for index in flow.readers.get(current, ())):
            kind, others = node.op_type, [item for item in node.input if item != current]
            number = _number(others[0], flow) if len(others) == 1 else None
            if kind in ("Sin", "Cos"):
                found.add(Role.POSITIONS)
            elif kind.startswith("Gather") and node.input[0] != current:
                tables += [rows - int(offset) for rows in _rows(node, flow)]
                if kind == "Gather" and not offset and not any(a.i for a in node.attribute):
                    table = flow.stored(node.input[0])
            elif kind == "OneHot" and (depth := _number(node.input[1], flow)):
                tables.append(int(depth))
            elif kind == "Mul" and number is not None and number < -999:
                found.add(Role.MASK)
            elif kind in ("Conv", "Gemm", "MatMul") and multiplied:
                continue
            elif (
                kind in _CARRIERS
                or kind in ("Conv", "Gemm", "MatMul")
                or (kind in ("Add", "Sub", "Mul", "Div") and not flow.varying.intersection(others))
            ):
                is_linear = kind in ("Conv", "Gemm", "MatMul")
                found.update([Role.SIGNAL] * is_linear)
                shifted = offset + (max(number or 0, 0) if kind == "Add" else 0)
                new = [output for output in node.output if output not in seen]
                pending += [(output, shifted, multiplied or is_linear) for output in new]
                seen.update(new)
    if tables:
        return Use(Role.INDICES, max(1, min(tables)), table)
    return Use(next((role for role in Role if role in found), Role.OTHER))


def _number(name: str, flow: Dataflow) -> float | None:
    tensor = flow.stored(name)
    if tensor is None or math.prod(tensor.dims) != 1 or tensor.data_type == tensor.STRING:
        return None
    number = float(tensors.read(flow.model.tensor(tensor)).real.item())
    return number if math.isfinite(number) else None


def _rows(gather: onnx.NodeProto, flow: Dataflow) -> list[int]:
    dims = flow.table_dims(gather.input[0])
    axis = next((a.i for a in gather.attribute if a.name in ("axis", "gather_axis")), 0)
    if not -len(dims) <= axis < len(dims):
        return [2] if gather.input[0] in flow.varying else []
    return [dims[axis]]
