"""Passes that turn chains on one 8-bit value into tables, and that fill those."""

import math

from tilewise.ir.dtypes import INT64
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import Affine, indexing_axes, whole
from tilewise.ir.loops import (
    Access,
    Buffer,
    Compute,
    For,
    Leaf,
    Program,
    Space,
    Statement,
    with_leaves,
)
from tilewise.ir.node import input_node
from tilewise.ir.primitives import TABLE_LENGTH, Table
from tilewise.ir.symbols import GIVEN, level_of
from tilewise.ops.numerics.rounding import convert
from tilewise.ops.numerics.value import Value
from tilewise.passes.tabulate import tabulate


def make_tables(program: Program, most_bytes: int | None, in_tiles: bool) -> Program:
    """`most_bytes` is for each loop. Unless `in_tiles`, only loops that stand alone get tables."""

    def with_tables(loop: Leaf, tiles: For | None) -> Leaf:
        if not isinstance(loop, Compute) or loop.reduced_axis is not None:
            return loop
        scalars = sum(_is_scalar(program, load) << place for place, load in enumerate(loop.loads))
        graph, tables = tabulate(loop.graph, scalars)
        if not tables or (most_bytes is not None and sum(one.size for one in tables) > most_bytes):
            return loop
        # A table is filled at each call, which a shorter loop would not win back.
        is_whole = tiles is None or tiles.extent == 1
        if is_whole and math.prod(loop.extents) < TABLE_LENGTH:
            return loop
        return loop._replace(graph=graph, tables=tables)

    def rewritten(statement: Statement) -> Statement:
        if not isinstance(statement, For):
            return with_tables(statement, None)
        if not in_tiles:
            return statement
        return with_leaves([statement], lambda loop: with_tables(loop, statement))[0]

    return program._replace(body=tuple(map(rewritten, program.body)))


def _is_scalar(program: Program, load: Access) -> bool:
    """Whether it is one value, which is there before any loop has run."""
    is_given = program.buffers[load.buffer].space in (Space.ARGUMENT, Space.IOTA)
    is_fixed = not indexing_axes(load.index) and level_of(program.offset_of(load)) == GIVEN
    return is_given and is_fixed and not load.is_address


def fill_tables(program: Program) -> Program:
    """Each table becomes a buffer, a loop that fills it, and a load of its first entry."""
    body: list[Statement] = []

    def filled(loop: Leaf) -> Leaf:
        if not (isinstance(loop, Compute) and loop.tables):
            return loop
        fills = [_filling(program, loop, table) for table in loop.tables]
        body.extend(fills)
        entries = (Access(fill.sinks[0].buffer, (Affine(),)) for fill in fills)
        return loop._replace(loads=(*loop.loads, *entries), tables=())

    for statement in program.body:
        body += with_leaves([statement], filled)
    return program._replace(body=tuple(body))


def _filling(program: Program, loop: Compute, table: Table) -> Compute:
    shape, (code, *scalars) = (TABLE_LENGTH,), table.function.inputs
    position = input_node(0, INT64)
    outputs = table.function.applied_to(
        [convert(Value(position), code.dtype, "rint").node, *scalars]
    )
    counting = Access(program.add(Buffer(Space.IOTA, INT64, shape, (1,), 0)), whole(shape))
    loads = (counting, *(loop.loads[place] for place in table.scalar_inputs))
    entries = program.add_dense(Space.HEAP, outputs[0].dtype, shape)
    return Compute(shape, Graph((position, *scalars), outputs), loads, (entries,))
