"""Running a nest: which way its loops' vectors lie, the walker's tables, and the threads."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.codegen.cpu.folding import RowLoop, compiled_row_loop
from tilewise.codegen.cpu.nest_walker import (
    SCRATCH_ALIGNMENT,
    GridAxis,
    LoopHeader,
    NestHeader,
    compiled_nest_walk,
)
from tilewise.codegen.cpu.ports import Port, Step
from tilewise.codegen.llvm.machine import host
from tilewise.ir.axes import LANES
from tilewise.ir.dtypes import UINT8, Array
from tilewise.runtime.cpu.threads import run_tiles
from tilewise.runtime.cpu.traversal import MEMORY_COST
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.nests import NOWHERE, Axis, Nest, Place, TiledLoop

# In primitives on one vector, of which some three run in a cycle.
_STRIDED_COST = 24
_ROW_COST = 40
_USUAL_LANES = 8
# What the memory delivers while one line is on its way.
_PREFETCH_BYTES = 2048
# Each takes a register, of which a loop with more arrays has none to spare.
_MOST_PREFETCHES = 4

# An array's place, and its strides along a loop's axes.
_Stream: TypeAlias = tuple[Place, list[int]]


class Arranged(NamedTuple):
    """A loop, its code, and its axes: the columns, the rows, then the others, innermost first."""

    loop: TiledLoop
    code: RowLoop
    axes: list[Axis]

    def lengths(self, grid: TileGrid) -> list[int]:
        return [axis.longest(grid) for axis in self.axes]

    def streams(self) -> Iterator[_Stream]:
        """The arrays that it runs through from end to end."""
        for number, (place, port) in enumerate(zip(self.loop.places, self.code.ports, strict=True)):
            strides = [axis.strides[number] for axis in self.axes]
            is_whole = all(
                strides[n] for n, it in enumerate(self.axes) if it.length > 1 or it.cut is not None
            )
            if place.home >= 0 and port.step is Step.DENSE and is_whole:
                yield place, strides

    def prefetching(self, streams: Sequence[_Stream]) -> "Arranged":
        places = tuple(place for place, _ in streams)
        return Arranged(
            self.loop._replace(places=self.loop.places + places),
            self.code._replace(prefetches=tuple(place.dtype.itemsize for place in places)),
            [
                axis._replace(strides=(*axis.strides, *(strides[n] for _, strides in streams)))
                for n, axis in enumerate(self.axes)
            ],
        )


def arrange(nest: Nest) -> list[Arranged]:
    """Only some loops meet memory that is not in cache, and would wait for it.

    So the busiest one fetches what later ones will write, and the next tile of what it and earlier
    ones read. A loop that is alone with its arrays fetches a little ahead of itself.
    """
    loops = [_arrange(loop, nest.grid) for loop in nest.loops]
    largest = max((it.lengths(nest.grid) for it in loops), key=math.prod)
    alike = [number for number, it in enumerate(loops) if it.lengths(nest.grid) == largest]
    busiest = max(alike, key=lambda it: loops[it].loop.cost)
    wanted: dict[int, _Stream] = {}
    for number in alike:
        for place, strides in loops[number].streams():
            if len(alike) > 1:
                ahead = place.steps[-1] if place.steps and number <= busiest else 0
            else:
                ahead = LANES * strides[1] if loops[number].code.folds_rows else _PREFETCH_BYTES
            wanted.setdefault(place.home, (place._replace(offset=place.offset + ahead), strides))
    if len(wanted) <= _MOST_PREFETCHES and any(any(it.loop.combines) for it in loops):
        loops[busiest] = loops[busiest].prefetching(list(wanted.values()))
    return loops


def _arrange(loop: TiledLoop, grid: TileGrid) -> Arranged:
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
    return Arranged(loop, code, [columns, rows, *others])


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
        tables, most_operands = [], 0
        for loop, code, axes in arrange(nest):
            columns, rows, *others = (axis.longest(grid) for axis in axes)
            work_bytes = max(work_bytes, code.work_bytes(columns, rows))
            each = loop.cost + MEMORY_COST * len(loop.places)
            self._work += each * math.prod((grid.tile_count, columns, rows, *others))
            tables.append(self._loop_table(loop, code, axes, len(grid.shape)))
            most_operands = max(most_operands, len(loop.places))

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
        def operands() -> tuple[Array, ...]:
            return (*arrays, np.empty(self._scratch_bytes, UINT8))

        run_tiles(self._walk, self._table, operands, self._tile_count, self._work)
