"""Tiling: each group of loops becomes one parallel loop over tiles.

A group is cut along the axes that all of its loops step through alike. A buffer that never leaves
it exists for one tile only. A reduced axis is cut too if the group does not use the result: each
tile then leaves a partial result, and one more loop reduces those.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tilewise.ir.index_map import Affine, composed, whole
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import (
    Access,
    Buffer,
    Compute,
    For,
    Program,
    Space,
    Statement,
    moving,
    transposed,
    with_accesses,
)
from tilewise.ir.size_arithmetic import ceiling, maximum, minimum
from tilewise.ir.symbols import TILE, hint
from tilewise.schedule.axes import merged
from tilewise.schedule.grouping import Group, Tiling, buffer_shape_in, group_loops, size_in
from tilewise.schedule.packing import crossing, plain_tile, shareable_tile
from tilewise.schedule.pipelining import may_pipeline

# Shorter than this, an axis is not worth running vectors along.
_SHORT_AXIS = 16
# A pipeline gains from many rows in a tile. But threads need tiles, and scratch must stay in cache.
_LEAST_PIPELINED_TILES, _MOST_PIPELINED_SCRATCH = 16, 2**18 + 2**14


def tile(program: Program, tiling: Tiling) -> Program:
    groups = group_loops(program, tiling)
    users = Counter(buffer for group in groups for buffer in {*group.loads, *group.stores})
    body: list[Statement] = []
    for group in groups:
        local = {
            number
            for number in group.stores.keys() & group.loads.keys()
            if users[number] == 1
            and program.buffers[number].space is Space.HEAP
            and not any(load.is_address for _, load in group.loads[number])
        }
        body += _tiled(program, group, local, tiling)
    return program._replace(body=tuple(body))


def _tiled(program: Program, group: Group, local: set[int], tiling: Tiling) -> Iterator[Statement]:
    aim = tiling.lone_tile if len(group.members) == 1 else tiling.shared_tile
    if tiling.is_for_threads:
        aim = min(aim, shareable_tile(member.loop for member in group.members))
    least, limits = {}, tiling
    if len(group.members) == 1:
        loop = merged(program, group.members[0].loop)
        if loop.reduced_axis is None:
            if not tiling.cuts_plain_loops:
                yield loop
                return
            aim = plain_tile(program, loop)
        if tiling.cuts_plain_loops and (across := crossing(program, loop)):
            # A tile gets whole cache lines of an operand that lies across the rows.
            axis, length = across
            *outer, last = range(len(loop.extents))
            loop = transposed(loop, [*(other for other in outer if other != axis), axis, last])
            least = {last - 1: length}
        group = Group(program, loop, tiling)
    elif tiling.pipelined_rows and (rows := _pipelined_rows(group, tiling)):
        aim = maximum(aim, rows * group.extents[-1])
        limits = tiling._replace(most_scratch_bytes=_MOST_PIPELINED_SCRATCH)
    lengths = _choose_tile(group, limits, aim, least)
    counts = {axis: ceiling(group.extents[axis], length) for axis, length in lengths.items()}
    variable = program.symbols.symbol("tile", level=TILE)
    positions, rest = {}, variable
    for axis in sorted(counts, reverse=True):
        positions[axis] = rest if axis == min(counts) else rest % counts[axis]
        rest //= counts[axis]

    loops, endings = [], []
    for member in group.members:
        loop, own = member.loop, member.lengths_in(lengths)
        for sink in loop.sinks:
            if sink.buffer in local and program.buffers[sink.buffer].space is Space.HEAP:
                _keep_in_tile(program, sink, own)
        loop = _within_tile(program, loop, own, member.lengths_in(positions))
        if loop.reduced_axis in own:
            axis = loop.reduced_axis or 0
            count, position = member.lengths_in(counts)[axis], member.lengths_in(positions)[axis]
            starts = {n: place * own[n] for n, place in member.lengths_in(positions).items()}
            loop, ending = _in_parts(program, member.loop, loop, count, starts | {axis: position})
            endings.append(ending)
        loops.append(loop)
    yield For(variable, math.prod(counts.values()), True, tuple(loops))
    for ending in endings:
        yield from _tiled(program, Group(program, ending, tiling), set(), tiling)


def _pipelined_rows(group: Group, tiling: Tiling) -> int | None:
    loops = [member.loop for member in group.members]
    rows = minimum(math.prod(group.extents[:-1]) // _LEAST_PIPELINED_TILES, tiling.pipelined_rows)
    return rows if may_pipeline(loops, rows) else None


def _choose_tile(group: Group, tiling: Tiling, aim: int, least: dict[int, int]) -> dict[int, int]:
    """For the axes that are cut. Lengths are powers of two, so reductions are cut between runs."""
    members, extents = group.members, group.extents
    if (
        size_in(members, {}) <= aim
        and group.scratch_bytes(members, {}) <= tiling.most_scratch_bytes
    ):
        return {}
    lengths = group.least_tile(members, group.cuts)
    for axis, length in least.items():
        lengths[axis] = min(max(lengths[axis], length), extents[axis])
    is_whole = True
    for axis in reversed(group.cuts):
        length = lengths[axis]
        if length is not extents[axis] and is_whole:
            growth = aim // size_in(members, lengths)
            if scratch := group.scratch_bytes(members, lengths):
                growth = minimum(growth, tiling.most_scratch_bytes // scratch)
            length *= maximum(growth, 1)
        if length >= extents[axis]:
            del lengths[axis]
        else:
            lengths[axis], is_whole = 1 << length.bit_length() - 1, False
    return lengths


def _keep_in_tile(program: Program, sink: Access, lengths: dict[int, int]) -> None:
    _, dtype, whole_shape, strides, *_ = program.buffers[sink.buffer]
    shape = buffer_shape_in(whole_shape, sink, lengths)
    steps = [hint(step) for step in strides or ()]
    order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
    if any(whole_shape[axis] != 1 and shape[axis] < _SHORT_AXIS for axis in order[-1:]):
        order.sort(key=lambda axis: shape[axis] >= _SHORT_AXIS)
    program.buffers[sink.buffer] = Buffer(Space.TILE, *dense_layout(dtype, shape, order))


def _within_tile(
    program: Program, loop: Compute, lengths: dict[int, int], positions: dict[int, int]
) -> Compute:
    extents, shifted = list(loop.extents), list(whole(loop.extents))
    for axis, length in lengths.items():
        start = positions[axis] * length
        is_single = isinstance(length, int) and length == 1
        extents[axis] = 1 if is_single else minimum(length, extents[axis] - start)
        shifted[axis] = shifted[axis]._replace(start=start)

    def moved(access: Access) -> Access:
        if program.buffers[access.buffer].space is Space.TILE:
            return access
        return access._replace(index=composed(access.index, tuple(shifted)))

    return with_accesses(loop, moved)._replace(extents=tuple(extents)) if lengths else loop


def _in_parts(
    program: Program, loop: Compute, tiled: Compute, count: int, starts: dict[int, int]
) -> tuple[Compute, Compute]:
    """The loop within a tile, which leaves partial results, and the loop that reduces those."""
    axis = loop.reduced_axis
    shape = tuple(count if n == axis else extent for n, extent in enumerate(loop.extents))
    index = tuple(
        Affine(starts.get(n, 0), () if n == axis else ((n, 1),)) for n in range(len(shape))
    )
    outputs = zip(loop.graph.outputs, loop.sinks, strict=True)
    dtypes = {place: node.dtype for place, (node, sink) in enumerate(outputs) if sink.combine}
    parts = {place: program.add_dense(Space.HEAP, dtype, shape) for place, dtype in dtypes.items()}
    sinks: Sequence[Access] = [
        Access(parts[place].buffer, index, sink.combine) if place in parts else sink
        for place, sink in enumerate(tiled.sinks)
    ]
    totals = [loop.sinks[place] for place in parts]
    ending = moving(shape, list(dtypes.values()), list(parts.values()), totals)
    return tiled._replace(sinks=tuple(sinks)), ending._replace(reduced_axis=axis, block=1)
