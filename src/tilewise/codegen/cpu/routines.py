"""How a driver calls the code of a loop or a copy.

    void routine(int64_t *registers, const int64_t *arguments)

Each argument is the number of a register, so a call moves nothing.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Protocol

from tilewise.codegen.llvm.builder import Module, vector_function
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import Machine


class Code(Hashable, Protocol):
    @property
    def title(self) -> str: ...

    def add_to(self, module: Module, name: str, linkage: str = "") -> None: ...


class Routine:
    def __init__(self, module: Module, name: str, linkage: str) -> None:
        signature = f"{linkage} void @{name}(ptr %registers, ptr %arguments)"
        self.function, self._count = vector_function(module, signature), 0

    def next_argument(self, type_: str = "i64") -> str:
        register = self.function.load("i64", "%arguments", self._count)
        self._count += 1
        return self.function.load(type_, "%registers", register)


@lru_cache(maxsize=1024)
def compiled_routine(code: Code, machine: Machine) -> NativeFunction:
    module = Module(machine)
    code.add_to(module, "tilewise_routine")
    return NativeFunction(module.text(), "tilewise_routine", machine)


def add_routines(module: Module, codes: Iterable[Code], linkage: str = "") -> dict[Code, str]:
    """Each once. Returns their names."""
    distinct = enumerate(dict.fromkeys(codes))
    names = {code: f"tilewise_{number}_{code.title}" for number, code in distinct}
    for code, name in names.items():
        code.add_to(module, name, linkage)
    return names
