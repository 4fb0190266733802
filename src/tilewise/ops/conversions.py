"""cast, quantize and dequantize on traced values."""

from typing import Any

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    DType,
    is_int4,
)
from tilewise.ir.node import Node
from tilewise.ops.numerics.rounding import ROUNDINGS
from tilewise.ops.traced import CAST, REINTERPRET, Traced, apply, as_traced, promote, recordable


@recordable
def cast(x: Any, dtype: DType, rounding: str | None = None) -> Traced:
    value = as_traced(x)
    source = value.dtype
    if is_int4(source) or is_int4(dtype):
        raise BadTypeError("cast does not take int4; only isfinite does. Use NumPy's astype.")
    if rounding is None:
        rounding = "trunc" if source in FLOATS and dtype in INTEGERS else "rint"
    if rounding not in ROUNDINGS:
        raise BadValueError(f"Unknown rounding {rounding!r}. Use one of: {', '.join(ROUNDINGS)}.")
    narrows = dtype.itemsize < source.itemsize or (dtype in HALVES and dtype != source)
    if rounding == "odd" and not (source in FLOATS and dtype in FLOATS and narrows):
        raise BadValueError(
            f'rounding="odd" goes from a float to a narrower float, not from {source.name} to '
            f'{dtype.name}. Use "rint", "round", "floor", "ceil" or "trunc".'
        )
    if dtype == source and dtype not in HALVES:
        return Traced(value.node)
    return Traced(Node(CAST, dtype, (value.node,), rounding))


@recordable
def reinterpret(x: Any, dtype: DType) -> Traced:
    value = as_traced(x)
    if value.dtype.itemsize != dtype.itemsize:
        raise BadTypeError(f"The bits of {value.dtype.name} can't be read as {dtype.name}.")
    if BOOL in (value.dtype, dtype):
        return cast(cast(value, UINT8), dtype)
    return Traced(Node(REINTERPRET, dtype, (value.node,)))


def _as(value: Traced, dtype: DType) -> Traced:
    if is_int4(value.dtype):
        raise BadTypeError("Quantization does not take int4; only isfinite does. Convert to int8.")
    return Traced(promote(value, dtype))


def _zero_point(zero_point: Any, dtype: DType, caller: str) -> Traced:
    value = as_traced(zero_point)
    if value.dtype not in INTEGERS:
        raise BadTypeError(f"{caller} takes an integer zero point, not {value.dtype.name}.")
    return _as(value, dtype) if value.weak else value


@recordable
def quantize(x: Any, scale: Any, zero_point: Any, dtype: DType) -> Traced:
    if dtype not in INTEGERS or dtype.itemsize > 4:
        raise BadTypeError(f"quantize gives integers of 8 to 32 bits, not {dtype.name}.")
    steps = apply("round", _as(as_traced(x), FLOAT32) / _as(as_traced(scale), FLOAT32))
    holds_every_code = FLOAT32 if dtype.itemsize < 4 else FLOAT64
    offset = _zero_point(zero_point, dtype, "quantize")
    return cast(_as(steps, holds_every_code) + _as(offset, holds_every_code), dtype)


@recordable
def dequantize(q: Any, scale: Any, zero_point: Any) -> Traced:
    codes, step = as_traced(q), as_traced(scale)
    if codes.dtype not in INTEGERS:
        raise BadTypeError(f"dequantize takes integer codes, not {codes.dtype.name}.")
    offset = _zero_point(zero_point, codes.dtype, "dequantize")
    holds_difference = INT32 if codes.dtype.itemsize < 4 else INT64
    steps = _as(codes, holds_difference) - _as(offset, holds_difference)
    result = _as(steps, FLOAT32) * _as(step, FLOAT32)
    return _as(result, step.dtype) if step.dtype in HALVES else result
