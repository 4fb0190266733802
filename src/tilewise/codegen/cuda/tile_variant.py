"""A loop over tiles as a GPU's code sees it. Sizes and strides are words of the parameter block."""

from enum import Enum
from typing import NamedTuple, TypeAlias

from tilewise.ir.axes import Combine
from tilewise.ir.graph import Graph
from tilewise.ir.size_operators import Operation


class Word(NamedTuple):
    place: int


class Variable(Enum):
    TILE = "the tile's number"


# An integer is part of the code, and an operation's operands are numbers too.
Number: TypeAlias = int | Word | Variable | Operation


class Base(Enum):
    """What an operand's offset counts from."""

    GLOBAL = "the address in its word"
    VALUE = "its word itself"
    SHARED = "the block's shared memory"
    IOTA = "nothing: the offset is the value"


class TileOperand(NamedTuple):
    base: Base
    word: Word | None
    offset: Number
    # Along each axis of the loop.
    strides: tuple[Number, ...]


class Sharing(NamedTuple):
    """How a block's threads share a loop. A round takes some rows, and some parts of each.

    A part is `block` columns. Its 2**lane_bits threads take every 16th of them, as the lanes of a
    reduction do. A row has 2**part_bits parts at a time, and the other threads take more rows.
    """

    block: Number
    lane_bits: Number
    part_bits: Number
    # Whether neighbouring threads take neighbouring rows, since those are neighbours in memory.
    across: bool


class BlockLoop(NamedTuple):
    graph: Graph
    combines: tuple[Combine | None, ...]
    operands: tuple[TileOperand, ...]
    # Of the columns, which are the axis that is reduced, then of the rows' axes, innermost first.
    extents: tuple[Number, ...]
    sharing: Sharing
    # The elements that a thread loads before it needs the first.
    unroll: int


class TileVariant(NamedTuple):
    """All that the code depends on."""

    tile_count: Number
    loops: tuple[BlockLoop, ...]
    word_count: int
    scratch_bytes: int
