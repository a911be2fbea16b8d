"""How each input of a model changes from one step to the next, told from its role."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow, flattened
from normfold.inputs import roles, state
from normfold.inputs.declared import declared_shape, required_inputs
from normfold.inputs.roles import Role
from normfold.inputs.sizes import Shapes
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds

_FEWEST_POSITIONS = 16  # A shorter table is one of token types, or the like.


class Span(Enum):
    """What an axis runs along."""

    PAST = auto()
    NEW = auto()
    ALL = auto()


class Stepping:
    """`tokens` are the ids of a language model, whose logits have `vocabulary` columns."""

    def __init__(self, model: StoredModel, found: state.State) -> None:
        self.state, self.carried = found, set(found.links.values())
        infos = {info.name: info for info in required_inputs(model.proto)}
        self.dims = {name: declared_shape(info.type) or [] for name, info in infos.items()}
        plain = [name for name in infos if name not in self.carried and name not in found.switches]
        flow = Dataflow(flattened(model), infos)
        self._uses = {name: roles.use_of(name, flow) for name in plain}
        self._floats = [name for name in plain if _is_signal(infos[name], self._uses[name].role)]
        self.tokens = self._tokens(model.proto)
        self.vocabulary = self._uses[self.tokens].rows if self.tokens else 0
        self.counters = [name for name in plain if self._counts(name)]
        self.spans = {name: {axis: Span.PAST} for name, axis in found.grows.items()}
        self.driver = self.tokens or next(iter(self._floats), "")
        if self.tokens or found.grows:
            self._add_spans()
        self.masks = [name for name, spans in self.spans.items() if Span.ALL in spans.values()]
        # What is neither new nor carried is a context, such as the states of an encoder.
        streams = [name for name in self._floats if name in self.spans or not self.spans]
        self.fresh = list(dict.fromkeys(filter(None, (self.driver, *streams))))
        self.context = [name for name in self._floats if name not in self.fresh]

    @classmethod
    def of(cls, model: StoredModel, links: Mapping[str, str]) -> "Stepping":
        return cls(model, state.of(model.proto, links))

    @property
    def supplied(self) -> set[str]:
        """The inputs that follow from the others, in a first step."""
        return {*self.carried, *self.state.switches, *self.counters, *self.masks}

    def _tokens(self, model: onnx.ModelProto) -> str:
        """The ids whose table has a row for each column of an output; or else the largest."""
        widths = {(declared_shape(info.type) or [0])[-1] for info in model.graph.output}
        ids = {name: use.rows for name, use in self._uses.items() if use.role is Role.INDICES}
        best = max(ids, key=lambda name: (ids[name] in widths, ids[name]), default="")
        has_others = any(len(self.dims[name]) > 1 for name in self._floats)
        return "" if best and has_others and ids[best] not in widths else best

    def _counts(self, name: str) -> bool:
        use = self._uses[name]
        is_position = use.role is Role.POSITIONS or use.rows >= _FEWEST_POSITIONS
        return is_position and name != self.tokens and name not in self._floats

    def _add_spans(self) -> None:
        batch, *rest = self.dims.get(self.driver) or [""]
        new = next((dim for dim in rest if isinstance(dim, str)), None)
        steady = [*self._floats, *self.carried.difference(self.state.grows)]
        context = {dim for name in steady for dim in self.dims[name] if dim and dim != new}
        for name, use in self._uses.items():
            dims = self.dims[name]
            free = [at for at, dim in enumerate(dims) if isinstance(dim, str) and at]
            spans = {at: Span.NEW for at in free if new and dims[at] == new}
            if name in self._floats:
                if not spans and not self.tokens and new == "":
                    spans = dict.fromkeys(free[:1], Span.NEW)
            elif name in self.counters or use.role is Role.INDICES:
                if len(dims) == 1 and isinstance(dims[0], str) and dims[0] != batch:
                    free = [0]
                spans = dict.fromkeys(free[-1:], Span.NEW)
            elif len(dims) - 1 in free and dims[-1] not in context:
                spans[len(dims) - 1] = Span.ALL
            if spans:
                self.spans[name] = spans

    def logits_in(self, outputs: Feeds) -> str | None:
        found = (
            name
            for name, value in outputs.items()
            if tensors.is_float(value) and value.size and value.shape[1:][-1:] == (self.vocabulary,)
        )
        return next(found, None)

    def length(self, shapes: Shapes, span: Span) -> int:
        """Of the past, or of what is new. Without such an axis, that is 0 or 1."""
        axes = ((n, at) for n, own in self.spans.items() for at in own if own[at] is span)
        return next((shapes[name][at] for name, at in axes), int(span is Span.NEW))

    def resized(self, shapes: Shapes, past: int, new: int) -> Shapes:
        new = new if Span.NEW in self.spans.get(self.driver, {}).values() else 1
        sizes = {Span.PAST: past, Span.NEW: new, Span.ALL: past + new}
        return shapes | {
            name: tuple(sizes[own[at]] if at in own else n for at, n in enumerate(shapes[name]))
            for name, own in self.spans.items()
        }

    def fitted(self, shapes: Shapes, own_size: int | None) -> Shapes:
        """With a state that fits the other inputs.

        An open size that only the state has is `own_size`, or else the batch.
        """
        plain = (zip(self.dims[name], shapes[name]) for name in self._uses)
        named = {dim: size for pairs in plain for dim, size in pairs if dim}
        (batch,) = shapes.get(self.driver, ())[:1] or (1,)

        def size(name: str, at: int, dim: int | str) -> int:
            if isinstance(dim, int) or at == self.state.grows.get(name):
                return shapes[name][at]
            return named.get(dim, own_size if own_size and at else batch)

        return shapes | {
            name: tuple(size(name, *axis) for axis in enumerate(self.dims[name]))
            for name in self.carried
            if self.dims[name]
        }

    def placed(self, feeds: Feeds, past: int) -> Feeds:
        """Its positions, and the branch of a merged decoder, after so many earlier ones."""
        found = dict(feeds)
        for name in self.counters:
            like = feeds[name]
            count = np.arange(like.shape[-1]) if name in self.spans else 0
            found[name] = np.full_like(like, past + count)
        for name, with_past in self.state.switches.items():
            found[name] = np.full_like(feeds[name], with_past == bool(past))
        return found

    def after(self, feeds: Feeds, fresh: Feeds) -> Feeds:
        """Those of the next step, less the state. Without one, a model reads all its past again."""
        found = {name: value for name, value in feeds.items() if name not in self.carried} | fresh
        axes = self.spans.get(self.driver, {})
        new = next((fresh[self.driver].shape[at] for at in axes), 1)
        for name in found.keys() - fresh.keys():
            value = found[name]
            for at, span in self.spans.get(name, {}).items():
                if span is Span.ALL:
                    shown = value.max(at, keepdims=True)
                    value = np.concatenate([value, shown.repeat(new, at)], at)
                else:
                    value = value.take([-1] * new, at)
            if name in self.counters:
                value = value + (np.arange(1, new + 1) if name in self.spans else new)
            found[name] = np.asarray(value, found[name].dtype)
        for name, with_past in self.state.switches.items():
            found[name] = np.full_like(feeds[name], with_past)
        for name in () if self.state else self.spans.keys() - self.masks:
            found[name] = np.concatenate([feeds[name], found[name]], max(self.spans[name]))
        return found


def _is_signal(info: onnx.ValueInfoProto, role: Role) -> bool:
    return info.type.tensor_type.elem_type in tensors.FLOAT_TYPES and role is not Role.MASK
