"""What the hand-written native code is written with: records, conditions and Python's C API."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewise.codegen.llvm.builder import Function, Module


def python_function(name: str) -> int:
    """The address of a function of Python's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


class Record:
    """Named 64-bit words at an address. Reading an attribute emits a load."""

    def __init__(self, function: Function, fields: Sequence[str], address: str) -> None:
        self._function, self._fields, self.address = function, fields, address

    def __getattr__(self, name: str) -> str:
        return self._function.load("i64", self.address, self._fields.index(name))

    def at(self, name: str) -> str:
        return self._function.element("i64", self.address, self._fields.index(name))

    def pointer(self, name: str) -> str:
        return self._function.load("ptr", self.address, self._fields.index(name))

    def set(self, type_: str = "i64", /, **values: str | int) -> None:
        for name, value in values.items():
            self._function.store(type_, str(value), self.address, self._fields.index(name))

    def nth(self, number: str) -> "Record":
        """In an array of such records."""
        address = self._function.element(f"[{len(self._fields)} x i64]", self.address, number)
        return Record(self._function, self._fields, address)


class Writer:
    def __init__(self, module: Module, header: str) -> None:
        self.function = Function(module, f"{header} nounwind")
        self.value, self.do = self.function.value, self.function.do
        self.load, self.store = self.function.load, self.function.store
        self.element, self.loop = self.function.element, self.function.loop

    def record(self, fields: Any, address: str | None = None) -> Record:
        """`fields` is a NamedTuple or its names. With no address, the record is on the stack."""
        names = getattr(fields, "_fields", fields)
        address = address or self.function.reserve(f"[{len(names)} x i64]")
        return Record(self.function, names, address)

    def call(self, result: str, callee: str, *arguments: str) -> str:
        call = f"call {result} {callee}({', '.join(arguments)})"
        if result != "void":
            return self.value(call)
        self.do(call)
        return ""

    def python(self, result: str, name: str, *arguments: str) -> str:
        return self.call(result, pointer(python_function(name)), *arguments)

    def jump(self, terminator: str) -> None:
        """Ends the block. Whatever follows is never reached."""
        self.do(terminator)
        self.function.start(self.function.fresh_name())

    @contextmanager
    def when(self, comparison: str) -> Iterator[None]:
        with self.function.when(self.value(f"icmp {comparison}")):
            yield

    @contextmanager
    def forever(self) -> Iterator[tuple[str, str]]:
        """Gives the branches that start the next turn, and that leave the loop."""
        top, after = self.function.fresh_name(), self.function.fresh_name()
        self.do(f"br label %{top}")
        self.function.start(top)
        yield f"br label %{top}", f"br label %{after}"
        self.do(f"br label %{top}")
        self.function.start(after)

    def atomic_load(self, address: str) -> str:
        return self.value(f"load atomic i64, ptr {address} acquire, align 8")

    def atomic_store(self, value: str | int, address: str) -> None:
        self.do(f"store atomic i64 {value}, ptr {address} release, align 8")

    def exchange(self, address: str, old: str | int, new: str | int) -> str:
        """Whether it held the old value, and so has got the new one."""
        pair = self.value(f"cmpxchg ptr {address}, i64 {old}, i64 {new} acq_rel acquire, align 8")
        return self.value(f"extractvalue {{i64, i1}} {pair}, 1")
