"""Running a nest: which way its loops' vectors lie, the walker's tables, and the threads."""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.backends.cpu.folding import RowLoop, compiled_row_loop
from tilewise.backends.cpu.nest_walker import (
    SCRATCH_ALIGNMENT,
    GridAxis,
    LoopHeader,
    NestHeader,
    compiled_nest_walk,
)
from tilewise.backends.cpu.ports import Port, Step
from tilewise.backends.llvm.machine import host
from tilewise.ir.dtypes import UINT8, Array
from tilewise.runtime.cpu.threads import run_tiles
from tilewise.runtime.cpu.traversal import MEMORY_COST
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.nests import NOWHERE, Axis, Nest, TiledLoop

# In primitives on one vector, of which some three run in a cycle.
_STRIDED_COST = 24
_ROW_COST = 40
_USUAL_LANES = 8


def arrange(loop: TiledLoop, grid: TileGrid) -> tuple[RowLoop, list[Axis]]:
    """A loop's code, and its axes: the columns, the rows, then the others, innermost first."""
    single = Axis(1, None, (0,) * len(loop.places))
    axes = list(reversed(loop.axes))
    columns = min(axes, key=lambda axis: _cost(loop, axis, axis.longest(grid)), default=single)
    others = [axis for axis in axes if axis is not columns]
    rows = max(others, key=lambda axis: (axis.is_folded, axis.longest(grid)), default=single)

    ports = []
    for number, place in enumerate(loop.places):
        step = Step.DENSE if columns.strides[number] == place.dtype.itemsize else Step.STRIDED
        if number < len(loop.graph.inputs) and not columns.strides[number]:
            step = Step.PER_ROW if rows.strides[number] else Step.FIXED
        ports.append(Port(step, place.dtype, place.home == NOWHERE))
    code = RowLoop(loop.graph, tuple(ports), loop.combines, rows.is_folded)
    others = [axis for axis in others if axis is not rows and axis.longest(grid) > 1]
    return code, [columns, rows, *others]


def _cost(loop: TiledLoop, axis: Axis, length: int) -> float:
    """For each element, with vectors along this axis."""
    moving = [(it, step) for it, step in zip(loop.places, axis.strides, strict=True) if step]
    strided = sum(it.home != NOWHERE and step != it.dtype.itemsize for it, step in moving)
    whole, rest = divmod(length, _USUAL_LANES)
    vector = loop.cost + MEMORY_COST * len(moving)
    tail = vector + _STRIDED_COST * len(moving) if rest else 0
    return (whole * (vector + _STRIDED_COST * strided) + tail + _ROW_COST) / length


class NestLaunch:
    """Runs one nest on a call's arrays."""

    def __init__(self, nest: Nest, array_count: int) -> None:
        grid = nest.grid
        self._walk = compiled_nest_walk()
        # The tables hold bare addresses, so what they point to is kept here.
        self._kept: list[object] = []
        self._tile_count = grid.tile_count
        self._work = work_bytes = 0
        tables = []
        for loop in nest.loops:
            code, axes = arrange(loop, grid)
            columns, rows, *others = (axis.longest(grid) for axis in axes)
            work_bytes = max(work_bytes, code.work_bytes(columns, rows))
            each = loop.cost + MEMORY_COST * len(loop.places)
            self._work += each * math.prod((grid.tile_count, columns, rows, *others))
            tables.append(self._loop_table(loop, code, axes, len(grid.shape)))

        most_operands = max(len(loop.places) for loop in nest.loops)
        table = [
            *NestHeader(
                array_count, len(grid.shape), len(tables), most_operands, nest.scratch_bytes
            )
        ]
        for whole, length, count in reversed(
            [*zip(grid.shape, grid.tile, grid.counts, strict=True)]
        ):
            table += GridAxis(count, length, whole - (count - 1) * length)
        self._table = self._keep([*table, *tables])
        self._scratch_bytes = nest.scratch_bytes + work_bytes + SCRATCH_ALIGNMENT

    def _loop_table(self, loop: TiledLoop, code: RowLoop, axes: Sequence[Axis], rank: int) -> int:
        compiled = compiled_row_loop(code, host())
        self._kept.append(compiled)
        table = [*LoopHeader(compiled.address, len(loop.places), len(axes), loop.block)]
        for axis in axes:
            table += [axis.length, rank if axis.cut is None else rank - 1 - axis.cut]
        for axis in axes:
            table += axis.strides
        for place in loop.places:
            table += [place.home, place.offset, *reversed(place.steps)]
        return self._keep(table)

    def _keep(self, numbers: Sequence[int]) -> int:
        array = np.array(numbers, np.int64)
        self._kept.append(array)
        return int(array.ctypes.data)

    def __call__(self, arrays: Sequence[Array]) -> None:
        def run(tiles: range) -> None:
            operands = (*arrays, np.empty(self._scratch_bytes, UINT8))
            self._walk.run(self._table, id(operands), tiles.start, tiles.stop)

        run_tiles(run, self._tile_count, self._work)
