"""The renderer for an exported object: `void NAME(inputs..., outputs..., size_t count)`.

It translates the CPU's driver. Temporary buffers are on the stack or in a workspace, and only NAME
is visible to the linker.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.codegen.cpu.driver import Driver, Instruction, Opcode
from tilewise.codegen.cpu.routines import add_routines
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.machine import Machine
from tilewise.codegen.llvm.sizes import operate, smaller
from tilewise.ir.loops import Program
from tilewise.ir.size_operators import Operator

# Every symbol that the module defines for itself starts like this.
_OWN_PREFIX = "@tilewise_"
# More than the hoisted work and the tables of an element-wise loop would overrun a small stack.
_MOST_STACK_BYTES = 2**15


class CFunction(NamedTuple):
    program: Program
    # The program's one size, for any value of which from 1 up it is right. None: it has no size.
    batch: int | None
    elements_in_one: int
    # For each argument and result: the position of a parameter, or contents that the object holds.
    sources: Sequence[int | bytes]
    pointer_count: int
    # With no `batch`: the bytes by which each of those moves on from one item to the next.
    steps: Sequence[int] = ()

    def driver(self) -> Driver:
        addresses = [buffer.address for buffer in self.program.buffers[: len(self.sources)]]
        return Driver(self.program, [[self.batch or 0], addresses])

    @property
    def workspace_bytes(self) -> int:
        """0 if the temporary buffers are on the stack."""
        count = sum(_temporary_bytes(self.driver()))
        return count if self.steps and count > _MOST_STACK_BYTES else 0


def _temporary_bytes(driver: Driver) -> tuple[int, int]:
    return driver.registers[driver.heap_bytes], driver.registers[driver.scratch_bytes]


def c_module_text(name: str, described: CFunction, machine: Machine) -> str:
    module, driver = Module(machine), described.driver()
    pointers = "".join(f"ptr %pointer{place}, " for place in range(described.pointer_count))
    last = ", ptr %workspace" if described.workspace_bytes else ""
    function = Function(module, f"void @EXPORTED({pointers}i64 %count{last}) nounwind")
    translation, value = _Translation(function, driver), function.value
    values, (heap_bytes, scratch_bytes) = translation.values, _temporary_bytes(driver)
    memory = "%workspace"
    if not last:
        memory = function.reserve(f"[{heap_bytes + scratch_bytes} x i8], align 16")
    values[driver.heap] = value(f"ptrtoint ptr {memory} to i64")
    values[driver.scratch] = value(f"add i64 {values[driver.heap]}, {heap_bytes}")
    bases = [value(f"ptrtoint ptr {_base(module, source)} to i64") for source in described.sources]
    count = values[driver.given[0]] = value(f"udiv i64 %count, {described.elements_in_one}")
    runs = count if described.steps else smaller(function, count, 1)
    with function.loop(0, runs) as item:
        for place, base in enumerate(bases):
            offset = value(f"mul i64 {item}, {described.steps[place] if described.steps else 0}")
            values[driver.given[1] + place] = value(f"add i64 {base}, {offset}")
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
