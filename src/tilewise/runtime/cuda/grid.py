"""From a stage to a kernel variant, its grid and its index words."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.backends.cuda.indexing import (
    MOST_PARAMETER_BYTES,
    VECTOR_BYTES,
    WORD_BYTES,
    Access,
    index_words,
)
from tilewise.backends.cuda.simt import SHARED_MEMORY_BYTES, THREADS, Variant
from tilewise.ir.dtypes import Shape
from tilewise.runtime.arguments import Placed
from tilewise.schedule.layout import dense_layout
from tilewise.schedule.stages import Budget, Stage

# One more launch costs a few microseconds, in which a GPU streams some million elements.
GPU_BUDGET = Budget(least_size_to_hoist=2**22, most_table_bytes=SHARED_MEMORY_BYTES)

_MOST_BLOCKS = 2**31 - 1
# Every block fills the tables anew, so fewer blocks take more steps each.
_MOST_BLOCKS_WITH_TABLES = 8192
# A second vector keeps more loads in flight, but every element that a thread holds takes registers.
_MOST_WORK_PER_THREAD_FOR_TWO_VECTORS = 256
# Past this cost per element memory is no bottleneck, and copies of the code only slow compilation.
_MOST_WORK_FOR_VECTORS = 1000


class Grid(NamedTuple):
    variant: Variant
    blocks: int
    index_words: bytes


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
    if WORD_BYTES * (len(operands) + len(words)) > MOST_PARAMETER_BYTES:
        raise UnsupportedError(
            f"The addresses and strides of {len(operands)} arrays exceed a GPU kernel's "
            f"{MOST_PARAMETER_BYTES} bytes of parameters. Split it into several kernels."
        )
    chunks, tail = divmod(math.prod(shape), variant.chunk)
    wanted = max(chunks, math.ceil(tail / THREADS))
    return Grid(
        variant,
        min(wanted, _MOST_BLOCKS_WITH_TABLES if stage.tables else _MOST_BLOCKS),
        struct.pack(f"<{len(words)}Q", *words),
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
    if not dtype.isnative or math.gcd(operand.misalignment, *strides) % dtype.itemsize:
        raise BadValueError(
            f"A {dtype.name} array is byte-swapped, or its elements are not aligned to their "
            "size, so a GPU can't read it. Pass a plain copy."
        )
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
