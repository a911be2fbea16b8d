"""The steps from a fused model to one that is safe in float16, and what they found."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph import ifs
from normfold.graph.dataflow import drop_dead_nodes
from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import LARGEST_HALF
from normfold.passes.half import constants, fills, wide_nodes, wide_rows
from normfold.passes.half.convert import Converter
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import Region, Regions
from normfold.passes.half.rescale import Rescaled, rescaled
from normfold.passes.half.roles import Roles
from normfold.records import Risk
from normfold.runners.runtime import Runtime

LEFT = "cannot be scaled"
_VANISHING = 2.0**-25  # What float16 rounds to zero.


class Safety:
    """What float16 would spoil in a model, and its cure. Raises `RunError` if it does not run."""

    def __init__(self, model: StoredModel, runtime: Runtime) -> None:
        editable = EditableModel(model)
        self._runtime, self._implied = runtime, Implied.of(editable.facts)
        self.ranges = self._measured(_plain(editable.snapshot()))
        self._evened: list[Risk] = []
        self._even_out_rows()
        self._fills = fills.found(self.ranges)
        self._filled = {name for fill in self._fills.values() for name in fill.reach}
        self._lowered = {name for name, fill in self._fills.items() if fill.value < -LARGEST_HALF}
        self._roles = Roles(self.ranges)
        self._regions = Regions(self._roles, self.ranges, self._filled)

    def _measured(self, model: StoredModel) -> Ranges:
        if (opened := ifs.opened(model)) is not model:
            with suppress(RunError):  # A branch runs on no input that could be found.
                return Ranges(_plain(opened), self._runtime, self._implied)
        return Ranges(model, self._runtime, self._implied)

    def _even_out_rows(self) -> None:
        model, squares = wide_rows.evened(Roles(self.ranges), self.ranges)
        if squares:
            sizes, action = self.ranges.sizes, "each row is divided by its largest element"
            self._evened = [Risk(name, "squares", sizes[name].peak, action) for name in squares]
            self.ranges = Ranges(model, self._runtime, self._implied)

    @cached_property
    def unscaled(self) -> StoredModel:
        """What `rescaled` differs from only by its factors. Both have their Ifs opened."""
        return fills.lowered(self.ranges.flow.model, self._lowered)

    @cached_property
    def rescaled(self) -> Rescaled:
        model, exponents = rescaled(self._roles, self._regions, self.ranges)
        return Rescaled(fills.lowered(model, self._lowered), exponents)

    def converted(self) -> tuple[StoredModel, list[Risk]]:
        """With each kind of place that stays in float32."""
        model = self.rescaled.model
        is_changed = model is not self.ranges.flow.model
        ranges = Ranges(model, self._runtime, self._implied) if is_changed else self.ranges
        wide = wide_nodes.reasons(ranges, self._filled)
        risks = []
        for index, reason in wide.items():
            if reason:
                node = ranges.flow.nodes[index]
                peak = max(
                    (ranges.sizes[n].peak for n in node.output if n in ranges.sizes), default=0
                )
                risks.append(Risk(node.output[0], "op", peak, f"stays in float32, as {reason}"))
        return ifs.closed(Converter(ranges, wide).run()), risks

    def risks(self) -> Iterator[Risk]:
        """What float16 would spoil in the model as it is, and what is scaled for headroom."""
        exponents = self.rescaled.exponents
        yield from self._evened
        for region in self._regions.all:
            yield from self._of_region(region, exponents)
        for name, fill in self._fills.items():
            if name in self._lowered:
                yield Risk(name, "mask fill", -fill.value, f"set to {fills.NEW_FILL:g}")
        yield from self._of_constants()

    def _of_region(self, region: Region, exponents: dict[str, int]) -> Iterator[Risk]:
        sizes, pinned = self.ranges.sizes, self._regions.pinned
        kind = "squares" if region.square_power else "stream" if region.normalized else "activation"
        exponent = exponents.get(region.largest, 0)
        peak = region.squared(region.peak)

        def size(name: str) -> float:
            own = sizes[name].unfilled if name in self._filled else sizes[name].peak
            return own if name in pinned else own * 2.0 ** exponents.get(name, 0)

        if size(worst := max(region.members, key=size)) > LARGEST_HALF:
            is_end = worst in self._roles.flow.outputs
            yield Risk(worst, "output" if is_end else kind, sizes[worst].peak, LEFT)
        is_left = size(region.largest) > LARGEST_HALF and region.square_power
        if exponent and not region.is_statistic and not is_left:
            yield Risk(region.largest, kind, peak, f"scaled by 2^{exponent}")

    def fits_for_sure(self, name: str) -> bool:
        """Whether it is in a scaled stream that only norms and layers read, and no Div writes."""
        flow, region = self.ranges.flow, self._regions.of.get(name)
        if region is None or not region.exponent or not region.normalized:
            return False
        makers = (flow.nodes[flow.position[n]] for n in region.members if n in flow.position)
        return (
            self._regions.pinned.isdisjoint(region.members)
            and all(self.ranges.sizes[member].is_finite for member in region.members)
            and all(maker.op_type != "Div" for maker in makers)
        )

    def least_room(self) -> tuple[str, float] | None:
        """Of the tensors that could not get the usual headroom, the one that has the least."""
        cramped = (region for region in self._regions.all if region.is_cramped)
        rooms = ((r.largest, LARGEST_HALF / (r.peak * 2.0**r.exponent)) for r in cramped)
        return min(rooms, key=lambda item: item[1], default=None)

    def _of_constants(self) -> Iterator[Risk]:
        flow, exponents = self._roles.flow, self.rescaled.exponents
        seen = set(self._fills)
        for node in flow.nodes:
            for name in node.input if flow.dynamic.intersection(node.output) else ():
                found = None if name in flow.dynamic else constants.root(name, flow)
                if found is None or found[0] in seen:
                    continue
                seen.add(found[0])
                peak, region = (
                    self.ranges.of_stored(*found).peak,
                    self._regions.of.get(node.output[0]),
                )
                exponent = exponents.get(node.output[0], 0)
                is_statistic = region is not None and (region.square_power or region.is_statistic)
                if peak > LARGEST_HALF and node.op_type not in ("Clip", "Min", "Max"):
                    fits = peak * 2.0**exponent <= LARGEST_HALF
                    yield Risk(name, "weight", peak, f"scaled by 2^{exponent}" if fits else LEFT)
                elif (
                    is_statistic
                    and 0 < peak < _VANISHING
                    and node.op_type in ("Add", "Clip", "Max")
                ):
                    yield Risk(name, "ε", peak, LEFT)


def _plain(model: StoredModel) -> StoredModel:
    """With no dead nodes, every Constant a tensor, and no weight listed as an input for IR 3."""
    proto, graph = model.proto, model.proto.graph
    drop_dead_nodes(model)
    for held in (node.attribute[0] for node in graph.node if node.op_type == "Constant"):
        if held.name in ("value_float", "value_floats"):
            values = np.array(onnx.helper.get_attribute_value(held), np.float32)
            held.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(values)))
    if proto.ir_version < 4:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [info for info in graph.input if info.name not in weights]
        graph.ClearField("input")
        graph.input.extend(inputs)
        proto.ir_version = 4
    return model
