"""What callers of a model rely on before any number: its inputs and outputs, and its validity."""

from collections.abc import Iterator, Sequence

import onnx

from normfold.inputs.declared import declared_shape, required_inputs
from normfold.inputs.sizes import tensor_type
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.records import Comparison, Verdict

NAME = "the interface"


def differences(
    reference: onnx.ModelProto, candidate: onnx.ModelProto, *, sizes: bool = True
) -> list[str]:
    """Tools refine the shapes that outputs declare; running the model checks those."""
    old, new = required_inputs(reference), required_inputs(candidate)
    outputs = _differences("output", reference.graph.output, candidate.graph.output, False)
    return [*_differences("input", old, new, sizes), *outputs]


def other_types(
    reference: onnx.ModelProto, candidate: onnx.ModelProto, outputs: Sequence[str]
) -> list[str]:
    """Of the inputs and outputs that have the same names; of all outputs, if none is given."""
    judged = [info for info in reference.graph.output if info.name in outputs or not outputs]
    found: list[str] = []
    for what, old, new in (
        ("input", required_inputs(reference), candidate.graph.input),
        ("output", judged, candidate.graph.output),
    ):
        own = {info.name: info for info in new}
        shared = [info for info in old if info.name in own]
        found += _differences(what, shared, [own[info.name] for info in shared], False)
    return found


def failure(detail: str, provider: str) -> Comparison:
    return Comparison("model", NAME, provider, Verdict.DIFFER, detail=detail)


def input_differences(reference: onnx.ModelProto, candidate: onnx.ModelProto) -> list[str]:
    return list(_differences("input", required_inputs(reference), required_inputs(candidate), True))


def input_names(model: onnx.ModelProto) -> list[str]:
    return sorted(info.name for info in required_inputs(model))


def _differences(
    what: str, old: Sequence[onnx.ValueInfoProto], new: Sequence[onnx.ValueInfoProto], exact: bool
) -> Iterator[str]:
    names = [info.name for info in old], [info.name for info in new]
    if names[0] != names[1]:
        yield f"the {what}s are {names[1]}, and should be {names[0]}"
        return
    for before, after in zip(old, new):
        if not _is_compatible(before.type, after.type, exact=exact):
            yield (
                f"the {what} '{before.name}' is {_described(after.type)}, "
                f"and should be {_described(before.type)}"
            )


def _described(kind: onnx.TypeProto) -> str:
    inner, outer = tensor_type(kind), str(kind.WhichOneof("value")).removesuffix("_type")
    element = onnx.TensorProto.DataType.Name(inner.tensor_type.elem_type).lower()
    return f"a {element} {outer} {declared_shape(inner) or ''}".strip()


def _is_compatible(old: onnx.TypeProto, new: onnx.TypeProto, *, exact: bool) -> bool:
    kinds = old.WhichOneof("value"), new.WhichOneof("value")
    if None in kinds:
        return True
    old, new = tensor_type(old), tensor_type(new)
    if kinds[0] != kinds[1] or old.tensor_type.elem_type != new.tensor_type.elem_type:
        return False
    return not exact or _fixed_sizes(old) == _fixed_sizes(new)


def _fixed_sizes(kind: onnx.TypeProto) -> list[int | None] | None:
    shape = declared_shape(kind)
    return None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]


def new_checker_error(given: StoredModel, result: StoredModel) -> str | None:
    """What onnx's checker has against a result, unless it fails the given model too."""
    error = _checker_error(result)
    return error if error and not _checker_error(given) else None


def _checker_error(stored: StoredModel) -> str | None:
    """What onnx's full checker has against the model, without reading its large weights."""
    model = protos.copied(stored.proto)
    for tensor in filter(protos.is_external, protos.all_tensors(model)):
        protos.point_at(tensor, "#in-memory", 0, 0)  # The checker looks for no file behind a "#".
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())[:400]
    return None
