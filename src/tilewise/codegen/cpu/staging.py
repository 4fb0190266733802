"""Copies between a strided array and a tile's contiguous buffer.

Each is `void copy(void *array, void *buffer, int64_t count, int64_t *rows)`, where `rows` holds a
row's length, its stride in bytes, and then each row's offset in bytes.
"""

from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from tilewise.codegen.cpu.block_copies import copy_close_rows, copy_transposed, transposed_block
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import host
from tilewise.ir.dtypes import DType, Shape

# A copy into a buffer may write this many bytes past its end.
SLACK_BYTES = 32
# Rows up to this long get code for their very length.
_LONGEST_UNROLLED_ROW = 16
# Rows whose steps are at most this many elements are shuffled out of whole vectors.
_LONGEST_CLOSE_STEP = 4


class Run(Enum):
    """How the elements of a row lie."""

    CONTIGUOUS = "side by side"
    REPEATED = "all in one place"
    STRIDED = "any other way, or in the other byte order"


class Copy(NamedTuple):
    into_buffer: bool
    run: Run
    itemsize: int
    swaps_bytes: bool
    # None: read it from `rows`, and let the last row be cut short.
    row_length: int | None
    # In elements, from row to row and within a row, where the rows lie close together.
    close_steps: tuple[int, int] | None = None
    transposes: bool = False


def choose_copy(
    dtype: DType, shape: Shape, strides: Shape, into_buffer: bool
) -> tuple[Copy, Shape, Shape]:
    """The copy for a tile, and the tile's shape and strides as that copy sees them."""
    size = dtype.itemsize
    may_shuffle = into_buffer and dtype.isnative
    is_close = all(step % size == 0 and abs(step) <= _LONGEST_CLOSE_STEP * size for step in strides)
    if may_shuffle and is_close and len(shape) == 1:
        shape, strides = (*shape, 1), (*strides, size)

    length = shape[-1]
    run = {size: Run.CONTIGUOUS, 0: Run.REPEATED}.get(strides[-1]) if dtype.isnative else None
    # An edge tile cuts the outermost axis short, so only inner rows have one length.
    row_length = length if len(shape) > 1 and length <= _LONGEST_UNROLLED_ROW else None
    copy = Copy(into_buffer, run or Run.STRIDED, size, not dtype.isnative, row_length)
    if may_shuffle and len(shape) == 2:
        if is_close and length <= _LONGEST_CLOSE_STEP:
            copy = copy._replace(close_steps=(strides[0] // size, strides[1] // size))
        elif run is None and strides[0] == size and length >= transposed_block(size):
            copy = copy._replace(transposes=True)
    return copy, shape, strides


@lru_cache(maxsize=256)
def compiled_copy(copy: Copy) -> NativeFunction:
    module = Module(host())
    function = Function(
        module, "void @copy(ptr %array, ptr %buffer, i64 %count, ptr %rows) nounwind"
    )
    value = function.value
    length = copy.row_length or function.load("i64", "%rows", 0)
    stride = function.load("i64", "%rows", 1)
    offsets = function.element("i64", "%rows", 2)
    last_row = value(f"udiv i64 {value('sub i64 %count, 1')}, {length}")
    row_count = value(f"add i64 {last_row}, 1")

    first_row = "0"
    if copy.close_steps:
        first_row = copy_close_rows(
            function, copy.itemsize, row_count, int(length), *copy.close_steps
        )
    elif copy.transposes:
        first_row = copy_transposed(function, copy.itemsize, row_count, str(length), stride)
    with function.loop(first_row, row_count) as row:
        done = value(f"mul i64 {row}, {length}")
        array = function.element("i8", "%array", function.load("i64", offsets, row))
        buffer = function.element(f"i{8 * copy.itemsize}", "%buffer", done)
        if copy.row_length is None:
            left = value(f"sub i64 %count, {done}")
            operands = [("i64", left), ("i64", str(length))]
            length = function.call_external("i64", "llvm.umin.i64", operands)
        _copy_row(function, copy, array, buffer, length, stride)
    function.do("ret void")
    return NativeFunction(module.text(), "copy")


def _copy_row(
    function: Function, copy: Copy, array: str, buffer: str, length: str | int, stride: str
) -> None:
    type_ = f"i{8 * copy.itemsize}"
    if copy.run is Run.CONTIGUOUS:
        size: str | int
        if isinstance(length, int):
            size = length * copy.itemsize
        else:
            size = function.value(f"mul i64 {length}, {copy.itemsize}")
        function.copy_bytes(*((buffer, array) if copy.into_buffer else (array, buffer)), size)
    elif copy.run is Run.REPEATED:
        lanes = SLACK_BYTES // copy.itemsize
        if isinstance(length, int):
            lanes = min(lanes, 1 << (length - 1).bit_length())
        spread = function.splat(type_, function.load(type_, array), lanes)
        # Whole vectors only: the next row overwrites what spills over.
        for index in _indices(function, length, lanes):
            function.store(f"<{lanes} x {type_}>", spread, function.element(type_, buffer, index))
    else:
        for index in _indices(function, length, 1):
            scattered = function.element("i8", array, function.value(f"mul i64 {index}, {stride}"))
            packed = function.element(type_, buffer, index)
            source, destination = (scattered, packed) if copy.into_buffer else (packed, scattered)
            item = function.load(type_, source)
            if copy.swaps_bytes:
                item = function.call_external(type_, f"llvm.bswap.{type_}", [(type_, item)])
            function.store(type_, item, destination)


def _indices(function: Function, stop: str | int, step: int) -> Iterator[str | int]:
    """Each index, where the end is known; else the index of a loop around the caller's code."""
    if isinstance(stop, int):
        yield from range(0, stop, step)
    else:
        with function.loop(0, stop, step) as index:
            yield index
