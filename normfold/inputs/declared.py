"""What a model declares about its inputs."""

import onnx


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in defaults]


def declared_shape(kind: onnx.TypeProto) -> list[int | str] | None:
    """Each dimension's size, or else its name, which may be empty."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in kind.tensor_type.shape.dim
    ]


def fits(sizes: tuple[int, ...], declared: list[int | str]) -> bool:
    pairs = zip(sizes, declared)
    return len(sizes) == len(declared) and all(isinstance(b, str) or a == b for a, b in pairs)
