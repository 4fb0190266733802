"""From a nest to a kernel variant, its grid and its parameter words."""

import math
import struct
from collections.abc import Sequence

from tilewise.codegen.cuda.exchange import WARP
from tilewise.codegen.cuda.nest_variant import (
    BlockLoop,
    NestVariant,
    Number,
    Operand,
    Sharing,
    Word,
)
from tilewise.codegen.cuda.simt import THREADS
from tilewise.ir.axes import BLOCK, LANES
from tilewise.runtime.cuda.grid import (
    GPU_BUDGET,
    MOST_BLOCKS,
    Grid,
    plan_grid,
    require_aligned,
    require_room,
)
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.nests import Axis, Nest, TiledLoop
from tilewise.schedule.stages import Schedule

# Shared memory is taken from the first-level cache, so a nest that needs little asks for this.
_SMALL_SCRATCH_BYTES = 2**12
# By the most work for an element. Each copy keeps a load in flight, and takes registers.
_COPIES = {40: 8, 150: 4, 400: 2}


def plan_grids(schedule: Schedule, misalignments: Sequence[int | None]) -> list[Grid]:
    """`misalignments` are those of the arrays that the caller gives. None: passed by value."""
    grids = [plan_grid(stage, misalignments) for stage in schedule.stages]
    return grids + [_Planner(nest, misalignments).finish() for nest in schedule.nests]


def _bits(count: int) -> int:
    """Of the first power of two that is at least `count`."""
    return (count - 1).bit_length()


class _Planner:
    def __init__(self, nest: Nest, misalignments: Sequence[int | None]) -> None:
        self._nest, self._given = nest, dict(enumerate(misalignments))
        homes = (place.home for loop in nest.loops for place in loop.places)
        self._arrays = tuple(dict.fromkeys(home for home in homes if home >= 0))
        self._words: list[int] = []

    def _word(self, number: int, *usual: int) -> Number:
        """The `usual` values become part of the code."""
        if number in usual:
            return number
        self._words.append(number % 2**64)
        return Word(len(self._arrays) + len(self._words) - 1)

    def finish(self) -> Grid:
        nest, word = self._nest, self._word
        axes = zip(nest.grid.counts, nest.grid.tile, nest.grid.shape, strict=True)
        grid = tuple((word(tiles), word(length), word(whole)) for tiles, length, whole in axes)
        tile_count, loops = word(nest.grid.tile_count), tuple(map(self._loop, nest.loops))
        count = len(self._arrays) + len(self._words)
        require_room(count, len(self._arrays))
        is_small = nest.scratch_bytes <= _SMALL_SCRATCH_BYTES
        scratch = _SMALL_SCRATCH_BYTES if is_small else GPU_BUDGET.tiling.most_scratch_bytes
        return Grid(
            NestVariant(tile_count, grid, loops, count, scratch),
            min(nest.grid.tile_count, MOST_BLOCKS),
            struct.pack(f"<{len(self._words)}Q", *self._words),
            self._arrays,
        )

    def _loop(self, loop: TiledLoop) -> BlockLoop:
        grid, word = self._nest.grid, self._word
        # Innermost first.
        axes = list(reversed(loop.axes)) or [Axis(1, None, (0,) * len(loop.places))]
        columns = max(axes, key=lambda it: (it.is_folded, min(it.longest(grid), LANES)))
        rows = [axis for axis in axes if axis is not columns and axis.longest(grid) > 1]
        across = bool(rows) and rows[0] is axes[0] and rows[0].longest(grid) >= LANES // 2

        operands = []
        for number, place in enumerate(loop.places):
            strides = [axis.strides[number] for axis in (columns, *rows)]
            misalignment = self._given.get(place.home, 0)
            if place.home >= 0 and misalignment is not None:
                require_aligned(place.dtype, misalignment + place.offset, [*strides, *place.steps])
            operands.append(
                Operand(
                    Word(self._arrays.index(place.home)) if place.home >= 0 else place.home,
                    misalignment is None,
                    word(place.offset, 0),
                    tuple(word(step, 0) for step in place.steps),
                    tuple(word(stride, 0, place.dtype.itemsize) for stride in strides),
                )
            )
        block, lane_bits, part_bits = map(word, _sharing(loop, grid, columns, rows, across))
        return BlockLoop(
            loop.graph,
            loop.combines,
            tuple(operands),
            tuple((word(axis.length), axis.cut) for axis in (columns, *rows)),
            Sharing(block, lane_bits, part_bits, across),
            next((copies for most, copies in _COPIES.items() if loop.cost <= most), 1),
        )


def _sharing(
    loop: TiledLoop, grid: TileGrid, columns: Axis, rows: Sequence[Axis], across: bool
) -> tuple[int, int, int]:
    length, row_count = columns.longest(grid), math.prod(axis.longest(grid) for axis in rows)
    block = loop.block
    if not columns.is_folded:
        # Shorter, where that gives every thread something to do.
        block = min(BLOCK, LANES << _bits(-(-length * row_count // THREADS)))
    lane_bits = _bits(min(length, block, LANES))
    spare = _bits(THREADS) - lane_bits
    if across:
        spare = max(0, spare - _bits(row_count))
    return block, lane_bits, min(_bits(-(-length // block)), spare, _bits(WARP))
