"""From a stage to a kernel variant, its grid and its index words."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.codegen.cuda.indexing import (
    MOST_PARAMETER_BYTES,
    VECTOR_BYTES,
    WORD_BYTES,
    Access,
    index_words,
)
from tilewise.codegen.cuda.nest_variant import NestVariant
from tilewise.codegen.cuda.simt import SHARED_MEMORY_BYTES, THREADS, Variant
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.layout import dense_layout
from tilewise.runtime.arguments import Placed
from tilewise.schedule.grouping import Tiling
from tilewise.schedule.stages import Budget, Stage

# One more launch costs a few microseconds, in which a GPU streams some million elements.
GPU_BUDGET = Budget(
    least_size_to_hoist=2**22,
    most_table_bytes=SHARED_MEMORY_BYTES,
    # A tile gives each thread one lane of one block, or of four, and a run is what a warp reads.
    # With this much shared memory, an H100 still holds six blocks on each multiprocessor.
    tiling=Tiling(2**12, 2**14, largest_tile=2**18, least_run=32, most_scratch_bytes=2**15),
)

MOST_BLOCKS = 2**31 - 1
# Every block fills the tables anew, so fewer blocks take more steps each.
_MOST_BLOCKS_WITH_TABLES = 8192
# A second vector keeps more loads in flight, but every element that a thread holds takes registers.
_MOST_WORK_PER_THREAD_FOR_TWO_VECTORS = 256
# Past this cost per element memory is no bottleneck, and copies of the code only slow compilation.
_MOST_WORK_FOR_VECTORS = 1000


class Grid(NamedTuple):
    variant: Variant | NestVariant
    blocks: int
    index_words: bytes
    # The numbers of the arrays whose words come before those.
    operands: tuple[int, ...]


def plan_grid(stage: Stage, misalignments: Sequence[int | None]) -> Grid:
    """`misalignments` are those of the arrays that the caller gives. New ones are aligned."""
    given = dict(enumerate(misalignments))
    numbers = (*stage.reads, *stage.writes)
    operands = [Placed(it, given.get(n, 0)) for it, n in zip(stage.layouts, numbers, strict=True)]
    shape, extents, strides = stage.shape, stage.extents, stage.strides
    if math.prod(shape) <= 1:
        # No new code for one element or none: step through it as through a longer array.
        extents = (1,)
        strides = [
            (it.dtype.itemsize if it.shape or place >= len(stage.reads) else 0,)
            for place, it in enumerate(stage.layouts)
        ]

    variant = _choose_variant(stage, operands, extents, strides)
    words = index_words(extents, strides, variant.accesses)
    require_room(len(operands) + len(words), len(operands))
    chunks, tail = divmod(math.prod(shape), variant.chunk)
    wanted = max(chunks, math.ceil(tail / THREADS))
    return Grid(
        variant,
        min(wanted, _MOST_BLOCKS_WITH_TABLES if stage.tables else MOST_BLOCKS),
        struct.pack(f"<{len(words)}Q", *words),
        numbers,
    )


def require_room(words: int, arrays: int) -> None:
    if WORD_BYTES * words > MOST_PARAMETER_BYTES:
        raise UnsupportedError(
            f"The addresses and strides of {arrays} arrays exceed a GPU kernel's "
            f"{MOST_PARAMETER_BYTES} bytes of parameters. Split it into several kernels."
        )


def require_aligned(dtype: DType, misalignment: int, strides: Sequence[int]) -> None:
    if not dtype.isnative or math.gcd(misalignment, *strides) % dtype.itemsize:
        raise BadValueError(
            f"A {dtype.name} array is byte-swapped, or its elements are not aligned to their "
            "size, so a GPU can't read it. Pass a plain copy."
        )


def _choose_variant(
    stage: Stage, operands: Sequence[Placed], extents: Shape, strides: Sequence[Shape]
) -> Variant:
    pairs = list(zip(operands, strides, strict=True))

    def accesses(lanes: int) -> tuple[Access, ...]:
        return tuple(_access(operand, extents, steps, lanes) for operand, steps in pairs)

    work = stage.cost
    lanes = VECTOR_BYTES // max(it.layout.dtype.itemsize for it, steps in pairs if steps[-1])
    if work > _MOST_WORK_FOR_VECTORS or not {Access.DENSE, Access.ROW} & set(accesses(lanes)):
        lanes = 1
    is_light = work * lanes <= _MOST_WORK_PER_THREAD_FOR_TWO_VECTORS
    vectors = 2 if is_light and lanes < VECTOR_BYTES else 1
    return Variant(stage.graph, stage.tables, accesses(lanes), len(extents), vectors, lanes)


def _access(operand: Placed, extents: Shape, strides: Shape, lanes: int) -> Access:
    if operand.misalignment is None:
        return Access.VALUE
    dtype = operand.layout.dtype
    require_aligned(dtype, operand.misalignment, strides)
    if not any(strides):
        return Access.UNIFORM
    vector_bytes = lanes * dtype.itemsize
    dense = dense_layout(dtype, extents)
    if strides == dense.strides and operand.misalignment % vector_bytes == 0:
        return Access.DENSE
    # From here on, a vector must not straddle two rows.
    if extents[-1] % lanes:
        return Access.SCATTERED
    if strides[-1] == 0:
        return Access.REPEATED
    rows_are_aligned = math.gcd(operand.misalignment, *strides[:-1]) % vector_bytes == 0
    return Access.ROW if strides[-1] == dtype.itemsize and rows_are_aligned else Access.SCATTERED
