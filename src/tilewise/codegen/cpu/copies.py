"""The code of a copy between an array and a dense buffer, over planes of rows.

Its arguments are the lengths of a row, of a plane and of the whole, and then for the source and for
the target its address and its strides, in that order too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewise.codegen.cpu.block_copies import (
    copy_close_rows,
    copy_interleaved,
    copy_transposed,
    transposed_block,
)
from tilewise.codegen.cpu.routines import Routine
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.operands import Pattern
from tilewise.ir.dtypes import Shape
from tilewise.ir.loops import Copy, Program
from tilewise.ir.symbols import GIVEN, level_of
from tilewise.schedule.memory import SLACK_BYTES
from tilewise.schedule.packing import LONGEST_CLOSE_STEP
from tilewise.schedule.vectors import COPY_RANK

# Rows up to this long get code for their very length.
_LONGEST_UNROLLED_ROW = 16


class CopyCode(NamedTuple):
    # Of the source, unless the target is strided.
    pattern: Pattern
    itemsize: int
    swaps_bytes: bool
    # None: it is an argument.
    row_length: int | None
    # In elements, from row to row and within a row, where the rows lie close together.
    close_steps: tuple[int, int] | None = None
    transposes: bool = False
    interleaves: bool = False

    @property
    def title(self) -> str:
        return "copy"

    def add_to(self, module: Module, name: str, linkage: str = "") -> None:
        routine = Routine(module, name, linkage)
        function, read = routine.function, routine.next_argument
        length, rows, planes = (read() for _ in range(COPY_RANK))
        sides = [(read("ptr"), [read() for _ in range(COPY_RANK)]) for _ in range(2)]
        (_, source_strides), (_, target_strides) = sides

        def moved(address: str, count: str, stride: str) -> str:
            return function.element("i8", address, function.value(f"mul i64 {count}, {stride}"))

        with function.loop(0, planes) as plane:
            source, target = (moved(address, plane, strides[2]) for address, strides in sides)
            done, size = "0", self.itemsize
            if self.close_steps and self.row_length:
                steps = self.close_steps
                done = copy_close_rows(function, size, source, target, rows, self.row_length, steps)
            elif self.interleaves and self.row_length:
                pitch = source_strides[0]
                done = copy_interleaved(
                    function, size, source, target, rows, self.row_length, pitch
                )
            elif self.transposes:
                strides = source_strides[0], target_strides[1]
                done = copy_transposed(function, size, source, target, rows, length, strides)
            with function.loop(done, rows) as row:
                ends = moved(source, row, source_strides[1]), moved(target, row, target_strides[1])
                own = source_strides[0], target_strides[0]
                _copy_row(function, self, ends, self.row_length or length, own)
        function.do("ret void")


def choose_copy(program: Program, copy: Copy) -> tuple[CopyCode, list[int]]:
    """The code, and its arguments."""
    [source], [target], rank = copy.loads, copy.sinks, len(copy.extents)
    dtypes = [program.buffers[access.buffer].dtype for access in (source, target)]
    size, swaps = dtypes[0].itemsize, dtypes[0].isnative != dtypes[1].isnative

    def padded(numbers: Shape, filler: int) -> list[int]:
        return [*numbers[::-1], *[filler] * (COPY_RANK - rank)]

    extents = padded(copy.extents, 1)
    ours, theirs = (padded(program.strides_of(one, rank), size) for one in (source, target))

    def is_close(stride: int) -> bool:
        return abs(stride) <= LONGEST_CLOSE_STEP * size and stride % size == 0

    def is_short(most: int) -> bool:
        return rank > 1 and level_of(extents[0]) == GIVEN and extents[0] <= most

    pattern, close_steps, transposes, interleaves = Pattern.STRIDED, None, False, False
    if not swaps and theirs[0] == size:
        if ours[0] == size:
            pattern = Pattern.DENSE_ROWS
        elif not ours[0] and copy.packs:
            # It stores whole vectors, for which only a packed buffer has room.
            pattern = Pattern.PER_ROW
        is_packed = is_short(LONGEST_CLOSE_STEP) and theirs[1] == extents[0] * size
        if is_packed and pattern is Pattern.STRIDED and ours[1] == size:
            interleaves = True
        elif is_packed and is_close(ours[0]) and is_close(ours[1]):
            close_steps = int(ours[1]) // size, int(ours[0]) // size
        elif pattern is Pattern.STRIDED and rank < COPY_RANK and is_close(ours[0]):
            # Each element counts as a row.
            close_steps = int(ours[0]) // size, 1
            extents, ours, theirs = [1, *extents[:2]], [size, *ours[:2]], [size, *theirs[:2]]
        elif pattern is Pattern.STRIDED and rank > 1 and ours[1] == size:
            transposes = not is_short(transposed_block(size) - 1)
    length = int(extents[0]) if close_steps or is_short(_LONGEST_UNROLLED_ROW) else None
    code = CopyCode(pattern, size, swaps, length, close_steps, transposes, interleaves)
    return code, [*extents, program.address_of(source), *ours, program.address_of(target), *theirs]


def _copy_row(
    function: Function,
    code: CopyCode,
    ends: tuple[str, str],
    length: str | int,
    strides: tuple[str, str],
) -> None:
    type_, (source, target) = f"i{8 * code.itemsize}", ends
    if code.pattern is Pattern.DENSE_ROWS:
        size: str | int
        if isinstance(length, int):
            size = length * code.itemsize
        else:
            size = function.value(f"mul i64 {length}, {code.itemsize}")
        function.copy_bytes(target, source, size)
    elif code.pattern is Pattern.PER_ROW:
        lanes = SLACK_BYTES // code.itemsize
        if isinstance(length, int):
            lanes = min(lanes, 1 << (length - 1).bit_length())
        spread = function.splat(type_, function.load(type_, source), lanes)
        # Whole vectors only: the next row overwrites what spills over.
        for index in _indices(function, length, lanes):
            function.store(f"<{lanes} x {type_}>", spread, function.element(type_, target, index))
    else:
        for index in _indices(function, length, 1):
            read, written = (
                function.element("i8", address, function.value(f"mul i64 {index}, {stride}"))
                for address, stride in zip(ends, strides, strict=True)
            )
            item = function.load(type_, read)
            if code.swaps_bytes:
                item = function.call_external(type_, f"llvm.bswap.{type_}", [(type_, item)])
            function.store(type_, item, written)


def _indices(function: Function, stop: str | int, step: int) -> Iterator[str | int]:
    """Each index, where the end is known; else the index of a loop around the caller's code."""
    if isinstance(stop, int):
        yield from range(0, stop, step)
    else:
        with function.loop(0, stop, step) as index:
            yield index
