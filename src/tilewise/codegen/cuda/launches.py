"""The GPU's renderer: each statement of a program becomes one kernel and its parameter words."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.codegen.cuda.indexing import (
    MOST_PARAMETER_BYTES,
    VECTOR_BYTES,
    WORD_BYTES,
    index_words,
)
from tilewise.codegen.cuda.simt import THREADS, Variant
from tilewise.codegen.cuda.tile_launches import plan_tiles
from tilewise.codegen.cuda.tile_variant import TileVariant
from tilewise.codegen.operands import Operand, Pattern
from tilewise.ir.dtypes import Shape
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Access, Compute, For, Program, Space, accesses, leaves
from tilewise.ir.size_arithmetic import ceiling, maximum, minimum
from tilewise.ir.symbols import GIVEN, level_of
from tilewise.passes.split import graph_cost

_MOST_BLOCKS = 2**31 - 1
# Every block fills the tables anew, so fewer blocks take more steps each.
_MOST_BLOCKS_WITH_TABLES = 8192
# A second vector keeps more loads in flight, but every element that a thread holds takes registers.
_MOST_WORK_PER_THREAD_FOR_TWO_VECTORS = 256
# Past this cost per element memory is no bottleneck, and copies of the code only slow compilation.
_MOST_WORK_FOR_VECTORS = 1000


class Launch(NamedTuple):
    variant: Variant | TileVariant
    blocks: int
    words: Sequence[int]


def plan_launches(program: Program, by_value: Container[int]) -> list[Launch]:
    """The address of a buffer in `by_value` stands for the bits of its one element."""
    for number, buffer in enumerate(program.buffers):
        if _is_given(program, number) and number not in by_value:
            numbers = (buffer.address, *buffer.layout.strides)
            if not buffer.dtype.isnative or any(one % buffer.dtype.itemsize for one in numbers):
                raise BadValueError(
                    f"A {buffer.dtype.name} array is byte-swapped, or its elements are not aligned "
                    "to their size, so a GPU can't read it. Pass a plain copy."
                )
    if any(isinstance(leaf, Compute) and leaf.scans for leaf in leaves(program.body)):
        raise UnsupportedError(
            "cumsum, cumprod and accumulate take their elements in order, which a kernel does not "
            "do on a GPU. Call your array library's own outside, and pass the result in."
        )
    launches = []
    for statement in program.body:
        if isinstance(statement, For):
            variant, words = plan_tiles(program, statement, by_value)
            launches.append(Launch(variant, minimum(statement.extent, _MOST_BLOCKS), words))
        else:
            assert isinstance(statement, Compute)
            launches.append(_plain_launch(program, statement, by_value))
        if WORD_BYTES * len(launches[-1].words) > MOST_PARAMETER_BYTES:
            count = len({one.buffer for leaf in leaves([statement]) for one in accesses(leaf)})
            raise UnsupportedError(
                f"The addresses and strides of {count} arrays exceed a GPU kernel's "
                f"{MOST_PARAMETER_BYTES} bytes of parameters. Split it into several kernels."
            )
    return launches


def _is_given(program: Program, number: int) -> bool:
    """Whether the caller has chosen its address. All others are aligned."""
    buffer = program.buffers[number]
    is_array = buffer.space in (Space.ARGUMENT, Space.RESULT)
    return is_array and level_of(buffer.address) == GIVEN


def _plain_launch(program: Program, loop: Compute, by_value: Container[int]) -> Launch:
    extents, own = loop.extents or (1,), accesses(loop)
    buffers = [program.buffers[access.buffer] for access in own]
    strides = [program.strides_of(access, len(extents)) for access in own]
    if not loop.extents:
        # No new code for one element: step through it as through a longer array.
        strides = [
            (buffer.dtype.itemsize * (bool(buffer.shape) or place >= len(loop.loads)),)
            for place, buffer in enumerate(buffers)
        ]

    def operands(lanes: int) -> tuple[Operand, ...]:
        patterns = (
            Pattern.VALUE
            if access.buffer in by_value
            else _pattern(program, access, extents, steps, lanes)
            for access, steps in zip(own, strides, strict=True)
        )
        return tuple(
            Operand(pattern, program.dtype_of(access), program.is_iota(access))
            for pattern, access in zip(patterns, own, strict=True)
        )

    work = graph_cost(loop.graph)
    pairs = zip(own, strides, strict=True)
    lanes = VECTOR_BYTES // max(
        program.dtype_of(access).itemsize
        for access, steps in pairs
        if steps[-1] and not program.is_iota(access)
    )
    has_vectors = work <= _MOST_WORK_FOR_VECTORS and any(
        operand.pattern in (Pattern.DENSE, Pattern.DENSE_ROWS) for operand in operands(lanes)
    )
    lanes = lanes if has_vectors else 1
    is_light = work * lanes <= _MOST_WORK_PER_THREAD_FOR_TWO_VECTORS
    vectors = 2 if is_light and lanes < VECTOR_BYTES else 1
    variant = Variant(loop.graph, loop.tables, operands(lanes), len(extents), vectors, lanes)
    count = math.prod(extents)
    blocks = maximum(count // variant.chunk, ceiling(count % variant.chunk, THREADS))
    words = [*map(program.address_of, own), *index_words(extents, strides, variant.operands)]
    return Launch(
        variant, minimum(blocks, _MOST_BLOCKS_WITH_TABLES if loop.tables else _MOST_BLOCKS), words
    )


def _pattern(
    program: Program, access: Access, extents: Shape, strides: Shape, lanes: int
) -> Pattern:
    buffer = program.buffers[access.buffer]
    if program.is_iota(access):
        return Pattern.STRIDED if any(strides) else Pattern.VALUE
    if not any(strides):
        return Pattern.UNIFORM
    start = (
        program.address_of(access)
        if _is_given(program, access.buffer)
        else program.offset_of(access)
    )
    vector_bytes = lanes * buffer.dtype.itemsize
    if strides == dense_layout(buffer.dtype, extents).strides and start % vector_bytes == 0:
        return Pattern.DENSE
    # From here on, a vector must not straddle two rows.
    if extents[-1] % lanes:
        return Pattern.STRIDED
    if strides[-1] == 0:
        return Pattern.PER_ROW
    if strides[-1] != buffer.dtype.itemsize or any(
        one % vector_bytes for one in (start, *strides[:-1])
    ):
        return Pattern.STRIDED
    return Pattern.DENSE_ROWS
