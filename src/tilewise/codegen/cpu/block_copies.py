"""Copying several evenly spaced rows at once, by shuffles, where a row at a time is slow.

Each function copies the leading rows, and returns how many it did.
"""

from collections.abc import Sequence
from itertools import zip_longest

from tilewise.codegen.llvm.builder import Function
from tilewise.schedule.memory import CACHE_LINE

_VECTOR_BYTES = 32


def _shuffle(function: Function, type_: str, a: str, b: str, picks: Sequence[int]) -> str:
    mask = ", ".join(f"i32 {pick}" for pick in picks)
    return function.value(f"shufflevector {type_} {a}, {type_} {b}, <{len(picks)} x i32> <{mask}>")


def _whole_blocks(function: Function, rows: str, block: int) -> str:
    return function.value(f"and i64 {rows}, {-block}")


def copy_close_rows(
    function: Function,
    itemsize: int,
    array: str,
    buffer: str,
    rows: str,
    length: int,
    steps: tuple[int, int],
) -> str:
    """Short rows that lie close together. Both steps count elements."""
    item, lanes, (row_step, step) = f"i{8 * itemsize}", _VECTOR_BYTES // itemsize, steps
    offsets = [row * row_step + n * step for row in range(lanes + 1) for n in range(length)]
    # The last row is never in a block, so a load may reach into the row after its block.
    done = _whole_blocks(function, function.value(f"sub i64 {rows}, 1"), lanes)
    with function.loop(0, done, lanes) as row:
        source = function.element(item, array, function.value(f"mul i64 {row}, {row_step}"))
        target = function.element(item, buffer, function.value(f"mul i64 {row}, {length}"))
        for vector in range(length):
            wanted = offsets[vector * lanes : (vector + 1) * lanes]
            span = max(wanted) - min(wanted) + 1
            size = min(span + -span % lanes, max(offsets) - min(offsets) + 1)
            start, window = min(min(wanted), max(offsets) + 1 - size), f"<{size} x {item}>"
            loaded = function.load(window, function.element(item, source, start))
            packed = _shuffle(function, window, loaded, "poison", [at - start for at in wanted])
            function.store(f"<{lanes} x {item}>", packed, target, vector)
    return done


def copy_interleaved(
    function: Function, itemsize: int, planes: str, array: str, rows: str, length: int, pitch: str
) -> str:
    """Short, dense rows, with one element from each of some planes that are `pitch` bytes apart."""
    item, lanes = f"i{8 * itemsize}", _VECTOR_BYTES // itemsize
    starts = [
        function.element("i8", planes, function.value(f"mul i64 {pitch}, {n}"))
        for n in range(length)
    ]
    done = _whole_blocks(function, rows, lanes)
    with function.loop(0, done, lanes) as row:
        size = lanes
        parts = [
            function.load(f"<{size} x {item}>", function.element(item, at, row)) for at in starts
        ]
        while len(parts) > 1:
            pairs = zip_longest(parts[::2], parts[1::2], fillvalue="poison")
            parts = [
                _shuffle(function, f"<{size} x {item}>", *pair, range(2 * size)) for pair in pairs
            ]
            size *= 2
        picks = [plane * lanes + lane for lane in range(lanes) for plane in range(length)]
        woven = _shuffle(function, f"<{size} x {item}>", parts[0], "poison", picks)
        target = function.element(item, array, function.value(f"mul i64 {row}, {length}"))
        function.store(f"<{len(picks)} x {item}>", woven, target)
    return done


def transposed_block(itemsize: int) -> int:
    return min(8, _VECTOR_BYTES // itemsize)


def copy_transposed(
    function: Function,
    itemsize: int,
    array: str,
    buffer: str,
    rows: str,
    length: str,
    strides: tuple[str, str],
) -> str:
    """Rows that start side by side. The strides are along the array's rows, and the buffer's."""
    value, size, (stride, pitch) = function.value, transposed_block(itemsize), strides
    item = f"i{8 * itemsize}"
    vector = f"<{size} x {item}>"
    done, last = _whole_blocks(function, rows, size), value(f"sub i64 {length}, {size}")
    done = value(f"select i1 {value(f'icmp slt i64 {last}, 0')}, i64 0, i64 {done}")
    with function.loop(0, length, size) as nominal, function.loop(0, done, size) as row:
        # The last block overlaps the one before, so that none is cut short.
        column = function.call_external("i64", "llvm.umin.i64", [("i64", nominal), ("i64", last)])
        source = function.element("i8", array, value(f"mul i64 {column}, {stride}"))
        source = function.element(item, source, row)
        target = function.element("i8", buffer, value(f"mul i64 {row}, {pitch}"))
        target = function.element(item, target, column)
        lines = []
        for _ in range(size):
            lines.append(function.load(vector, source))
            _prefetch(function, function.element("i8", source, CACHE_LINE))
            source = function.element("i8", source, stride)
        for line in _transpose(function, vector, lines):
            function.store(vector, line, target)
            target = function.element("i8", target, pitch)
    return done


def _prefetch(function: Function, address: str) -> None:
    """The next tile's line. The processor can't guess it: each is on a page of its own."""
    to_read, into_level_2, data = ("i32", "0"), ("i32", "2"), ("i32", "1")
    function.call_external(
        "void", "llvm.prefetch.p0", [("ptr", address), to_read, into_level_2, data]
    )


def _transpose(function: Function, type_: str, lines: list[str]) -> list[str]:
    """Exchange each bit of the line's number with that bit of the lane's."""
    size = len(lines)
    for bit in (1 << place for place in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [pick + bit for pick in low]
        lines = [
            _shuffle(function, type_, lines[n & ~bit], lines[n | bit], high if n & bit else low)
            for n in range(size)
        ]
    return lines
