"""The walk over a nest's tiles: for each, find every loop's operands, and run the loops in turn.

It is compiled once, and told what to do by tables of 64-bit integers. A nest's is a `NestHeader`, a
`GridAxis` for each axis of its grid, innermost first, and the address of each loop's table. That is
a `LoopHeader`, then for each axis (columns, rows, then any others) a length and the grid's axis
that multiplies it, then for each axis every operand's stride, then for each operand its home, its
offset and its step along each axis of the grid.
"""

from functools import cache
from typing import Any, NamedTuple

from tilewise.codegen.cpu.float_mode import default_float_mode
from tilewise.codegen.cpu.walker import ARRAY_DATA, TUPLE_ITEMS, Walk
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.machine import host
from tilewise.schedule.nests import NOWHERE, SCRATCH

# The scratch array must be this much longer than is used.
SCRATCH_ALIGNMENT = 64


class NestHeader(NamedTuple):
    # The tuple has this many, and then the scratch array.
    array_count: int
    grid_rank: int
    loop_count: int
    most_operands: int
    # Within the scratch memory.
    work_offset: int


class GridAxis(NamedTuple):
    tiles: int
    length: int
    last_length: int


class LoopHeader(NamedTuple):
    code: int
    operand_count: int
    rank: int
    block: int


@cache
def compiled_nest_walk() -> Walk:
    return Walk(_Walker().module)


class _Walker:
    def __init__(self) -> None:
        self.module = Module(host())
        header = "void @walk(ptr %table, ptr %arrays, i64 %first, i64 %stop) nounwind"
        function = self.function = Function(self.module, header)
        value = function.value
        self.nest = NestHeader(*self._fields("%table", len(NestHeader._fields)))
        grid = function.element("i64", "%table", len(NestHeader._fields))
        loops = self._row(grid, self.nest.grid_rank, len(GridAxis._fields))

        self.counter = value("alloca i64")
        self.position = value(f"alloca i64, i64 {self.nest.grid_rank}")
        # The tile's lengths, and then a 1 for axes that the grid does not cut.
        self.lengths = value(f"alloca i64, i64 {value(f'add i64 {self.nest.grid_rank}, 1')}")
        function.store("i64", "1", self.lengths, self.nest.grid_rank)
        self.starts, self.given = (
            value(f"alloca i64, i64 {self.nest.most_operands}") for _ in range(2)
        )
        self._find_homes()

        with default_float_mode(function), function.loop("%first", "%stop") as tile:
            function.store("i64", tile, self.counter)
            with function.loop(0, self.nest.grid_rank) as axis:
                count = len(GridAxis._fields)
                tiles, length, last_length = self._fields(self._row(grid, axis, count), count)
                place = self._digit(tiles)
                function.store("i64", place, self.position, axis)
                is_last = value(f"icmp eq i64 {value(f'add i64 {place}, 1')}, {tiles}")
                length = value(f"select i1 {is_last}, i64 {last_length}, i64 {length}")
                function.store("i64", length, self.lengths, axis)
            with function.loop(0, self.nest.loop_count) as number:
                self._run_loop(function.load("ptr", loops, number))
        function.do("ret void")

    def _fields(self, table: str, count: int) -> list[Any]:
        return [self.function.load("i64", table, place) for place in range(count)]

    def _row(self, table: str, row: str | int, length: str | int) -> str:
        return self.function.element("i64", table, self.function.value(f"mul i64 {row}, {length}"))

    def _digit(self, base: str) -> str:
        """Take the lowest digit off the counter."""
        function, number = self.function, self.function.load("i64", self.counter)
        function.store("i64", function.value(f"udiv i64 {number}, {base}"), self.counter)
        return function.value(f"urem i64 {number}, {base}")

    def _find_homes(self) -> None:
        function, value, count = self.function, self.function.value, self.nest.array_count
        room = value(f"alloca i64, i64 {value(f'sub i64 {count}, {NOWHERE}')}")
        self.homes = function.element("i64", room, -NOWHERE)

        def data(number: str | int) -> str:
            array = function.load("ptr", function.element("i8", "%arrays", TUPLE_ITEMS), number)
            return function.load("i64", function.element("i8", array, ARRAY_DATA))

        with function.loop(0, count) as number:
            function.store("i64", data(number), self.homes, number)
        past = value(f"add i64 {data(count)}, {SCRATCH_ALIGNMENT - 1}")
        scratch = value(f"and i64 {past}, {-SCRATCH_ALIGNMENT}")
        function.store("i64", scratch, self.homes, SCRATCH)
        function.store("i64", "0", self.homes, NOWHERE)
        self.work = value(
            f"inttoptr i64 {value(f'add i64 {scratch}, {self.nest.work_offset}')} to ptr"
        )

    def _move(self, addresses: str, operand: str, count: str, step: str) -> None:
        function, value = self.function, self.function.value
        so_far, distance = (
            function.load("i64", addresses, operand),
            value(f"mul i64 {count}, {step}"),
        )
        function.store("i64", value(f"add i64 {so_far}, {distance}"), addresses, operand)

    def _run_loop(self, table: str) -> None:
        function, value = self.function, self.function.value
        loop = LoopHeader(*self._fields(table, len(LoopHeader._fields)))
        axes = function.element("i64", table, len(LoopHeader._fields))
        strides = self._row(axes, loop.rank, 2)
        places = self._row(strides, loop.rank, loop.operand_count)

        def length(axis: str | int) -> str:
            own, cut = self._fields(self._row(axes, axis, 2), 2)
            return value(f"mul i64 {own}, {function.load('i64', self.lengths, cut)}")

        with function.loop(0, loop.operand_count) as operand:
            place = self._row(places, operand, value(f"add i64 {self.nest.grid_rank}, 2"))
            home, offset = self._fields(place, 2)
            start = value(f"add i64 {function.load('i64', self.homes, home)}, {offset}")
            function.store("i64", start, self.starts, operand)
            with function.loop(0, self.nest.grid_rank) as axis:
                step = function.load("i64", function.element("i64", place, 2), axis)
                self._move(self.starts, operand, function.load("i64", self.position, axis), step)

        function.store("i64", "1", self.counter)
        with function.loop(2, loop.rank) as axis:
            product = value(f"mul i64 {function.load('i64', self.counter)}, {length(axis)}")
            function.store("i64", product, self.counter)
        sizes = f"i64 {length(0)}, i64 {length(1)}, i64 {loop.block}"
        with function.loop(0, function.load("i64", self.counter)) as index:
            function.store("i64", index, self.counter)
            with function.loop(0, loop.operand_count) as operand:
                function.store(
                    "i64", function.load("i64", self.starts, operand), self.given, operand
                )
            with function.loop(2, loop.rank) as axis:
                count, own = self._digit(length(axis)), self._row(strides, axis, loop.operand_count)
                with function.loop(0, loop.operand_count) as operand:
                    self._move(self.given, operand, count, function.load("i64", own, operand))
            code = value(f"inttoptr i64 {loop.code} to ptr")
            function.do(
                f"call void {code}(ptr {self.given}, ptr {strides}, {sizes}, ptr {self.work})"
            )
