"""For each loop of a program: the code that suits its operands, and that code's arguments."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.codegen.cpu.loop import LoopCode
from tilewise.codegen.operands import Operand, Pattern
from tilewise.ir.axes import BLOCK, LANES
from tilewise.ir.loops import Access, Compute, For, Program, Space, accesses
from tilewise.ir.primitives import Primitive
from tilewise.ir.size_arithmetic import are_same, substituted
from tilewise.ir.symbols import GIVEN, hint, level_of
from tilewise.passes.split import graph_cost

# What the memory delivers while a line and its page's address are on their way. A pipeline's rows
# leave less of the first-level cache.
_PREFETCH_BYTES, _PIPELINED_PREFETCH_BYTES = 8192, 2048
# Each takes a register, of which a loop with more arrays has none to spare.
_MOST_PREFETCHES = 4
# A lighter loop that stores is bound by memory already, and fetching only slows it.
_LEAST_COST_TO_HIDE = 16
_LONG_ROW = 1024


class Stream(NamedTuple):
    """An operand as the code takes it."""

    address: int
    column_stride: int
    row_stride: int


class Prefetch(NamedTuple):
    stream: Stream
    itemsize: int


def _stream(program: Program, loop: Compute, access: Access) -> Stream:
    rows, columns = (0, 0, *program.strides_of(access, len(loop.extents)))[-2:]
    return Stream(program.address_of(access), columns, rows)


def choose_loop(
    program: Program, loop: Compute, work: int, prefetches: Sequence[Prefetch] = ()
) -> tuple[LoopCode, list[int]]:
    """The code, and its arguments. `work` is the address of memory that it may use."""
    rank, graph = len(loop.extents), loop.graph
    tables = {node.args[0].attribute for node in graph.nodes if node.op == Primitive.LOOKUP}
    streams = [_stream(program, loop, access) for access in accesses(loop)]
    operands = []
    for place, (access, stream) in enumerate(zip(accesses(loop), streams, strict=True)):
        buffer, is_load = program.buffers[access.buffer], place < len(loop.loads)
        is_iota = program.is_iota(access)
        if place in tables:
            pattern = Pattern.TABLE
        elif is_iota and not rank:
            pattern = Pattern.UNIFORM
        elif not rank and (not is_load or (buffer.shape and buffer.space is Space.ARGUMENT)):
            # No new code for one element: it is read as a longer array of its rank would be.
            pattern = Pattern.DENSE_ROWS
        elif (is_load or loop.is_pipelined) and not stream.column_stride:
            pattern = Pattern.PER_ROW if stream.row_stride else Pattern.UNIFORM
        elif not is_iota and stream.column_stride == buffer.dtype.itemsize:
            pattern = Pattern.DENSE_ROWS
        else:
            pattern = Pattern.STRIDED
        operands.append(Operand(pattern, program.dtype_of(access), is_iota))
    reduces = loop.reduced_axis is not None
    # The loops of a norm keep one code for rows of any length.
    follows = any(program.buffers[load.buffer].space is Space.TILE for load in loop.loads)
    code = LoopCode(
        graph,
        tuple(operands),
        tuple(sink.combine for sink in loop.sinks),
        has_rows=rank > 1 or reduces,
        has_short_rows=reduces or (rank > 1 and (follows or hint(loop.extents[-1]) < _LONG_ROW)),
        reduces_rows=loop.reduced_axis == rank - 2,
        prefetches=tuple(prefetch.itemsize for prefetch in prefetches),
        scans=loop.scans,
        has_tiny_rows=rank > 1 and _has_tiny_rows(loop),
        stride_owners=_stride_owners(program, loop, streams) if rank > 1 else (),
    )
    rows, columns = (1, 1, *loop.extents)[-2:]
    streams += [prefetch.stream for prefetch in prefetches]
    numbers = (number for stream in streams for number in stream)
    return code, [columns, rows, loop.block, work if code.reduces_rows else 0, *numbers]


def _stride_owners(program: Program, loop: Compute, streams: Sequence[Stream]) -> tuple[int, ...]:
    """Only among views of one array, and among tiles' buffers, so other layouts keep this code."""
    owners: list[int] = []
    first: dict[int | None, int] = {}
    for place, access in enumerate(accesses(loop)):
        is_tile = program.buffers[access.buffer].space is Space.TILE
        other = first.setdefault(None if is_tile else access.buffer, place)
        is_shared = are_same(streams[other].row_stride, streams[place].row_stride)
        owners.append(other if is_shared else place)
    return tuple(owners)


def _has_tiny_rows(loop: Compute) -> bool:
    columns = loop.extents[-1]
    is_plain = loop.reduced_axis == len(loop.extents) - 1 and loop.block == BLOCK and not loop.scans
    return is_plain and level_of(columns) == GIVEN and columns <= LANES


def plan_prefetches(program: Program, tiles: For) -> dict[int, list[Prefetch]]:
    """By the loop's place in the tile. Only some loops meet memory that is not in cache.

    So the busiest one fetches what later ones will write, and the next tile of what it and earlier
    ones read.
    """
    loops = {n: loop for n, loop in enumerate(tiles.body) if isinstance(loop, Compute)}
    if all(loop.reduced_axis is None for loop in loops.values()):
        return {}
    largest = max((loop.extents for loop in loops.values()), key=lambda e: math.prod(map(hint, e)))
    alike = {number: loop for number, loop in loops.items() if loop.extents == largest}
    busiest = max(alike, key=lambda number: graph_cost(alike[number].graph))
    if len(alike) == 1:
        return {busiest: fetches_ahead(program, alike[busiest])}
    if busiest == max(alike) and graph_cost(alike[busiest].graph) < _LEAST_COST_TO_HIDE:
        return {}
    wanted: dict[int, Prefetch] = {}
    for number, loop in alike.items():
        for buffer, (stream, itemsize) in _whole_streams(program, loop):
            address = stream.address
            if number <= busiest:
                address = substituted(address, tiles.variable, tiles.variable + 1)
            wanted.setdefault(buffer, Prefetch(stream._replace(address=address), itemsize))
    return {busiest: list(wanted.values())} if len(wanted) <= _MOST_PREFETCHES else {}


def fetches_ahead(program: Program, loop: Compute) -> list[Prefetch]:
    """A loop that is alone with its arrays fetches a little ahead of itself.

    Down the columns, the lanes take turns, so the next row is a whole lane's work ahead.
    """
    reduces_rows = loop.reduced_axis == len(loop.extents) - 2
    ahead = _PIPELINED_PREFETCH_BYTES if loop.is_pipelined else _PREFETCH_BYTES
    wanted: dict[int, Prefetch] = {}
    for buffer, (stream, itemsize) in _whole_streams(program, loop):
        distance = stream.row_stride if reduces_rows else ahead
        wanted.setdefault(
            buffer, Prefetch(stream._replace(address=stream.address + distance), itemsize)
        )
    return list(wanted.values()) if len(wanted) <= _MOST_PREFETCHES else []


def _whole_streams(program: Program, loop: Compute) -> Iterator[tuple[int, Prefetch]]:
    """The arrays that it runs through from end to end."""
    for access in accesses(loop):
        buffer, stream = program.buffers[access.buffer], _stream(program, loop, access)
        is_whole = stream.column_stride == buffer.dtype.itemsize and (
            len(loop.extents) < 2 or stream.row_stride
        )
        if is_whole and buffer.space is not Space.TILE and not program.is_iota(access):
            yield access.buffer, Prefetch(stream, buffer.dtype.itemsize)
