"""All that native code assumes of CPython's, NumPy's and DLPack's objects, and a check of it."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError

# In bytes. An object's type is the last word of its header, and its own fields follow.
BODY = object.__basicsize__
TYPE = BODY - 8
TUPLE_ITEMS = tuple.__basicsize__
# In words, from the body.
ARRAY = ("data", "rank", "shape", "strides", "base", "dtype", "flags")
# `code` holds the dtype's kind, character, byte order and number.
DTYPE = ("scalar_type", "code")
WRITEABLE = 1 << 10
# `dtype` holds the rank too.
DLTENSOR = ("data", "device", "dtype", "shape", "strides", "byte_offset")
DLPACK_CPU = 1
# In NumPy's table of C functions.
_NUMPY_FUNCTIONS = {"PyArray_Return": 76, "PyArray_NewFromDescr": 94}
# In DLPack's table: its major version, and the place of `dltensor_from_py_object_no_sync`.
_DLPACK_VERSION, _DLPACK_VIEW = 1, 5

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_View = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


def words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _fields(value: object, names: tuple[str, ...]) -> dict[str, int]:
    return dict(zip(names, words(id(value) + BODY, len(names)), strict=True))


def address_of(array: Any) -> int:
    """Several times as quick as any way that NumPy has to tell it."""
    return ctypes.c_size_t.from_address(id(array) + BODY).value


def dtype_code(dtype: np.dtype[Any]) -> int:
    """Equal for equal dtypes, though they be different objects."""
    return _fields(dtype, DTYPE)["code"]


def numpy_function(name: str) -> int:
    table = _capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return words(table + 8 * _NUMPY_FUNCTIONS[name], 1)[0]


@cache
def dlpack_viewer(kind: Any) -> int | None:
    """The C function that describes an array of this type, if it has one that we know."""
    if not hasattr(kind, "__dlpack_c_exchange_api__"):
        return None
    functions = _capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    is_known = ctypes.c_uint32.from_address(functions).value == _DLPACK_VERSION
    return words(functions, _DLPACK_VIEW + 1)[-1] if is_known else None


def dlpack_code(value: Any) -> int:
    """Its rank and dtype, as one word."""
    view = (ctypes.c_int64 * len(DLTENSOR))()
    _View(dlpack_viewer(value.__class__) or 0)(value, view)
    return view[DLTENSOR.index("dtype")]


def check_layouts() -> None:
    """Plain words are compared first, so that no pointer is followed unless they are right."""
    array, number, scalar = np.zeros((3, 5), ">i2").T, 1.5, np.int64(7)
    pair, found = (array, number), _fields(array, ARRAY)
    is_right = (
        words(id(array) + TYPE, 1) == [id(np.ndarray)]
        and words(id(pair) + BODY, 1) == [2]
        and words(id(pair) + TUPLE_ITEMS, 2) == [id(array), id(number)]
        and ctypes.c_double.from_address(id(number) + BODY).value == number
        and words(id(scalar) + BODY, 1) == [7]
        and (found["data"], found["dtype"]) == (array.ctypes.data, id(array.dtype))
        and (found["rank"] % 2**32, bool(found["flags"] & WRITEABLE)) == (2, True)
        and dtype_code(array.dtype).to_bytes(8, "little")[:3] == b"ih>"
        and dtype_code(array.dtype) >> 32 == array.dtype.num
        and (*words(found["shape"], 2), *words(found["strides"], 2)) == (5, 3, 2, 10)
    )
    if not is_right:
        raise UnsupportedError(
            f"This Python, or NumPy {np.__version__}, lays out its objects in a way that Tilewise "
            "does not know. Use a 64-bit CPython, and upgrade Tilewise or use an older NumPy."
        )
