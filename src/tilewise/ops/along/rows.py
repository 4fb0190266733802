"""What a composition along axes is written with, once the shapes are known."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadValueError, TilewiseError
from tilewise.ir.axes import BLOCK, FOLD, INDEX, VIEW, Combine, Fold, Index, View
from tilewise.ir.dtypes import FLOAT64, INT64, DType, Shape, carrier
from tilewise.ir.node import Node
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, promote


class BadAxisError(TilewiseError, np.exceptions.AxisError):
    """An axis that the array does not have."""


def resolve_axes(name: str, axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Negative, and in order."""
    if axes is None:
        return tuple(range(-rank, 0))
    if rank == 0 and tuple(axes) in ((0,), (-1,)):  # NumPy lets these pass.
        return ()
    for axis in axes:
        if not -rank <= axis < rank:
            raise BadAxisError(axis, rank, name)
    resolved = sorted(axis % rank - rank for axis in axes)
    if len(set(resolved)) < len(resolved):
        raise BadValueError(f"{name}: duplicate value in axis={tuple(axes)}. Name each axis once.")
    return tuple(resolved)


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape, -len(shape)))


def to(x: Traced, dtype: DType) -> Traced:
    return Traced(promote(x, dtype))


def view(x: Traced, axes: Sequence[int | None]) -> Traced:
    return Traced(Node(VIEW, x.dtype, (x.node,), View(tuple(axes))))


class Rows(NamedTuple):
    """One use of an op. A row is all the elements along `axes`."""

    # Of the operands. The first is the one that has rows.
    shapes: Sequence[Shape]
    axes: tuple[int, ...]
    precision: Precision

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def length(self) -> Traced:
        """In float64."""
        count = math.prod(self.shape[axis] for axis in self.axes)
        return to(Traced(Node(INDEX, INT64, attribute=Index(count))), FLOAT64)

    @property
    def position(self) -> Traced:
        """Of each element in its row, in row-major order."""
        shape = [
            size if n in self.axes else 1 for n, size in enumerate(self.shape, -len(self.shape))
        ]
        steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Traced(Node(INDEX, INT64, attribute=Index(0, tuple(shape), steps)))

    def accumulator(self, dtype: DType) -> DType:
        """The type that floats are added or multiplied in."""
        return carrier(dtype) if self.precision == "fast" else FLOAT64

    def fold(self, combine: Combine, x: Traced) -> Traced:
        """One axis after another, in x's dtype. Long ones go first, and leave less to store."""
        shape, node = self.shape, x.node
        if any(shape[axis] == 0 for axis in self.axes):
            return Traced(combine.identity(x.dtype))
        for axis in sorted(self.axes, key=lambda it: (min(shape[it], BLOCK), it), reverse=True):
            if shape[axis] > 1:
                node = Node(FOLD, x.dtype, (node,), Fold(combine, shape, axis))
                shape = kept_shape(shape, [axis])
        return Traced(node)

    def sum(self, x: Traced) -> Traced:
        return self.fold(Combine.ADD, x)

    def mean(self, x: Traced) -> Any:
        """In float64."""
        return to(self.sum(x), FLOAT64) / self.length

    def squeezed(self, x: Traced) -> Traced:
        """Without the axes of a row, which have size 1 by now."""
        kept = [axis for axis in range(-len(self.shape), 0) if axis not in self.axes]
        places = dict(zip(kept, range(-len(kept), 0), strict=True))
        return view(x, [places.get(axis) for axis in range(-len(self.shape), 0)])
