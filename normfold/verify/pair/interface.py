"""What callers of a model rely on before any number: its inputs and outputs, and its validity."""

from collections.abc import Iterator, Sequence

import onnx

from normfold.inputs.declared import declared_shape, required_inputs
from normfold.inputs.sizes import tensor_type
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.records import Comparison, Verdict
from normfold.verify.pair.matching import Infos

NAME = "the interface"


def differences(
    reference: onnx.ModelProto, candidate: onnx.ModelProto, *, sizes: bool = True
) -> list[str]:
    """Tools refine the shapes that outputs declare; running the model checks those."""
    outputs = _differences("output", reference.graph.output, candidate.graph.output)
    return [*input_differences(reference, candidate, sizes), *outputs]


def input_differences(old: onnx.ModelProto, new: onnx.ModelProto, sizes: bool = True) -> list[str]:
    return list(_differences("input", required_inputs(old), required_inputs(new), sizes))


def other_types(old: onnx.ModelProto, new: onnx.ModelProto, outputs: Sequence[str]) -> list[str]:
    """Of the inputs and outputs that have the same names; of all outputs, if none is given."""

    def of_namesakes(what: str, before: Infos, after: Infos) -> Iterator[str]:
        own = {info.name: info for info in after}
        shared = [info for info in before if info.name in own]
        return _differences(what, shared, [own[info.name] for info in shared])

    judged = [info for info in old.graph.output if info.name in outputs or not outputs]
    inputs = of_namesakes("input", required_inputs(old), new.graph.input)
    return [*inputs, *of_namesakes("output", judged, new.graph.output)]


def failure(detail: str, provider: str) -> Comparison:
    return Comparison("model", NAME, provider, Verdict.DIFFER, detail=detail)


def input_names(model: onnx.ModelProto) -> list[str]:
    return sorted(info.name for info in required_inputs(model))


def _differences(what: str, old: Infos, new: Infos, exact: bool = False) -> Iterator[str]:
    names = [info.name for info in old], [info.name for info in new]
    if names[0] != names[1]:
        yield f"the {what}s are {names[1]}, and should be {names[0]}"
        return
    for before, after in zip(old, new):
        if not _is_compatible(before.type, after.type, exact=exact):
            found, wanted = _described(after.type), _described(before.type)
            yield f"the {what} '{before.name}' is {found}, and should be {wanted}"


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
    return not exact or fixed_sizes(old) == fixed_sizes(new)


def fixed_sizes(kind: onnx.TypeProto) -> list[int | str] | None:
    shape = declared_shape(kind)
    return None if shape is None else [dim if isinstance(dim, int) else "?" for dim in shape]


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
