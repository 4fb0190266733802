"""Where elements lie: a value's indices as functions of a loop's, and the nodes that move them."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tilewise.ir.dtypes import Shape


class Walk(NamedTuple):
    """The index along one axis of a value: `start`, plus each step times a loop's index."""

    start: int = 0
    # (the loop's axis, the step), in order. An axis of size 1 has none.
    steps: tuple[tuple[int, int], ...] = ()

    def indices(self, shape: Shape) -> range:
        """All that it reaches in a loop of this shape. With several steps, some more."""
        if len(self.steps) == 1:
            [(axis, step)] = self.steps
            return range(self.start, self.start + step * shape[axis], step)
        reaches = [step * (shape[axis] - 1) for axis, step in self.steps]
        low, high = (self.start + sum(pick(it, 0) for it in reaches) for pick in (min, max))
        return range(low, high + 1)


# A walk for each axis of a value.
Placement: TypeAlias = tuple[Walk, ...]
# Some of a loop's indices, for each of its axes.
Box: TypeAlias = tuple[range, ...]


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


def box_placement(box: Box) -> Placement:
    """For a loop over the box alone."""
    return tuple(
        Walk(it.start, ((axis, it.step),) if len(it) > 1 else ()) for axis, it in enumerate(box)
    )


def whole(shape: Shape) -> Placement:
    return box_placement(tuple(map(range, shape)))


def composed(inner: Placement, outer: Placement) -> Placement:
    """`inner` is in terms of some axes, which a loop walks by `outer`."""
    walks = []
    for start, steps in inner:
        total: dict[int, int] = {}
        for axis, step in steps:
            start += step * outer[axis].start
            for own, factor in outer[axis].steps:
                total[own] = total.get(own, 0) + step * factor
        walks.append(Walk(start, tuple(sorted(it for it in total.items() if it[1]))))
    return tuple(walks)


def broadcast(placement: Placement, shape: Shape) -> Placement:
    """For a value of this shape, which is broadcast to the one that is placed."""
    return tuple(placement[n] if size != 1 else Walk() for n, size in enumerate(shape, -len(shape)))


def walked_axes(placement: Placement) -> list[int]:
    return [axis for walk in placement for axis, _ in walk.steps]


def loop_strides(strides: Shape, placement: Placement, rank: int) -> Shape:
    """An array's strides along a loop's axes."""
    totals = [0] * rank
    for stride, walk in zip(strides, placement, strict=True):
        for axis, step in walk.steps:
            totals[axis] += stride * step
    return tuple(totals)


def first_offset(strides: Shape, placement: Placement) -> int:
    return sum(stride * walk.start for stride, walk in zip(strides, placement, strict=True))


class View(NamedTuple):
    """Some of the operand's elements, as an array of `shape`. `source` is in terms of that."""

    shape: Shape
    source: Placement

    def least_shape(self, operand: Shape) -> Shape:
        """With size 1 wherever it only repeats an operand of this shape."""
        walked = walked_axes(broadcast(self.source, operand))
        return tuple(size if axis in walked else 1 for axis, size in enumerate(self.shape))


class Part(NamedTuple):
    """A loop of `shape` takes an operand's elements at `source`, and puts them at `target`."""

    operand: int
    shape: Shape
    source: Placement
    target: Placement

    @property
    def is_box(self) -> bool:
        return all(len(walk.steps) <= 1 for walk in self.target)

    def seen_by(self, placement: Placement, shape: Shape) -> Box | None:
        """Which of a loop's indices read a box. None: those are no box themselves."""
        box, is_box = list(map(range, shape)), True
        for walk, own in zip(placement, self.target, strict=True):
            held, read = own.indices(self.shape), walk.indices(shape)
            if len(walk.steps) == 1:
                [(axis, _)] = walk.steps
                box[axis] = _common(box[axis], _places(read, _common(read, held)))
            elif not (both := _common(read, held)):
                return (range(0),)
            else:
                is_box &= len(both) == len(read)
        return tuple(box) if is_box or not all(box) else None

    def source_for(self, placement: Placement) -> Placement:
        """The operand's placement, in a loop that reads within a box."""
        own = [Walk()] * len(self.shape)
        for walk, (start, steps) in zip(placement, self.target, strict=True):
            for axis, step in steps:
                scaled = tuple((it, factor // step) for it, factor in walk.steps)
                own[axis] = Walk((walk.start - start) // step, scaled)
        return composed(self.source, tuple(own))


class Join(NamedTuple):
    """An array of `shape`, each of whose elements is in exactly one part. No part is empty."""

    shape: Shape
    parts: tuple[Part, ...]

    def pieces(self, placement: Placement, shape: Shape) -> list[tuple[Box, Part]] | None:
        """A loop's indices, by the part that they read. None: they don't fall into boxes."""
        found = []
        for part in self.parts:
            box = part.seen_by(placement, shape) if part.is_box else None
            if box is None:
                return None
            if all(box):
                found.append((box, part))
        return found


def outside(box: Box, shape: Shape) -> Iterator[tuple[Shape, Placement]]:
    """Loops over all the elements of an array that are not in a box, whose steps are positive."""
    for axis, own in enumerate(box):
        before, after = box[:axis], tuple(map(range, shape[axis + 1 :]))
        for slab in (range(own.start), range(own[-1] + 1, shape[axis])):
            if slab:
                yield box_shape((*before, slab, *after)), box_placement((*before, slab, *after))
        if len(own) > 1 and own.step > 1:
            # One more axis runs along each gap.
            firsts = (*before, range(own.start + 1, own[-1], own.step), *after)
            walks = list(box_placement(firsts))
            if own.step > 2:
                walks[axis] = Walk(own.start + 1, (*walks[axis].steps, (len(shape), 1)))
            yield box_shape(firsts) + (own.step - 1,) * (own.step > 2), tuple(walks)


def ascending(indices: range) -> range:
    return indices if indices.step > 0 else indices[::-1]


def _common(first: range, second: range) -> range:
    """The numbers in both, ascending."""
    a, b = ascending(first), ascending(second)
    divisor = math.gcd(a.step, b.step)
    if not a or not b or (b.start - a.start) % divisor:
        return range(0)
    period = b.step // divisor
    shared = a.start + a.step * (
        (b.start - a.start) // divisor * pow(a.step // divisor, -1, period)
    )
    low, step = max(a.start, b.start), a.step * period
    return range(low + (shared - low) % step, min(a[-1], b[-1]) + 1, step)


def _places(indices: range, some: range) -> range:
    if not some:
        return some
    ends = sorted(map(indices.index, (some[0], some[-1])))
    return range(ends[0], ends[1] + 1, some.step // abs(indices.step))
