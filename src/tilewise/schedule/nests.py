"""Loops that run together, tile by tile, so that what one leaves for the next stays in cache.

A nest is cut along the axes that all of its loops walk alike. An array that never leaves a nest
exists for one tile only, in scratch memory. A folded axis is cut too if the nest does not use the
result: each tile then leaves a partial result, and one more nest folds those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.ir.axes import Combine, Index
from tilewise.ir.dtypes import INT64, DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.passes.bind import node_shapes
from tilewise.passes.flatten import Placement
from tilewise.passes.split import cost
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.grouping import Group, Tiling, group_loops, scratch_size
from tilewise.schedule.layout import Layout, dense_layout, memory_order
from tilewise.schedule.loops import Cut, Loop, Use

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
        self._tiling = tiling
        shapes = node_shapes(graph, [layout.shape for layout in given])
        lasting = len(graph.inputs) + len(graph.outputs)
        never_stored: set[Node] = set()
        while True:
            cut = Cut(graph, shapes, result_shapes, never_stored)
            self._layouts = dict(enumerate(given))
            ordered = [(loop, self._lay_out(loop)) for loop in cut.loops]
            groups = group_loops([it for it in ordered if 0 not in it[0].shape], tiling)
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
        self.nests: list[Nest] = []
        for group in groups:
            self._add(group)
        # Of the arguments, the results, and the temporary arrays.
        self.layouts = [self._layouts[number] for number in self._homes]

    def _lay_out(self, loop: Loop) -> list[int]:
        """A loop's axes in memory order. What it writes lies as what it reads does."""
        rank = len(loop.shape)
        arrays = [it for it in loop.reads if not isinstance(it.source, Index)]
        known = [_spread(self._layouts[it.source].strides, it, rank) for it in arrays]  # type: ignore[index]
        order = memory_order(loop.shape, known)
        for number, node, combine in loop.outputs:
            shape = loop.written(loop.shape, combine)
            self._layouts.setdefault(number, dense_layout(node.dtype, shape, order))
        return order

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
        folds = [it for it in loop.outputs if it[2]]
        shape = loop.written(loop.shape, folds[0][2], count)
        parts = {}
        for number, node, _ in folds:
            parts[number] = max(self._layouts) + 1
            self._layouts[parts[number]] = dense_layout(node.dtype, shape, order)
        inputs = tuple(input_node(place, node.dtype) for place, (_, node, _) in enumerate(folds))
        reads = tuple(Use(part, _long_axes(shape)) for part in parts.values())
        combines = tuple(combine for _, _, combine in folds)
        ending = Loop(Graph(inputs, inputs), shape, reads, tuple(parts), combines, loop.axis, 1)
        return loop._replace(writes=tuple(parts.get(it, it) for it in loop.writes)), ending

    def _tiled(
        self, loop: Loop, order: Sequence[int], walked: dict[int, int], grid: TileGrid
    ) -> TiledLoop:
        """`walked` has the grid's axis for each of the loop's that is cut."""
        rank = len(loop.shape)
        tile = tuple(grid.tile[walked[n]] if n in walked else it for n, it in enumerate(loop.shape))
        uses = [(use, False) for use in loop.reads]
        for number, node, combine in loop.outputs:
            if number in self._local:
                self._reserve(number, node.dtype, loop.written(tile, combine), order)
            uses.append((Use(number, _long_axes(loop.shape)), bool(combine)))

        places, strides = [], []
        for use, is_fold in uses:
            home, offset, layout = self._locate(use.source)
            own = list(_spread(layout.strides, use, rank))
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

    def _locate(self, source: int | Index) -> tuple[int, int, Layout]:
        if isinstance(source, Index):
            return NOWHERE, source.first, Layout(INT64, source.shape, source.steps)
        if source in self._local:
            return SCRATCH, *self._scratch[source]
        return self._homes.setdefault(source, len(self._homes)), 0, self._layouts[source]


def _long_axes(shape: Shape) -> Placement:
    return tuple(axis if size > 1 else None for axis, size in enumerate(shape))


def _spread(strides: Shape, use: Use, rank: int) -> Shape:
    """An array's strides along a loop's axes."""
    by_axis = dict(zip(use.axes, strides, strict=True))
    return tuple(by_axis.get(axis, 0) for axis in range(rank))


def _local_arrays(groups: Sequence[Group], lasting: int) -> set[int]:
    """The temporary arrays that only the nest that writes them reads."""
    local = {number for group in groups for number in group.writers if number >= lasting}
    for group in groups:
        for member in group.members:
            local -= {use.source for use in member.loop.reads} - group.writers.keys()
    return local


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
