"""The renderer for an exported object: `void NAME(inputs..., outputs..., size_t count)`.

It translates the CPU's driver. Temporary buffers are on the stack, and only NAME is visible to the
linker.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.codegen.cpu.driver import Driver, Instruction, Opcode
from tilewise.codegen.cpu.routines import add_routines
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.machine import Machine
from tilewise.codegen.llvm.sizes import operate
from tilewise.ir.loops import Program
from tilewise.ir.symbols import Operator

# Every symbol that the module defines for itself starts like this.
_OWN_PREFIX = "@tilewise_"


class CFunction(NamedTuple):
    """Its program has one size, `batch`, and is right for any value of that from 1 up."""

    program: Program
    batch: int
    elements_in_one: int
    # For each argument and result: the position of a parameter, or contents that the object holds.
    sources: Sequence[int | bytes]
    pointer_count: int


def c_module_text(name: str, described: CFunction, machine: Machine) -> str:
    program, batch, elements_in_one, sources, pointer_count = described
    module = Module(machine)
    pointers = "".join(f"ptr %pointer{place}, " for place in range(pointer_count))
    function = Function(module, f"void @EXPORTED({pointers}i64 %count) nounwind")
    addresses = [buffer.address for buffer in program.buffers[: len(sources)]]
    driver = Driver(program, [[batch], addresses])
    translation = _Translation(function, driver)
    values = translation.values
    for register, source in enumerate(sources, driver.given[1]):
        values[register] = function.value(f"ptrtoint ptr {_base(module, source)} to i64")
    heap = function.reserve(f"[{values[driver.heap_bytes]} x i8], align 16")
    values[driver.heap] = function.value(f"ptrtoint ptr {heap} to i64")
    count = values[driver.given[0]] = function.value(f"udiv i64 %count, {elements_in_one}")
    with function.when(function.value(f"icmp ne i64 {count}, 0")):
        translation.emit([*driver.measure, *driver.run])
    function.do("ret void")
    # With a dot in it, no symbol of ours can equal a C identifier.
    return module.text().replace(_OWN_PREFIX, "@tilewise.").replace("@EXPORTED(", f"@{name}(", 1)


class _Translation:
    def __init__(self, function: Function, driver: Driver) -> None:
        self._function, self._calls = function, driver.calls
        self.values = list(map(str, driver.registers))
        self._names = add_routines(function.module, (call.code for call in self._calls), "internal")
        most = max((len(call.arguments) for call in self._calls), default=0)
        self._arguments = function.reserve(f"[{most} x i64]")
        numbers = ", ".join(f"i64 {number}" for number in range(most))
        function.module.preamble[
            f"@tilewise_in_order = private constant [{most} x i64] [{numbers}]"
        ] = None

    def emit(self, instructions: Sequence[Instruction]) -> None:
        function, values, place = self._function, self.values, 0
        while place < len(instructions):
            opcode, target, first, second, length = instructions[place]
            place += 1 + length
            if opcode == Opcode.CALL:
                code, arguments = self._calls[target]
                for number, register in enumerate(arguments):
                    function.store("i64", values[register], self._arguments, number)
                given = f"ptr {self._arguments}, ptr @tilewise_in_order"
                function.do(f"call void @{self._names[code]}({given})")
            elif opcode == Opcode.SERIAL:
                with function.loop(0, values[first]) as values[target]:
                    self.emit(instructions[place - length : place])
            else:
                values[target] = operate(function, Operator(opcode), values[first], values[second])


def _base(module: Module, source: int | bytes) -> str:
    if isinstance(source, int):
        return f"%pointer{source}"
    symbol = f"@tilewise_data{len(module.preamble)}"
    escaped = "\\" + source.hex("\\") if source else ""
    module.preamble[f'{symbol} = private constant [{len(source)} x i8] c"{escaped}", align 16'] = (
        None
    )
    return symbol
