"""Where an array's elements lie, and the simplest index space that covers several arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import DType, Shape


class Layout(NamedTuple):
    # In the array's own byte order.
    dtype: DType
    shape: Shape
    # In bytes.
    strides: Shape

    def strides_over(self, shape: Shape) -> Shape:
        """The strides once broadcast to a shape: zero wherever the array repeats."""
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return (0,) * (len(shape) - len(own)) + tuple(own)

    @property
    def repeats_elements(self) -> bool:
        axes = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(extent > 1 and not step for extent, step in axes)


def memory_order(shape: Shape, strides: Sequence[Shape]) -> list[int]:
    """The axes, outermost first, as the first operand that spans them all keeps them."""
    axes = list(range(len(shape)))
    long_axes = [axis for axis in axes if shape[axis] > 1]
    for steps in strides:
        if all(steps[axis] for axis in long_axes):
            ordered = iter(sorted(long_axes, key=lambda axis: -abs(steps[axis])))
            return [next(ordered) if shape[axis] > 1 else axis for axis in axes]
    return axes


def dense_layout(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Layout:
    """The axes lie in `order`, outermost first, or else row-major."""
    strides = [0] * len(shape)
    step = dtype.itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(dtype, shape, tuple(strides))


def collapse(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of size 1, and merge neighbours that every operand steps through as one."""
    axes: list[tuple[int, Shape]] = []
    for extent, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    extents, by_axis = zip(*(axes or [(1, (0,) * len(strides))]), strict=True)
    return extents, list(zip(*by_axis, strict=True))


def row_offsets(shape: Shape, strides: Shape) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
    """The byte offset of every index, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for extent, step in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * step).ravel()
    return offsets
