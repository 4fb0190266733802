"""A whole small call in machine code: recognize its layouts, test for overlap, and walk.

In Python those steps take several times as long as the work. This is compiled once, as a built-in
function `(shortcuts, arguments, out)`, which returns None if no shortcut fits the call.

A shortcut is a tuple that starts with a table and a function. The table is an int64 array: a
`Header`, and what that points to. The function, if it is not None, is called with the arguments and
`out` once those have been recognized. It returns the results to be filled, or None to decline.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from tilewise.codegen.cpu.walker import ARRAY_DATA, TUPLE_ITEMS, compiled_walk
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import host

# NumPy's own limit on a ufunc's operands.
MOST_VALUES = 64


class Header(NamedTuple):
    """A call's values are its arguments and then its results. Lists are given by their address."""

    walk_table: int
    tile_count: int
    frees_gil: int
    takes_out: int
    returns_tuple: int
    argument_count: int
    value_count: int
    # A `Pattern` for each value.
    patterns: int
    # Each of the walk's operands: the number of a value, or else the address of an array object.
    operand_count: int
    operands: int
    hazard_count: int
    hazards: int
    # A `Guard` for each thing, besides the arguments, that must be as it was.
    guard_count: int = 0
    guards: int = 0


class Guard(NamedTuple):
    """It holds if `function(first, second)`, which returns a borrowed object, gives this one."""

    function: int
    first: int
    second: int
    expected: int


class Kind(IntEnum):
    ARRAY = 0
    # Any array whose type has DLPack's table of C functions.
    DLPACK = 1
    # A Python float or a NumPy scalar, which holds its number where an array holds its address.
    NUMBER = 2
    INTEGER = 3
    BOOL = 4


class Pattern(NamedTuple):
    kind: Kind
    type_: int
    # ARRAY: the address of the dtype. DLPACK: the rank and dtype, as one word of a DLTensor.
    dtype: int = 0
    rank: int = 0
    # The shape, and then the strides.
    extents: int = 0
    # ARRAY: whether it is to be written. DLPACK: the function that fills a DLTensor.
    detail: int = 0


# Fixed by the C ABIs, and counted in words. Those of NumPy start after the object's header.
_OBJECT_TYPE, _TUPLE_LENGTH = ARRAY_DATA // 8 - 1, ARRAY_DATA // 8
_ARRAY = {"data": 0, "rank": 1, "shape": 2, "strides": 3, "dtype": 5, "flags": 6}
DLTENSOR = {"data": 0, "device": 1, "dtype": 2, "shape": 3, "strides": 4, "byte_offset": 5}
_DLPACK_CPU = 1
_WRITEABLE, _WARNS_ON_WRITE = 1 << 10, -(1 << 31)
_METH_FASTCALL = 0x80


@cache
def compiled_shortcut() -> Callable[[tuple[Any, ...], tuple[Any, ...], Any], Any]:
    module = Module(host())
    _Recognizer(module)
    _Attempt(module)
    _entry(module)
    code = NativeFunction(module.text(), "shortcut")
    name = ctypes.create_string_buffer(b"shortcut")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), code.address, _METH_FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function's `self` keeps alive all that it points to.
    return make(definition, (code, name, definition), None)  # type: ignore[no-any-return]


@cache
def compiled_readers() -> tuple[NativeFunction, NativeFunction]:
    """For guards: what a cell and what a context variable hold. Python's own lend no reference."""
    made = []
    for name in ("PyCell_Get", "PyContextVar_Get"):
        module = Module(host())
        writer = _Writer(module, "ptr @read(ptr %holder, ptr %unused)", "")
        if name == "PyCell_Get":
            held = writer.python("ptr", name, "ptr %holder")
        else:
            slot = writer.function.reserve("ptr")
            writer.python("i32", name, "ptr %holder", "ptr null", f"ptr {slot}")
            held = writer.load("ptr", slot)
        writer.python("void", "Py_DecRef", f"ptr {held}")
        writer.function.do(f"ret ptr {held}")
        made.append(NativeFunction(module.text(), "read"))
    return made[0], made[1]


def python_function(name: str) -> int | None:
    """The address of a function of Python's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


def _at(address: int | None) -> str:
    return f"inttoptr (i64 {address} to ptr)"


_NONE = _at(id(None))


class _Writer:
    def __init__(self, module: Module, header: str, failure: str) -> None:
        self.function = Function(module, f"{header} nounwind")
        self.value, self.load = self.function.value, self.function.load
        self._failure = failure

    def python(self, result: str, name: str, *arguments: str) -> str:
        """Call a function of Python's C API."""
        call = f"call {result} {_at(python_function(name))}({', '.join(arguments)})"
        if result != "void":
            return self.value(call)
        self.function.do(call)
        return ""

    def leave(self, result: str) -> None:
        self.function.do(f"ret {result}")
        self.function.start(self.function.fresh_name())

    @contextmanager
    def when(self, comparison: str) -> Iterator[None]:
        with self.function.when(self.value(f"icmp {comparison}")):
            yield

    def require(self, comparison: str) -> None:
        with self.when(f"eq i1 {self.value(f'icmp {comparison}')}, false"):
            self.leave(self._failure)

    def word(self, type_: str, base: str, place: int) -> str:
        return self.load(type_, self.function.element("i64", base, place))

    def items(self, tuple_: str) -> str:
        return self.function.element("i8", tuple_, TUPLE_ITEMS)


class _Recognizer(_Writer):
    """Whether an object fits a pattern. If so, `slot` gets the address of its elements.

    The word after `slot` is room for the value of an integer.
    """

    def __init__(self, module: Module) -> None:
        header = "internal i1 @fits(ptr %pattern, ptr %object, ptr %slot)"
        super().__init__(module, header, "i1 false")
        self.require(f"eq ptr {self.load('ptr', '%object', _OBJECT_TYPE)}, {self._own('type_')}")
        self._body = self.function.element("i8", "%object", ARRAY_DATA)
        readers: dict[Kind, Callable[[], str]] = {
            Kind.ARRAY: self._array,
            Kind.DLPACK: self._dlpack,
            Kind.NUMBER: lambda: self._body,
            Kind.INTEGER: self._integer,
            Kind.BOOL: self._bool,
        }
        for kind, read in readers.items():
            with self.when(f"eq i64 {self._own('kind', 'i64')}, {int(kind)}"):
                self.function.store("ptr", read(), "%slot")
                self.leave("i1 true")
        self.function.do("ret i1 false")

    def _own(self, name: str, type_: str = "ptr") -> str:
        return self.word(type_, "%pattern", Pattern._fields.index(name))

    def _require_extents(self, shape: str, strides: str) -> None:
        rank, wanted = self._own("rank", "i64"), self._own("extents")
        for given, own in ((shape, wanted), (strides, self.function.element("i64", wanted, rank))):
            with self.function.loop(0, rank) as axis:
                extent = self.load("i64", given, axis)
                self.require(f"eq i64 {extent}, {self.load('i64', own, axis)}")

    def _array(self) -> str:
        def field(name: str, type_: str = "ptr") -> str:
            return self.word(type_, self._body, _ARRAY[name])

        self.require(f"eq ptr {field('dtype')}, {self._own('dtype')}")
        self.require(f"eq i32 {field('rank', 'i32')}, {self._own('rank', 'i32')}")
        self._require_extents(field("shape"), field("strides"))
        with self.when(f"ne i64 {self._own('detail', 'i64')}, 0"):
            flags = self.value(f"and i32 {field('flags', 'i32')}, {_WRITEABLE | _WARNS_ON_WRITE}")
            self.require(f"eq i32 {flags}, {_WRITEABLE}")
        return field("data")

    def _dlpack(self) -> str:
        view = self.function.reserve(f"[{len(DLTENSOR)} x i64]")

        def field(name: str, type_: str = "ptr") -> str:
            return self.load(type_, view, DLTENSOR[name])

        status = self.value(f"call i32 {self._own('detail')}(ptr %object, ptr {view})")
        with self.when(f"ne i32 {status}, 0"):
            # The long way gives a better message.
            self.python("void", "PyErr_Clear")
            self.leave("i1 false")
        self.require(f"eq i64 {field('device', 'i64')}, {_DLPACK_CPU}")
        self.require(f"eq ptr {field('dtype')}, {self._own('dtype')}")
        self._require_extents(field("shape"), field("strides"))
        self.require(f"ne ptr {field('data')}, null")
        return self.function.element("i8", field("data"), field("byte_offset", "i64"))

    def _integer(self) -> str:
        overflow = self.function.reserve("i32")
        number = self.python(
            "i64", "PyLong_AsLongLongAndOverflow", "ptr %object", f"ptr {overflow}"
        )
        self.require(f"eq i32 {self.load('i32', overflow)}, 0")
        return self._held(number)

    def _bool(self) -> str:
        is_true = self.value(f"icmp eq ptr %object, {_at(id(True))}")
        return self._held(self.value(f"zext i1 {is_true} to i64"))

    def _held(self, number: str) -> str:
        self.function.store("i64", number, "%slot", 1)
        return self.function.element("i64", "%slot", 1)


class _Attempt(_Writer):
    """One shortcut. It returns a new reference, null after an error, or None with no reference."""

    def __init__(self, module: Module) -> None:
        header = "internal ptr @attempt(ptr %shortcut, ptr %call)"
        super().__init__(module, header, f"ptr {_NONE}")
        function, value = self.function, self.value
        arguments, out = (self.load("ptr", "%call", place) for place in range(2))
        table, begin = (self.load("ptr", self.items("%shortcut"), place) for place in range(2))
        self._table = self.load("ptr", function.element("i8", table, ARRAY_DATA))
        self._slots = function.reserve(f"[{MOST_VALUES} x [2 x i64]]")
        count, takes_out = self._own("argument_count"), self._own("takes_out")

        has_out = value(f"zext i1 {value(f'icmp ne ptr {out}, {_NONE}')} to i64")
        self.require(f"eq i64 {has_out}, {takes_out}")
        self._require_tuple(arguments, "0", count)
        self._require_guards()
        results = function.reserve("ptr")
        function.store("ptr", out, results)
        with self.when(f"ne i64 {takes_out}, 0"):
            self._require_results(results)
            self._require_no_hazard()
        with self.when(f"eq ptr {begin}, {_NONE}"):
            self.python("void", "Py_IncRef", f"ptr {out}")
        with self.when(f"ne ptr {begin}, {_NONE}"):
            made = self.python(
                "ptr", "PyObject_Vectorcall", f"ptr {begin}", "ptr %call", "i64 2", "ptr null"
            )
            function.store("ptr", made, results)
            with self.when(f"eq ptr {made}, null"):
                self.leave("ptr null")
            # From here on, giving up must drop that reference.
            self._failure = "owned"
            self._owned = made
            self.require(f"ne ptr {made}, {_NONE}")
            with self.when(f"eq i64 {takes_out}, 0"):
                self._require_results(results)
        self._walk()
        function.do(f"ret ptr {self.load('ptr', results)}")

    def leave(self, result: str) -> None:
        if result == "owned":
            self.python("void", "Py_DecRef", f"ptr {self._owned}")
            result = f"ptr {_NONE}"
        super().leave(result)

    def _own(self, name: str, type_: str = "i64") -> str:
        return self.load(type_, self._table, Header._fields.index(name))

    def _slot(self, number: str) -> str:
        return self.function.element("[2 x i64]", self._slots, number)

    def _require_fit(self, number: str, value: str) -> None:
        record = f"[{len(Pattern._fields)} x i64]"
        pattern = self.function.element(record, self._own("patterns", "ptr"), number)
        fits = self.value(f"call i1 @fits(ptr {pattern}, ptr {value}, ptr {self._slot(number)})")
        self.require(f"eq i1 {fits}, true")

    def _require_tuple(self, values: str, first: str, stop: str) -> None:
        self.require(f"eq ptr {self.load('ptr', values, _OBJECT_TYPE)}, {_at(id(tuple))}")
        length = self.load("i64", values, _TUPLE_LENGTH)
        self.require(f"eq i64 {self.value(f'add i64 {first}, {length}')}, {stop}")
        with self.function.loop(0, length) as place:
            number = self.value(f"add i64 {first}, {place}")
            self._require_fit(number, self.load("ptr", self.items(values), place))

    def _require_results(self, cell: str) -> None:
        results, first = self.load("ptr", cell), self._own("argument_count")
        with self.when(f"eq i64 {self._own('returns_tuple')}, 0"):
            self._require_fit(first, results)
        with self.when(f"ne i64 {self._own('returns_tuple')}, 0"):
            self._require_tuple(results, first, self._own("value_count"))

    def _require_guards(self) -> None:
        record = f"[{len(Guard._fields)} x ptr]"
        with self.function.loop(0, self._own("guard_count")) as index:
            guard = self.function.element(record, self._own("guards", "ptr"), index)
            function, first, second, expected = (self.load("ptr", guard, at) for at in range(4))
            found = self.value(f"call ptr {function}(ptr {first}, ptr {second})")
            self.require(f"eq ptr {found}, {expected}")

    def _require_no_hazard(self) -> None:
        """Each is a `schedule.overlap.Hazard`."""
        value = self.value
        with self.function.loop(0, self._own("hazard_count")) as index:
            hazard = self.function.element("[5 x i64]", self._own("hazards", "ptr"), index)
            source, target, start, stop, may_coincide = (
                self.load("i64", hazard, place) for place in range(5)
            )
            read, written = (self.load("i64", self._slot(it)) for it in (source, target))
            distance = value(f"sub i64 {read}, {written}")
            with (
                self.when(f"sge i64 {distance}, {start}"),
                self.when(f"slt i64 {distance}, {stop}"),
            ):
                self.require(f"eq i64 {distance}, 0")
                self.require(f"ne i64 {may_coincide}, 0")

    def _walk(self) -> None:
        function = self.function
        # The walk reads a tuple of arrays. It finds each slot where it expects an array's address.
        arrays, thread = function.reserve(f"[{MOST_VALUES} x ptr]"), function.reserve("ptr")
        with function.loop(0, self._own("operand_count")) as operand:
            word = self.load("i64", self._own("operands", "ptr"), operand)
            function.store("i64", word, arrays, operand)
            with self.when(f"ult i64 {word}, {MOST_VALUES}"):
                stand_in = function.element("i8", self._slot(word), -ARRAY_DATA)
                function.store("ptr", stand_in, arrays, operand)
        as_tuple = function.element("i8", arrays, -TUPLE_ITEMS)
        frees_gil = f"ne i64 {self._own('frees_gil')}, 0"
        with self.when(frees_gil):
            function.store("ptr", self.python("ptr", "PyEval_SaveThread"), thread)
        function.do(
            f"call void {_at(compiled_walk().address)}(ptr {self._own('walk_table', 'ptr')}, "
            f"ptr {as_tuple}, i64 0, i64 {self._own('tile_count')})"
        )
        with self.when(frees_gil):
            self.python("void", "PyEval_RestoreThread", f"ptr {self.load('ptr', thread)}")


def _entry(module: Module) -> None:
    writer = _Writer(module, "ptr @shortcut(ptr %self, ptr %given, i64 %count)", "")
    function, shortcuts = writer.function, writer.load("ptr", "%given")
    call = function.element("ptr", "%given", 1)
    with function.loop(0, writer.load("i64", shortcuts, _TUPLE_LENGTH)) as place:
        shortcut = writer.load("ptr", writer.items(shortcuts), place)
        results = writer.value(f"call ptr @attempt(ptr {shortcut}, ptr {call})")
        with writer.when(f"ne ptr {results}, {_NONE}"):
            writer.leave(f"ptr {results}")
    writer.python("void", "Py_IncRef", f"ptr {_NONE}")
    function.do(f"ret ptr {_NONE}")
