"""Packing, for a CPU: an operand that vectors can't read in place goes through a dense buffer.

That serves strided, transposed and byte-swapped operands. It also lets rows that are too short for
vectors run as one.
"""

from collections.abc import Iterable, Iterator, Sequence

from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine, indexing_axes, whole
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import (
    Access,
    Compute,
    Copy,
    For,
    Program,
    Space,
    Statement,
    accesses,
    transposed,
)
from tilewise.ir.size_arithmetic import are_same
from tilewise.ir.symbols import GIVEN, hint, level_of
from tilewise.passes.split import cost, graph_cost
from tilewise.schedule.memory import CACHE_LINE

# In elements. A shorter row costs more in its tail than packing does. A dear body has dear tails.
_SHORT_ROW, _SHORT_DEAR_ROW, _DEAR = 24, 192, 30
# Packing this many bytes for each element, as a stencil would, pays only for still shorter rows.
_MUCH_TO_PACK, _SHORT_PACKED_ROW = 8, 16
# A row that every tile repeats is packed only once, so that pays up to this length.
_SHORT_REPEATED_ROW = 512
_DIRECT_TILE, _PACKED_TILE, _LEAST_TILE = 2**14, 2**12, 2**10
# In primitives times elements: small enough that two threads end together.
_WORK_IN_A_TILE = 2**20
_PACKED_BYTES = 2**17
_CHEAP = 4
# Up to this many elements apart, a load is shuffled out of whole vectors.
LONGEST_CLOSE_STEP = 4


def _strides(program: Program, loop: Compute) -> Iterator[tuple[Access, int, Shape]]:
    """Each access to memory, with its item size and its strides."""
    for access in accesses(loop):
        buffer = program.buffers[access.buffer]
        if not program.is_iota(access):
            yield access, buffer.dtype.itemsize, program.strides_of(access, len(loop.extents))


def _is_strided(program: Program, access: Access, strides: Shape) -> bool:
    dtype = program.buffers[access.buffer].dtype
    return bool(strides[-1]) and (strides[-1] != dtype.itemsize or not dtype.isnative)


def runs_as_one_row(program: Program, loop: Compute, extents: Shape) -> bool:
    """Whether its rows are short, and nothing keeps its operands from being packed."""
    if loop.reduced_axis is not None or len(extents) < 2:
        return False
    for access in accesses(loop):
        is_fixed = program.is_iota(access) or program.buffers[access.buffer].space is Space.TILE
        if is_fixed and any(program.strides_of(access, len(extents))):
            return False
    if len(extents) == 2 and all(
        strides in ((0, 0), (0, itemsize), (itemsize * extents[1], itemsize))
        for _, itemsize, strides in _strides(program, loop)
    ):
        return extents[-1] < _SHORT_REPEATED_ROW
    if graph_cost(loop.graph) >= _DEAR:
        return extents[-1] < _SHORT_DEAR_ROW
    return extents[-1] < _SHORT_ROW and (
        extents[-1] < _SHORT_PACKED_ROW or _packed_bytes(program, loop, extents) < _MUCH_TO_PACK
    )


def _packed_bytes(program: Program, loop: Compute, extents: Shape) -> int:
    """For each element."""
    return sum(
        itemsize
        for access, itemsize, strides in _strides(program, loop)
        if any(strides) and _differs_from_dense(program, access, strides, extents)
    )


def crossing(program: Program, loop: Compute) -> tuple[int, int] | None:
    """The axis along which a transposed load is dense, and the elements in a cache line of it."""
    for access, itemsize, strides in _strides(program, loop) if len(loop.extents) > 1 else ():
        if not access.combine and abs(strides[-1]) >= CACHE_LINE:
            for axis, stride in enumerate(strides[:-1]):
                if stride == itemsize:
                    return axis, CACHE_LINE // itemsize
    return None


def element_cost(loop: Compute) -> int:
    """Without the work on scalars, which is done before the first element."""
    varying = sum(1 << place for place, load in enumerate(loop.loads) if indexing_axes(load.index))
    return sum(cost(node) for node in loop.graph.nodes if loop.graph.sources[node] & varying)


def shareable_tile(loops: Iterable[Compute]) -> int:
    """The most elements in a tile of these loops that leaves threads even shares."""
    return max(_LEAST_TILE, _WORK_IN_A_TILE // max(1, sum(map(element_cost, loops))))


def plain_tile(program: Program, loop: Compute) -> int:
    """The elements to aim for in a tile of a loop that is alone, and reduces nothing."""
    most = min(_DIRECT_TILE, shareable_tile([loop]))
    if loop.extents:
        operands = list(_strides(program, loop))
        is_strided = any(_is_strided(program, access, strides) for access, _, strides in operands)
        if is_strided or runs_as_one_row(program, loop, loop.extents):
            return min(
                most, _PACKED_TILE, _PACKED_BYTES // sum(size for _, size, _ in operands) or 1
            )
    return most


def pack(program: Program) -> Program:
    body: list[Statement] = []
    for statement in program.body:
        if isinstance(statement, For):
            inner: list[Statement] = []
            for loop in statement.body:
                assert isinstance(loop, Compute)
                inner += _packed(program, loop, statement, body)
            statement = statement._replace(body=tuple(inner))
        body.append(statement)
    return program._replace(body=tuple(body))


def _packed(program: Program, loop: Compute, tiles: For, ahead: list[Statement]) -> list[Statement]:
    """`ahead` gets the copies that would be the same for every tile."""
    if not loop.extents:
        return [loop]
    largest = tiles.at_first(loop.extents)
    as_one_row = runs_as_one_row(program, loop, largest)
    chosen = {
        id(access)
        for access, itemsize, strides in _strides(program, loop)
        if (
            any(strides) and _differs_from_dense(program, access, strides, largest)
            if as_one_row
            else _is_worth_packing(program, loop, access, itemsize, strides)
        )
    }
    if not chosen:
        return [loop]
    before: list[Statement] = []
    after: list[Statement] = []

    def through_buffer(access: Access, is_load: bool) -> Access:
        if id(access) not in chosen:
            return access
        buffer = program.buffers[access.buffer]
        dtype = buffer.dtype if buffer.dtype.isnative else buffer.dtype.newbyteorder("=")
        is_fixed = level_of(program.offset_of(access)) == GIVEN and tiles.extent != 1
        if is_load and is_fixed and buffer.space is not Space.TILE:
            packed = program.add_dense(Space.HEAP, dtype, largest)
            ahead.append(Copy(largest, (access,), (packed,), packs=True))
            return packed
        packed = program.add_dense(Space.TILE, dtype, largest)
        if is_load:
            before.append(Copy(loop.extents, (access,), (packed,), packs=True))
        else:
            copy = Copy(loop.extents, (packed,), (access,), packs=False)
            weaves = _are_points(program.strides_of(access, len(largest)), dtype.itemsize)
            after.append(transposed(copy, [1, 0]) if weaves else copy)
        return packed._replace(index=whole(largest))

    planes: dict[int, Access] = {}
    for group in _interleaved(
        program, [sink for sink in loop.sinks if id(sink) in chosen], len(largest)
    ):
        copy, own = _through_planes(program, group, loop.extents, largest)
        after.append(copy)
        planes.update(zip(map(id, group), own, strict=True))
    loads = tuple(through_buffer(load, True) for load in loop.loads)
    sinks = tuple(planes.get(id(sink)) or through_buffer(sink, False) for sink in loop.sinks)
    return [*before, loop._replace(loads=loads, sinks=sinks), *after]


def _interleaved(program: Program, sinks: Sequence[Access], rank: int) -> Iterator[list[Access]]:
    """The sinks that fill a buffer's rows in turns, as those of `np.stack(..., axis=-1)` do."""
    for number in dict.fromkeys(sink.buffer for sink in sinks):
        group, buffer = [sink for sink in sinks if sink.buffer == number], program.buffers[number]
        size = buffer.dtype.itemsize
        if not (2 <= len(group) <= LONGEST_CLOSE_STEP and buffer.dtype.isnative):
            continue
        group.sort(key=lambda sink: hint(sink.index[-1].start))
        offset, strides = program.offset_of(group[0]), program.strides_of(group[0], rank)
        take_turns = all(
            are_same(program.offset_of(sink), offset + turn * size)
            and all(map(are_same, program.strides_of(sink, rank), strides))
            for turn, sink in enumerate(group)
        )
        is_filled = are_same(strides[-1], len(group) * size)
        if take_turns and is_filled and are_same(buffer.layout.strides[-1], size):
            yield group


def _through_planes(
    program: Program, group: Sequence[Access], extents: Shape, largest: Shape
) -> tuple[Copy, list[Access]]:
    """One copy that interleaves a plane for each sink, and the sinks to those planes."""
    first, count = group[0], len(group)
    planes = program.add_dense(Space.TILE, program.dtype_of(first), (count, *largest)).buffer
    turn, (*outer, last) = (len(extents), 1), first.index
    source = Access(planes, (Affine(0, (turn,)), *whole(largest)))
    target = first._replace(index=(*outer, last._replace(steps=(*last.steps, turn))))
    sinks = [Access(planes, (Affine(plane), *whole(largest))) for plane in range(count)]
    return Copy((*extents, count), (source,), (target,), packs=False), sinks


def _differs_from_dense(program: Program, access: Access, strides: Shape, extents: Shape) -> bool:
    dtype = program.buffers[access.buffer].dtype
    return not dtype.isnative or strides != dense_layout(dtype, extents).strides


def _are_points(strides: Shape, itemsize: int) -> bool:
    """Whether a few rows take turns in memory, as the coordinates in an array of points do."""
    return (
        len(strides) == 2
        and strides[0] == itemsize
        and itemsize < strides[1] <= LONGEST_CLOSE_STEP * itemsize
    )


def _is_worth_packing(
    program: Program, loop: Compute, access: Access, itemsize: int, strides: Shape
) -> bool:
    """A loop can take any operand lane by lane, which is as quick as a copy with no shuffles."""
    if access.combine or not _is_strided(program, access, strides):
        return False
    if program.buffers[access.buffer].space is Space.TILE:
        return False
    if len(strides) == 1 and abs(strides[0]) >= CACHE_LINE and graph_cost(loop.graph) < _CHEAP:
        # As down a grid's column: each element is a cache miss, which a copy would take twice.
        return False
    if loop.reduced_axis is None and all(
        program.buffers[other.buffer].space is not Space.TILE for other in accesses(loop)
    ):
        return True
    # A vector has so few 8-byte lanes that taking them one by one is no slower.
    if _are_points(strides, itemsize) and itemsize < 8:
        return True
    if not any(access is load for load in loop.loads):
        return False
    if len(strides) == 1:
        return abs(strides[-1]) <= LONGEST_CLOSE_STEP * itemsize
    return strides[-2] == itemsize and abs(strides[-1]) >= CACHE_LINE
