"""Passes over the axes of each loop: their order in memory, and merging them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine, indexing_axes
from tilewise.ir.layout import dense_layout, memory_order
from tilewise.ir.loops import (
    Access,
    Compute,
    Leaf,
    Program,
    accesses,
    leaves,
    reindexed,
    transposed,
    with_leaves,
)
from tilewise.ir.symbols import hint

_Leaf = TypeVar("_Leaf", bound=Leaf)


def assign_layouts(program: Program) -> Program:
    """Each loop's long axes go in memory order. A buffer lies as its largest part's loop runs."""
    buffers, body = program.buffers, []
    by_size = sorted(leaves(program.body), key=lambda loop: math.prod(map(hint, loop.extents)))
    largest = {sink.buffer: loop for loop in by_size for sink in loop.sinks}
    for loop in leaves(program.body):
        order = _order_of(program, loop)
        for sink in loop.sinks:
            if largest[sink.buffer] is loop:
                _lay_out(program, sink.buffer, _buffer_order(sink, order))
        body.append(transposed(loop, [axis for axis in order if loop.extents[axis] != 1]))
    for number in range(len(buffers)):
        _lay_out(program, number, None)
    return program._replace(body=tuple(body))


def _lay_out(program: Program, number: int, order: Sequence[int] | None) -> None:
    buffer = program.buffers[number]
    if buffer.strides is None:
        strides = dense_layout(buffer.dtype, buffer.shape, order).strides
        program.buffers[number] = buffer._replace(strides=strides)


def _order_of(program: Program, loop: Leaf) -> list[int]:
    """Stores come first, since loads can be transposed by shuffles."""
    shape = loop.extents
    if len(shape) < 2:
        return list(range(len(shape)))

    def known(some: Sequence[Access]) -> list[Shape]:
        buffers = (program.buffers[access.buffer] for access in some)
        strides = [
            program.strides_of(access, len(shape))
            for access, buffer in zip(some, buffers, strict=True)
            if buffer.strides is not None and not program.is_iota(access)
        ]
        # Where the operands disagree, row-major wins, as in NumPy.
        return sorted(strides, key=partial(is_across, shape))

    reduces = isinstance(loop, Compute) and loop.reduced_axis is not None
    return memory_order(shape, [*known(() if reduces else loop.sinks), *known(loop.loads)])


def is_across(shape: Shape, strides: Shape) -> bool:
    """Whether the last axis is not the innermost in memory."""
    steps = [abs(step) for size, step in zip(shape, strides, strict=True) if size > 1 and step]
    return any(step < steps[-1] for step in steps[:-1])


def _buffer_order(sink: Access, order: Sequence[int]) -> Sequence[int] | None:
    """The loop's order if the buffer has the same axes, and else row-major."""
    is_alike = len(order) == len(sink.index) and all(
        indexing_axes((index,)) in ([], [axis]) for axis, index in enumerate(sink.index)
    )
    return order if is_alike else None


def merge_axes(program: Program) -> Program:
    return program._replace(body=with_leaves(program.body, partial(merged, program)))


def merged(program: Program, loop: _Leaf) -> _Leaf:
    """Axes of size 1 go, and neighbours that every access steps through as one become one."""
    rank = len(loop.extents)
    reduced = loop.reduced_axis if isinstance(loop, Compute) else None
    strides = [program.strides_of(access, rank) for access in accesses(loop)] if rank > 1 else []
    # The innermost axis of each run, and the run's length.
    runs: list[tuple[int, int]] = []
    for axis, extent in enumerate(loop.extents):
        if extent == 1:
            continue
        may_merge = runs and reduced not in (axis, runs[-1][0])
        if may_merge and all(steps[runs[-1][0]] == steps[axis] * extent for steps in strides):
            extent *= runs.pop()[1]
        runs.append((axis, extent))
    if len(runs) == rank:
        return loop
    places = {axis: Affine(0, ((place, 1),)) for place, (axis, _) in enumerate(runs)}
    old_axes = [places.get(axis, Affine()) for axis in range(rank)]
    return reindexed(loop, tuple(extent for _, extent in runs), old_axes)
