"""Results that share memory with arguments: `out=`, and updates in place.

Addresses are symbols too, so how the arrays lie to each other is part of a schedule's class.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import positions
from tilewise.ir.index_map import broadcast, indexing_axes, whole
from tilewise.ir.layout import Layout, ghost
from tilewise.ir.loops import Access, Compute, Program, Space, moving
from tilewise.ir.node import INPUT, Node
from tilewise.ir.size_arithmetic import maximum
from tilewise.ir.symbols import hint
from tilewise.ops.numerics.rounding import narrow, widen
from tilewise.ops.numerics.value import Value

# Beyond this, testing each load against each store takes longer than copying an argument.
_MOST_PAIRS = 2048


class _Footprint(NamedTuple):
    """The bytes that a loop touches through one access."""

    address: int
    itemsize: int
    extents: Shape
    strides: Shape

    def span(self, period: int = 0) -> tuple[int, int]:
        """Its first byte and its width. With a period, steps by multiples of it don't count."""
        first, width = self.address, self.itemsize
        for extent, stride in zip(self.extents, self.strides, strict=True):
            if extent != 1 and (not period or stride % period):
                first += (extent - 1) * min(stride, 0)
                width += (extent - 1) * abs(stride)
        return first, width

    def may_meet(self, other: "_Footprint") -> bool:
        (first, width), (other_first, other_width) = self.span(), other.span()
        if maximum(other_first - first - width, first - other_first - other_width) >= 0:
            return False
        # Columns, channels and the colours of a checkerboard take turns within each period.
        strides = [*self.strides, *other.strides]
        for period in dict.fromkeys(abs(stride) for stride in strides if stride):
            (first, width), (other_first, other_width) = self.span(period), other.span(period)
            if width <= (other_first - first) % period <= period - other_width:
                return False
        return True

    def coincides_with(self, other: "_Footprint") -> bool:
        """Whether each element of a loop has the same bytes in both."""
        if (self.itemsize, self.extents) != (other.itemsize, other.extents):
            return False
        axes = zip(self.extents, self.strides, other.strides, strict=True)
        is_alike = all(extent == 1 or ours == theirs for extent, ours, theirs in axes)
        return is_alike and self.address == other.address


def _footprint(program: Program, extents: Shape, access: Access) -> _Footprint:
    itemsize = program.buffers[access.buffer].dtype.itemsize
    strides = program.strides_of(access, len(extents))
    return _Footprint(program.address_of(access), itemsize, extents, strides)


def _whole(program: Program, number: int) -> _Footprint:
    shape = program.buffers[number].shape
    return _footprint(program, shape, Access(number, whole(shape)))


class Sharing(NamedTuple):
    # For each result that meets arguments: those.
    meets: dict[int, list[int]]
    # For each argument that is the very array of a result: that.
    aliases: dict[int, int]


def find_sharing(program: Program, in_memory: Sequence[int]) -> Sharing:
    """`in_memory` are the buffers of `out`, and of those arguments that are not passed by value."""
    buffers, sharing = program.buffers, Sharing(defaultdict(list), {})
    footprints = {n: _whole(program, n) for n in in_memory if 0 not in buffers[n].shape}
    for source, target in itertools.combinations(footprints, 2):
        read, written = footprints[source], footprints[target]
        if buffers[source].space is Space.RESULT:
            if read.may_meet(written):
                _require_apart(read, written)
        elif buffers[target].space is Space.RESULT:
            is_alike = hint(read.address) == hint(written.address)
            if (
                is_alike
                and buffers[source].dtype == buffers[target].dtype
                and read.coincides_with(written)
            ):
                sharing.aliases[source] = target
                # With one address for both, it cancels out of every later question.
                buffers[source] = buffers[source]._replace(address=written.address)
            elif not read.may_meet(written):
                continue
            sharing.meets[target].append(source)
    return sharing


def _require_apart(first: _Footprint, second: _Footprint) -> None:
    """NumPy's exact test, which holds for these very sizes and this distance alone."""
    addresses = hint(first.address), hint(first.address) + int(second.address - first.address)
    layouts = (
        Layout(np.dtype(f"u{itemsize}"), tuple(map(int, extents)), tuple(map(int, strides)))
        for _, itemsize, extents, strides in (first, second)
    )
    one, other = map(ghost, layouts, addresses)
    if np.shares_memory(one, other):
        raise BadValueError("Two arrays of out= overlap. Give each result its own memory.")


def protect_arguments(program: Program, sharing: Sharing) -> Program:
    """Make sure that no store changes what is still to be loaded, with the least copying.

    An argument that is a result becomes that buffer, so that later passes see the dependence.
    """
    if not sharing.meets:
        return program
    for target, sources in sharing.meets.items():
        program.buffers[target] = program.buffers[target]._replace(overlaps=tuple(sources))
    return program._replace(body=_Protection(program, sharing).body())


class _Protection:
    def __init__(self, program: Program, sharing: Sharing) -> None:
        self._program, self._sharing = program, sharing
        loops = (self._changing(loop) for loop in program.body if isinstance(loop, Compute))
        self._loops = [loop for loop in loops if loop.sinks]
        self._before: list[Compute] = []
        self._after: list[Compute] = []
        # For each argument, where it is loaded: the loop's number, and the load's.
        self._loads: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, loop in enumerate(self._loops):
            for place, load in enumerate(loop.loads):
                self._loads[load.buffer].append((number, place))

    def _changing(self, loop: Compute) -> Compute:
        """Without the stores of what is there already: all but the region of an update."""
        graph = loop.graph
        unchanged = {
            same: load
            for node, load in zip(graph.inputs, loop.loads, strict=True)
            if load.buffer in self._sharing.aliases and not load.is_address
            for same in (node, _round_trip(node))
        }
        kept = [
            place
            for place, (node, sink) in enumerate(zip(graph.outputs, loop.sinks, strict=True))
            if node not in unchanged or self._aliased(unchanged[node]) != sink
        ]
        needed = positions(graph.needs(kept))
        return loop._replace(
            graph=graph.part(needed, kept),
            loads=tuple(loop.loads[place] for place in needed),
            sinks=tuple(loop.sinks[place] for place in kept),
        )

    def _aliased(self, load: Access) -> Access:
        return load._replace(buffer=self._sharing.aliases.get(load.buffer, load.buffer))

    def body(self) -> tuple[Compute, ...]:
        meets = self._sharing.meets
        stores = [
            (number, place, sink.buffer)
            for number, loop in enumerate(self._loops)
            for place, sink in enumerate(loop.sinks)
            if sink.buffer in meets
        ]
        pairs = sum(len(self._loads[source]) for *_, target in stores for source in meets[target])
        if pairs > _MOST_PAIRS:
            for source in sorted({source for sources in meets.values() for source in sources}):
                self._copy_argument(source)
        for number, place, _ in stores:
            self._protect(number, place)
        loops = [loop._replace(loads=tuple(map(self._aliased, loop.loads))) for loop in self._loops]
        before = [
            loop._replace(loads=tuple(map(self._aliased, loop.loads))) for loop in self._before
        ]
        return (*before, *loops, *self._after)

    def _protect(self, number: int, place: int) -> None:
        loop = self._loops[number]
        sink = loop.sinks[place]
        stored = _footprint(self._program, loop.extents, sink)
        endangered = [
            (reader, spot)
            for source in self._sharing.meets[sink.buffer]
            for reader, spot in self._loads[source]
            if self._loops[reader].loads[spot].buffer == source
            and self._endangers(stored, number, reader, spot)
        ]
        if not endangered:
            return
        regions = [
            _region(self._loops[n].extents, self._loops[n].loads[at]) for n, at in endangered
        ]
        is_fetched = any(self._loops[n].loads[at].is_address for n, at in endangered)
        if not is_fetched and sum(map(math.prod, regions)) < math.prod(loop.extents):
            for (reader, spot), region in zip(endangered, regions, strict=True):
                self._copy_load(reader, spot, region)
            return
        dtype = loop.graph.outputs[place].dtype
        waiting = self._program.add_dense(Space.HEAP, dtype, loop.extents)
        self._loops[number] = loop._replace(sinks=_with(loop.sinks, place, waiting))
        self._after.append(moving(loop.extents, [dtype], [waiting], [sink]))

    def _endangers(self, stored: _Footprint, writer: int, reader: int, spot: int) -> bool:
        loop = self._loops[reader]
        load = loop.loads[spot]
        if reader < writer and load.buffer in self._sharing.aliases:
            return False
        if load.is_address:
            return _whole(self._program, load.buffer).may_meet(stored)
        loaded = _footprint(self._program, loop.extents, load)
        if reader == writer and loaded.coincides_with(stored):
            return False
        return loaded.may_meet(stored)

    def _copy_load(self, reader: int, spot: int, region: Shape) -> None:
        loop = self._loops[reader]
        dtype = loop.graph.inputs[spot].dtype
        copy = self._program.add_dense(Space.HEAP, dtype, region)
        self._before.append(moving(region, [dtype], [loop.loads[spot]], [copy]))
        from_copy = Access(copy.buffer, broadcast(whole(loop.extents), region))
        self._loops[reader] = loop._replace(loads=_with(loop.loads, spot, from_copy))

    def _copy_argument(self, source: int) -> None:
        buffer = self._program.buffers[source]
        dtype = buffer.dtype.newbyteorder("=") if not buffer.dtype.isnative else buffer.dtype
        copy = self._program.add_dense(Space.HEAP, dtype, buffer.shape)
        self._before.append(moving(buffer.shape, [dtype], [Access(source, copy.index)], [copy]))
        for reader, spot in self._loads.pop(source, ()):
            loop = self._loops[reader]
            if loop.loads[spot].is_address:
                # Its fetches count on the argument's own strides.
                self._loads[source].append((reader, spot))
                continue
            from_copy = loop.loads[spot]._replace(buffer=copy.buffer)
            self._loops[reader] = loop._replace(loads=_with(loop.loads, spot, from_copy))


def _region(extents: Shape, load: Access) -> Shape:
    """The loop's shape, with size 1 wherever the load repeats."""
    axes = indexing_axes(load.index)
    return tuple(extent if axis in axes else 1 for axis, extent in enumerate(extents))


def _with(accesses: tuple[Access, ...], place: int, access: Access) -> tuple[Access, ...]:
    return (*accesses[:place], access, *accesses[place + 1 :])


def _round_trip(node: Node) -> Node:
    """A 16-bit float is widened even where it is only moved."""
    assert node.op == INPUT
    return narrow(widen(Value(node)), node.dtype).node
