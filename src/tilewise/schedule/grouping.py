"""Which loops run together, and on what tile."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import BLOCK
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.index_map import Affine, IndexMap, indexing_axes
from tilewise.schedule.loops import Loop, Use, Write

_CACHE_LINE = 64
# In elements, for each fold: 8 MB.
_MOST_PARTIAL_RESULTS = 2**20


class Tiling(NamedTuple):
    """What suits a device. Tiles and runs count elements."""

    # The tile to aim for, where loops hand values on, and where a loop runs alone.
    shared_tile: int
    lone_tile: int
    # Loops whose smallest tile would be larger run apart.
    largest_tile: int
    # The shortest piece of the axis that is innermost in memory.
    least_run: int
    most_scratch_bytes: int


# In float32: a tile fits a first-level cache, the largest rows a second-level
# one, and a run is a page, within which a processor fetches ahead.
CACHE_TILING = Tiling(
    shared_tile=2**13, lone_tile=2**15, largest_tile=2**18, least_run=1024, most_scratch_bytes=2**22
)


class Member(NamedTuple):
    loop: Loop
    # Its axes, outermost in memory first.
    order: Sequence[int]
    # Its own axis for each of the group's.
    axes: Mapping[int, int]

    def lengths_in(self, tile: Mapping[int, int]) -> dict[int, int]:
        return {self.axes[axis]: length for axis, length in tile.items()}

    def shape_in(self, tile: Mapping[int, int]) -> Shape:
        lengths = self.lengths_in(tile)
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.loop.shape))


class Group:
    """Its axes are those of its first loop."""

    def __init__(self, loop: Loop, order: Sequence[int]) -> None:
        self.extents = loop.shape
        # The axes that it may be cut along, outermost first.
        self.cuts = [axis for axis in order if loop.shape[axis] > 1]
        self._innermost = self.cuts[-1:]
        self.members: list[Member] = []
        self.writers: dict[int, list[tuple[Member, Write]]] = {}
        self._append(Member(loop, order, {axis: axis for axis in self.cuts}))

    def _append(self, member: Member) -> None:
        self.members.append(member)
        for write in member.loop.writes:
            self.writers.setdefault(write.source, []).append((member, write))
        self.cuts = [axis for axis in self.cuts if axis in member.axes]

    def join(self, loop: Loop, order: Sequence[int], tiling: Tiling) -> bool:
        """Take in a loop that reads the group's results, or writes more of them, if a tile fits."""
        found = {axis: self._counterpart(axis, loop) for axis in self.cuts}
        taken = list(found.values())
        axes = {axis: it for axis, it in found.items() if it is not None and taken.count(it) == 1}
        members = [*self.members, Member(loop, order, axes)]
        # A small group's results are in cache anyway, and its axes would only bind the large loop.
        is_dwarfed = _size(self.members, {}) <= tiling.largest_tile < math.prod(loop.shape)
        least = self._least_tile(members, list(axes), tiling)
        # Parts of one array only share their cache lines, which is not worth a large tile.
        reads = any(use.source in self.writers for use in loop.reads)
        is_large = _size(members, least) > (tiling.largest_tile if reads else tiling.lone_tile)
        if is_dwarfed or is_large or _scratch_bytes(members, least) > tiling.most_scratch_bytes:
            return False
        self._append(members[-1])
        return True

    def _counterpart(self, axis: int, loop: Loop) -> int | None:
        """The loop's axis along which it needs only what the same tile has written."""
        found: set[int | None] = set()
        for source, axes in (*loop.reads, *(Use(it.source, it.axes) for it in loop.writes)):
            for writer, write in self.writers.get(source, ()) if isinstance(source, int) else ():
                found.add(_in_step(writer.axes[axis], write.axes, axes))
        own = found.pop() if len(found) == 1 else None
        return own if own is not None and loop.shape[own] == self.extents[axis] else None

    def _least_tile(
        self, members: Sequence[Member], cuts: Sequence[int], tiling: Tiling
    ) -> dict[int, int]:
        tile = {axis: tiling.least_run if axis in self._innermost else 1 for axis in cuts}
        for loop, _, own in members:
            for axis in cuts:
                if own[axis] == loop.axis:
                    run = max(BLOCK, math.prod(loop.shape) // _MOST_PARTIAL_RESULTS)
                    tile[axis] = max(tile[axis], 1 << (run - 1).bit_length())
        return {axis: min(length, self.extents[axis]) for axis, length in tile.items()}

    def choose_tile(self, tiling: Tiling) -> dict[int, int]:
        """A length is a power of two or the whole axis, so a fold is cut between whole runs."""
        tile = self._least_tile(self.members, self.cuts, tiling)
        aim = tiling.shared_tile if len(self.members) > 1 else tiling.lone_tile
        for axis in reversed(self.cuts):
            room = tiling.most_scratch_bytes // max(1, _scratch_bytes(self.members, tile))
            length = tile[axis] * max(1, min(room, aim // _size(self.members, tile)))
            whole = self.extents[axis]
            tile[axis] = whole if length >= whole else 1 << length.bit_length() - 1
        return tile


def _in_step(axis: int, written: IndexMap, used: IndexMap) -> int | None:
    """The axis of one loop that walks an array just as this axis of the writer does."""
    for theirs, ours in zip(written, used, strict=True):
        if theirs.steps == ((axis, 1),) and ours.steps:
            own = ours.steps[0][0]
            is_alike = ours == Affine(theirs.start, ((own, 1),))
            return own if is_alike and indexing_axes(used).count(own) == 1 else None
    return None


def _size(members: Sequence[Member], tile: Mapping[int, int]) -> int:
    """The elements of the largest loop within a tile."""
    return max(math.prod(member.shape_in(tile)) for member in members)


def _scratch_bytes(members: Sequence[Member], tile: Mapping[int, int]) -> int:
    """For all that the loops hand on within a tile."""
    read = {use.source for member in members for use in member.loop.reads}
    sizes = {
        write.source: scratch_size(write.dtype, write.shape_in(member.lengths_in(tile)))
        for member in members
        for write in member.loop.writes
        if write.source in read
    }
    return sum(sizes.values())


def scratch_size(dtype: DType, shape: Shape) -> int:
    size = math.prod(shape) * dtype.itemsize
    return size + -size % _CACHE_LINE


def group_loops(loops: Sequence[tuple[Loop, Sequence[int]]], tiling: Tiling) -> list[Group]:
    """A loop joins the last group that writes any of its arrays, or else starts one."""
    groups: list[Group] = []
    for loop, order in loops:
        sources = {use.source for use in loop.reads} | {it.source for it in loop.writes}
        last = next((it for it in reversed(groups) if sources & it.writers.keys()), None)
        if not (last and last.join(loop, order, tiling)):
            groups.append(Group(loop, order))
    return groups
