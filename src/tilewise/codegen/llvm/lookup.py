"""Look-up in a table of 256 entries: by byte shuffles where the machine has them."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tilewise.codegen.llvm.builder import Function, memory_type
from tilewise.codegen.llvm.machine import Machine
from tilewise.ir.dtypes import DType

# From a vector of bytes to the vector of their entries.
Lookup: TypeAlias = Callable[[str], str]

_ROW = "<16 x i8>"
_WHOLE = "<64 x i8>"
_SHUFFLES = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


def shuffle_lanes(machine: Machine) -> int | None:
    """The vector length at which byte tables are looked up by shuffles."""
    if machine.has("avx2"):
        return 64 if machine.has("avx512bw") else 32
    return 16 if machine.is_arm else None


def prepare_lookup(function: Function, dtype: DType, table: str, lanes: int) -> Lookup:
    """Emit what can be done once, and return what emits each look-up."""
    machine = function.module.machine
    if dtype.itemsize > 1 or lanes != shuffle_lanes(machine):
        return partial(_lane_by_lane, function, memory_type(dtype), table, lanes)
    if machine.has("avx512vbmi"):
        return partial(_vbmi, function, [function.load(_WHOLE, table, it) for it in range(4)])
    rows = [function.load(_ROW, table, row) for row in range(16)]
    if machine.is_arm:
        return partial(_neon, function, rows)
    halves = [_differences(function, rows[:8], lanes), _differences(function, rows[8:], lanes)]
    return partial(_pshufb, function, halves, lanes)


def _lane_by_lane(function: Function, type_: str, table: str, lanes: int, indices: str) -> str:
    result = "poison"
    for lane in range(lanes):
        index = function.value(f"extractelement <{lanes} x i8> {indices}, i32 {lane}")
        address = function.element(type_, table, function.value(f"zext i8 {index} to i64"))
        entry = function.value(f"load {type_}, ptr {address}")
        result = function.value(
            f"insertelement <{lanes} x {type_}> {result}, {type_} {entry}, i32 {lane}"
        )
    return result


def _neon(function: Function, rows: list[str], indices: str) -> str:
    """TBX reads 64 entries, and leaves alone the lanes whose index is past them."""
    result = "zeroinitializer"
    for quarter in range(4):
        shifted = function.value(f"sub {_ROW} {indices}, splat (i8 {64 * quarter})")
        operands = [result, *rows[4 * quarter : 4 * quarter + 4], shifted]
        result = function.call_external(
            _ROW, "llvm.aarch64.neon.tbx4.v16i8", [(_ROW, operand) for operand in operands]
        )
    return result


def _vbmi(function: Function, quarters: list[str], indices: str) -> str:
    """VPERMI2B reads 128 entries, by an index's low seven bits."""
    lower, upper = (
        function.call_external(
            _WHOLE, "llvm.x86.avx512.vpermi2var.qi.512", [(_WHOLE, it) for it in (a, indices, b)]
        )
        for a, b in (quarters[:2], quarters[2:])
    )
    return _by_top_bit(function, 64, indices, lower, upper)


def _by_top_bit(function: Function, lanes: int, indices: str, lower: str, upper: str) -> str:
    type_ = f"<{lanes} x i8>"
    is_upper = function.value(f"icmp slt {type_} {indices}, zeroinitializer")
    return function.value(f"select <{lanes} x i1> {is_upper}, {type_} {upper}, {type_} {lower}")


def _differences(function: Function, rows: list[str], lanes: int) -> list[str]:
    """Each row XOR the one before, repeated to fill a vector."""
    picks = ", ".join(f"i32 {lane % 16}" for lane in range(lanes))
    differences = [
        function.value(f"xor {_ROW} {row}, {before}")
        for row, before in zip(rows, ["zeroinitializer", *rows], strict=False)
    ]
    return [
        function.value(f"shufflevector {_ROW} {row}, {_ROW} poison, <{lanes} x i32> <{picks}>")
        for row in differences
    ]


def _pshufb(function: Function, halves: list[list[str]], lanes: int, indices: str) -> str:
    """PSHUFB gives zero for a negative index, so the differences up to an index's row add up."""
    type_, value = f"<{lanes} x i8>", function.value
    position = value(f"and {type_} {indices}, splat (i8 127)")
    sums = ["zeroinitializer", "zeroinitializer"]
    for row in range(8):
        for half, differences in enumerate(halves):
            operands = [(type_, differences[row]), (type_, position)]
            picked = function.call_external(type_, _SHUFFLES[lanes], operands)
            sums[half] = value(f"xor {type_} {sums[half]}, {picked}")
        position = value(f"sub {type_} {position}, splat (i8 16)")
    return _by_top_bit(function, lanes, indices, *sums)
