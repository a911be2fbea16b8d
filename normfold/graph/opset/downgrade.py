"""Lower a model's opset, as far as 17, for a runtime that does not load its own.

Most newer versions of an op only take more types, so a node fits if the older schema accepts it.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import get_schema

from normfold.graph import nodes
from normfold.graph.expand import expanded
from normfold.graph.facts.facts import Facts
from normfold.graph.opset.adapters import Results, obstacle
from normfold.graph.opset.all_axes import for_all_axes, names_axes
from normfold.graph.patch import Patch, Step, copy_of, ints, outputs_of
from normfold.ops import table
from normfold.ops.record import Trait

# Values of an old attribute that came with a later opset.
_NEW_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
}


def plan(facts: Facts, opset: int) -> list[Patch]:
    """The patches that the lower opset needs. Refuses if some node has no equal there."""
    patches = []
    for node in nodes.walk(facts.model.graph):
        kind = nodes.op(node)
        is_known = onnx.defs.has(kind, facts.opset)
        is_newer = is_known and get_schema(kind, facts.opset).since_version > opset
        if is_newer and (results := _lowered(node, facts, opset)):
            patches.append(Patch(results))
    return patches


def _lowered(node: ir.Node, facts: Facts, opset: int) -> Results | None:
    kind = node.op_type
    if not onnx.defs.has(kind, opset):
        if Trait.UNARY not in table.of(node) or table.of(node).expansion is None:
            raise obstacle(node, f"does not exist in opset {opset}")
        return expanded(node, facts, opset)
    step = _respelled(node, facts, opset)
    _drop_new_defaults(step, facts.opset, opset)
    if problem := _misfit(step, facts, opset):
        raise obstacle(node, f"{problem}, which opset {opset} does not allow")
    is_same = step.inputs == copy_of(node).inputs and step.attributes == dict(node.attributes)
    # A window that overhangs is counted differently in some versions, so have it checked.
    return None if is_same and not nodes.attribute(node, "ceil_mode") else outputs_of(step)


def _respelled(node: ir.Node, facts: Facts, opset: int) -> Step:
    kind, left = node.op_type, range(opset + 1, facts.opset + 1)
    if kind in nodes.REDUCTIONS - {"ReduceSum"} and 18 in left:
        axes = facts.ints(node, "axes", 1)
        if axes is None or (not axes and nodes.attribute(node, "noop_with_empty_axes")):
            raise obstacle(node, "gets its axes at run time")
        return copy_of(node, {1: None}, axes=list(axes) or None, noop_with_empty_axes=None)
    if names_axes(node) and 18 in left:
        return for_all_axes(node, facts)
    if kind == "Split" and 18 in left and "num_outputs" in node.attributes:
        shape = facts.shape(nodes.operand(node))
        length = shape[nodes.attribute(node, "axis", 0)] if shape else None
        if not isinstance(length, int):
            raise obstacle(node, "may split unevenly")
        part = -(-length // len(node.outputs))
        sizes = [min(part, max(0, length - index * part)) for index in range(len(node.outputs))]
        return copy_of(node, {1: ints(sizes)}, num_outputs=None)
    if kind == "GridSample" and 20 in left:
        if facts.rank(nodes.operand(node)) != 4:
            raise obstacle(node, "may not be two-dimensional")
        mode = nodes.attribute(node, "mode", "linear")
        return copy_of(node, mode=mode if mode == "nearest" else f"bi{mode}")
    if kind == "DFT" and 20 in left:
        given = nodes.optional_operand(node, 2)
        if (axis := -2 if given is None else facts.scalar(given)) is None:
            raise obstacle(node, "gets its axis at run time")
        return copy_of(node, {2: None}, axis=int(axis))
    if kind == "GroupNormalization" and 21 in left:
        raise obstacle(node, "has a scale for each channel")
    return copy_of(node)


def _value(attribute: Any) -> Any:
    return attribute.value if isinstance(attribute, ir.Attr) else attribute


def _drop_new_defaults(step: Step, old: int, new: int) -> None:
    """An attribute that came later, but has its default, asks for the old behaviour."""
    known, later = (get_schema(step.op_type, opset).attributes for opset in (new, old))
    for name in (step.attributes.keys() & later.keys()) - known.keys():
        default, value = later[name].default_value, _value(step.attributes[name])
        wanted = onnx.helper.get_attribute_value(default) if default.type else None
        if name == "dilations":
            wanted = type(value)([1] * len(value))
        if value == (wanted.decode() if isinstance(wanted, bytes) else wanted):
            del step.attributes[name]


def _misfit(step: Step, facts: Facts, opset: int) -> str | None:
    schema = get_schema(step.op_type, opset)
    assert step.twin is not None
    for name, attribute in step.attributes.items():
        value = _value(attribute)
        since = _NEW_VALUES.get((step.op_type, name, value), 0) if isinstance(value, str) else 0
        if name not in schema.attributes or since > opset:
            return f"has {name}={value}"
    if len(step.inputs) > schema.max_input:
        return f"has {len(step.inputs)} inputs"
    allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
    slots = [*zip(schema.inputs, step.inputs), *zip(schema.outputs, step.twin.outputs)]
    for formal, value in slots:
        dtype = facts.dtype(value) if isinstance(value, ir.Value) else None
        types = allowed.get(formal.type_str, [formal.type_str])
        if dtype and f"tensor({dtype.name.lower()})" not in types:
            return f"works on {dtype.name.lower()}"
    return None
