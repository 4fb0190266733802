"""A reduction over several axes is a loop for each. Where its order is free, one loop can do.

That matters most for a short last axis, as in the maximum of an image.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from tilewise.ir.index_map import Affine, composed, whole
from tilewise.ir.loops import Access, Compute, Program, Space, leaves, reindexed
from tilewise.ir.node import INPUT
from tilewise.ir.size_arithmetic import are_same


def merge_reductions(program: Program) -> Program:
    loops = [loop for loop in leaves(program.body) if isinstance(loop, Compute)]
    counts = Counter(load.buffer for loop in loops for load in loop.loads)
    only_readers = {
        load.buffer: loop
        for loop in loops
        for load in loop.loads
        if counts[load.buffer] == 1 and program.buffers[load.buffer].space is Space.HEAP
    }
    body, absorbed = [], set[int]()
    for loop in loops:
        if id(loop) in absorbed:
            continue
        body.append(loop)
        chain = []
        for reader, axes, sinks in _chain(loop, only_readers):
            chain.append(id(reader))
            is_safe = not any(program.buffers[sink.buffer].overlaps for sink in sinks)
            if is_safe and _lie_as_one(program, loop, axes):
                body[-1] = _along_one_axis(loop._replace(sinks=sinks), axes)
                absorbed.update(chain)
    return program._replace(body=tuple(body))


def _chain(
    loop: Compute, only_readers: Mapping[int, Compute]
) -> Iterator[tuple[Compute, list[int], tuple[Access, ...]]]:
    """Each loop that only goes on with its reductions.

    With each come the axes that are reduced by then, and its sinks, in terms of the first loop.
    """
    if loop.reduced_axis is None or loop.scans or loop.is_ordered:
        return
    axes, sinks = [loop.reduced_axis], loop.sinks
    while reader := only_readers.get(sinks[0].buffer):
        ours = [steps[0][0] for _, steps in sinks[0].index if steps]
        theirs = [steps[0][0] for _, steps in reader.loads[0].index if steps]
        if reader.reduced_axis is None or not _goes_on(reader, sinks, only_readers):
            return
        places = dict(zip(theirs, ours, strict=False))
        if sorted(places) != list(range(len(reader.extents))):
            return
        spanned = whole(loop.extents)
        outer = tuple(spanned[places[axis]] for axis in sorted(places))
        is_whole = all(
            are_same(loop.extents[places[n]], size) for n, size in enumerate(reader.extents)
        )
        loaded = {load.buffer: composed(load.index, outer) for load in reader.loads}
        if not is_whole or any(loaded[sink.buffer] != sink.index for sink in sinks):
            return
        following = {
            reader.loads[node.attribute].buffer: sink._replace(index=composed(sink.index, outer))
            for node, sink in zip(reader.graph.outputs, reader.sinks, strict=True)
        }
        axes = sorted([*axes, places[reader.reduced_axis]])
        sinks = tuple(following[sink.buffer] for sink in sinks)
        yield reader, axes, sinks


def _goes_on(reader: Compute, sinks: Sequence[Access], only_readers: Mapping[int, Compute]) -> bool:
    """Whether it combines each of these in the same way, and does nothing else."""
    if reader.scans or any(node.op != INPUT for node in reader.graph.outputs):
        return False
    pairs = zip(reader.graph.outputs, reader.sinks, strict=True)
    taken = Counter((reader.loads[node.attribute].buffer, sink.combine) for node, sink in pairs)
    return (
        taken == Counter((sink.buffer, sink.combine) for sink in sinks)
        and len(reader.loads) == len(sinks)
        and all(sink.combine and only_readers.get(sink.buffer) is reader for sink in sinks)
    )


def _lie_as_one(program: Program, loop: Compute, axes: Sequence[int]) -> bool:
    if axes[-1] - axes[0] >= len(axes):
        return False
    for load in loop.loads:
        strides = program.strides_of(load, len(loop.extents))
        # A temporary buffer may yet get other strides, in a tile.
        is_given = program.buffers[load.buffer].space in (Space.ARGUMENT, Space.IOTA)
        if not (is_given or all(are_same(strides[axis], 0) for axis in axes)):
            return False
        if any(strides[a] != strides[b] * loop.extents[b] for a, b in pairwise(axes)):
            return False
    return True


def _along_one_axis(loop: Compute, axes: Sequence[int]) -> Compute:
    """The innermost of them is walked past its end, on into the others."""
    first, last, extents = axes[0], axes[-1], loop.extents
    merged = (*extents[:first], math.prod(extents[first : last + 1]), *extents[last + 1 :])
    kept = [Affine(0, ((axis, 1),)) for axis in range(len(merged))]
    old_axes = [*kept[:first], *[Affine()] * (last - first), *kept[first:]]
    return reindexed(loop._replace(reduced_axis=last), merged, old_axes)
