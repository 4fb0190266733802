"""The walk over tiles: for each, find the operands, stage those that need it, and run the loop.

It is compiled once, and told what to do by a table of 64-bit integers: a `Header`, the tile count
along each axis, and for each operand a `Staging` and its step in bytes from tile to tile along
each axis. Axes go from the innermost out.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tilewise.codegen.cpu.float_mode import default_float_mode
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import host

# The arrays arrive as a Python tuple, because asking NumPy for an address takes longer than a
# small kernel. These offsets are fixed by the C ABIs of CPython and NumPy.
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__


class Header(NamedTuple):
    loop: int
    operand_count: int
    rank: int
    scratch_bytes: int
    tile_elements: int
    # In the last tile along the innermost axis.
    edge_elements: int


class Staging(NamedTuple):
    """All zero for an operand that the loop reads or writes in place."""

    copy_in: int = 0
    copy_out: int = 0
    scratch_offset: int = 0
    rows: int = 0


class Walk:
    """A module's function `walk`, compiled."""

    def __init__(self, module: Module) -> None:
        self._code = NativeFunction(module.text(), "walk")
        self.address = self._code.address
        # ctypes converts Python integers fastest as pointers, and frees the GIL for the call.
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
        # (the table's address, the id of a tuple of arrays, first tile, stop)
        self.run: Callable[[int, int, int, int], None] = prototype(self.address)


@cache
def compiled_walk() -> Walk:
    return Walk(_Walker().module)


@cache
def compiled_shares() -> NativeFunction:
    """What another library's threads call, with a range of shares and the address of a job.

    A job is a walk's address and its table's, then for each share the walk's other arguments.
    """
    module = Module(host())
    function = Function(module, "void @shares(i64 %first, i64 %stop, ptr %job) nounwind")
    walk, table = (function.load("ptr", "%job", place) for place in range(2))
    with function.loop("%first", "%stop") as number:
        share = function.element("[3 x i64]", function.element("i64", "%job", 2), number)
        arrays, first, stop = map(function.load, ("ptr", "i64", "i64"), [share] * 3, range(3))
        function.do(f"call void {walk}(ptr {table}, ptr {arrays}, i64 {first}, i64 {stop})")
    function.do("ret void")
    return NativeFunction(module.text(), "shares")


class _Walker:
    def __init__(self) -> None:
        self.module = Module(host())
        header = "void @walk(ptr %table, ptr %arrays, i64 %first, i64 %stop) nounwind"
        function = self.function = Function(self.module, header)
        value = function.value
        self.header = {
            name: function.load("i64", "%table", place) for place, name in enumerate(Header._fields)
        }
        self.counts = function.element("i64", "%table", len(Header._fields))
        self.records = function.element("i64", self.counts, self.header["rank"])
        self.record_size = value(f"add i64 {self.header['rank']}, {len(Staging._fields)}")

        operand_count = self.header["operand_count"]
        self.remaining = value("alloca i64")
        self.position = value(f"alloca i64, i64 {self.header['rank']}")
        # Per operand: its tile, what the loop is given, and the source and size of the last copy.
        self.tiles, self.given, self.staged_from, self.staged_count = (
            value(f"alloca i64, i64 {operand_count}") for _ in range(4)
        )
        self.scratch = value(f"alloca i8, i64 {self.header['scratch_bytes']}, align 64")
        with function.loop(0, operand_count) as operand:
            function.store("i64", "0", self.staged_count, operand)
            function.store("ptr", "null", self.staged_from, operand)

        with default_float_mode(function), function.loop("%first", "%stop") as tile:
            count = self._locate(tile)
            with function.loop(0, operand_count) as operand:
                self._prepare(operand, count)
            loop = value(f"inttoptr i64 {self.header['loop']} to ptr")
            function.do(f"call void {loop}(ptr {self.given}, i64 {count})")
            with function.loop(0, operand_count) as operand:
                copy_out = self._field(operand, "copy_out")
                with function.when(value(f"icmp ne ptr {copy_out}, null")):
                    self._copy(copy_out, operand, count)
        function.do("ret void")

    def _locate(self, tile: str) -> str:
        """Store the tile's position along each axis, and return its element count."""
        function, value = self.function, self.function.value
        function.store("i64", tile, self.remaining)
        with function.loop(0, self.header["rank"]) as axis:
            rest = function.load("i64", self.remaining)
            count = function.load("i64", self.counts, axis)
            function.store("i64", value(f"urem i64 {rest}, {count}"), self.position, axis)
            function.store("i64", value(f"udiv i64 {rest}, {count}"), self.remaining)
        following = value(f"add i64 {function.load('i64', self.position)}, 1")
        is_edge = value(f"icmp eq i64 {following}, {function.load('i64', self.counts)}")
        edge, full = self.header["edge_elements"], self.header["tile_elements"]
        return value(f"select i1 {is_edge}, i64 {edge}, i64 {full}")

    def _record(self, operand: str) -> str:
        offset = self.function.value(f"mul i64 {operand}, {self.record_size}")
        return self.function.element("i64", self.records, offset)

    def _field(self, operand: str, name: str, type_: str = "ptr") -> str:
        return self.function.load(type_, self._record(operand), Staging._fields.index(name))

    def _prepare(self, operand: str, count: str) -> None:
        function, value = self.function, self.function.value
        array = function.load("ptr", function.element("i8", "%arrays", TUPLE_ITEMS), operand)
        data = function.load("ptr", function.element("i8", array, ARRAY_DATA))
        function.store("ptr", data, self.tiles, operand)
        steps = function.element("i64", self._record(operand), len(Staging._fields))
        with function.loop(0, self.header["rank"]) as axis:
            index, step = (function.load("i64", base, axis) for base in (self.position, steps))
            so_far = function.load("ptr", self.tiles, operand)
            moved = function.element("i8", so_far, value(f"mul i64 {index}, {step}"))
            function.store("ptr", moved, self.tiles, operand)

        tile = function.load("ptr", self.tiles, operand)
        buffer = function.element("i8", self.scratch, self._field(operand, "scratch_offset", "i64"))
        in_place = value(f"icmp eq ptr {self._field(operand, 'rows')}, null")
        given = value(f"select i1 {in_place}, ptr {tile}, ptr {buffer}")
        function.store("ptr", given, self.given, operand)

        copy_in = self._field(operand, "copy_in")
        with function.when(value(f"icmp ne ptr {copy_in}, null")):
            # A broadcast operand often repeats from tile to tile, and is then staged only once.
            moved = value(f"icmp ne ptr {tile}, {function.load('ptr', self.staged_from, operand)}")
            staged = function.load("i64", self.staged_count, operand)
            grew = value(f"icmp sgt i64 {count}, {staged}")
            with function.when(value(f"or i1 {moved}, {grew}")):
                self._copy(copy_in, operand, count)
                function.store("ptr", tile, self.staged_from, operand)
                function.store("i64", count, self.staged_count, operand)

    def _copy(self, routine: str, operand: str, count: str) -> None:
        tile, buffer = (
            self.function.load("ptr", base, operand) for base in (self.tiles, self.given)
        )
        rows = self._field(operand, "rows")
        self.function.do(f"call void {routine}(ptr {tile}, ptr {buffer}, i64 {count}, ptr {rows})")
