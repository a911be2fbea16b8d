"""Decide the interface that two models are compared through, and say how they were paired."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import wrapping
from normfold.graph.dataflow import Dataflow
from normfold.inputs.declared import declared_shape, required_inputs
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify.pair import interface, matching, positions
from normfold.verify.pair.matching import Infos, Matches

Models = tuple[StoredModel, StoredModel]
_PAIRS_SHOWN = 6  # A decoder has two for each layer.


@dataclass
class Adapter:
    """Without `freely`, only float types are bridged, and only between equal lists of names.

    The reference keeps its names, so that --inputs, --shape and --output speak of those.
    """

    freely: bool
    chosen_outputs: Sequence[str] = ()
    state: Mapping[str, str] = field(default_factory=dict)  # As --state names it.
    notes: list[str] = field(default_factory=list)
    _shares_rounding: bool = False

    def inputs(self, reference: StoredModel, candidate: StoredModel) -> Models:
        old, new = required_inputs(reference.proto), required_inputs(candidate.proto)
        found = matching.inputs(reference, candidate) if self.freely else _floats_only(old, new)
        if self.freely and (unfed := [i.name for i in new if i.name not in found.values()]):
            candidate = positions.counted_inside(candidate, unfed, self.state)
            new = required_inputs(candidate.proto)
        if len(found) < len(new):  # No value could be found for one, and the gate will say so.
            return reference, candidate
        self._shares_rounding = self.freely and not _computes_in_half(candidate)
        own = {info.name: info for info in new}
        sizes = _fixed_sizes(old, own, found) if self.freely else {}
        common = [self._common(info, own.get(found.get(info.name, "")), sizes) for info in old]
        self._note("Inputs", old, new, found)
        if list(old) != common:
            reference = wrapping.with_inputs(reference, [(info.name, info) for info in common])
        if not self.freely:  # Other sizes are the gate's to find.
            common = [_retyped(own[info.name], _dtype(info)) for info in common]
        if list(new) != common:
            candidate = wrapping.with_inputs(candidate, [(found.get(i.name), i) for i in common])
        return reference, candidate

    def outputs(
        self,
        reference: StoredModel,
        candidate: StoredModel,
        values: Callable[[], tuple[Feeds, Feeds]],
    ) -> Models:
        """For sorted models with the same inputs. `values` gives the outputs of both in one run."""
        every, new = list(reference.proto.graph.output), list(candidate.proto.graph.output)
        if unknown := [n for n in self.chosen_outputs if all(n != info.name for info in every)]:
            choices = ", ".join(f"'{info.name}'" for info in every)
            raise InputError(f"the reference has no output '{unknown[0]}'; it has {choices}")
        old = [i for i in every if i.name in self.chosen_outputs or not self.chosen_outputs]
        own = {info.name: info for info in new}
        if self.freely:
            found = matching.outputs(every, new, values)
        else:
            like = [own[info.name] for info in old if info.name in own]
            found = _floats_only(old, like if self.chosen_outputs else new)
        judged = [info for info in old if info.name in found]
        if not judged or (self.chosen_outputs and judged != old):
            return reference, candidate
        partners = [own[found[info.name]] for info in judged]
        common = [_widened(self._common(a, b, {}), b) for a, b in zip(judged, partners)]
        self._note("Outputs", old, partners if self.chosen_outputs else new, found)
        if every != common:
            reference = wrapping.with_outputs(reference, [(info.name, info) for info in common])
        if [(i.name, _dtype(i)) for i in new] != [(i.name, _dtype(i)) for i in common]:
            candidate = wrapping.with_outputs(candidate, [(found[i.name], i) for i in common])
        return reference, candidate

    def _common(
        self, old: onnx.ValueInfoProto, new: onnx.ValueInfoProto | None, sizes: dict[object, int]
    ) -> onnx.ValueInfoProto:
        """A candidate that is half precision only at its ends has both models round there."""
        own = _dtype(new) if new and self._shares_rounding else 0
        common = _retyped(old, own if own in tensors.HALF_TYPES else 0)
        for axis, dim in enumerate(common.type.tensor_type.shape.dim):
            if (size := sizes.get((old.name, axis), sizes.get(dim.dim_param))) is not None:
                dim.dim_value = size
        return common

    def _note(self, what: str, old: Infos, new: Infos, found: Matches) -> None:
        own = {info.name: info for info in new}
        pairs = [(info, own[found[info.name]]) for info in old if info.name in found]
        shown = ((_shown(a, b, self.freely), _shown(b, a, self.freely)) for a, b in pairs)
        said = [f"{a} as {b}" for a, b in shown if a != b]
        if said[_PAIRS_SHOWN:]:
            said[_PAIRS_SHOWN:] = [f"{len(said) - _PAIRS_SHOWN} more"]
        if not said and [b.name for _, b in pairs] != [n for n in own if n in found.values()]:
            said.append("the same, in another order")
        for infos, paired, other in ((old, found, "candidate"), (new, found.values(), "reference")):
            if names := ", ".join(f"'{info.name}'" for info in infos if info.name not in paired):
                said.append(f"the {other} has none for {names}")
        if said:
            self.notes.append(f"{what} were paired: {'; '.join(said)}.")


def _dtype(info: onnx.ValueInfoProto) -> int:
    return int(info.type.tensor_type.elem_type)


def _retyped(info: onnx.ValueInfoProto, dtype: int) -> onnx.ValueInfoProto:
    """A copy, with its own type for 0."""
    result = protos.copied(info)
    if dtype:
        result.type.tensor_type.elem_type = dtype
    return result


def _widened(info: onnx.ValueInfoProto, other: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """In a type that holds the other's numbers too, so that a Cast erases no difference."""
    own, others = ir.DataType(_dtype(info)), ir.DataType(_dtype(other))
    is_whole = own.is_integer() or own == ir.DataType.BOOL
    if not is_whole or others in (own, ir.DataType.UNDEFINED):
        return info
    return _retyped(info, ir.DataType.FLOAT if others.is_floating_point() else ir.DataType.INT64)


def _shown(info: onnx.ValueInfoProto, other: onnx.ValueInfoProto, with_shape: bool) -> str:
    """Its name, with what sets it apart from the other."""
    own, others = interface.fixed_sizes(info.type), interface.fixed_sizes(other.type)
    dtype = f" {ir.DataType(_dtype(info)).name.lower()}" if _dtype(info) != _dtype(other) else ""
    if with_shape and own and others and own != others:
        return f"'{info.name}'{dtype} [{', '.join(map(str, own))}]"
    return f"'{info.name}'{dtype}"


def _floats_only(old: Infos, new: Infos) -> Matches:
    if [info.name for info in old] != [info.name for info in new]:
        return {}
    pairs = ({_dtype(a), _dtype(b)} - {0} for a, b in zip(old, new))
    is_bridged = all(len(types) < 2 or types <= tensors.FLOAT_TYPES for types in pairs)
    return matching.namesakes(old, new) if is_bridged else {}


def _fixed_sizes(
    old: Infos, own: dict[str, onnx.ValueInfoProto], found: Matches
) -> dict[object, int]:
    """What the candidate fixes and the reference leaves free: by input and axis, and by name."""
    sizes: dict[object, int] = {}
    for info in (info for info in old if info.name in found):
        free, fixed = declared_shape(info.type), declared_shape(own[found[info.name]].type)
        for axis, (dim, size) in enumerate(zip(free or (), fixed or ())):
            if isinstance(dim, str) and isinstance(size, int):
                sizes |= {(info.name, axis): size} | ({dim: size} if dim else {})
    return sizes


def _computes_in_half(model: StoredModel) -> bool:
    flow = Dataflow(model, ())
    makers = (flow.maker(name) for name in flow.halves if name in flow.position)
    return any(Trait.CAST | Trait.LAYOUT not in table.of(node) for node in makers)
