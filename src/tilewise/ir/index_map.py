"""Index maps: a value's indices as functions of a loop's, and the nodes that move elements."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tilewise.ir.dtypes import Shape
from tilewise.ir.symbols import is_long


class Span(NamedTuple):
    """Like `range`, but its start and length may be symbols."""

    length: int
    start: int = 0
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    def ascending(self) -> "Span":
        return self if self.step > 0 else Span(self.length, self.last, -self.step)


_EMPTY = Span(0)


class Affine(NamedTuple):
    """The index along one axis of a value: `start`, plus each step times a loop's index."""

    start: int = 0
    # (the loop's axis, the step), in order. An axis of size 1 has none.
    steps: tuple[tuple[int, int], ...] = ()

    def span(self, shape: Shape) -> Span:
        """All that it reaches in a loop of this shape. With several steps, some more."""
        if len(self.steps) == 1:
            [(axis, step)] = self.steps
            return Span(shape[axis], self.start, step)
        reaches = [step * (shape[axis] - 1) for axis, step in self.steps]
        low, high = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        return Span(high - low + 1, self.start + low)


# An index for each axis of a value.
IndexMap: TypeAlias = tuple[Affine, ...]
# Some of a loop's indices, for each of its axes.
Box: TypeAlias = tuple[Span, ...]


def box_shape(box: Box) -> Shape:
    return tuple(span.length for span in box)


def box_map(box: Box) -> IndexMap:
    """For a loop over the box alone."""
    return tuple(
        Affine(start, ((axis, step),) if is_long(length) else ())
        for axis, (length, start, step) in enumerate(box)
    )


def whole(shape: Shape) -> IndexMap:
    return box_map(tuple(map(Span, shape)))


def composed(inner: IndexMap, outer: IndexMap) -> IndexMap:
    """`inner` is in terms of some axes, which a loop indexes by `outer`."""
    affines = []
    for start, steps in inner:
        total: dict[int, int] = {}
        for axis, step in steps:
            start += step * outer[axis].start
            for own, factor in outer[axis].steps:
                total[own] = total.get(own, 0) + step * factor
        affines.append(Affine(start, tuple(sorted(step for step in total.items() if step[1]))))
    return tuple(affines)


def broadcast(index_map: IndexMap, shape: Shape) -> IndexMap:
    """For a value of this shape, which is broadcast to the one that is indexed."""
    return tuple(
        index_map[n] if size != 1 else Affine() for n, size in enumerate(shape, -len(shape))
    )


def indexing_axes(index_map: IndexMap) -> list[int]:
    return [axis for affine in index_map for axis, _ in affine.steps]


def loop_strides(strides: Shape, index_map: IndexMap, rank: int) -> Shape:
    """An array's strides along a loop's axes."""
    totals = [0] * rank
    for stride, affine in zip(strides, index_map, strict=True):
        for axis, step in affine.steps:
            totals[axis] += stride * step
    return tuple(totals)


def first_offset(strides: Shape, index_map: IndexMap) -> int:
    return sum(stride * affine.start for stride, affine in zip(strides, index_map, strict=True))


class View(NamedTuple):
    """Some of the operand's elements, as an array of `shape`. `source` is in terms of that."""

    shape: Shape
    source: IndexMap

    def least_shape(self, operand: Shape) -> Shape:
        """With size 1 wherever it only repeats an operand of this shape."""
        walked = indexing_axes(broadcast(self.source, operand))
        return tuple(size if axis in walked else 1 for axis, size in enumerate(self.shape))


class Part(NamedTuple):
    """A loop of `shape` takes an operand's elements at `source`, and puts them at `target`."""

    operand: int
    shape: Shape
    source: IndexMap
    target: IndexMap

    @property
    def is_box(self) -> bool:
        return all(len(affine.steps) <= 1 for affine in self.target)

    def seen_by(self, index_map: IndexMap, shape: Shape) -> Box | None:
        """Which of a loop's indices read a box. None: those are no box themselves."""
        box, is_box = list(map(Span, shape)), True
        for affine, own in zip(index_map, self.target, strict=True):
            held, read = own.span(self.shape), affine.span(shape)
            if not (both := _common(read, held)).length:
                return (_EMPTY,)
            if len(affine.steps) == 1:
                [(axis, _)] = affine.steps
                box[axis] = _common(box[axis], _places(read, both))
            else:
                is_box &= both.length == read.length
        return tuple(box) if is_box or 0 in box_shape(tuple(box)) else None

    def source_for(self, index_map: IndexMap) -> IndexMap:
        """The operand's index map, in a loop that reads within a box."""
        own = [Affine()] * len(self.shape)
        for affine, (start, steps) in zip(index_map, self.target, strict=True):
            for axis, step in steps:
                scaled = tuple((axis, factor // step) for axis, factor in affine.steps)
                own[axis] = Affine((affine.start - start) // step, scaled)
        return composed(self.source, tuple(own))


class Concat(NamedTuple):
    """An array of `shape`, each of whose elements is in exactly one part. No part is empty."""

    shape: Shape
    parts: tuple[Part, ...]

    def pieces(self, index_map: IndexMap, shape: Shape) -> list[tuple[Box, Part]] | None:
        """A loop's indices, by the part that they read. None: they don't fall into boxes."""
        found = []
        for part in self.parts:
            box = part.seen_by(index_map, shape) if part.is_box else None
            if box is None:
                return None
            if 0 not in box_shape(box):
                found.append((box, part))
        return found


def outside(box: Box, shape: Shape) -> Iterator[tuple[Shape, IndexMap]]:
    """Loops over all the elements of an array that are not in a box, whose steps are positive."""
    for axis, own in enumerate(box):
        before, after = box[:axis], tuple(map(Span, shape[axis + 1 :]))
        head, tail = Span(own.start), Span(shape[axis] - own.last - 1, own.last + 1)
        has_gaps = own.length > 1 and own.step > 1
        gaps = Span(own.length - 1, own.start + 1, own.step)
        # Beside every other element, a single one at either end is one more gap.
        if has_gaps and own.step == 2 and head.length == 1:
            head, gaps = _EMPTY, Span(gaps.length + 1, 0, 2)
        if has_gaps and own.step == 2 and tail.length == 1:
            tail, gaps = _EMPTY, gaps._replace(length=gaps.length + 1)
        for slab in (head, tail):
            if slab.length > 0:
                yield box_shape((*before, slab, *after)), box_map((*before, slab, *after))
        if has_gaps:
            # One more axis runs along each gap.
            firsts = (*before, gaps, *after)
            affines = list(box_map(firsts))
            if own.step > 2:
                affines[axis] = Affine(own.start + 1, (*affines[axis].steps, (len(shape), 1)))
            yield box_shape(firsts) + (own.step - 1,) * (own.step > 2), tuple(affines)


def _common(first: Span, second: Span) -> Span:
    """The numbers in both, ascending."""
    a, b = first.ascending(), second.ascending()
    if a.length <= 0 or b.length <= 0 or a.last < b.start or b.last < a.start:
        return _EMPTY
    a_step, b_step = int(a.step), int(b.step)
    divisor = math.gcd(a_step, b_step)
    if (b.start - a.start) % divisor:
        return _EMPTY
    period = b_step // divisor
    inverse = pow(a_step // divisor, -1, period)
    shared = a.start + a_step * ((b.start - a.start) // divisor * inverse)
    low, high, step = max(a.start, b.start), min(a.last, b.last), a_step * period
    start = low + (shared - low) % step
    return Span((high - start) // step + 1, start, step) if start <= high else _EMPTY


def _places(span: Span, some: Span) -> Span:
    """Where in a span some of its numbers are."""
    first = ((some.start if span.step > 0 else some.last) - span.start) // span.step
    return Span(some.length, first, some.step // abs(span.step))
