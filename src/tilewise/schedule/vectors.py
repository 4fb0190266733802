"""Passes for a CPU, whose code for a loop takes rows of columns, with vectors along the columns."""

from tilewise.ir.axes import LANES
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import (
    Compute,
    Copy,
    For,
    Leaf,
    Program,
    Statement,
    accesses,
    reindexed,
    transposed,
    with_leaves,
)
from tilewise.ir.symbols import TILE, hint
from tilewise.passes.split import graph_cost
from tilewise.schedule.packing import runs_as_one_row

# In primitives on one vector, of which some three run in a cycle.
MEMORY_COST = 4
_STRIDED_COST = 24
_ROW_COST, _TINY_ROW_COST = 40, 24
_USUAL_LANES = 8
# Lengths count as one of these, so that few guards come of them.
_TYPICAL_LENGTHS = {8: 4, 16: 10, 48: 32}
_LONG = 256
# A copy's code takes planes of rows.
COPY_RANK, COMPUTE_RANK = 3, 2


def choose_vector_axes(program: Program) -> Program:
    """Each loop's last axis becomes the cheapest for vectors, and a reduced one is last or next."""

    def arranged(loop: Leaf, tiles: For | None) -> Leaf:
        if not isinstance(loop, Compute) or len(loop.extents) < 2:
            return loop
        extents = tiles.at_first(loop.extents) if tiles else loop.extents
        if tiles and runs_as_one_row(program, loop, extents):
            return loop
        axes = range(len(extents))[::-1]
        columns = axes[0]
        if not tiles or extents[-1] < max(_TYPICAL_LENGTHS):
            columns = min(axes, key=lambda axis: _cost(program, loop, extents, axis))
        others = [axis for axis in axes if axis != columns]
        rows = max(
            others, key=lambda n: (n == loop.reduced_axis, min(hint(extents[n]), _USUAL_LANES))
        )
        return transposed(loop, [*(n for n in others[::-1] if n != rows), rows, columns])

    def rewritten(statement: Statement) -> Statement:
        tiles = statement if isinstance(statement, For) else None
        return with_leaves([statement], lambda loop: arranged(loop, tiles))[0]

    return program._replace(body=tuple(map(rewritten, program.body)))


def _cost(program: Program, loop: Compute, extents: Shape, axis: int) -> float:
    """For each element, with vectors along this axis."""
    moving = strided = 0
    for access in accesses(loop):
        buffer = program.buffers[access.buffer]
        if stride := program.strides_of(access, len(extents))[axis]:
            moving += 1
            strided += not program.is_iota(access) and stride != buffer.dtype.itemsize
    length = extents[axis]
    if not isinstance(length, int):
        length = next((usual for end, usual in _TYPICAL_LENGTHS.items() if length < end), _LONG)
    whole, rest = divmod(length, _USUAL_LANES)
    vector = graph_cost(loop.graph) + MEMORY_COST * moving
    if axis == loop.reduced_axis and length < LANES and not strided:
        return ((whole + bool(rest)) * vector + _TINY_ROW_COST) / length
    tail = vector + _STRIDED_COST * moving if rest else 0
    return (whole * (vector + _STRIDED_COST * strided) + tail + _ROW_COST) / length


def peel_outer_axes(program: Program) -> Program:
    """The axes that a loop's code does not take become serial loops around it."""

    def peeled(loop: Leaf) -> Statement:
        count = len(loop.extents) - (COPY_RANK if isinstance(loop, Copy) else COMPUTE_RANK)
        if count <= 0:
            return loop
        variables = [program.symbols.symbol(f"i{n}", level=TILE + 1 + n) for n in range(count)]
        inner = (Affine(0, ((axis, 1),)) for axis in range(len(loop.extents) - count))
        statement: Statement = reindexed(
            loop, loop.extents[count:], [*map(Affine, variables), *inner]
        )
        for variable, extent in reversed([*zip(variables, loop.extents, strict=False)]):
            statement = For(variable, extent, False, (statement,))
        return statement

    return program._replace(body=with_leaves(program.body, peeled))
