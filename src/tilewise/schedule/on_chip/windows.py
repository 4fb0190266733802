"""Tensors in global memory, and the windows through which a pass copies them in and out."""

import math
from typing import NamedTuple

from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.index_map import Box, Span


class Tensor(NamedTuple):
    """It is dense, in row-major order."""

    name: str
    shape: Shape
    dtype: DType
    # A Python number: it is passed by value, and takes no buffer.
    is_scalar: bool = False
    # One pass leaves it to another.
    is_temporary: bool = False


def element_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Window(NamedTuple):
    """The element of a tensor that each index of a pass meets."""

    # The number of its buffer in the loop IR: the inputs, the outputs, and then the temporaries.
    tensor: int
    offset: int
    # In elements, along each axis of the pass. Zero: it is broadcast.
    strides: Shape

    def _walked(self, extents: Shape) -> list[tuple[int, int]]:
        pairs = zip(extents, self.strides, strict=True)
        return [(extent, stride) for extent, stride in pairs if extent > 1 and stride]

    def reach(self, extents: Shape) -> int:
        """No offset that it meets is further from zero."""
        return abs(self.offset) + sum(
            (size - 1) * abs(step) for size, step in self._walked(extents)
        )

    def is_whole(self, extents: Shape, shape: Shape) -> bool:
        """Whether it meets all of a tensor of this shape, in order."""
        lengths = tuple(extent for extent, _ in self._walked(extents))
        return math.prod(lengths) == math.prod(shape) and self.box(extents, lengths) is not None

    def box(self, extents: Shape, shape: Shape) -> Box | None:
        """The plain slices that it is of the tensor, reshaped to `shape`, if there are such."""
        steps = element_strides(shape)
        spans = [
            Span(1, self.offset // step % size) for size, step in zip(shape, steps, strict=True)
        ]
        axes = (axis for axis, size in enumerate(shape) if size > 1)
        for extent, stride in self._walked(extents):
            axis = next((axis for axis in axes if steps[axis] == stride), None)
            if axis is None or spans[axis].start + extent > shape[axis]:
                return None
            spans[axis] = spans[axis]._replace(length=extent)
        return tuple(spans)

    def natural_shape(self, extents: Shape, size: int) -> Shape | None:
        """The shape of `size` elements that has an axis for each of its strides, if any has."""
        steps = [stride for _, stride in self._walked(extents)]
        steps += [] if steps[-1:] == [1] else [1]
        pairs = list(zip([size, *steps], steps, strict=False))
        if any(inner < 0 or outer % inner for outer, inner in pairs):
            return None
        return tuple(outer // inner for outer, inner in pairs)
