"""`.shape`, `.ndim`, `.size` and `len` of a traced value."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError
from tilewise.frontends.python.forms.registry import form
from tilewise.ir.graph import topological_order
from tilewise.ops.along.sizes import number_of, ranks_of, shapes_of, size
from tilewise.ops.guards import current_run, input_shapes
from tilewise.ops.traced import NUMPY_ATTRIBUTES, Traced, apply


@form("ndim")
def rank_of(a: Any) -> int:
    """A value's number of axes. Asking makes the trace depend on the arguments' ranks."""
    if not isinstance(a, Traced):
        return np.ndim(a)
    if a.weak:
        return 0
    ranks = {node: len(shape) for node, shape in input_shapes().items()}
    return ranks_of(topological_order([a.node]), ranks)[a.node]


@form("size")
def size_of(a: Traced, axis: int | None = None) -> Any:
    """A value's size. It is a traced number until the function has needed the value of a size."""
    number, run = size(a, None if axis is None else operator.index(axis)), current_run.get()
    if a.recorder or not run or run.shapes is None or any(None in shape for shape in run.shapes):
        return number
    shapes = shapes_of(topological_order([number.node]), dict(input_shapes(exact=True)))
    return number_of(number.node, shapes)


def at_least(number: Any, least: Any) -> Any:
    """Unlike a comparison, a maximum of sizes is known without their values."""
    return apply("maximum", number, least) if isinstance(number, Traced) else max(number, least)


class Sizes(Sequence[Any]):
    """A value's `.shape`. It acts as a tuple, but one item of it needs no rank."""

    def __init__(self, value: Traced) -> None:
        # The value may be written to later, and its shape must not depend on that.
        self._value = value if value.recorder else Traced(value.node, value.weak)

    def __len__(self) -> int:
        return rank_of(self._value)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index] if isinstance(index, slice) else size_of(self._value, index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Sizes) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: "tuple[Any, ...] | Sizes") -> tuple[Any, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self)

    def __repr__(self) -> str:
        return repr(tuple(map(operator.index, self)))


@form("len")
def _length(x: Traced) -> int:
    if x.weak or not rank_of(x):
        raise BadTypeError("A number, or an array of no axes, has no len() and no items.")
    return operator.index(size_of(x, 0))


@form("iter")
def _items(x: Traced) -> Iterator[Traced]:
    return (x[place] for place in range(len(x)))


NUMPY_ATTRIBUTES.update(shape=Sizes, ndim=rank_of, size=size_of)
form("shape")(Sizes)
