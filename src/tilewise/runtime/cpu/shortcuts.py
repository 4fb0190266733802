"""The tables that let machine code make a small call by itself: see codegen/cpu/shortcut.py."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.codegen.cpu.shortcut import (
    DLTENSOR,
    MOST_VALUES,
    Guard,
    Header,
    Kind,
    Pattern,
    compiled_readers,
    python_function,
)
from tilewise.ir.dtypes import Array
from tilewise.runtime.cpu.call import CpuCall

# From the arguments and `out` to the results that are to be filled, or None to decline.
Begin: TypeAlias = Callable[[tuple[Any, ...], Any], Any]

# About two microseconds. For less, giving up the GIL costs more than other threads gain.
_LEAST_WORK_WITHOUT_GIL = 100_000
# In DLPack's table of C functions, by words: its version, and `dltensor_from_py_object_no_sync`.
_DLPACK_MAJOR_VERSION, _DLPACK_VIEW = 1, 5

_NOTHING = object()

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_View = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class Shortcut(NamedTuple):
    table: Array
    begin: Begin | None
    # The table holds bare addresses, so what they point to is kept here.
    kept: list[object]


class Guards:
    """What a shortcut is to test besides its arguments: that variables hold what they do now."""

    def __init__(self) -> None:
        self._guards: dict[Guard, object] = {}

    def _add(self, function: int | None, first: object, second: object, held: object) -> None:
        # The objects are kept, so that no other can get one's address.
        expected = 0 if held is _NOTHING else id(held)
        self._guards[Guard(function or 0, id(first), id(second), expected)] = first, second, held

    def item(self, space: dict[str, Any], key: str) -> None:
        self._add(python_function("PyDict_GetItem"), space, key, space.get(key, _NOTHING))

    def function(self, function: Any) -> None:
        self._add(python_function("PyFunction_GetCode"), function, None, function.__code__)
        if defaults := function.__defaults__:
            self._add(python_function("PyFunction_GetDefaults"), function, None, defaults)

    def cell(self, cell: Any) -> None:
        self._add(compiled_readers()[0].address, cell, None, cell.cell_contents)

    def context_variable(self, variable: Any) -> None:
        self._add(compiled_readers()[1].address, variable, None, variable.get())

    def on(self, shortcut: Shortcut) -> Shortcut:
        table = np.array(list(self._guards), np.int64)
        header = Header(*shortcut.table)._replace(guard_count=len(table), guards=table.ctypes.data)
        return Shortcut(np.array(header, np.int64), shortcut.begin, [shortcut, table, self._guards])


class HostCall:
    """A call on NumPy arrays and scalars. Only one that comes again is worth a shortcut."""

    def __init__(self, call: CpuCall) -> None:
        self.run = call
        self._shortcut: list[Shortcut | None] = []

    def shortcut(self, arguments: tuple[Any, ...], out: Any) -> Shortcut | None:
        if not self._shortcut:
            self._shortcut.append(_host_shortcut(self.run, arguments, out))
        return self._shortcut[0]


def _host_shortcut(call: CpuCall, arguments: tuple[Any, ...], out: Any) -> Shortcut | None:
    if not call.is_small:
        return None
    if out is not None:
        return make_shortcut(call, arguments, out, None)
    layouts, new = call.to_allocate, np.ndarray
    if call.traced_function.returns_tuple:
        return make_shortcut(
            call,
            arguments,
            None,
            lambda _, __: tuple([new(it.shape, it.dtype, None, 0, it.strides) for it in layouts]),
        )
    [(dtype, shape, strides)] = layouts
    if np.empty(shape, dtype).strides == strides:
        empty = np.empty  # Twice as quick.
        return make_shortcut(call, arguments, None, lambda _, __: empty(shape, dtype))
    return make_shortcut(call, arguments, None, lambda _, __: new(shape, dtype, None, 0, strides))


def make_shortcut(
    call: CpuCall, arguments: tuple[Any, ...], out: Any, begin: Begin | None
) -> Shortcut | None:
    """For calls with these very types and layouts. None if they need more than one small loop."""
    if not call.is_small:
        return None
    results = out if begin is None or out is not None else begin(arguments, out)
    if results is None or isinstance(results, tuple) != call.traced_function.returns_tuple:
        return None
    values = (*arguments, *(results if call.traced_function.returns_tuple else [results]))
    kept: list[object] = [call]

    def keep(numbers: Sequence[Any]) -> int:
        kept.append(array := np.array(numbers, np.int64))
        return int(array.ctypes.data)

    patterns = [_pattern(it, place >= len(arguments), keep) for place, it in enumerate(values)]
    [launch], hazards = call.launches, call.overlaps.hazards
    kept.append(operands := launch.fixed_operands())
    if None in patterns or max(len(values), len(operands)) > MOST_VALUES:
        return None
    kept += [(type(it), it.dtype) for it in values if hasattr(it, "dtype")]
    header = Header(
        walk_table=launch.traversal.table,
        tile_count=launch.traversal.tile_count,
        frees_gil=launch.traversal.work >= _LEAST_WORK_WITHOUT_GIL,
        takes_out=out is not None,
        returns_tuple=call.traced_function.returns_tuple,
        argument_count=len(arguments),
        value_count=len(values),
        patterns=keep(patterns),
        operand_count=len(operands),
        operands=keep([it if isinstance(it, int) else id(it) for it in operands]),
        hazard_count=len(hazards),
        hazards=keep(hazards),
    )
    return Shortcut(np.array(header, np.int64), _checking_integers(call, begin), kept)


def _checking_integers(call: CpuCall, begin: Begin | None) -> Begin | None:
    if not call.traced_function.narrowed:
        return begin

    def checked(arguments: tuple[Any, ...], out: Any) -> Any:
        call.traced_function.check_scalars(arguments)
        return begin(arguments, out) if begin else out

    return checked


def _pattern(value: Any, is_written: bool, keep: Callable[[Sequence[int]], int]) -> Pattern | None:
    kind = type(value)
    if kind is np.ndarray:
        extents = keep(value.shape + value.strides)
        return Pattern(Kind.ARRAY, id(kind), id(value.dtype), value.ndim, extents, is_written)
    if kind is float or issubclass(kind, np.generic):
        return Pattern(Kind.NUMBER, id(kind))
    if kind is bool:
        return Pattern(Kind.BOOL, id(kind))
    if kind is int:
        # A larger one has another dtype, and so another loop.
        return Pattern(Kind.INTEGER, id(kind)) if -(2**63) <= value < 2**63 else None
    if not hasattr(kind, "__dlpack_c_exchange_api__"):
        return None
    functions = _capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(functions).value != _DLPACK_MAJOR_VERSION:
        return None
    viewer, view = _words(functions, _DLPACK_VIEW + 1)[-1], (ctypes.c_int64 * len(DLTENSOR))()
    _View(viewer)(value, view)
    shape, strides = (_words(view[DLTENSOR[it]], value.ndim) for it in ("shape", "strides"))
    dtype, extents = view[DLTENSOR["dtype"]], keep(shape + strides)
    return Pattern(Kind.DLPACK, id(kind), dtype, value.ndim, extents, viewer)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))
