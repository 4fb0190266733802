"""The function of an exported object: `void NAME(inputs..., outputs..., size_t count)`.

It fills its tables on the stack, then calls the vector loop: once, or where an operand is
broadcast, once for each row. Only NAME is visible to the linker.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.backends.cpu.bundle import add_loop
from tilewise.backends.llvm.builder import Function, Module, memory_type
from tilewise.backends.llvm.machine import Machine
from tilewise.backends.llvm.modes import Mode
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.graph import Graph
from tilewise.passes.tabulate import Table, tabulate

# Tables are on the stack, and a thread on a small board may have little.
_MOST_TABLE_BYTES = 16384
_TABLE_ENTRIES = 256


class Source(NamedTuple):
    """Where the function finds one of the graph's inputs or outputs."""

    # The position of a parameter, or contents that the object holds.
    home: int | bytes
    # In bytes, over the extents; the pattern then repeats. None: an element for each of `count`.
    strides: Shape | None = None

    @property
    def is_scalar(self) -> bool:
        return self.strides is not None and not any(self.strides)

    @property
    def mode(self) -> Mode:
        return Mode.STREAM if self.strides is None or self.strides[-1] else Mode.UNIFORM


class CFunction(NamedTuple):
    graph: Graph
    # For the graph's inputs, then its outputs.
    sources: Sequence[Source]
    extents: Shape
    pointer_count: int


def c_module(name: str, plan: CFunction, machine: Machine) -> Module:
    module = Module(machine)
    pointers = "".join(f"ptr %pointer{place}, " for place in range(plan.pointer_count))
    function = Function(module, f"void @{name}({pointers}i64 %count) nounwind")
    bases = [_base(module, source.home) for source in plan.sources]
    input_count = len(plan.graph.inputs)
    inputs = plan.sources[:input_count]

    graph, tables = tabulate(plan.graph, sum(it.is_scalar << n for n, it in enumerate(inputs)))
    entry_bytes = sum(table.function.outputs[0].dtype.itemsize for table in tables)
    if _TABLE_ENTRIES * entry_bytes > _MOST_TABLE_BYTES:
        graph, tables = plan.graph, ()
    loop = _Loop(function, graph, [*(it.mode for it in inputs), *[Mode.TABLE] * len(tables)])
    filled = [_fill(function, table, bases) for table in tables]

    def run(addresses: Sequence[str], count: str) -> None:
        loop.call([*addresses[:input_count], *filled, *addresses[input_count:]], count)

    if all(source.strides is None or source.is_scalar for source in plan.sources):
        run(bases, "%count")
    else:
        dtypes = [node.dtype for node in (*plan.graph.inputs, *plan.graph.outputs)]
        with function.loop(0, "%count", plan.extents[-1]) as start:
            position = _position(function, start, plan.extents)
            rows = [
                _row(function, base, dtype, source, start, position)
                for base, dtype, source in zip(bases, dtypes, plan.sources, strict=True)
            ]
            left = function.value(f"sub i64 %count, {start}")
            limits = [("i64", left), ("i64", str(plan.extents[-1]))]
            run(rows, function.call_external("i64", "llvm.umin.i64", limits))
    function.do("ret void")
    return module


class _Loop:
    """A vector loop, private to the object, and the caller's array of its operands."""

    def __init__(self, caller: Function, graph: Graph, modes: Sequence[Mode]) -> None:
        self._caller = caller
        self._symbol = add_loop(caller.module, graph, modes, linkage="internal")
        self._operands = caller.value(f"alloca ptr, i64 {len(modes) + len(graph.outputs)}")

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


def _fill(function: Function, table: Table, bases: Sequence[str]) -> str:
    type_ = memory_type(table.function.outputs[0].dtype)
    entries = function.value(f"alloca [{_TABLE_ENTRIES} x {type_}], align 16")
    scalars = [bases[place] for place in table.scalar_inputs]
    loop = _Loop(function, table.function, [Mode.STREAM, *[Mode.UNIFORM] * len(scalars)])
    loop.call([_base(function.module, table.codes.tobytes()), *scalars, entries], _TABLE_ENTRIES)
    return entries


def _position(function: Function, index: str, extents: Shape) -> list[str]:
    position = []
    for extent in reversed(extents):
        position.append(function.value(f"urem i64 {index}, {extent}"))
        index = function.value(f"udiv i64 {index}, {extent}")
    return position[::-1]


def _row(
    function: Function, base: str, dtype: DType, source: Source, start: str, position: Sequence[str]
) -> str:
    if source.strides is None:
        return function.element(memory_type(dtype), base, start)
    for along, stride in zip(position, source.strides, strict=True):
        base = function.element("i8", base, function.value(f"mul i64 {along}, {stride}"))
    return base
