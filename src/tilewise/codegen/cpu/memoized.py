"""A loop over one 16-bit array, as look-ups in a table of its 65,536 results.

The routine fills the table at its first call, with the loop's own graph, so the bits are the same.
"""

from typing import NamedTuple

from tilewise.codegen.cpu.loop import LoopCode
from tilewise.codegen.cpu.part_vector import lane_numbers
from tilewise.codegen.cpu.routines import Routine
from tilewise.codegen.cpu.step import emit_vector
from tilewise.codegen.cpu.width import choose_width
from tilewise.codegen.llvm.builder import Function, Module, memory_type
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.operands import Pattern
from tilewise.ir.graph import Graph
from tilewise.passes.split import graph_cost

_ENTRIES = 2**16
# A look-up takes as long as this many primitives do on a whole vector.
_LOOKUP_COST = 2.2
# The entries that make one store.
_GROUP = 8


def has_few_inputs(loop: LoopCode) -> bool:
    if len(loop.operands) != 2 or len(loop.graph.inputs) != 1 or any(loop.combines):
        return False
    source, target = loop.operands
    are_dense = all(
        one.pattern is Pattern.DENSE_ROWS and one.dtype.isnative for one in loop.operands
    )
    return are_dense and source.dtype.itemsize == 2 and target.dtype.itemsize <= 4


class MemoizedLoop(NamedTuple):
    """It takes the loop's arguments, and is the loop itself where that is quicker."""

    loop: LoopCode

    @property
    def title(self) -> str:
        return "loop"

    def add_to(self, module: Module, name: str, linkage: str = "") -> None:
        graph = self.loop.graph
        lanes = choose_width(graph, module.machine).lanes
        if graph_cost(graph) <= _LOOKUP_COST * lanes:
            self.loop.add_to(module, name, linkage)
            return
        routine = Routine(module, name, linkage)
        function, read = routine.function, routine.next_argument
        columns, rows, _, _ = (read() for _ in range(4))
        sides = [(read("ptr"), read(), read()) for _ in self.loop.operands]
        item, table = memory_type(graph.outputs[0].dtype), f"@{name}.results"
        module.preamble[f"{table} = internal global [{_ENTRIES} x {item}] zeroinitializer"] = None
        _fill_once(function, graph, lanes, table)
        with function.loop(0, rows) as row:
            source, target = (
                function.element("i8", address, function.value(f"mul i64 {row}, {row_stride}"))
                for address, _, row_stride in sides
            )
            _look_up_row(function, item, table, source, target, columns)
        function.do("ret void")


def _fill_once(function: Function, graph: Graph, lanes: int, table: str) -> None:
    """Threads that come together all fill it, with the same values, and none waits."""
    value, flag, [output] = function.value, f"{table}.are_there", graph.outputs
    function.module.preamble[f"{flag} = internal global i8 0"] = None
    is_filled = value(f"load atomic i8, ptr {flag} acquire, align 1")
    with function.when(value(f"icmp eq i8 {is_filled}, 0"), rarely=True):
        with function.loop(0, _ENTRIES, lanes) as first:
            emitter = Emitter(function, lanes)
            firsts = function.splat("i16", value(f"trunc i64 {first} to i16"), lanes)
            codes = value(f"add <{lanes} x i16> {firsts}, {lane_numbers('i16', lanes)}")
            emitter.values[graph.inputs[0]] = [codes]
            emit_vector(emitter, graph)
            address = function.element(memory_type(output.dtype), table, first)
            emitter.store(output.dtype, emitter.values[output][0], address)
        function.do(f"store atomic i8 1, ptr {flag} release, align 1")


def _look_up_row(
    function: Function, item: str, table: str, source: str, target: str, columns: str
) -> None:
    """One load for each entry is twice as quick as a gather instruction."""
    value, group = function.value, f"<{_GROUP} x {item}>"
    whole = value(f"and i64 {columns}, {-_GROUP}")
    with function.loop(0, whole, _GROUP) as column:
        codes, vector = function.element("i16", source, column), "poison"
        for lane in range(_GROUP):
            number, place = divmod(lane, 4)
            if not place:
                # Loads are what is scarce. Unless it is volatile, LLVM makes four of this one.
                word = value(
                    f"load volatile i64, ptr {function.element('i64', codes, number)}, align 1"
                )
            code = value(f"and i64 {value(f'lshr i64 {word}, {16 * place}')}, {_ENTRIES - 1}")
            entry = function.load(item, table, code)
            vector = value(f"insertelement {group} {vector}, {item} {entry}, i32 {lane}")
        function.store(group, vector, function.element(item, target, column))
    with function.loop(whole, columns) as column:
        code = value(f"zext i16 {function.load('i16', source, column)} to i64")
        function.store(item, function.load(item, table, code), target, column)
