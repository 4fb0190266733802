"""From a loop over tiles to a kernel's variant and its parameter words."""

import math
from collections.abc import Container, Sequence

from tilewise.codegen.cuda.exchange import WARP
from tilewise.codegen.cuda.simt import THREADS
from tilewise.codegen.cuda.tile_variant import (
    Base,
    BlockLoop,
    Number,
    Sharing,
    TileOperand,
    TileVariant,
    Variable,
    Word,
)
from tilewise.ir.axes import BLOCK, LANES
from tilewise.ir.loops import Access, Compute, For, Program, Space, accesses, leaves
from tilewise.ir.size_arithmetic import ceiling, maximum, minimum, substituted
from tilewise.ir.size_operators import Operation
from tilewise.ir.symbols import TILE, Size, level_of
from tilewise.passes.split import graph_cost
from tilewise.schedule.pipeline import GPU

# Shared memory is taken from the first-level cache, so a kernel that needs little asks for this.
_SMALL_SCRATCH_BYTES = 2**12
# By the most work for an element. Unrolling keeps more loads in flight, and takes registers.
_UNROLL = {40: 8, 150: 4, 400: 2}


def plan_tiles(
    program: Program, tiles: For, by_value: Container[int]
) -> tuple[TileVariant, list[int]]:
    planner = _Planner(program, tiles, by_value)
    loops = tuple(planner.loop(loop) for loop in tiles.body if isinstance(loop, Compute))
    tile_count = planner.number(tiles.extent)
    assert GPU.tiling
    sizes = (_SMALL_SCRATCH_BYTES, GPU.tiling.most_scratch_bytes)
    scratch = next(size for size in sizes if all(end <= size for end in planner.scratch_ends()))
    return TileVariant(tile_count, loops, len(planner.words), scratch), planner.words


def _bits(count: int) -> int:
    """Of the first power of two that is at least `count`."""
    return (count - 1).bit_length()


class _Planner:
    def __init__(self, program: Program, tiles: For, by_value: Container[int]) -> None:
        assert program.scratch
        self._program, self._tiles, self._by_value = program, tiles, by_value
        self._scratch = program.scratch.address
        self.words: list[int] = []
        self._known: dict[int, Word] = {}

    def scratch_ends(self) -> list[int]:
        numbers = {sink.buffer for leaf in leaves([self._tiles]) for sink in leaf.sinks}
        buffers = [self._program.buffers[number] for number in sorted(numbers)]
        return [
            buffer.address - self._scratch + buffer.byte_count
            for buffer in buffers
            if buffer.space is Space.TILE
        ]

    def _word(self, number: int) -> Word:
        if isinstance(number, Size) and id(number) in self._known:
            return self._known[id(number)]
        word = self._known[id(number)] = Word(len(self.words))
        self.words.append(number)
        return word

    def number(self, number: int, *usual: int) -> Number:
        """The `usual` values become part of the code."""
        if level_of(number) < TILE:
            return usual[usual.index(number)] if number in usual else self._word(number)
        assert isinstance(number, Size)
        if (operation := number.operation()) is None:
            return Variable.TILE
        return Operation(operation.operator, *map(self.number, operation[1:]))

    def _operand(self, access: Access, strides: Sequence[int]) -> TileOperand:
        buffer, address = self._program.buffers[access.buffer], self._program.address_of(access)
        steps = tuple(self.number(stride, 0, buffer.dtype.itemsize) for stride in strides)
        if buffer.space is Space.TILE:
            return TileOperand(Base.SHARED, None, self.number(address - self._scratch, 0), steps)
        if self._program.is_iota(access):
            return TileOperand(Base.IOTA, None, self.number(address), steps)
        first = substituted(address, self._tiles.variable, 0)
        base = Base.VALUE if access.buffer in self._by_value else Base.GLOBAL
        return TileOperand(base, self._word(first), self.number(address - first, 0), steps)

    def loop(self, loop: Compute) -> BlockLoop:
        extents = loop.extents or (1,)
        longest = self._tiles.at_first(extents)
        # Innermost first.
        axes = list(reversed(range(len(extents))))
        columns = loop.reduced_axis
        if columns is None:
            columns = max(axes, key=lambda axis: min(longest[axis], LANES)) if len(axes) > 1 else 0
        rows = [axis for axis in axes if axis != columns]
        across = bool(rows) and rows[0] == axes[0] and longest[rows[0]] >= LANES // 2
        operands = []
        for access in accesses(loop):
            strides = self._program.strides_of(access, len(extents))
            operands.append(self._operand(access, [strides[axis] for axis in (columns, *rows)]))
        row_count = math.prod(longest[axis] for axis in rows)
        block, lane_bits, part_bits = map(
            self.number, _sharing(loop, longest[columns], row_count, across)
        )
        cost = graph_cost(loop.graph)
        return BlockLoop(
            loop.graph,
            tuple(sink.combine for sink in loop.sinks),
            tuple(operands),
            tuple(self.number(extents[axis]) for axis in (columns, *rows)),
            Sharing(block, lane_bits, part_bits, across),
            next((unroll for most, unroll in _UNROLL.items() if cost <= most), 1),
        )


def _sharing(loop: Compute, length: int, row_count: int, across: bool) -> tuple[int, int, int]:
    block = loop.block
    if loop.reduced_axis is None:
        # Shorter, where that gives every thread something to do.
        block = minimum(BLOCK, LANES << _bits(ceiling(length * row_count, THREADS)))
    lane_bits = _bits(minimum(minimum(length, block), LANES))
    spare = _bits(THREADS) - lane_bits
    if across:
        spare = maximum(0, spare - _bits(row_count))
    return block, lane_bits, minimum(minimum(_bits(ceiling(length, block)), spare), _bits(WARP))
