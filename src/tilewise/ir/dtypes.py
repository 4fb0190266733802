"""The element types, and NumPy 2's promotion among them.

bfloat16 and int4 come from ml_dtypes, which can take over a second to import. It is loaded only
when one is named: by importing `BFLOAT16` or `INT4`, or by going through a group that holds one.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._forking import imported

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_LATE_NAMES = ("bfloat16", "int4")


@cache
def _named(name: str) -> DType:
    return np.dtype(getattr(imported("ml_dtypes"), name) if name in _LATE_NAMES else name)


if TYPE_CHECKING:
    BFLOAT16: DType
    INT4: DType
else:

    def __getattr__(name: str) -> DType:
        if name not in ("BFLOAT16", "INT4"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _named(name.lower())


class Group(Sequence[DType]):
    """Dtypes by name. A test with `in` loads nothing, since whoever has a dtype has its module."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self._own = tuple(_named(name) for name in names if name not in _LATE_NAMES)
        self._late = [name for name in names if name in _LATE_NAMES]

    def __contains__(self, dtype: object) -> bool:
        if dtype in self._own:
            return True
        return "ml_dtypes" in sys.modules and dtype in [_named(name) for name in self._late]

    def __getitem__(self, place: Any) -> Any:
        return tuple(map(_named, self.names))[place]

    def __len__(self) -> int:
        return len(self.names)


SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
INTEGERS = (*SIGNED, *UNSIGNED)
HALVES = Group("float16", "bfloat16")
FLOATS = Group(*HALVES.names, "float32", "float64")
DTYPES = Group(*FLOATS.names, *(dtype.name for dtype in INTEGERS), "bool", "int4")
is_bfloat16 = Group("bfloat16").__contains__
is_int4 = Group("int4").__contains__


def as_dtype(spelling: Any) -> DType:
    """The native-order dtype that a name, a NumPy type or a framework's dtype stands for."""
    try:
        name = "None" if spelling is None else np.dtype(spelling).name
    except (TypeError, ValueError):
        name = str(spelling).removeprefix("torch.").lower()
    if name not in DTYPES.names:
        raise BadTypeError(f"Tilewise has no dtype {name}. Use one of: {', '.join(DTYPES.names)}.")
    return _named(name)


def carrier(dtype: DType) -> DType:
    """The type that holds a value between ops: 16-bit floats stay widened until stored."""
    return FLOAT32 if dtype in HALVES else dtype


def signed_like(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def unsigned_like(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def common_dtype(dtypes: Iterable[DType]) -> DType:
    """NumPy's promotion. bfloat16 promotes as float16 does, and the two meet in float32."""
    distinct = set(dtypes)
    others = {dtype for dtype in distinct if not is_bfloat16(dtype)}
    if others == distinct:
        return np.result_type(*distinct)
    result = np.result_type(FLOAT16, *others)
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in distinct else _named("bfloat16")
