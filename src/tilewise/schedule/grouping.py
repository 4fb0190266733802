"""Which loops run together, and on what tile."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import BLOCK
from tilewise.ir.dtypes import DType, Shape
from tilewise.schedule.loops import Loop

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

    def shape_in(self, tile: Mapping[int, int]) -> Shape:
        lengths = {self.axes[axis]: length for axis, length in tile.items()}
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.loop.shape))


class Group:
    """Its axes are those of its first loop."""

    def __init__(self, loop: Loop, order: Sequence[int]) -> None:
        self.extents = loop.shape
        # The axes that it may be cut along, outermost first.
        self.cuts = [axis for axis in order if loop.shape[axis] > 1]
        self._innermost = self.cuts[-1:]
        self.members: list[Member] = []
        self.writers: dict[int, Member] = {}
        self._append(Member(loop, order, {axis: axis for axis in self.cuts}))

    def _append(self, member: Member) -> None:
        self.members.append(member)
        self.writers.update(dict.fromkeys(member.loop.writes, member))
        self.cuts = [axis for axis in self.cuts if axis in member.axes]

    def join(self, loop: Loop, order: Sequence[int], tiling: Tiling) -> bool:
        """Take in a loop that reads some of the group's results, if a tile then fits."""
        found = {axis: self._counterpart(axis, loop) for axis in self.cuts}
        axes = {axis: own for axis, own in found.items() if own is not None}
        members = [*self.members, Member(loop, order, axes)]
        # A small group's results are in cache anyway, and its axes would only bind the large loop.
        is_dwarfed = _size(self.members, {}) <= tiling.largest_tile < math.prod(loop.shape)
        least = self._least_tile(members, list(axes), tiling)
        is_large = _size(members, least) > tiling.largest_tile
        if is_dwarfed or is_large or _scratch_bytes(members, least) > tiling.most_scratch_bytes:
            return False
        self._append(members[-1])
        return True

    def _counterpart(self, axis: int, loop: Loop) -> int | None:
        """The loop's axis along which it needs only what the same tile has written."""
        found: set[int | None] = set()
        for use in loop.reads:
            if isinstance(use.source, int) and (writer := self.writers.get(use.source)):
                found.add(use.axes[writer.axes[axis]])
        return found.pop() if len(found) == 1 else None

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


def _size(members: Sequence[Member], tile: Mapping[int, int]) -> int:
    """The elements of the largest loop within a tile."""
    return max(math.prod(member.shape_in(tile)) for member in members)


def _scratch_bytes(members: Sequence[Member], tile: Mapping[int, int]) -> int:
    """For all that the loops hand on within a tile."""
    read = {use.source for member in members for use in member.loop.reads}
    return sum(
        scratch_size(node.dtype, member.loop.written(member.shape_in(tile), combine))
        for member in members
        for number, node, combine in member.loop.outputs
        if number in read
    )


def scratch_size(dtype: DType, shape: Shape) -> int:
    size = math.prod(shape) * dtype.itemsize
    return size + -size % _CACHE_LINE


def group_loops(loops: Sequence[tuple[Loop, Sequence[int]]], tiling: Tiling) -> list[Group]:
    """A loop joins the last group that it needs, or else starts one."""
    groups: list[Group] = []
    for loop, order in loops:
        sources = {use.source for use in loop.reads}
        last = next((it for it in reversed(groups) if sources & it.writers.keys()), None)
        if not (last and last.join(loop, order, tiling)):
            groups.append(Group(loop, order))
    return groups
