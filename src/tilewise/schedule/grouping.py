"""Which loops run together, tile by tile, so that what one leaves for the next stays in cache."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from tilewise.ir.axes import BLOCK, LANES
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine, IndexMap, indexing_axes
from tilewise.ir.loops import Access, Compute, Program, Space, accesses
from tilewise.ir.symbols import hint
from tilewise.schedule.memory import aligned

# In elements, for each reduction: 8 MB.
_MOST_PARTIAL_RESULTS = 2**20
# Each loop that joins is compared with those before it.
_MOST_MEMBERS = 32
_SMALL_SHARE = 16


class Tiling(NamedTuple):
    """What suits a device. Tiles and runs count elements."""

    # The tile to aim for, where loops hand values on, and where a reduction runs alone.
    shared_tile: int
    lone_tile: int
    # Loops whose smallest tile would be larger run apart.
    largest_tile: int
    # The shortest piece of the axis that is innermost in memory.
    least_run: int
    most_scratch_bytes: int
    # Whether a loop that is alone, and reduces nothing, is cut into tiles too.
    cuts_plain_loops: bool
    # Whether tiles are what threads share, so that a group should keep many of them.
    is_for_threads: bool = False
    # The rows of a tile whose loops `pipelining.py` may fuse. 0: it doesn't run.
    pipelined_rows: int = 0


# A length for each axis of a group that is cut.
Tile = Mapping[int, int]


class Member(NamedTuple):
    loop: Compute
    # Its own axis for each of the group's.
    axes: Mapping[int, int]

    def may_cut(self, axis: int) -> bool:
        is_scanned = self.loop.scans and self.axes.get(axis) == self.loop.reduced_axis
        return axis in self.axes and not is_scanned

    def lengths_in(self, tile: Tile) -> dict[int, int]:
        return {self.axes[axis]: length for axis, length in tile.items()}

    def shape_in(self, tile: Tile) -> Shape:
        lengths = self.lengths_in(tile)
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.loop.extents))


def buffer_shape_in(shape: Shape, sink: Access, lengths: Mapping[int, int]) -> Shape:
    """Within a tile that has these lengths along some axes of the sink's loop."""
    return tuple(
        lengths.get(steps[0][0], size) if len(steps) == 1 else size
        for (_, steps), size in zip(sink.index, shape, strict=True)
    )


class Group:
    """Its axes are those of its first loop."""

    def __init__(self, program: Program, loop: Compute, tiling: Tiling) -> None:
        self._program, self._tiling = program, tiling
        self.extents = loop.extents
        # The axes that it may be cut along, outermost first.
        self.cuts = list(range(len(loop.extents)))
        self.members: list[Member] = []
        self.stores: dict[int, list[tuple[Member, Access]]] = defaultdict(list)
        self.loads: dict[int, list[tuple[Member, Access]]] = defaultdict(list)
        self._append(Member(loop, {axis: axis for axis in self.cuts}))

    def _append(self, member: Member) -> None:
        self.members.append(member)
        for found, own in ((self.loads, member.loop.loads), (self.stores, member.loop.sinks)):
            for access in own:
                found[access.buffer].append((member, access))
        self.cuts = [axis for axis in self.cuts if member.may_cut(axis)]

    def join(self, loop: Compute, later_loads: int) -> bool:
        """Take in a loop that shares buffers with the group, if a tile fits.

        `later_loads` has a bit for each buffer that it loads, or that a loop which needs it does.
        """
        tiling = self._tiling
        if len(self.members) >= _MOST_MEMBERS:
            return False
        found = {axis: self._counterpart(axis, loop) for axis in self.cuts}
        taken = list(found.values())
        axes = {
            axis: own for axis, own in found.items() if own is not None and taken.count(own) == 1
        }
        members = [*self.members, Member(loop, axes)]
        # A small group's results are in cache anyway, and its axes would only bind the large loop.
        size, own_size = size_in(self.members, {}), math.prod(loop.extents)
        if size < own_size and size <= tiling.largest_tile < own_size:
            return False
        least = self.least_tile(members, list(filter(members[-1].may_cut, axes)))
        # Parts of one array only share their cache lines, which is not worth a large tile.
        reads = any(load.buffer in self.stores for load in loop.loads)
        if size_in(members, least) > (tiling.largest_tile if reads else tiling.lone_tile):
            return False
        # Nor is anything that keeps little in cache, since threads would be left with few tiles.
        is_minor = tiling.is_for_threads and self._shares_little(
            later_loads, max(hint(size), hint(own_size))
        )
        if is_minor and size_in(members, least) > tiling.lone_tile:
            before = self.least_tile(self.members, self.cuts)
            if size_in(members, least) > size_in(self.members, before):
                return False
        if self.scratch_bytes(members, least) > tiling.most_scratch_bytes:
            return False
        self._append(members[-1])
        return True

    def _shares_little(self, later_loads: int, size: int) -> bool:
        """At the sizes at hand, since either answer is right for any."""
        shared = (number for number in (*self.loads, *self.stores) if later_loads >> number & 1)
        shapes = (self._program.buffers[number].shape for number in shared)
        return all(math.prod(map(hint, shape)) * _SMALL_SHARE <= size for shape in shapes)

    def _dependences(self, loop: Compute) -> Iterator[tuple[Member, Access, Access]]:
        """Each access of a member and each of the loop to one buffer, unless both are loads."""
        for found, own in ((self.stores, accesses(loop)), (self.loads, loop.sinks)):
            for ours in own:
                yield from ((member, theirs, ours) for member, theirs in found.get(ours.buffer, ()))

    def _counterpart(self, axis: int, loop: Compute) -> int | None:
        """The loop's axis along which it only meets what the same tile has touched."""
        found = {
            None
            if theirs.is_address or ours.is_address
            else _in_step(member.axes[axis], theirs.index, ours.index)
            for member, theirs, ours in self._dependences(loop)
        }
        own = found.pop() if len(found) == 1 else None
        return own if own is not None and loop.extents[own] == self.extents[axis] else None

    def least_tile(self, members: Sequence[Member], cuts: Sequence[int]) -> dict[int, int]:
        innermost = len(self.extents) - 1
        tile = {axis: self._tiling.least_run if axis == innermost else 1 for axis in cuts}
        for loop, own in members:
            for axis in cuts:
                if own[axis] == loop.reduced_axis:
                    is_free = self._tiling.is_for_threads and len(members) > 1
                    run = LANES if is_free and not loop.is_ordered else BLOCK
                    if (size := math.prod(loop.extents)) > run * _MOST_PARTIAL_RESULTS:
                        run = 1 << (size // _MOST_PARTIAL_RESULTS - 1).bit_length()
                    tile[axis] = max(tile[axis], run)
        return {axis: min(length, self.extents[axis]) for axis, length in tile.items()}

    def scratch_bytes(self, members: Sequence[Member], tile: Tile) -> int:
        """For all that the loops hand on within a tile."""
        read = {load.buffer for member in members for load in member.loop.loads}
        sizes: dict[int, int] = {}
        for member in members:
            for sink in member.loop.sinks:
                buffer = self._program.buffers[sink.buffer]
                if sink.buffer in read and buffer.space is Space.HEAP:
                    shape = buffer_shape_in(buffer.shape, sink, member.lengths_in(tile))
                    sizes[sink.buffer] = aligned(math.prod(shape) * buffer.dtype.itemsize)
        return sum(sizes.values())


def _in_step(axis: int, theirs: IndexMap, ours: IndexMap) -> int | None:
    """The axis of our loop that steps through a buffer just as this axis of theirs does."""
    for their_index, our_index in zip(theirs, ours, strict=True):
        if their_index.steps == ((axis, 1),) and our_index.steps:
            own = our_index.steps[0][0]
            is_alike = our_index == Affine(their_index.start, ((own, 1),))
            is_once = indexing_axes(ours).count(own) == 1 == indexing_axes(theirs).count(axis)
            return own if is_alike and is_once else None
    return None


def size_in(members: Sequence[Member], tile: Tile) -> int:
    """The elements of the largest loop within a tile."""
    return max(math.prod(member.shape_in(tile)) for member in members)


def _later_loads(loops: Sequence[Compute]) -> list[int]:
    by_buffer: dict[int, int] = defaultdict(int)
    found = []
    for loop in reversed(loops):
        later = (by_buffer[sink.buffer] for sink in loop.sinks)
        found.append(reduce(or_, (*later, *(1 << load.buffer for load in loop.loads))))
        for load in loop.loads:
            by_buffer[load.buffer] |= found[-1]
    return found[::-1]


def group_loops(program: Program, tiling: Tiling) -> list[Group]:
    """A loop joins the last group that it depends on, or else starts one."""
    groups: list[Group] = []
    last_store: dict[int, int] = {}
    last_load: dict[int, int] = {}
    loops = [loop for loop in program.body if isinstance(loop, Compute)]
    for loop, later_loads in zip(loops, _later_loads(loops), strict=True):
        stored = [sink.buffer for sink in loop.sinks]
        number = max(
            *(last_store.get(access.buffer, -1) for access in accesses(loop)),
            *(last_load.get(buffer, -1) for buffer in stored),
        )
        # No tile keeps in step with another buffer over the same memory.
        others = (other for buffer in stored for other in program.buffers[buffer].overlaps)
        barrier = max((last_load.get(other, -1) for other in others), default=-1)
        if number <= barrier or not groups[number].join(loop, later_loads):
            number = len(groups)
            groups.append(Group(program, loop, tiling))
        last_store.update(dict.fromkeys(stored, number))
        for load in loop.loads:
            last_load[load.buffer] = max(number, last_load.get(load.buffer, -1))
    return groups
