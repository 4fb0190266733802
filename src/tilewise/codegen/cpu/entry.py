"""The native entry: a whole call in machine code, from Python's objects to its results.

It is compiled once, as a built-in function `(entries, arguments, out)`. It makes the call by the
first entry that fits, and returns None if none does. An entry is a tuple that starts with an int64
array, which is a `Header`, and two functions of Python's:

- `begin(arguments, out, shapes)`, unless it is None, is called once the guards hold. It returns the
  results to be filled, or None to decline the call.
- `team(work)` is called for a large call, and returns a `Team` as an int64 array.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewise.codegen.cpu import objects
from tilewise.codegen.cpu.float_mode import default_float_mode
from tilewise.codegen.cpu.header import Header, Parameter, Team, VariableGuard
from tilewise.codegen.cpu.interpreter import (
    CONTEXT,
    RANGE_BYTES,
    WORK_BETWEEN_POLLS,
    add_interpreter,
)
from tilewise.codegen.cpu.native import Record, Writer, pointer
from tilewise.codegen.cpu.reader import ObjectWriter, Reader
from tilewise.codegen.llvm.builder import COMPILE_QUICKLY, Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import host
from tilewise.codegen.llvm.sizes import smaller

# About a microsecond. For less, giving up the GIL costs more than other threads gain.
_LEAST_WORK_WITHOUT_GIL = 200_000
# A thread's whole stack may be 32 KB. More comes from NumPy's allocator, which asks for huge pages.
_MOST_STACK_BYTES = 2**12
# No machine has this much, so asking for it raises MemoryError.
_MOST_HEAP_BYTES = 2**62
_ALIGNMENT = 128
# NumPy's own limit.
_MOST_AXES = 64
_METH_FASTCALL = 0x80
_NONE = pointer(id(None))
_BYTE = np.dtype(np.uint8)


_LIST = ("items", "length")


class NativeEntry(NamedTuple):
    call: Callable[[tuple[Any, ...], tuple[Any, ...], Any], Any]
    tile_address: int


@cache
def compiled_entry() -> NativeEntry:
    objects.check_layouts()
    # Every program's first call waits for this, and a call runs through most of it only once.
    module = Module(host(), COMPILE_QUICKLY)
    add_interpreter(module)
    Reader(module)
    _add_room(module)
    _Attempt(module)
    _add_entry(module)
    code = NativeFunction(module.text(), "entry", others=["tile"])
    name = ctypes.create_string_buffer(b"native_entry")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), code.address, _METH_FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function's `self` keeps alive all that it points to.
    return NativeEntry(make(definition, (code, name, definition), None), code.addresses["tile"])


@cache
def compiled_readers() -> tuple[NativeFunction, NativeFunction]:
    """For guards: what a cell and what a context variable hold. Python's own lend no reference."""
    made = []
    for name in ("PyCell_Get", "PyContextVar_Get"):
        module = Module(host())
        writer = Writer(module, "ptr @read(ptr %holder, ptr %unused)")
        if name == "PyCell_Get":
            held = writer.python("ptr", name, "ptr %holder")
        else:
            slot = writer.function.reserve("ptr")
            writer.python("i32", name, "ptr %holder", "ptr null", f"ptr {slot}")
            held = writer.load("ptr", slot)
        writer.python("void", "Py_DecRef", f"ptr {held}")
        writer.do(f"ret ptr {held}")
        made.append(NativeFunction(module.text(), "read"))
    return made[0], made[1]


def _add_room(module: Module) -> None:
    """Aligned memory in a new array, which `owner` gets. Null after an error."""
    writer = ObjectWriter(module, "internal ptr @room(i64 %size, ptr %owner) noinline")
    value, shape = writer.value, writer.function.reserve("i64")
    writer.store("i64", value(f"add i64 %size, {_ALIGNMENT}"), shape)
    array = writer.new_array(pointer(id(_BYTE)), "1", shape, "null")
    writer.store("ptr", array, "%owner")
    with writer.when(f"eq ptr {array}, null"):
        writer.jump("ret ptr null")
    data = writer.body(array, objects.ARRAY)
    gap = value(f"and i64 {value(f'sub i64 0, {data.data}')}, {_ALIGNMENT - 1}")
    writer.do(f"ret ptr {writer.element('i8', data.pointer('data'), gap)}")


class _Attempt(ObjectWriter):
    """One entry. It returns a new reference, null after an error, or None with no reference."""

    # The objects that an attempt may own when it ends.
    _OWNED = ("registers", "shapes", "results", "work", "team", "arena")

    def __init__(self, module: Module) -> None:
        super().__init__(module, "internal ptr @attempt(ptr %own_entry, ptr %arguments, ptr %out)")
        function, value = self.function, self.value
        header = self._header = self.table(self.load("ptr", self.items("%own_entry")), Header)
        self._owned, self._verdict = self.record(self._OWNED), function.reserve("ptr")
        self._end = function.fresh_name()
        self._owned.set(**dict.fromkeys(self._OWNED, 0))

        has_out = value(f"zext i1 {value(f'icmp ne ptr %out, {_NONE}')} to i64")
        self._require(f"eq i64 {has_out}, {header.takes_out}")
        self._registers = self._room(header.register_bytes, "registers")
        function.copy_bytes(self._registers, header.pointer("registers"), header.register_bytes)
        self._read_tuple("%arguments", "0", header.argument_count)
        with self.when(f"ne ptr %out, {_NONE}"):
            self._read_results("%out")
        self._require_variables()
        self._require(f"eq i1 {self._execute('measure', 'null')}, true")
        self._begin()
        with self.when(f"ne i64 {header.allocates}, 0"):
            self._allocate()
        self._run()
        self._finish()

    def _leave(self, verdict: str) -> None:
        self.store("ptr", verdict, self._verdict)
        self.jump(f"br label %{self._end}")

    def _require(self, comparison: str, otherwise: str = _NONE) -> None:
        with self.when(f"eq i1 {self.value(f'icmp {comparison}')}, false"):
            self._leave(otherwise)

    def _made(self, object_: str) -> str:
        self._require(f"ne ptr {object_}, null", "null")
        return object_

    def _register(self, number: str) -> str:
        return self.load("i64", self._registers, number)

    def _room(self, size: str, owner: str) -> str:
        is_small = self.value(f"icmp ule i64 {size}, {_MOST_STACK_BYTES}")
        cell, on_stack = (
            self.function.reserve("ptr"),
            self.value(f"select i1 {is_small}, i64 {size}, i64 0"),
        )
        self.store("ptr", self.value(f"alloca i8, i64 {on_stack}, align {_ALIGNMENT}"), cell)
        with self.when(f"eq i1 {is_small}, false"):
            made = self.call("ptr", "@room", f"i64 {size}", f"ptr {self._owned.at(owner)}")
            self.store("ptr", self._made(made), cell)
        return self.load("ptr", cell)

    def _parameter(self, number: str) -> Record:
        return self.record(Parameter, self._header.pointer("parameters")).nth(number)

    def _read(self, items: str, first: str, count: str) -> None:
        arguments = f"ptr {self._parameter(first).address}, ptr {items}, i64 {count}"
        self._require(
            f"eq i1 {self.call('i1', '@read', arguments, f'ptr {self._registers}')}, true"
        )

    def _read_tuple(self, values: str, first: str, count: str) -> None:
        self._require(f"eq ptr {self.type_of(values)}, {pointer(id(tuple))}")
        self._require(f"eq i64 {self.body(values).first}, {count}")
        self._read(self.items(values), first, count)

    def _result_count(self) -> str:
        return self.value(f"sub i64 {self._header.parameter_count}, {self._header.argument_count}")

    def _read_results(self, results: str) -> None:
        header, cell = self._header, self.function.reserve("ptr")
        with self.when(f"eq i64 {header.returns_tuple}, 0"):
            self.store("ptr", results, cell)
            self._read(cell, header.argument_count, "1")
        with self.when(f"ne i64 {header.returns_tuple}, 0"):
            self._read_tuple(results, header.argument_count, self._result_count())

    def _require_variables(self) -> None:
        with self.loop(0, self._header.variable_count) as number:
            guard = self.record(VariableGuard, self._header.pointer("variables")).nth(number)
            holders = (f"ptr {guard.pointer(name)}" for name in ("first", "second"))
            found = self.call("ptr", guard.pointer("function"), *holders)
            self._require(f"eq ptr {found}, {guard.pointer('expected')}")

    def _execute(self, part: str, context: str) -> str:
        code = f"ptr {self._header.pointer(part)}, i64 {getattr(self._header, f'{part}_count')}"
        return self.call("i1", "@execute", code, f"ptr {self._registers}, ptr {context}")

    def _shape(self, number: str) -> Record:
        return self.record(_LIST, self._header.pointer("shapes")).nth(number)

    def _size(self, shape: Record, axis: str) -> str:
        return self._register(self.load("i64", shape.pointer("items"), axis))

    def _call_python(self, function: str, *arguments: str) -> str:
        given = self.function.reserve(f"[{len(arguments)} x ptr]")
        for place, argument in enumerate(arguments):
            self.store("ptr", argument, given, place)
        call = f"ptr {function}, ptr {given}, i64 {len(arguments)}, ptr null"
        return self._made(self.python("ptr", "PyObject_Vectorcall", call))

    def _begin(self) -> None:
        header, begin = self._header, self.load("ptr", self.items("%own_entry"), 1)
        with self.when(f"ne ptr {begin}, {_NONE}"):
            shapes = self._made(self.python("ptr", "PyTuple_New", f"i64 {header.shape_count}"))
            self._owned.set("ptr", shapes=shapes)
            with self.loop(0, header.shape_count) as number:
                shape = self._shape(number)
                sizes = self._made(self.python("ptr", "PyTuple_New", f"i64 {shape.length}"))
                self.store("ptr", sizes, self.items(shapes), number)
                with self.loop(0, shape.length) as axis:
                    size = self.python(
                        "ptr", "PyLong_FromLongLong", f"i64 {self._size(shape, axis)}"
                    )
                    self.store("ptr", self._made(size), self.items(sizes), axis)
            results = self._call_python(begin, "%arguments", "%out", shapes)
            self._owned.set("ptr", results=results)
            self._require(f"ne ptr {results}, {_NONE}")
            is_made = self.value(f"or i64 {header.takes_out}, {header.allocates}")
            with self.when(f"eq i64 {is_made}, 0"):
                self._read_results(results)

    def _slots(self) -> str:
        """Where the results are: in their tuple, or else the one is all that is owned."""
        is_tuple = self.value(f"icmp ne i64 {self._header.returns_tuple}, 0")
        items, own = self.items(self._owned.pointer("results")), self._owned.at("results")
        return self.value(f"select i1 {is_tuple}, ptr {items}, ptr {own}")

    def _allocate(self) -> None:
        header, count = self._header, self._result_count()
        with self.when(f"ne i64 {self._owned.results}, 0"):
            self.python("void", "Py_DecRef", f"ptr {self._owned.pointer('results')}")
            self._owned.set(results=0)
        with self.when(f"ne i64 {header.returns_tuple}, 0"):
            self._owned.set(
                "ptr", results=self._made(self.python("ptr", "PyTuple_New", f"i64 {count}"))
            )
        layout = [self.function.reserve(f"[{_MOST_AXES} x i64]") for _ in range(2)]
        slots = self._slots()
        with self.loop(0, count) as number:
            parameter = self._parameter(self.value(f"add i64 {header.argument_count}, {number}"))
            first = self._shape(self.value(f"mul i64 {number}, 2"))
            with self.loop(0, parameter.rank) as axis:
                for numbers, shape in zip(layout, (first, first.nth("1")), strict=True):
                    self.store("i64", self._size(shape, axis), numbers, axis)
            rank = self.value(f"trunc i64 {parameter.rank} to i32")
            array = self._made(self.new_array(parameter.pointer("detail"), rank, *layout))
            self.store("ptr", array, slots, number)
            self.store(
                "i64", self.body(array, objects.ARRAY).data, self._registers, parameter.register
            )

    def _run(self) -> None:
        header, value, context = self._header, self.value, self.record(CONTEXT)
        work, polls = self._register(header.work), self.function.reserve("i64")
        context.set(threads=1, thread_state=0, is_stopped=0)
        self.store("i64", "0", polls)
        with self.when(f"uge i64 {work}, {header.least_shared_work}"):
            number = self._made(self.python("ptr", "PyLong_FromUnsignedLongLong", f"i64 {work}"))
            self._owned.set("ptr", work=number)
            self._owned.set(
                "ptr", team=self._call_python(self.load("ptr", self.items("%own_entry"), 2), number)
            )
            team = self.table(self._owned.pointer("team"), Team)
            context.set(**{name: getattr(team, name) for name in Team._fields if name != "polls"})
            context.set(work_until_poll=WORK_BETWEEN_POLLS, scratch_register=header.scratch)
            self.store("i64", team.polls, polls)

        # The arena has the heap, and then each thread's area. One thread needs only its scratch.
        has_team = value(f"icmp sgt i64 {context.threads}, 1")
        front = value(f"add i64 {header.register_bytes}, {RANGE_BYTES}")
        front = value(f"select i1 {has_team}, i64 {front}, i64 0")
        area = value(f"add i64 {front}, {self._register(header.scratch_bytes)}")
        area = value(f"and i64 {value(f'add i64 {area}, {_ALIGNMENT - 1}')}, {-_ALIGNMENT}")
        heap = smaller(self.function, self._register(header.heap_bytes), _MOST_HEAP_BYTES)
        size = value(f"add i64 {heap}, {value(f'mul i64 {area}, {context.threads}')}")
        arena = self._room(size, "arena")
        areas = self.element("i8", arena, heap)
        context.set("ptr", areas=areas)
        context.set(area_bytes=area, register_bytes=header.register_bytes)
        self.store("ptr", arena, self._registers, header.heap)
        self.store("ptr", self.element("i8", areas, front), self._registers, header.scratch)

        thread, frees_gil = (
            self.function.reserve("ptr"),
            f"uge i64 {work}, {_LEAST_WORK_WITHOUT_GIL}",
        )
        with self.when(frees_gil):
            self.store("ptr", self.python("ptr", "PyEval_SaveThread"), thread)
            with self.when(f"ne i64 {self.load('i64', polls)}, 0"):
                context.set(thread_state=self.load("i64", thread))
        with default_float_mode(self.function):
            has_ended = self._execute("run", context.address)
        with self.when(frees_gil):
            self.python("void", "PyEval_RestoreThread", f"ptr {self.load('ptr', thread)}")
        self._require(f"eq i1 {has_ended}, true", "null")

    def _finish(self) -> None:
        with self.when(f"ne ptr %out, {_NONE}"):
            self.python("void", "Py_IncRef", "ptr %out")
            self._leave("%out")
        with self.when(f"ne i64 {self._header.gives_scalars}, 0"):
            slots, as_scalar = self._slots(), pointer(objects.numpy_function("PyArray_Return"))
            with self.loop(0, self._result_count()) as number:
                scalar = self.call("ptr", as_scalar, f"ptr {self.load('ptr', slots, number)}")
                self.store("ptr", scalar, slots, number)
                self._made(scalar)
        self.store("ptr", self._owned.pointer("results"), self._verdict)
        self._owned.set(results=0)
        self.do(f"br label %{self._end}")
        self.function.start(self._end)
        with self.loop(0, len(self._OWNED)) as number:
            owned = self.load("ptr", self._owned.address, number)
            with self.when(f"ne ptr {owned}, null"):
                self.python("void", "Py_DecRef", f"ptr {owned}")
        self.do(f"ret ptr {self.load('ptr', self._verdict)}")


def _add_entry(module: Module) -> None:
    writer = ObjectWriter(module, "ptr @entry(ptr %self, ptr %given, i64 %count)")
    entries, arguments, out = (writer.load("ptr", "%given", place) for place in range(3))
    with writer.loop(0, writer.body(entries).first) as place:
        entry = writer.load("ptr", writer.items(entries), place)
        results = writer.call("ptr", "@attempt", f"ptr {entry}, ptr {arguments}, ptr {out}")
        with writer.when(f"ne ptr {results}, {_NONE}"):
            writer.jump(f"ret ptr {results}")
    writer.python("void", "Py_IncRef", f"ptr {_NONE}")
    writer.do(f"ret ptr {_NONE}")
