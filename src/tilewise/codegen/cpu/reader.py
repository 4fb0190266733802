"""The native code that reads Python's objects: arrays, tensors and numbers."""

from typing import Any

import numpy as np

from tilewise.codegen.cpu import objects
from tilewise.codegen.cpu.header import Kind, Parameter
from tilewise.codegen.cpu.native import Record, Writer, pointer
from tilewise.codegen.llvm.builder import Module


class ObjectWriter(Writer):
    def body(self, object_: str, fields: tuple[str, ...] = ("first",)) -> Record:
        return self.record(fields, self.element("i8", object_, objects.BODY))

    def type_of(self, object_: str) -> str:
        return self.load("ptr", self.element("i8", object_, objects.TYPE))

    def items(self, tuple_: str) -> str:
        return self.element("i8", tuple_, objects.TUPLE_ITEMS)

    def table(self, array: str, fields: Any) -> Record:
        return self.record(fields, self.body(array, objects.ARRAY).pointer("data"))

    def new_array(self, dtype: str, rank: str, shape: str, strides: str) -> str:
        self.python("void", "Py_IncRef", f"ptr {dtype}")
        return self.call(
            "ptr",
            pointer(objects.numpy_function("PyArray_NewFromDescr")),
            f"ptr {pointer(id(np.ndarray))}, ptr {dtype}, i32 {rank}, ptr {shape}, ptr {strides}",
            "ptr null, i32 0, ptr null",
        )


class Reader(ObjectWriter):
    """Whether some objects fit their parameters. If so, their registers are filled."""

    def __init__(self, module: Module) -> None:
        header = "internal i1 @read(ptr %parameters, ptr %objects, i64 %count, ptr %registers)"
        super().__init__(module, header)
        readers = {
            Kind.ARRAY: self._array,
            Kind.DLPACK: self._dlpack,
            Kind.NUMBER: self._number,
            Kind.INTEGER: self._integer,
            Kind.BOOL: self._bool,
        }
        with self.loop(0, "%count") as place:
            self._parameter = self.record(Parameter, "%parameters").nth(place)
            self._object = self.load("ptr", "%objects", place)
            self._own = self.element("i64", "%registers", self._parameter.register)
            self._require(
                f"eq ptr {self.type_of(self._object)}, {self._parameter.pointer('type_')}"
            )
            kind = self._parameter.kind
            for known, read in readers.items():
                with self.when(f"eq i64 {kind}, {int(known)}"):
                    read()
        self.do("ret i1 true")

    def _require(self, comparison: str) -> None:
        with self.when(f"eq i1 {self.value(f'icmp {comparison}')}, false"):
            self.jump("ret i1 false")

    def _take(self, data: str, shape: str, strides: str, unit: str) -> None:
        rank = self._parameter.rank
        self.store("ptr", data, self._own)
        sizes = self.element("i64", self._own, 1)
        steps = self.element("i64", sizes, rank)
        with self.loop(0, rank) as axis:
            self.store("i64", self.load("i64", shape, axis), sizes, axis)
            stride = self.value(f"mul i64 {self.load('i64', strides, axis)}, {unit}")
            self.store("i64", stride, steps, axis)

    def _array(self) -> None:
        array, parameter = self.body(self._object, objects.ARRAY), self._parameter
        self._require(
            f"eq i64 {self.body(array.pointer('dtype'), objects.DTYPE).code}, {parameter.code}"
        )
        self._require(
            f"eq i64 {self.value(f'and i64 {array.rank}, {2**32 - 1}')}, {parameter.rank}"
        )
        with self.when(f"ne i64 {parameter.detail}, 0"):
            self._require(f"ne i64 {self.value(f'and i64 {array.flags}, {objects.WRITEABLE}')}, 0")
        self._take(array.pointer("data"), array.pointer("shape"), array.pointer("strides"), "1")

    def _dlpack(self) -> None:
        view, parameter = self.record(objects.DLTENSOR), self._parameter
        arguments = f"ptr {self._object}, ptr {view.address}"
        with self.when(f"ne i32 {self.call('i32', parameter.pointer('detail'), arguments)}, 0"):
            # The long way gives a better message.
            self.python("void", "PyErr_Clear")
            self.jump("ret i1 false")
        self._require(f"eq i64 {view.device}, {objects.DLPACK_CPU}")
        self._require(f"eq i64 {view.dtype}, {parameter.code}")
        with self.when(f"ne i64 {parameter.itemsize}, 0"):
            self._require(f"ne i64 {view.data}, 0")
        data = self.element("i8", view.pointer("data"), view.byte_offset)
        self._take(data, view.pointer("shape"), view.pointer("strides"), parameter.itemsize)

    def _number(self) -> None:
        self.store("ptr", self.body(self._object).address, self._own)

    def _integer(self) -> None:
        overflow = self.function.reserve("i32")
        arguments = f"ptr {self._object}, ptr {overflow}"
        self._hold(self.python("i64", "PyLong_AsLongLongAndOverflow", arguments))
        self._require(f"eq i32 {self.load('i32', overflow)}, 0")

    def _bool(self) -> None:
        is_true = self.value(f"icmp eq ptr {self._object}, {pointer(id(True))}")
        self._hold(self.value(f"zext i1 {is_true} to i64"))

    def _hold(self, number: str) -> None:
        self.store("i64", number, self._own, 1)
        self.store("ptr", self.element("i64", self._own, 1), self._own)
