"""The element types, and NumPy 2's promotion among them."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tilewise._errors import BadTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT4: DType = np.dtype(ml_dtypes.int4)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
INTEGERS = (*SIGNED, *UNSIGNED)
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, BOOL, INT4)}


def as_dtype(spelling: Any) -> DType:
    """The native-order dtype that a name, a NumPy type or a framework's dtype stands for."""
    try:
        name = "None" if spelling is None else np.dtype(spelling).name
    except (TypeError, ValueError):
        name = str(spelling).removeprefix("torch.").lower()
    if name not in BY_NAME:
        raise BadTypeError(f"Tilewise has no dtype {name}. Use one of: {', '.join(BY_NAME)}.")
    return BY_NAME[name]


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
    if BFLOAT16 not in distinct:
        return np.result_type(*distinct)
    result = np.result_type(FLOAT16, *(distinct - {BFLOAT16}))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in distinct else BFLOAT16
