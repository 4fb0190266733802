"""Where an array's elements lie in memory."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.symbols import is_long


class Layout(NamedTuple):
    # In the array's own byte order.
    dtype: DType
    shape: Shape
    # In bytes.
    strides: Shape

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
        step *= shape[axis] if is_long(shape[axis]) else 1
    return Layout(dtype, shape, tuple(strides))


def ghost(layout: Layout, address: int) -> Array:
    """A view for NumPy's exact overlap test. It must never be read: it may be on a GPU."""
    item = f"|V{layout.dtype.itemsize}"
    interface = {
        "version": 3,
        "typestr": item,
        "descr": [("", item)],  # NumPy 2.1.0 crashes without it.
        "shape": layout.shape,
        "strides": layout.strides,
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
