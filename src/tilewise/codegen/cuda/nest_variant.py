"""A nest as a GPU's code sees it. Sizes and strides are words of the parameter block."""

from typing import NamedTuple, TypeAlias

from tilewise.ir.axes import Combine
from tilewise.ir.graph import Graph


class Word(NamedTuple):
    place: int


# An integer is part of the code.
Number: TypeAlias = int | Word


class Operand(NamedTuple):
    # The word with its address, or SCRATCH, or NOWHERE.
    home: Number
    # Whether that word holds its value instead.
    by_value: bool
    offset: Number
    # Along each axis of the grid, and each of the loop.
    steps: tuple[Number, ...]
    strides: tuple[Number, ...]


class Sharing(NamedTuple):
    """How a block's threads share a loop. A round takes some rows, and some parts of each.

    A part is `block` columns. Its 2**lane_bits threads take every 16th of them, as the lanes of a
    fold do. A row has 2**part_bits parts at a time, and the threads that are left take more rows.
    """

    block: Number
    lane_bits: Number
    part_bits: Number
    # Whether neighbouring threads take neighbouring rows, since those are neighbours in memory.
    across: bool


class BlockLoop(NamedTuple):
    graph: Graph
    combines: tuple[Combine | None, ...]
    operands: tuple[Operand, ...]
    # The columns, which are the axis that is folded, then the rows' axes, innermost first. Each is
    # a length, and the grid's axis that multiplies it.
    axes: tuple[tuple[Number, int | None], ...]
    sharing: Sharing
    # The elements that a thread loads before it needs the first.
    copies: int


class NestVariant(NamedTuple):
    """All that a nest's code depends on."""

    tile_count: Number
    # For each axis: the number of tiles, a tile's length, and the whole length.
    grid: tuple[tuple[Number, Number, Number], ...]
    loops: tuple[BlockLoop, ...]
    word_count: int
    scratch_bytes: int
