"""From the layouts of a call's arrays to a kernel variant, its grid and its index words."""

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
from tilewise.backends.cuda.simt import THREADS, Variant, with_tables
from tilewise.ir.dtypes import Shape
from tilewise.passes.split import cost
from tilewise.runtime.signature import Part
from tilewise.schedule.layout import Layout, collapse, dense_layout, memory_order

_MOST_BLOCKS = 2**31 - 1
# Every block fills the tables anew, so fewer blocks take more steps each.
_MOST_BLOCKS_WITH_TABLES = 8192
# A second vector keeps more loads in flight, but every element that a thread holds takes registers.
_MOST_WORK_PER_THREAD_FOR_TWO_VECTORS = 256
# Past this cost per element memory is no bottleneck, and copies of the code only slow compilation.
_MOST_WORK_FOR_VECTORS = 1000


class Placed(NamedTuple):
    """An operand as the GPU gets it."""

    layout: Layout
    # Its address modulo VECTOR_BYTES. None: a scalar on the host, which is passed by value.
    misalignment: int | None = 0


class Grid(NamedTuple):
    variant: Variant
    blocks: int
    index_words: bytes
    outputs: tuple[Layout, ...]


def plan_grid(part: Part, arguments: Sequence[Placed], out: Sequence[Placed] | None) -> Grid:
    """Without `out`, the outputs are dense, in the inputs' memory order, and aligned."""
    inputs = [arguments[place] for place in part.inputs]
    outputs = [out[place] for place in part.outputs] if out else []
    shape = part.shape
    order = memory_order(shape, [it.layout.strides_over(shape) for it in (*outputs, *inputs)])
    outputs = outputs or [Placed(dense_layout(it.dtype, shape, order)) for it in part.graph.outputs]
    operands = [*inputs, *outputs]
    spread = [operand.layout.strides_over(shape) for operand in operands]
    extents, strides = collapse(
        tuple(shape[axis] for axis in order),
        [tuple(steps[axis] for axis in order) for steps in spread],
    )
    if math.prod(shape) <= 1:
        # No new code for one element or none: step through it as through a longer array.
        extents = (1,)
        strides = [
            (it.layout.dtype.itemsize if it.layout.shape or place >= len(inputs) else 0,)
            for place, it in enumerate(operands)
        ]

    variant, has_tables = _choose_variant(part, operands, extents, strides)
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
        min(wanted, _MOST_BLOCKS_WITH_TABLES if has_tables else _MOST_BLOCKS),
        struct.pack(f"<{len(words)}Q", *words),
        tuple(output.layout for output in outputs),
    )


def _choose_variant(
    part: Part, operands: Sequence[Placed], extents: Shape, strides: Sequence[Shape]
) -> tuple[Variant, bool]:
    """The variant, and whether it has tables."""
    pairs = list(zip(operands, strides, strict=True))

    def accesses(lanes: int) -> tuple[Access, ...]:
        return tuple(_access(operand, extents, steps, lanes) for operand, steps in pairs)

    graph, tables = with_tables(part.graph, accesses(1))
    work = sum(map(cost, graph.nodes))
    lanes = VECTOR_BYTES // max(it.layout.dtype.itemsize for it, steps in pairs if steps[-1])
    if work > _MOST_WORK_FOR_VECTORS or not {Access.DENSE, Access.ROW} & set(accesses(lanes)):
        lanes = 1
    is_light = work * lanes <= _MOST_WORK_PER_THREAD_FOR_TWO_VECTORS
    vectors = 2 if is_light and lanes < VECTOR_BYTES else 1
    return Variant(part.graph, accesses(lanes), len(extents), vectors, lanes), bool(tables)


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
    dense = dense_layout(dtype, extents, range(len(extents)))
    if strides == dense.strides and operand.misalignment % vector_bytes == 0:
        return Access.DENSE
    # From here on, a vector must not straddle two rows.
    if extents[-1] % lanes:
        return Access.SCATTERED
    if strides[-1] == 0:
        return Access.REPEATED
    rows_are_aligned = math.gcd(operand.misalignment, *strides[:-1]) % vector_bytes == 0
    return Access.ROW if strides[-1] == dtype.itemsize and rows_are_aligned else Access.SCATTERED
