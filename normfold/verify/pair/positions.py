"""One export of a decoder takes its positions as an input, and another counts them itself."""

from collections.abc import Iterable, Mapping

import onnx
from onnx import helper

from normfold.inputs.stepping import Stepping
from normfold.io import protos
from normfold.io.stored_model import StoredModel

_RANGE_OPSET = 11  # The first that has Range.


def counted_inside(
    model: StoredModel, unfed: Iterable[str], links: Mapping[str, str]
) -> StoredModel:
    """Those of the `unfed` inputs that are positions go on from the length of its cache."""
    stepping = Stepping.of(model, links)
    names = [name for name in unfed if name in stepping.counters and name in stepping.spans]
    if not (names and stepping.state.grows and stepping.tokens) or model.opset < _RANGE_OPSET:
        return model
    proto, (cache, axis) = protos.copied(model.proto), next(iter(stepping.state.grows.items()))
    counting = onnx.parser.parse_graph(f"""g () => () {{
        axis = Constant<value = int64 {{{axis}}}>()
        one = Constant<value = int64 {{1}}>()
        cached = Shape(cache)
        given = Shape(tokens)
        past = Gather(cached, axis)
        new = Gather(given, one)
        all = Add(past, new)
        row = Range(past, all, one)
        rows = Expand(row, given)
    }}""")
    own = {name: f"normfold/positions/{name}" for node in counting.node for name in node.output}
    protos.rename(counting, own | {"cache": cache, "tokens": stepping.tokens})
    for info in [info for info in proto.graph.input if info.name in names]:
        source = own["rows" if len(stepping.dims[info.name]) > 1 else "row"]
        to = info.type.tensor_type.elem_type
        counting.node.append(helper.make_node("Cast", [source], [info.name], to=to))
        proto.graph.input.remove(info)
    for node in reversed(counting.node):
        proto.graph.node.insert(0, node)
    return StoredModel(proto, model.weights, model.origin)
