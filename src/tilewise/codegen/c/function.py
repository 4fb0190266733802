"""The function of an exported object: `void NAME(inputs..., outputs..., size_t count)`.

For each stage it fills the tables, then calls the vector loop: once, or where an operand is
broadcast, once for each row. Tables and temporary arrays are on the stack. Only NAME is visible to
the linker.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewise.codegen.cpu.loop import add_loop
from tilewise.codegen.llvm.builder import Function, Module, memory_type
from tilewise.codegen.llvm.machine import Machine
from tilewise.codegen.llvm.modes import Mode
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.primitives import Table
from tilewise.schedule.stages import Schedule, Stage


class CFunction(NamedTuple):
    schedule: Schedule
    # For each argument and result: the position of a parameter, or contents that the object holds.
    homes: Sequence[int | bytes]
    # The arrays that have `count` elements. The others repeat, where `count` is a whole batch.
    counted: Collection[int]
    pointer_count: int


def c_module(name: str, described: CFunction, machine: Machine) -> Module:
    schedule, homes, counted, pointer_count = described
    module = Module(machine)
    pointers = "".join(f"ptr %pointer{place}, " for place in range(pointer_count))
    function = Function(module, f"void @{name}({pointers}i64 %count) nounwind")
    bases = [_base(module, home) for home in homes]
    bases += [_on_stack(function, it.dtype, math.prod(it.shape)) for it in schedule.to_allocate]
    for stage in schedule.stages:
        _run_stage(function, stage, bases, counted)
    function.do("ret void")
    return module


def _run_stage(
    function: Function, stage: Stage, bases: Sequence[str], counted: Collection[int]
) -> None:
    numbers, read_count = (*stage.reads, *stage.writes), len(stage.reads)
    count = "%count" if stage.writes[0] in counted else str(math.prod(stage.shape))
    own = [bases[number] for number in numbers]
    patterns = [None if n in counted else it for n, it in zip(numbers, stage.strides, strict=True)]
    modes = [Mode.STREAM if it is None or it[-1] else Mode.UNIFORM for it in patterns[:read_count]]
    loop = _LoopCaller(function, stage.graph, [*modes, *[Mode.TABLE] * len(stage.tables)])
    filled = [_fill(function, table, own) for table in stage.tables]

    def run(addresses: Sequence[str], length: str) -> None:
        loop.call([*addresses[:read_count], *filled, *addresses[read_count:]], length)

    if not any(it and any(it) for it in patterns):
        run(own, count)
        return
    with function.loop(0, count, stage.extents[-1]) as start:
        position = _position(function, start, stage.extents)
        rows = [
            _row(function, base, pattern, position)
            if pattern
            else function.element(memory_type(layout.dtype), base, start)
            for base, layout, pattern in zip(own, stage.layouts, patterns, strict=True)
        ]
        left = function.value(f"sub i64 {count}, {start}")
        limits = [("i64", left), ("i64", str(stage.extents[-1]))]
        run(rows, function.call_external("i64", "llvm.umin.i64", limits))


class _LoopCaller:
    """A vector loop, private to the object, and the caller's array of its operands."""

    def __init__(self, caller: Function, graph: Graph, modes: Sequence[Mode]) -> None:
        self._caller = caller
        self._symbol = add_loop(caller.module, graph, modes, linkage="internal")
        self._operands = caller.reserve(f"ptr, i64 {len(modes) + len(graph.outputs)}")

    def call(self, addresses: Sequence[str], count: str | int) -> None:
        for place, address in enumerate(addresses):
            self._caller.store("ptr", address, self._operands, place)
        self._caller.do(f"call void {self._symbol}(ptr {self._operands}, i64 {count})")


def _base(module: Module, home: int | bytes) -> str:
    if isinstance(home, int):
        return f"%pointer{home}"
    symbol = f"@tilewise.data{len(module.preamble)}"
    escaped = "\\" + home.hex("\\") if home else ""
    module.preamble[f'{symbol} = private constant [{len(home)} x i8] c"{escaped}", align 16'] = None
    return symbol


def _on_stack(function: Function, dtype: DType, count: int) -> str:
    return function.reserve(f"[{count} x {memory_type(dtype)}], align 16")


def _fill(function: Function, table: Table, bases: Sequence[str]) -> str:
    codes = table.codes
    entries = _on_stack(function, table.function.outputs[0].dtype, codes.size)
    scalars = [bases[place] for place in table.scalar_inputs]
    loop = _LoopCaller(function, table.function, [Mode.STREAM, *[Mode.UNIFORM] * len(scalars)])
    loop.call([_base(function.module, codes.tobytes()), *scalars, entries], codes.size)
    return entries


def _position(function: Function, index: str, extents: Shape) -> list[str]:
    position = []
    for extent in reversed(extents):
        position.append(function.value(f"urem i64 {index}, {extent}"))
        index = function.value(f"udiv i64 {index}, {extent}")
    return position[::-1]


def _row(function: Function, base: str, strides: Shape, position: Sequence[str]) -> str:
    for along, stride in zip(position, strides, strict=True):
        base = function.element("i8", base, function.value(f"mul i64 {along}, {stride}"))
    return base
