"""Forms of a Conv and its bias. Those that start with Conv or FusedConv have the channels first."""

from functools import partial
from typing import NamedTuple

from tools.forms.graphs import Form, Graph


class _Layer(NamedTuple):
    """A padded Conv on square images, computed by `op`."""

    op: str
    batch: int
    channels: int
    side: int
    filters: int
    kernel: int
    stride: int
    groups: int

    @property
    def _is_first(self) -> bool:
        return self.op in ("Conv", "FusedConv")

    def image(self, g: Graph, channels: int) -> str:
        if self.op == "Gemm":
            return g.input(self.batch * self.side**2, channels)
        if self._is_first:
            return g.input(self.batch, channels, self.side, self.side)
        return g.input(self.batch, self.side, self.side, channels)

    def vector(self, g: Graph) -> str:
        """A number for each filter, which broadcasts over the result."""
        return g.weight(self.filters, 1, 1) if self._is_first else g.weight(self.filters)

    def bare(self, g: Graph, *more: str, **attributes: object) -> str:
        x, k, depth = self.image(g, self.channels), self.kernel, self.channels // self.groups
        if self.op in ("MatMul", "Gemm"):
            return getattr(g, self.op)(x, g.weight(self.channels, self.filters), *more)
        weight = g.weight(self.filters, *((depth, k, k) if self._is_first else (k, k, depth)))
        make = g.Conv if self.op == "Conv" else partial(g.own, self.op)
        sizes = {"kernel_shape": [k, k], "pads": [k // 2] * 4, "strides": [self.stride] * 2}
        return make(x, weight, *more, group=self.groups, **sizes, **attributes)

    def biased(self, g: Graph, *more: str, **attributes: object) -> str:
        return self.bare(g, g.weight(self.filters), *more, **attributes)


def _layers(*shape: int) -> list[_Layer]:
    is_product = shape[-3:] == (1, 1, 1)
    return [_Layer(op, *shape) for op in ["Conv", "NhwcConv", *(["MatMul"] if is_product else [])]]


def layouts(*shape: int) -> dict[str, Form]:
    return {layer.op: layer.bare for layer in _layers(*shape)} | own_biases(*shape)


def own_biases(*shape: int) -> dict[str, Form]:
    return {f"{op} with bias": _Layer(op, *shape).biased for op in ("Conv", "NhwcConv")}


def biases(*shape: int) -> dict[str, Form]:
    """Max stands for a bias and a Relu: Relu(x + b) = Max(x, -b) + b, if a later layer takes b."""

    def of(layer: _Layer) -> dict[str, Form]:
        own = layer._replace(op="Gemm") if layer.op == "MatMul" else layer
        return {
            layer.op: layer.bare,
            f"{own.op} with bias": own.biased,
            f"{own.op} with bias, Relu": lambda g: g.Relu(own.biased(g)),
            f"{layer.op}, Add": lambda g: g.Add(layer.bare(g), layer.vector(g)),
            f"{layer.op}, Add, Relu": lambda g: g.Relu(g.Add(layer.bare(g), layer.vector(g))),
            f"{layer.op}, Max": lambda g: g.Max(layer.bare(g), layer.vector(g)),
        }

    forms = {label: form for layer in _layers(*shape) for label, form in of(layer).items()}
    fused = _Layer("FusedConv", *shape)
    return forms | {"FusedConv with bias and Relu": partial(fused.biased, activation="Relu")}


def residuals(*shape: int) -> dict[str, Form]:
    """The end of a residual block: two branches, of which one may be a plain skip, and a Relu."""

    def of(layer: _Layer) -> dict[str, Form]:
        def skip(g: Graph) -> str:
            return layer.image(g, layer.filters)

        def both(g: Graph) -> str:
            return g.Add(layer.bare(g), layer.bare(g))

        return {
            "with bias, skip, Relu": lambda g: g.Relu(g.Add(layer.biased(g), skip(g))),
            "then Add, skip, Relu": lambda g: g.Relu(
                g.Add(g.Add(layer.bare(g), layer.vector(g)), skip(g))
            ),
            "then skip, Max": lambda g: g.Max(g.Add(layer.bare(g), skip(g)), layer.vector(g)),
            "twice with biases, Relu": lambda g: g.Relu(g.Add(layer.biased(g), layer.biased(g))),
            "twice, summed bias, Relu": lambda g: g.Relu(g.Add(both(g), layer.vector(g))),
            "twice, Max": lambda g: g.Max(both(g), layer.vector(g)),
        }

    first, last, fused = (_Layer(op, *shape) for op in ("Conv", "NhwcConv", "FusedConv"))
    forms = {f"{c.op} {label}": form for c in (first, last) for label, form in of(c).items()}
    return forms | {
        "NhwcConv then BiasDropout with skip, Relu": lambda g: g.Relu(
            g.own("BiasDropout", last.bare(g), last.vector(g), last.image(g, last.filters))
        ),
        "FusedConv with bias, skip and Relu": lambda g: fused.biased(
            g, fused.image(g, fused.filters), activation="Relu"
        ),
    }
