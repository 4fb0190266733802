"""One pass of a compiled loop over arrays of known layouts, cut into tiles and dealt to threads."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tilewise.codegen.cpu.block_copies import CACHE_LINE
from tilewise.codegen.cpu.loop import compiled_loop
from tilewise.codegen.cpu.staging import SLACK_BYTES, choose_copy, compiled_copy
from tilewise.codegen.cpu.walker import Header, Staging, compiled_walk
from tilewise.codegen.llvm.machine import host
from tilewise.codegen.llvm.modes import Mode
from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.layout import Layout, collapse, row_offsets
from tilewise.runtime.cpu.threads import LEAST_SHARED_WORK, run_tiles
from tilewise.schedule.grid import TileGrid, leading_tile
from tilewise.schedule.stages import Stage

# A shorter row costs more in tails and calls than staging several rows as one does.
_LONG_ROW = 1024
_DIRECT_TILE = 16384
_STAGED_TILE = 4096
_SCRATCH_BYTES = 2**17
# The scratch area is on the stack, so this is as much as a transposed operand may have.
_TRANSPOSING_BYTES = 2**18
_WHOLE_STEPS = 32
_NARROWEST_BLOCK = 16

# Of a load or a store, in primitives.
MEMORY_COST = 4


class Traversal:
    """Its operands are the arrays that the stage reads, then its tables, then those it writes."""

    def __init__(self, stage: Stage) -> None:
        self._graph = stage.graph
        tables = range(len(stage.graph.inputs) - len(stage.tables), len(stage.graph.inputs))
        self._dtypes = [layout.dtype for layout in stage.layouts]
        self._dtypes[tables.start : tables.start] = [self._graph.inputs[it].dtype for it in tables]
        strides = list(stage.strides)
        strides[tables.start : tables.start] = [(0,) * len(stage.extents)] * len(tables)
        extents, self._strides, elements = _block_transposes(stage.extents, strides, self._dtypes)
        self._grid = TileGrid(extents, self._choose_tile(extents, elements))
        modes = (self._input_mode(stage.layouts[place], place) for place in range(tables.start))
        self.modes = (*modes, *[Mode.TABLE] * len(tables))
        self.tile_count = self._grid.tile_count
        self.work = math.prod(stage.shape) * (stage.cost + MEMORY_COST * len(strides))

    def _choose_tile(self, extents: Shape, elements: int | None) -> Shape:
        pairs = zip(self._dtypes, self._strides, strict=True)
        direct = all(it.isnative and steps[-1] in (0, it.itemsize) for it, steps in pairs)
        room = max(_WHOLE_STEPS, _SCRATCH_BYTES // sum(dtype.itemsize for dtype in self._dtypes))
        if elements:
            most = elements
        elif extents[-1] < _LONG_ROW:
            most = min(room, _STAGED_TILE)
        else:
            most = min(extents[-1], _DIRECT_TILE if direct else min(room, _STAGED_TILE))
        tile = list(leading_tile(extents, most))
        # Where it can, make a tile a whole number of the loop's steps, so that it has no tail.
        axis = _cut_axis(extents, tuple(tile))
        multiple = _WHOLE_STEPS // math.gcd(_WHOLE_STEPS, math.prod(tile[axis + 1 :]))
        if multiple <= tile[axis] < extents[axis]:
            tile[axis] -= tile[axis] % multiple
        return tuple(tile)

    def _within_tile(self, place: int) -> tuple[Shape, Shape]:
        shape, [strides] = collapse(self._grid.tile, [self._strides[place]])
        return shape, strides

    def _input_mode(self, operand: Layout, place: int) -> Mode:
        if math.prod(self._grid.shape) == 1:
            # No new code for one element: read it as a longer array of its rank would be read.
            return Mode.STREAM if operand.shape else Mode.UNIFORM
        return Mode.STREAM if any(self._within_tile(place)[1]) else Mode.UNIFORM

    def compile(self) -> Self:
        grid = self._grid
        axis = _cut_axis(grid.shape, grid.tile)
        counts = grid.counts[axis::-1]
        tile_elements = math.prod(grid.tile)
        edge = grid.shape[axis] - (counts[0] - 1) * grid.tile[axis]
        loop = compiled_loop(self._graph, self.modes, host())
        self._walk = compiled_walk()
        # The table holds bare addresses, so what they point to is kept here.
        self._kept: list[object] = [loop]

        records: list[int] = []
        scratch = 0
        for place, (dtype, strides) in enumerate(zip(self._dtypes, self._strides, strict=True)):
            staging = self._staging(place, dtype, scratch)
            if staging.rows:
                size = tile_elements * dtype.itemsize + SLACK_BYTES
                scratch += size + -size % CACHE_LINE
            steps = [stride * length for stride, length in zip(strides, grid.tile, strict=True)]
            records += [*staging, *steps[axis::-1]]
        header = Header(
            loop=loop.address,
            operand_count=len(self._dtypes),
            rank=len(counts),
            scratch_bytes=scratch,
            tile_elements=tile_elements,
            edge_elements=tile_elements // grid.tile[axis] * edge,
        )
        self.table = self._keep([*header, *counts, *records])
        return self

    def _keep(self, numbers: Sequence[int] | Array) -> int:
        array = np.asarray(numbers, np.int64)
        self._kept.append(array)
        return int(array.ctypes.data)

    def _staging(self, place: int, dtype: DType, scratch_offset: int) -> Staging:
        shape, strides = self._within_tile(place)
        is_input = place < len(self.modes)
        is_stream = not is_input or self.modes[place] is Mode.STREAM
        in_one_run = strides == (dtype.itemsize,) or shape == (1,)
        if dtype.isnative and (in_one_run or not is_stream):
            return Staging()

        way, shape, strides = choose_copy(dtype, shape, strides, into_buffer=is_input)
        copy = compiled_copy(way)
        self._kept.append(copy)
        offsets = row_offsets(shape[:-1], strides[:-1])
        rows = self._keep(np.append([shape[-1], strides[-1]], offsets))
        if is_input:
            return Staging(copy_in=copy.address, scratch_offset=scratch_offset, rows=rows)
        return Staging(copy_out=copy.address, scratch_offset=scratch_offset, rows=rows)

    @property
    def is_for_one_thread(self) -> bool:
        return self.work < LEAST_SHARED_WORK

    def run(self, arrays: tuple[Array, ...]) -> None:
        run_tiles(self._walk, self.table, lambda: arrays, self.tile_count, self.work)


def _cut_axis(shape: Shape, tile: Shape) -> int:
    """The innermost axis that takes several tiles, else the first."""
    return max((axis for axis, size in enumerate(shape) if tile[axis] < size), default=0)


def _block_transposes(
    extents: Shape, strides: list[Shape], dtypes: Sequence[DType]
) -> tuple[Shape, list[Shape], int | None]:
    """Where an operand lies across the rows, walk so that a tile has whole cache lines of it.

    Its own innermost axis goes next to last. Rows stay whole if they can, since the other operands
    then need no staging, and are else cut into equal blocks. Also returns the elements of a tile.
    """
    *outer, last = range(len(extents))
    across = (
        (axis, CACHE_LINE // dtype.itemsize)
        for dtype, steps in zip(dtypes, strides, strict=True)
        for axis in outer
        if steps[axis] == dtype.itemsize and abs(steps[last]) >= CACHE_LINE
    )
    axis, rows = next(across, (None, 0))
    if axis is None:
        return extents, strides, None
    outer.remove(axis)
    rows, width = min(rows, extents[axis]), extents[last]
    staged = sum(
        dtype.itemsize
        for dtype, steps in zip(dtypes, strides, strict=True)
        if (steps[axis], steps[last]) != (width * dtype.itemsize, dtype.itemsize)
        or not dtype.isnative
    )
    elements: int | None = None
    if rows * width * staged > _TRANSPOSING_BYTES:
        widest = _TRANSPOSING_BYTES // (rows * sum(dtype.itemsize for dtype in dtypes))
        blocks = (it for it in range(widest, _NARROWEST_BLOCK - 1, -1) if width % it == 0)
        width = next(blocks, width)
        elements = rows * width if width <= widest else None
    elif rows * width > _STAGED_TILE:
        elements = rows * width

    def arranged(values: Shape, blocks: int, within_block: int) -> Shape:
        return (*(values[it] for it in outer), blocks, values[axis], within_block)

    shape, steps = collapse(
        arranged(extents, extents[last] // width, width),
        [arranged(steps, steps[last] * width, steps[last]) for steps in strides],
    )
    return shape, steps, elements
