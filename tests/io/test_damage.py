"""Damaged copies of good models get a message or a sound result, never a traceback."""

import random

import numpy as np
import onnx
import pytest

from tests.cases import REGISTRY, judge

CASES = sorted(name for name in REGISTRY if "train" not in name)


def with_damaged_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    place = rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            del content[place:]
        case 1:
            del content[place : place + rng.randrange(1, 9)]
        case _:
            content[place] ^= 1 << rng.randrange(8)
    return bytes(content)


def with_damaged_structure(model, rng):
    graph, node = model.graph, rng.choice(model.graph.node)
    names = [item.name for item in (*graph.initializer, *graph.input)] + [
        n.output[0] for n in graph.node
    ]
    tensor = rng.choice(graph.initializer or [onnx.TensorProto()])
    match rng.randrange(7):
        case 0 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 1 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i = rng.choice((-7, 0, 3, 2**40))
            attribute.ints[:] = [rng.randrange(-6, 7) for _ in attribute.ints]
        case 2:
            tensor.dims[:] = rng.choice(
                (tensor.dims[::-1], [int(np.prod(tensor.dims))], [*tensor.dims, 1])
            )
        case 3:
            tensor.data_type = rng.choice((1, 6, 7, 10, 11, 12))
        case 4:
            node.op_type = rng.choice(graph.node).op_type
        case 5:
            del graph.input[0].type.tensor_type.shape.dim[rng.randrange(3) :]
        case _:
            model.opset_import[0].version = rng.randrange(1, 25)
    return model.SerializeToString()


def has_broken_text(proto):
    """Protobuf hands back bytes where a string is no UTF-8."""
    for field, content in proto.ListFields():
        for item in content if field.is_repeated else [content]:
            if field.type == field.TYPE_STRING and isinstance(item, bytes):
                return True
            if field.type == field.TYPE_MESSAGE and has_broken_text(item):
                return True
    return False


@pytest.mark.parametrize("seed", [*range(400), 677, 7140, 7879, 14932])
def test_damaged_model(seed, tmp_path, cli):
    rng = random.Random(seed)
    case = REGISTRY[rng.choice(CASES)]()
    source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
    source.write_bytes(rng.choice((with_damaged_bytes, with_damaged_structure))(case.copy(), rng))
    status, message = cli("optimize", source, output, *["--no-check"] * (seed % 8 > 0))
    assert status in (0, 2), message
    assert output.exists() == (status == 0)
    try:
        expected = judge.run(onnx.load(source), case.feeds)
    except Exception:  # A model that never ran has no meaning to keep.
        return
    if status and has_broken_text(onnx.load(source)):  # No result could keep that.
        return
    assert status == 0, f"a model that runs was refused: {message}"
    actual = judge.run(onnx.load(output), case.feeds)
    for old, new in zip(sum(expected, []), sum(actual, [])):  # noqa: RUF017
        if np.isfinite(old).all():
            tolerance = judge.TOLERANCE.get(old.dtype.name, 0) * np.abs(old).max(initial=0)
            np.testing.assert_allclose(new, old, rtol=0, atol=tolerance)
