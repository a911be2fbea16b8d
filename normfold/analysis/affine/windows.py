"""A linear map of one tensor as a kernel that slides over it. A dense layer has no spatial axes."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from normfold.io.tensors import Array


@dataclass(frozen=True)
class Window:
    """Where a kernel lies. `offsets` are those of its taps on each axis, from the output's place.

    On an axis of length L the output has (L + slack) // stride + 1 elements.
    """

    outputs: int
    inputs: int
    groups: int
    offsets: tuple[range, ...]
    strides: tuple[int, ...]
    slack: tuple[int, ...]

    @classmethod
    def pointwise(cls, outputs: int, inputs: int, groups: int, rank: int) -> "Window":
        return cls(outputs, inputs, groups, (range(1),) * rank, (1,) * rank, (-1,) * rank)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, *map(len, self.offsets)

    @property
    def pads(self) -> list[int]:
        ends = (slack + taps[-1] + 1 for slack, taps in zip(self.slack, self.offsets))
        return [*(-taps[0] for taps in self.offsets), *ends]

    @property
    def is_pointwise(self) -> bool:
        return self == Window.pointwise(self.outputs, self.inputs, self.groups, len(self.offsets))

    @property
    def sees_only_zeros_outside(self) -> bool:
        """Whether further outputs, before the first or after the last, would read only padding."""
        return all(len(taps) == 1 for taps in self.offsets) and min(self.pads, default=0) >= 0

    def beside(self, other: "Window") -> "Window":
        """The smallest that holds both. Its slack is that of the one that reaches further."""
        pairs = list(zip(self.offsets, other.offsets))
        slack = (
            b if taps[-1] < others[-1] else a
            for (taps, others), a, b in zip(pairs, self.slack, other.slack)
        )
        offsets = tuple(_covering([*taps, *others]) for taps, others in pairs)
        return replace(
            self, groups=math.gcd(self.groups, other.groups), offsets=offsets, slack=tuple(slack)
        )

    def after(self, inner: "Window") -> "Window":
        """Of this map on the result of another."""
        axes = list(zip(self.offsets, inner.offsets, inner.strides))
        return Window(
            self.outputs,
            inner.inputs,
            math.gcd(self.groups, inner.groups),
            tuple(
                _covering([a * stride + b for a in own for b in taps]) for own, taps, stride in axes
            ),
            tuple(a * b for a, b in zip(self.strides, inner.strides)),
            tuple(b + (a + 1) * s for a, b, s in zip(self.slack, inner.slack, inner.strides)),
        )


def _covering(offsets: list[int]) -> range:
    first = min(offsets)
    return range(first, max(offsets) + 1, reduce(math.gcd, (o - first for o in offsets)) or 1)


@dataclass(frozen=True)
class Kernel:
    """A linear map: a weight of its window's shape, and a bias for each output channel."""

    window: Window
    weight: Array
    bias: Array

    @classmethod
    def diagonal(cls, scale: Array, shift: Array, channels: int, rank: int) -> "Kernel":
        window = Window.pointwise(channels, channels, channels, rank)
        zeros = np.zeros(channels)
        return cls(window, (scale + zeros).reshape(window.shape), shift + zeros)

    @classmethod
    def identity(cls, channels: int, rank: int) -> "Kernel":
        return cls.diagonal(np.ones(1), np.zeros(1), channels, rank)

    @classmethod
    def padding(cls, channels: int, before: list[int], after: list[int]) -> "Kernel":
        same = cls.identity(channels, len(before))
        offsets = tuple(range(-count, 1 - count) for count in before)
        slack = tuple(a + b - 1 for a, b in zip(before, after))
        return replace(same, window=replace(same.window, offsets=offsets, slack=slack))

    def _by_group(self, groups: int) -> Array:
        """[groups, outputs, inputs, taps…], with zeros between its own finer groups."""
        own, (outputs, inputs, *taps) = self.window.groups, self.weight.shape
        parts = own // groups
        blocks = self.weight.reshape(groups, parts, outputs // own, inputs, *taps)
        wide = np.zeros((groups, parts, outputs // own, parts, inputs, *taps))
        for part in range(parts):
            wide[:, part, :, part] = blocks[:, part]
        return wide.reshape(groups, outputs // groups, parts * inputs, *taps)

    def plus(self, other: "Kernel") -> "Kernel":
        window = self.window.beside(other.window)
        weight = np.zeros(window.shape)
        for kernel in (self, other):
            places = (
                list(map(whole.index, own))
                for whole, own in zip(window.offsets, kernel.window.offsets)
            )
            index: tuple[Any, ...] = (..., *np.ix_(*places))
            weight[index] += kernel._by_group(window.groups).reshape(
                *window.shape[:2], *kernel.weight.shape[2:]
            )
        return Kernel(window, weight, self.bias + other.bias)

    def of_flat(self, levels: Array) -> Array:
        """Its result where each channel of the input is at one level."""
        own = self.weight.reshape(self.window.groups, -1, *self.weight.shape[1:])
        sums = own.sum(tuple(range(3, own.ndim)))
        return np.asarray(self.bias + (sums @ levels.reshape(self.window.groups, -1, 1)).ravel())

    def after(self, inner: "Kernel") -> "Kernel":
        """This one's padding is taken to hold the inner one's bias, and to see nothing else."""
        window, bias = self.window.after(inner.window), self.of_flat(inner.bias)
        only_scales = self.window.is_pointwise and self.window.shape[1] == 1
        if only_scales and window.shape == inner.weight.shape:
            factor = self.weight.reshape(-1, *[1] * (inner.weight.ndim - 1))
            return Kernel(window, factor * inner.weight, bias)
        outer, first = self._by_group(window.groups), inner._by_group(window.groups)
        weight = np.zeros((window.groups, window.outputs // window.groups, *window.shape[1:]))
        offsets = window.offsets, self.window.offsets, inner.window.offsets
        axes = list(zip(*offsets, inner.window.strides))
        for a, b in itertools.product(np.ndindex(outer.shape[3:]), np.ndindex(first.shape[3:])):
            place = [
                whole.index(own[i] * stride + taps[j])
                for (whole, own, taps, stride), i, j in zip(axes, a, b)
            ]
            index: tuple[Any, ...] = (..., *place)
            weight[index] += outer[(..., *a)] @ first[(..., *b)]
        return Kernel(window, weight.reshape(window.shape), bias)
