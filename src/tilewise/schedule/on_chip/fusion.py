"""Fusion: the loops of a group become one graph over one index space, which a pass then tiles.

What one loop stores and a later one loads at the same index is handed over on the chip.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import REDUCE, Reduce
from tilewise.ir.dtypes import INT32, INT64, Shape
from tilewise.ir.index_map import Affine, first_offset, loop_strides
from tilewise.ir.loops import Access, Compute, Program, Space, accesses, reindexed
from tilewise.ir.node import INPUT, Node, constant, input_node
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.traced import Traced, promote
from tilewise.schedule.grouping import Member, Tiling, group_loops
from tilewise.schedule.on_chip.folding import folded
from tilewise.schedule.on_chip.program import COUNT
from tilewise.schedule.on_chip.windows import Tensor, Window, element_strides


class Total(NamedTuple):
    """A reduction that is copied out."""

    sink: Access
    axis: int


class Fused(NamedTuple):
    extents: Shape
    # As they were, in case they must be grouped again.
    loops: Sequence[Compute]
    # The attribute of a tensor's input node, and of a count, is its window.
    stores: Mapping[Window, Node]
    totals: Mapping[Window, Total]
    reduced_axes: frozenset[int]
    # Those along which the pass itself uses a reduction's result, so that a tile must span them.
    whole_axes: frozenset[int]


def window_of(program: Program, access: Access, rank: int) -> Window:
    buffer = program.buffers[access.buffer]
    is_iota = buffer.space is Space.IOTA
    strides = buffer.layout.strides if is_iota else element_strides(buffer.shape)
    offset = buffer.address + first_offset(strides, access.index)
    return Window(access.buffer, offset, loop_strides(strides, access.index, rank))


def fuse(
    program: Program, loops: Sequence[Compute], inputs: Sequence[Tensor], largest_tile: int
) -> list[Fused]:
    """Some of a program's loops, in an order in which they may run.

    Loops that would need a tile of more than `largest_tile` elements together stay apart.
    """
    tiling = Tiling(largest_tile, largest_tile, largest_tile, 1, 2**62, cuts_plain_loops=True)
    groups = [group.members for group in group_loops(program._replace(body=tuple(loops)), tiling)]
    alone = [members[0].loop for members in groups if _stands_alone(program, members)]
    others = [members for members in groups if not _stands_alone(program, members)]
    readers = Counter(
        load.buffer for loop in program.body if isinstance(loop, Compute) for load in loop.loads
    )
    return [
        _fused(program, [member.loop for member in run], aligned, inputs, readers)
        for members in (*_by_broadcasting(alone), *others)
        for run, aligned in _aligned_runs(members)
    ]


def _stands_alone(program: Program, members: Sequence[Member]) -> bool:
    spaces = {program.buffers[access.buffer].space for access in accesses(members[0].loop)}
    return len(members) == 1 and Space.HEAP not in spaces


def _by_broadcasting(loops: Sequence[Compute]) -> list[list[Member]]:
    """Each loop joins the first larger one that it broadcasts to, and they share their loads."""
    groups: dict[Shape, list[Member]] = {}
    for loop in sorted(loops, key=_size, reverse=True):
        shape, rank = loop.extents, len(loop.extents)
        host = next((host for host in groups if broadcasts_to(shape, host)), shape)
        groups.setdefault(host, []).append(Member(loop, {n - rank: n for n in range(rank)}))
    return list(groups.values())


def _size(loop: Compute) -> tuple[int, int]:
    return math.prod(loop.extents), len(loop.extents)


def _aligned_runs(members: Sequence[Member]) -> Iterator[tuple[Sequence[Member], list[Compute]]]:
    """The longest runs of loops that can share an index space, and the loops in that space."""
    while members:
        for end in range(len(members), 0, -1):
            run = members[:end]
            if loops := _aligned(run) or _aligned(folded(run) or run):
                yield run, loops
                break
        members = members[end:]


def _aligned(members: Sequence[Member]) -> list[Compute] | None:
    """The loops over the axes of the largest. None: one has others, or needs other tiles."""
    host = max(members, key=lambda member: _size(member.loop))
    extents = host.loop.extents or (1,)
    loops: list[Compute] = []
    stored: dict[int, list[Access]] = {}
    for member in members:
        if (axes := _axes_within(member, host)) is None:
            return None
        loop = reindexed(member.loop, extents, axes)
        for load in loop.loads:
            if all(load.index != sink.index for sink in stored.get(load.buffer, [load])):
                return None
        for sink in loop.sinks:
            stored.setdefault(sink.buffer, []).append(sink)
        loops.append(loop)
    return loops


def _axes_within(member: Member, host: Member) -> list[Affine] | None:
    """The axes that the group does not pair are paired by their lengths, from the right."""
    own, extents = member.loop.extents, host.loop.extents
    pairs = (
        (axis, host.axes[shared]) for shared, axis in member.axes.items() if shared in host.axes
    )
    found = {axis: other for axis, other in pairs if own[axis] == extents[other]}
    for axis in reversed(range(len(own))):
        if own[axis] != 1 and axis not in found:
            free = {n for n, size in enumerate(extents) if size == own[axis]} - {*found.values()}
            if not free:
                return None
            found[axis] = max(free)
    return [Affine(0, ((found[n], 1),) if size != 1 else ()) for n, size in enumerate(own)]


def _fused(
    program: Program,
    originals: Sequence[Compute],
    loops: Sequence[Compute],
    inputs: Sequence[Tensor],
    readers: Counter[int],
) -> Fused:
    extents = loops[0].extents
    outside = readers - Counter(load.buffer for loop in originals for load in loop.loads)
    at_hand: dict[Window, Node] = {}
    totals: dict[Window, Total] = {}
    whole_axes = set()
    for loop in loops:
        operands = []
        for load, node in zip(loop.loads, loop.graph.inputs, strict=True):
            window = window_of(program, load, len(extents))
            value = at_hand.get(window) or _loaded(program, window, extents, inputs)
            operands.append(promote(Traced(value), node.dtype))
            if window in totals:
                whole_axes.add(totals[window].axis)
        for sink, value in zip(loop.sinks, loop.graph.applied_to(operands), strict=True):
            window = window_of(program, sink, len(extents))
            at_hand[window] = value
            if sink.combine and (axis := loop.reduced_axis) is not None:
                at_hand[window] = Node(
                    REDUCE, value.dtype, (value,), Reduce(sink.combine, (), axis)
                )
                totals[window] = Total(sink, axis)

    stores = {}
    for window in sorted(at_hand):
        buffer = program.buffers[window.tensor]
        if buffer.space is Space.RESULT or outside[window.tensor]:
            stores[window] = promote(Traced(at_hand[window]), buffer.dtype)
    return Fused(
        extents,
        originals,
        stores,
        {window: total for window, total in totals.items() if window in stores},
        frozenset(total.axis for total in totals.values()),
        frozenset(whole_axes),
    )


def _loaded(program: Program, window: Window, extents: Shape, inputs: Sequence[Tensor]) -> Node:
    buffer = program.buffers[window.tensor]
    if buffer.space is Space.IOTA:
        if not any(window.strides):
            return constant(window.offset, INT64)
        dtype = INT32 if window.reach(extents) < 2**31 else INT64
        return Node(COUNT, dtype, attribute=window)
    if buffer.space is Space.ARGUMENT and inputs[window.tensor].is_scalar:
        return input_node(window.tensor, buffer.dtype)
    return Node(INPUT, buffer.dtype, attribute=window)
