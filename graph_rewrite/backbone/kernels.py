"""The algebra of 2-D convolutions, in float64: one after another, and side by side."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


class Reach(NamedTuple):
    """Where a kernel's taps fall along the height or the width."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def taps(self) -> range:
        """The input positions that the first output reads."""
        return range(-self.before, self.extent - self.before, self.dilation)

    @property
    def slack(self) -> int:
        """An input of length n gives (n + slack) // stride + 1 outputs."""
        return self.before + self.after - self.extent

    @classmethod
    def covering(cls, taps: Sequence[int], stride: int, slack: int) -> Reach:
        first, last = min(taps), max(taps)
        dilation = math.gcd(*(tap - first for tap in taps)) or 1
        return cls((last - first) // dilation + 1, stride, dilation, -first, slack + last + 1)

    def place(self, taps: range) -> slice:
        """Where those taps are in this axis's weights."""
        start, end = ((tap + self.before) // self.dilation for tap in (taps[0], taps[-1]))
        return slice(start, end + 1, max(taps.step // self.dilation, 1))


_POINT = (Reach(), Reach())


@dataclass(frozen=True)
class Kernel:
    weight: np.ndarray
    bias: np.ndarray
    #: By output channel, the sum of the sizes of all that the original nodes add up, for inputs
    #: within [-1, 1]. Their rounding error is in proportion to it.
    magnitude: np.ndarray
    group: int
    axes: tuple[Reach, ...] = _POINT
    #: SAME_UPPER or SAME_LOWER where a stride makes the padding depend on the input's size. The
    #: axes then hold the padding of stride 1.
    auto_pad: str = ""
    #: The original Conv nodes' multiplications for each output pixel.
    work: int = 0

    @classmethod
    def identity(cls, channels: int) -> Kernel:
        return cls(np.ones((channels, 1, 1, 1)), np.zeros(channels), np.ones(channels), channels)

    @classmethod
    def of_conv(cls, weight: np.ndarray, bias: np.ndarray, fields: dict[str, Any]) -> Kernel:
        mode = fields.get("auto_pad", "")
        strides, dilations = fields.get("strides", [1, 1]), fields.get("dilations", [1, 1])
        pads = fields.get("pads", [0] * 4)
        axes = []
        for n, size in enumerate(weight.shape[2:]):
            total = (size - 1) * dilations[n]
            less, more = total // 2, total - total // 2
            automatic = {"SAME_UPPER": (less, more), "SAME_LOWER": (more, less), "VALID": (0, 0)}
            axes.append(Reach(size, strides[n], dilations[n], *automatic.get(mode, pads[n::2])))
        auto_pad = mode if mode.startswith("SAME") and max(strides) > 1 else ""
        magnitude = np.abs(weight).sum(axis=(1, 2, 3)) + np.abs(bias)
        group = fields.get("group", 1)
        return cls(weight, bias, magnitude, group, tuple(axes), auto_pad, weight.size)

    def conv_attributes(self) -> dict[str, Any]:
        sizes, strides, dilations, before, after = zip(*self.axes, strict=True)
        padding = {"auto_pad": self.auto_pad} if self.auto_pad else {"pads": before + after}
        shape = {"kernel_shape": sizes, "strides": strides, "dilations": dilations}
        return {**shape, **padding, "group": self.group}

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.group

    @property
    def out_channels(self) -> int:
        return len(self.weight)

    @property
    def grid(self) -> Hashable:
        """Equal for kernels whose outputs line up at every input size."""
        rules: list[Hashable] = [(axis.stride, axis.slack) for axis in self.axes]
        if self.auto_pad:
            # Extents of one parity share a centre, but padding stops at 0 below the stride.
            rules += [(min(axis.extent, axis.stride), axis.extent % 2) for axis in self.axes]
        return self.out_channels, self.auto_pad, *rules

    def scaled(self, scale: np.ndarray | float) -> Kernel:
        weight = self.weight * np.reshape(scale, (-1, 1, 1, 1))
        magnitude = self.magnitude * np.abs(scale)
        return replace(self, weight=weight, bias=self.bias * scale, magnitude=magnitude)

    def shifted(self, shift: np.ndarray) -> Kernel:
        return replace(self, bias=self.bias + shift, magnitude=self.magnitude + np.abs(shift))

    def then(self, second: Kernel) -> Kernel | None:
        """One kernel for this and then `second`, or None if they would differ at the borders."""
        if (self.auto_pad and second.axes != _POINT) or (second.auto_pad and self.axes != _POINT):
            return None
        axes = []
        for a, b in zip(self.axes, second.axes, strict=True):
            # The second pads with zeros, which only a pointwise first gives for a zero input.
            if (b.before or b.after) and (a != Reach() or self.bias.any()):
                return None
            taps = [near + far * a.stride for near in a.taps for far in b.taps]
            slack = a.slack + (b.slack + 1) * a.stride
            axes.append(Reach.covering(taps, a.stride * b.stride, slack))

        group = math.gcd(self.group, second.group)
        inner, outer = self._regrouped(group), second._regrouped(group)
        inner = inner.reshape(group, self.out_channels // group, -1)
        outer = outer.reshape(group, -1, *outer.shape[1:])
        shape = (second.out_channels, self.in_channels // group)
        weight = np.zeros((*shape, axes[0].size, axes[1].size))
        for tap in np.ndindex(*second.weight.shape[2:]):
            places = []
            for whole, a, b, index in zip(axes, self.axes, second.axes, tap, strict=True):
                offset = b.taps[index] * a.stride
                moved = range(a.taps.start + offset, a.taps.stop + offset, a.dilation)
                places.append(whole.place(moved))
            product = outer[..., tap[0], tap[1]] @ inner
            weight[..., places[0], places[1]] += product.reshape(*shape, *self.weight.shape[2:])

        bias = second._on_flat(second.weight, self.bias) + second.bias
        magnitude = second._on_flat(np.abs(second.weight), self.magnitude) + np.abs(second.bias)
        work = self.work * math.prod(axis.stride for axis in second.axes) + second.work
        auto_pad = self.auto_pad or second.auto_pad
        return Kernel(weight, bias, magnitude, group, tuple(axes), auto_pad, work)

    def _on_flat(self, weight: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """What these weights make of an image with one value in each channel."""
        summed = weight.sum(axis=(2, 3)).reshape(self.group, -1, weight.shape[1])
        return (summed @ channels.reshape(self.group, -1, 1)).ravel()

    def _regrouped(self, group: int) -> np.ndarray:
        """The weights for fewer groups: blocks along a diagonal."""
        if (joined := self.group // group) == 1:
            return self.weight
        outputs, inputs, *sizes = self.weight.shape
        weight = np.zeros((outputs, joined, inputs, *sizes))
        rows = np.arange(outputs)
        weight[rows, rows // (outputs // self.group) % joined] = self.weight
        return weight.reshape(outputs, joined * inputs, *sizes)


def work_of_sum(kernels: Sequence[Kernel]) -> int:
    group, (rows, columns) = _layout_of_sum(kernels)
    return kernels[0].out_channels * kernels[0].in_channels // group * rows.size * columns.size


def add_up(kernels: Sequence[Kernel]) -> Kernel:
    """One kernel for the sum of several that share a `grid`."""
    first = kernels[0]
    group, (rows, columns) = _layout_of_sum(kernels)
    weight = np.zeros((first.out_channels, first.in_channels // group, rows.size, columns.size))
    for kernel in kernels:
        down, across = (axis.taps for axis in kernel.axes)
        weight[..., rows.place(down), columns.place(across)] += kernel._regrouped(group)
    bias = np.sum([kernel.bias for kernel in kernels], axis=0)
    magnitude = np.sum([kernel.magnitude for kernel in kernels], axis=0)
    return Kernel(weight, bias, magnitude, group, (rows, columns), first.auto_pad, weight.size)


def _layout_of_sum(kernels: Sequence[Kernel]) -> tuple[int, list[Reach]]:
    axes = [
        Reach.covering([tap for axis in same for tap in axis.taps], same[0].stride, same[0].slack)
        for same in zip(*(kernel.axes for kernel in kernels), strict=True)
    ]
    return math.gcd(*(kernel.group for kernel in kernels)), axes
