"""What a composition along axes is written with, once the shapes are known."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadValueError, TilewiseError
from tilewise.ir.axes import BLOCK, IOTA, REDUCE, VIEW, Combine, Iota, Reduce
from tilewise.ir.dtypes import FLOAT64, INT64, DType, Shape, carrier
from tilewise.ir.index_map import Affine, View, whole
from tilewise.ir.node import Node, constant
from tilewise.ir.symbols import guessing, symbols_of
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


def expanded_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    sizes = iter(shape)
    return tuple(1 if n in axes else next(sizes) for n in range(-len(shape) - len(axes), 0))


def to(x: Traced, dtype: DType) -> Traced:
    return Traced(promote(x, dtype))


def with_unit_axes(x: Traced, old: Shape, new: Shape) -> Traced:
    """From one shape to another that differs only in its axes of size 1."""
    if 0 in old or tuple(old) == tuple(new):
        return x if 0 not in old else nothing(x)
    long_axes = (axis for axis, size in enumerate(new) if size != 1)
    source = tuple(Affine(0, ((next(long_axes), 1),) if size != 1 else ()) for size in old)
    return Traced(Node(VIEW, x.dtype, (x.node,), View(tuple(new), source)))


def nothing(x: Traced) -> Traced:
    """Zero. It also stands for an empty array, none of whose values is ever needed."""
    return to(Traced(constant(0, carrier(x.dtype))), x.dtype)


class Rows(NamedTuple):
    """One use of an op. A row is all the elements along `axes`."""

    # Of the operands. The first is the one that has rows.
    shapes: Sequence[Shape]
    axes: tuple[int, ...]
    precision: Precision
    # For an op that rearranges: the name of its NumPy function, then that one's arguments.
    arguments: tuple[Any, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def length(self) -> Traced:
        """In float64."""
        count = math.prod(self.shape[axis] for axis in self.axes)
        return to(Traced(Node(IOTA, INT64, attribute=Iota(count))), FLOAT64)

    @property
    def position(self) -> Traced:
        """Of each element in its row, in row-major order."""
        shape = [
            size if n in self.axes else 1 for n, size in enumerate(self.shape, -len(self.shape))
        ]
        steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Traced(Node(IOTA, INT64, attribute=Iota(0, tuple(shape), steps)))

    def first(self, x: Traced) -> Traced:
        """The first element of each row."""
        shape = kept_shape(tuple(self.shape), self.axes)
        return Traced(Node(VIEW, x.dtype, (x.node,), View(shape, whole(shape))))

    def accumulator(self, dtype: DType) -> DType:
        """The type that floats are added or multiplied in."""
        return carrier(dtype) if self.precision == "fast" else FLOAT64

    def reduce(self, combine: Combine, x: Traced) -> Traced:
        """One axis after another, in x's dtype. Long ones go first, and leave less to store."""
        shape, node = self.shape, x.node
        if any(shape[axis] == 0 for axis in self.axes):
            return Traced(combine.identity(x.dtype))
        axes = list(self.axes)
        if len(axes) > 1:
            with guessing(symbols_of(shape)):
                axes.sort(key=lambda axis: (min(shape[axis], BLOCK), axis), reverse=True)
        for axis in axes:
            if shape[axis] != 1:
                node = Node(REDUCE, x.dtype, (node,), Reduce(combine, shape, axis))
                shape = kept_shape(shape, [axis])
        return Traced(node)

    def sum(self, x: Traced) -> Traced:
        return self.reduce(Combine.ADD, x)

    def mean(self, x: Traced) -> Any:
        """In float64."""
        return to(self.sum(x), FLOAT64) / self.length

    def squeezed(self, x: Traced) -> Traced:
        """Without the axes of a row, which have size 1 by now."""
        kept = [it for axis, it in enumerate(self.shape, -len(self.shape)) if axis not in self.axes]
        return with_unit_axes(x, kept_shape(self.shape, self.axes), tuple(kept))
