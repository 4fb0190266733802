"""The loop IR: a program of loops over buffers, whose sizes are symbols.

The passes in `schedule/` rewrite it, and each back end renders it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeAlias, TypeVar

from tilewise.ir.axes import BLOCK, Combine
from tilewise.ir.dtypes import INT64, DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import Affine, IndexMap, composed, first_offset, loop_strides, whole
from tilewise.ir.layout import Layout, dense_layout
from tilewise.ir.node import input_node
from tilewise.ir.primitives import Table
from tilewise.ir.size_arithmetic import substituted
from tilewise.ir.symbols import Symbols


class Space(StrEnum):
    ARGUMENT = "argument"
    RESULT = "result"
    # In the call's arena.
    HEAP = "heap"
    # One for each tile that is being worked on: a thread's scratch, or a GPU's shared memory.
    TILE = "tile"
    # In no memory: an element's address is its value.
    IOTA = "iota"


class Buffer(NamedTuple):
    space: Space
    # In the array's own byte order.
    dtype: DType
    shape: Shape
    # In bytes, once a pass has chosen them.
    strides: Shape | None = None
    # Of a temporary buffer, once memory is planned.
    address: int = 0
    # The other buffers that share memory with this result.
    overlaps: tuple[int, ...] = ()

    @property
    def layout(self) -> Layout:
        assert self.strides is not None
        return Layout(self.dtype, self.shape, self.strides)

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Access(NamedTuple):
    """Once axes are merged, an index may run past its axis, on into the next rows."""

    buffer: int
    index: IndexMap  # type: ignore[assignment]
    # For a sink that reduces. None: it stores.
    combine: Combine | None = None
    # For a load that gives the element's address. From there the loop may fetch any of the buffer.
    is_address: bool = False


class Compute(NamedTuple):
    """For each element of `extents`, a graph from the loads to the sinks.

    An element's loads come before its stores. The elements have no order but a reduction's.
    """

    extents: Shape
    # Of primitives. Its inputs are the loads, and then the tables.
    graph: Graph
    loads: tuple[Access, ...]
    sinks: tuple[Access, ...]
    reduced_axis: int | None = None
    # As in `ir/axes.py`. It is 1 where each element is the result of a run of blocks.
    block: int = BLOCK
    tables: tuple[Table, ...] = ()
    # Whether its sinks that combine keep each result on the way along the reduced axis.
    scans: bool = False
    # Whether its rows run in order, so that one may load what an earlier one has stored. A sink
    # that neither combines nor moves along the columns is then stored once in each row.
    is_pipelined: bool = False

    @property
    def is_ordered(self) -> bool:
        """Whether a result depends on the order in which a sink combines."""
        pairs = zip(self.sinks, self.graph.outputs, strict=True)
        return any(sink.combine and sink.combine.rounds(node.dtype) for sink, node in pairs)


class Copy(NamedTuple):
    """Between an array and a dense buffer, which has the machine's byte order."""

    extents: Shape
    loads: tuple[Access]
    sinks: tuple[Access]
    # Whether the sink is the dense buffer.
    packs: bool


class For(NamedTuple):
    """A parallel loop is one over tiles, which may run in any order. It is never inside another."""

    variable: int
    extent: int
    is_parallel: bool
    body: tuple["Statement", ...]

    def at_first(self, shape: Shape) -> Shape:
        """In the first tile, which is a whole one."""
        return tuple(substituted(size, self.variable, 0) for size in shape)


Leaf: TypeAlias = Compute | Copy
Statement: TypeAlias = Compute | Copy | For
_Leaf = TypeVar("_Leaf", bound=Leaf)


class Memory(NamedTuple):
    """The address of a space, and how much of it a program needs."""

    address: int
    byte_count: int


class Program(NamedTuple):
    symbols: Symbols
    # Of the arguments and of `out`, if that is given: each one's address, shape and strides.
    parameters: tuple[tuple[int, ...], ...]
    # The arguments, the results, and then all others. Passes add to this list and update it.
    buffers: list[Buffer]
    body: tuple[Statement, ...] = ()
    heap: Memory | None = None
    scratch: Memory | None = None

    def buffers_in(self, space: Space) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.space is space]

    def add(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def add_dense(self, space: Space, dtype: DType, shape: Shape) -> Access:
        """A new buffer, and the access of a loop that has its shape."""
        return Access(self.add(Buffer(space, *dense_layout(dtype, shape))), whole(shape))

    def is_iota(self, access: Access) -> bool:
        """Whether the value is the address itself, so that no memory is read."""
        return access.is_address or self.buffers[access.buffer].space is Space.IOTA

    def dtype_of(self, access: Access) -> DType:
        return INT64 if access.is_address else self.buffers[access.buffer].dtype

    def strides_of(self, access: Access, rank: int) -> Shape:
        """In bytes, along each axis of a loop."""
        return loop_strides(self.buffers[access.buffer].layout.strides, access.index, rank)

    def offset_of(self, access: Access) -> int:
        return first_offset(self.buffers[access.buffer].layout.strides, access.index)

    def address_of(self, access: Access) -> int:
        return self.buffers[access.buffer].address + self.offset_of(access)


def accesses(leaf: Leaf) -> tuple[Access, ...]:
    return (*leaf.loads, *leaf.sinks)


def leaves(statements: Iterable[Statement]) -> Iterator[Leaf]:
    for statement in statements:
        yield from leaves(statement.body) if isinstance(statement, For) else (statement,)


def with_leaves(
    statements: Iterable[Statement], rewrite: Callable[[Leaf], Statement]
) -> tuple[Statement, ...]:
    return tuple(
        statement._replace(body=with_leaves(statement.body, rewrite))
        if isinstance(statement, For)
        else rewrite(statement)
        for statement in statements
    )


def with_accesses(leaf: _Leaf, rewrite: Callable[[Access], Access]) -> _Leaf:
    loads, sinks = tuple(map(rewrite, leaf.loads)), tuple(map(rewrite, leaf.sinks))
    return leaf._replace(loads=loads, sinks=sinks)  # type: ignore[return-value, arg-type]


def reindexed(leaf: _Leaf, extents: Shape, old_axes: Sequence[Affine]) -> _Leaf:
    """The same work as a loop over other axes, in terms of which the old ones are given."""
    outer = tuple(old_axes)
    moved = with_accesses(leaf, lambda old: old._replace(index=composed(old.index, outer)))
    if isinstance(moved, Compute) and moved.reduced_axis is not None:
        steps = outer[moved.reduced_axis].steps
        moved = moved._replace(reduced_axis=steps[0][0])
    return moved._replace(extents=extents)  # type: ignore[return-value]


def transposed(leaf: _Leaf, order: Sequence[int]) -> _Leaf:
    """With these of its axes, in this order. Those left out are at their first index."""
    if list(order) == list(range(len(leaf.extents))):
        return leaf
    places = {axis: Affine(0, ((place, 1),)) for place, axis in enumerate(order)}
    old_axes = [places.get(axis, Affine()) for axis in range(len(leaf.extents))]
    return reindexed(leaf, tuple(leaf.extents[axis] for axis in order), old_axes)


def moving(
    extents: Shape, dtypes: Sequence[DType], loads: Sequence[Access], sinks: Sequence[Access]
) -> Compute:
    """A loop that hands each load to its sink as it is."""
    inputs = tuple(input_node(place, dtype) for place, dtype in enumerate(dtypes))
    return Compute(extents, Graph(inputs, inputs), tuple(loads), tuple(sinks))
