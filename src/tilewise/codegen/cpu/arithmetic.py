"""A driver's arithmetic and guards as machine code, for what runs in each round of a loop."""

from typing import NamedTuple

from tilewise.codegen.cpu.driver import Instruction, Opcode
from tilewise.codegen.cpu.routines import Routine
from tilewise.codegen.llvm.builder import Module
from tilewise.codegen.llvm.sizes import operate
from tilewise.ir.size_operators import Operator


class Arithmetic(NamedTuple):
    """A routine with no arguments. The register `verdict` gets 1 if all guards hold, else 0."""

    instructions: tuple[Instruction, ...]
    verdict: int
    # The registers that other instructions read.
    results: frozenset[int]

    @property
    def title(self) -> str:
        return "arithmetic"

    def add_to(self, module: Module, name: str, linkage: str = "") -> None:
        function, holds = Routine(module, name, linkage).function, "true"
        value, known = function.value, dict[int, str]()

        def read(register: int) -> str:
            return known.get(register) or function.load("i64", "%registers", register)

        for opcode, target, first, second, high in self.instructions:
            if opcode in (Opcode.WITHIN, Opcode.OUTSIDE):
                difference = value(f"sub i64 {read(first)}, {read(second)}")
                above = value(f"sub i64 {difference}, {target}")
                comparison = "ule" if opcode == Opcode.WITHIN else "ugt"
                passes = value(f"icmp {comparison} i64 {above}, {high - target}")
                holds = value(f"and i1 {holds}, {passes}")
                continue
            if opcode == Opcode.LOAD:
                known[target] = function.load("i64", value(f"inttoptr i64 {read(first)} to ptr"))
            else:
                known[target] = operate(function, Operator(opcode), read(first), read(second))
            if target in self.results:
                function.store("i64", known[target], "%registers", target)
        function.store("i64", value(f"zext i1 {holds} to i64"), "%registers", self.verdict)
        function.do("ret void")
