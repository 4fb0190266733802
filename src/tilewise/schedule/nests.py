"""Loops that run together, tile by tile, so that what one leaves for the next stays in cache.

A nest is cut along the axes that all of its loops walk alike. An array that never leaves a nest
exists for one tile only, in scratch memory. A folded axis is cut too if the nest does not use the
result: each tile then leaves a partial result, and one more nest folds those.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tilewise.ir.axes import Combine, Iota
from tilewise.ir.dtypes import INT64, DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import first_offset, indexing_axes, loop_strides, whole
from tilewise.ir.layout import Layout, dense_layout, memory_order
from tilewise.ir.node import Node, input_node
from tilewise.ops.along.sizes import node_shapes
from tilewise.passes.split import cost
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.grouping import Group, Tiling, group_loops, scratch_size
from tilewise.schedule.loops import Cut, Loop, Use, Write
from tilewise.schedule.merges import merges_as_views

# Homes besides the arrays' numbers. The "address" of an index is its value.
SCRATCH = -1
NOWHERE = -2

# In elements. A value that is stored only to save work must not cost much memory.
_MOST_OPTIONAL = 2**20
# Shorter than this, an axis is not worth running vectors along.
_SHORT_AXIS = 16


class Place(NamedTuple):
    """Where a loop finds an operand. In bytes, but for an index."""

    home: int
    dtype: DType
    offset: int
    # From tile to tile, along each axis of the nest's grid.
    steps: Shape


class Axis(NamedTuple):
    """One axis of a loop within a tile."""

    # Its length is this, times the tile's length along the grid's axis `cut`, if it has one.
    length: int
    cut: int | None
    # Of each operand.
    strides: Shape
    is_folded: bool = False

    def longest(self, grid: TileGrid) -> int:
        return self.length * (1 if self.cut is None else grid.tile[self.cut])


class TiledLoop(NamedTuple):
    graph: Graph
    combines: tuple[Combine | None, ...]
    block: int
    # The graph's inputs, then its outputs.
    places: tuple[Place, ...]
    # As few as can be, outermost in memory first.
    axes: tuple[Axis, ...]

    @property
    def cost(self) -> int:
        """Roughly, the instructions for each element."""
        return sum(map(cost, self.graph.nodes))


class Nest(NamedTuple):
    grid: TileGrid
    loops: tuple[TiledLoop, ...]
    scratch_bytes: int


class Nests:
    """`given` are the layouts of the arguments, and of the results if the caller has those."""

    def __init__(
        self, graph: Graph, given: Sequence[Layout], result_shapes: Sequence[Shape], tiling: Tiling
    ) -> None:
        self._tiling, graph = tiling, merges_as_views(graph, given)
        shapes = node_shapes(graph, [layout.shape for layout in given])
        lasting = len(graph.inputs) + len(graph.outputs)
        never_stored: set[Node] = set()
        crossed = {graph.inputs[it] for it in _crossed(given[: len(graph.inputs)])}
        while True:
            cut = Cut(graph, shapes, result_shapes, never_stored, crossed)
            self._layouts = dict(enumerate(given))
            for number, node in enumerate(graph.outputs):
                if 0 in (shape := result_shapes[number]):  # No loop writes it.
                    empty = dense_layout(node.dtype, shape)
                    self._layouts.setdefault(len(graph.inputs) + number, empty)
            groups = group_loops(list(self._lay_out(cut.loops)), tiling)
            self._local = _local_arrays(groups, lasting)
            wasteful = {
                node
                for number, node in cut.optional.items()
                if number not in self._local
                and (number in cut.shared or math.prod(shapes[node]) > _MOST_OPTIONAL)
            }
            if not wasteful:
                break
            never_stored |= wasteful

        self._homes = {number: number for number in range(lasting)}
        # Of the arguments, the results, and the temporary arrays.
        self.layouts = [self._layouts[number] for number in range(lasting)]
        self.nests: list[Nest] = []
        # The homes of temporary arrays that are no longer needed.
        self._free: dict[Layout, list[int]] = defaultdict(list)
        last_users = {number: group for group in groups for number in _arrays_of(group)}
        for group in groups:
            self._add(group)
            for number in _arrays_of(group):
                if last_users[number] is group and self._homes.get(number, 0) >= lasting:
                    self._free[self._layouts[number]].append(self._homes[number])

    def _lay_out(self, loops: Sequence[Loop]) -> Iterator[tuple[Loop, list[int]]]:
        """Each loop's axes in memory order. An array lies as what its largest part reads does."""
        by_size = sorted(loops, key=lambda loop: math.prod(loop.shape))
        largest = {write.source: loop for loop in by_size for write in loop.writes}
        for loop in loops:
            known = [
                loop_strides(self._layouts[source].strides, axes, len(loop.shape))
                for source, axes in loop.reads
                if not isinstance(source, Iota)
            ]
            # Where the operands disagree, row-major wins, as in NumPy.
            order = memory_order(loop.shape, sorted(known, key=partial(_is_across, loop.shape)))
            for write in loop.writes:
                if largest[write.source] is loop:
                    own = _array_order(write, order)
                    self._layouts.setdefault(
                        write.source, dense_layout(write.dtype, write.shape, own)
                    )
            yield loop, order

    def _add(self, group: Group) -> None:
        tile = group.choose_tile(self._tiling)
        cuts = [axis for axis in group.cuts if tile[axis] < group.extents[axis]]
        grid = TileGrid(tuple(group.extents[it] for it in cuts), tuple(tile[it] for it in cuts))
        self._scratch: dict[int, tuple[int, Layout]] = {}
        self._scratch_bytes = 0
        loops, endings = [], []
        for loop, order, own in group.members:
            walked = {own[axis]: place for place, axis in enumerate(cuts)}
            if loop.axis in walked:
                loop, ending = self._in_parts(loop, grid.counts[walked[loop.axis]], order)
                endings.append((ending, order))
            loops.append(self._tiled(loop, order, walked, grid))
        self.nests.append(Nest(grid, tuple(loops), self._scratch_bytes))
        for ending, order in endings:
            self._add(Group(ending, order))

    def _in_parts(self, loop: Loop, count: int, order: Sequence[int]) -> tuple[Loop, Loop]:
        """A loop that leaves a partial result for each tile, and the loop that folds those."""
        shape = tuple(count if axis == loop.axis else it for axis, it in enumerate(loop.shape))
        folds = {write: it for write, it in zip(loop.writes, loop.combines, strict=True) if it}
        parts = {}
        for write in folds:
            number = max(self._layouts) + 1
            self._layouts[number] = dense_layout(write.dtype, shape, order)
            parts[write] = Write(number, whole(shape), write.dtype, shape)
        inputs = tuple(input_node(place, write.dtype) for place, write in enumerate(folds))
        reads = tuple(Use(part.source, part.axes) for part in parts.values())
        graph, combines = Graph(inputs, inputs), tuple(folds.values())
        ending = Loop(graph, shape, reads, tuple(folds), combines, loop.axis, 1)
        return loop._replace(writes=tuple(parts.get(it, it) for it in loop.writes)), ending

    def _tiled(
        self, loop: Loop, order: Sequence[int], walked: dict[int, int], grid: TileGrid
    ) -> TiledLoop:
        """`walked` has the grid's axis for each of the loop's that is cut."""
        rank = len(loop.shape)
        tile = tuple(grid.tile[walked[n]] if n in walked else it for n, it in enumerate(loop.shape))
        uses = [(use, False) for use in loop.reads]
        for write, combine in zip(loop.writes, loop.combines, strict=True):
            if write.source in self._local and write.source not in self._scratch:
                shape = write.shape_in({axis: tile[axis] for axis in walked})
                self._reserve(write.source, write.dtype, shape, _array_order(write, order))
            uses.append((Use(write.source, write.axes), bool(combine)))

        places, strides = [], []
        for use, is_fold in uses:
            home, offset, layout = self._locate(use.source)
            offset += first_offset(layout.strides, use.axes)
            own = list(loop_strides(layout.strides, use.axes, rank))
            steps = [0] * len(grid.shape)
            for axis, cut in walked.items() if home != SCRATCH else ():
                steps[cut] = own[axis] * (1 if is_fold and axis == loop.axis else tile[axis])
            if is_fold and loop.axis is not None:
                own[loop.axis] = 0
            places.append(Place(home, layout.dtype, offset, tuple(steps)))
            strides.append(own)
        axes = [
            Axis(
                1 if axis in walked else tile[axis],
                walked.get(axis),
                tuple(it[axis] for it in strides),
                axis == loop.axis,
            )
            for axis in order
            if loop.shape[axis] > 1
        ]
        return TiledLoop(loop.graph, loop.combines, loop.block, tuple(places), _merged(axes))

    def _reserve(self, number: int, dtype: DType, shape: Shape, order: Sequence[int]) -> None:
        short_first = sorted(order, key=lambda axis: shape[axis] >= _SHORT_AXIS)
        self._scratch[number] = self._scratch_bytes, dense_layout(dtype, shape, short_first)
        self._scratch_bytes += scratch_size(dtype, shape)

    def _locate(self, source: int | Iota) -> tuple[int, int, Layout]:
        if isinstance(source, Iota):
            return NOWHERE, source.first, Layout(INT64, source.shape, source.steps)
        if source in self._local:
            return SCRATCH, *self._scratch[source]
        layout = self._layouts[source]
        if source not in self._homes:
            if not self._free[layout]:
                self._free[layout].append(len(self.layouts))
                self.layouts.append(layout)
            self._homes[source] = self._free[layout].pop()
        return self._homes[source], 0, layout


def _is_across(shape: Shape, strides: Shape) -> bool:
    """Whether the last axis is not the innermost in memory."""
    steps = [abs(step) for size, step in zip(shape, strides, strict=True) if size > 1 and step]
    return bool(steps) and steps[-1] != min(steps)


def _crossed(layouts: Sequence[Layout]) -> list[int]:
    """Those that lie across the rows of another as large, and so are read an element at a time."""
    sizes = {math.prod(it.shape) for it in layouts if not _is_across(it.shape, it.strides)}
    return [
        place
        for place, (_, shape, strides) in enumerate(layouts)
        if _is_across(shape, strides) and math.prod(shape) in sizes
    ]


def _array_order(write: Write, order: Sequence[int]) -> Sequence[int]:
    """The loop's order if the array has the same axes, and else row-major."""
    is_alike = len(order) == len(write.shape) and all(
        indexing_axes((affine,)) in ([], [axis]) for axis, affine in enumerate(write.axes)
    )
    return order if is_alike else range(len(write.shape))


def _arrays_of(group: Group) -> list[int]:
    read = (use.source for member in group.members for use in member.loop.reads)
    return list(dict.fromkeys([*group.writers, *(it for it in read if isinstance(it, int))]))


def _local_arrays(groups: Sequence[Group], lasting: int) -> set[int]:
    """The temporary arrays that one nest alone writes and reads."""
    users = Counter(number for group in groups for number in _arrays_of(group))
    read = {use.source for group in groups for it in group.members for use in it.loop.reads}
    return {it for it, count in users.items() if count == 1 and it >= lasting and it in read}


def _merged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Neighbours that every operand steps through as one."""
    merged: list[Axis] = []
    for axis in axes:
        outer = merged[-1] if merged else None
        is_whole = axis.cut is None and not axis.is_folded
        strides = tuple(stride * axis.length for stride in axis.strides)
        if outer and is_whole and not outer.is_folded and outer.strides == strides:
            merged.pop()
            axis = Axis(outer.length * axis.length, outer.cut, axis.strides)
        merged.append(axis)
    return tuple(merged)
