"""Conversions between dtypes that round once, in any direction."""

import math

import numpy as np

from tilewise.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    UINT16,
    UINT32,
    DType,
    is_bfloat16,
)
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    copysign,
    flip_sign,
    is_nan,
    is_negative,
    ordered_two_sum,
    sign_bit,
)
from tilewise.ops.numerics.value import Value, select

ROUNDINGS = ("rint", "round", "floor", "ceil", "trunc", "odd")


def widen(stored: Value) -> Value:
    """A stored value in its carrier type."""
    if is_bfloat16(stored.dtype):
        return (stored.view(UINT16).to(UINT32) << 16).view(FLOAT32)
    return stored.to(FLOAT32) if stored.dtype == FLOAT16 else stored


def narrow(x: Value, dtype: DType) -> Value:
    """A float as the next narrower type, ties to even. Any other value in its own type stays."""
    if not is_bfloat16(dtype):
        return x.to(dtype)
    bits = x.view(UINT32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    # A NaN's payload could carry into the sign, or vanish.
    return select(x == x, rounded, 0x7FC0).to(UINT16).view(dtype)


def convert(x: Value, dtype: DType, rounding: str) -> Value:
    """x, in a carrier type, rounded once to `dtype`, and in that type's carrier."""
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return x != 0
    if dtype not in FLOATS:
        return _float_to_integer(x, dtype, rounding) if x.is_float else x.to(dtype)
    if not x.is_float:
        return _integer_to_float(x, dtype, rounding)
    if dtype == FLOAT64:
        return x.to(FLOAT64)
    if dtype in HALVES and x.dtype == FLOAT64:
        # Rounding to odd keeps all that a second, coarser rounding needs to know.
        x = _narrow_directed(x, FLOAT32, "odd")
    return widen(_narrow_directed(x, dtype, rounding))


def round_to_odd(total: Value, error: Value) -> Value:
    """total + error, where `total` is their rounded sum, rounded to odd instead."""
    return _redirect_sum(total, error, "odd")


def _narrow_directed(x: Value, dtype: DType, rounding: str) -> Value:
    if rounding == "round":
        # A set last bit moves a tie away from zero, and changes no other result.
        return narrow(select(abs(x) < math.inf, (x.bits | 1).view(x.dtype), x), dtype)
    nearest = narrow(x, dtype)
    if rounding == "rint":
        return nearest
    size = abs(widen(nearest).to(x.dtype))
    return _redirect(nearest, size > abs(x), size < abs(x), rounding)


def _redirect(nearest: Value, too_large: Value, too_small: Value, rounding: str) -> Value:
    """Step from the nearest float to the one asked for. Both conditions are on magnitudes."""
    bits = nearest.bits
    inexact = too_large | too_small
    truncated = bits - too_large.to(bits.dtype)
    if rounding == "trunc":
        return truncated.view(nearest.dtype)
    if rounding == "odd":
        return (truncated | inexact.to(bits.dtype)).view(nearest.dtype)
    outward = is_negative(nearest) if rounding == "floor" else ~is_negative(nearest)
    return (truncated + (inexact & outward).to(bits.dtype)).view(nearest.dtype)


def _redirect_sum(total: Value, error: Value, rounding: str) -> Value:
    outward_error = flip_sign(error, sign_bit(total))
    if rounding == "round":
        neighbour = total + 2 * error
        tie = (outward_error > 0) & (neighbour - total == 2 * error)
        return select(tie, neighbour, total)
    return _redirect(total, outward_error < 0, outward_error > 0, rounding)


def _integer_to_float(x: Value, dtype: DType, rounding: str) -> Value:
    if x.dtype.itemsize <= 2:
        return convert(x.to(INT32).to(FLOAT32), dtype, rounding)
    if rounding == "rint" and dtype not in HALVES:
        return x.to(dtype)
    if x.dtype.itemsize == 4:
        return convert(x.to(FLOAT64), dtype, rounding)
    low = x & 0xFFFFFFFF
    total, error = ordered_two_sum((x - low).to(FLOAT64), low.view(INT64).to(FLOAT64))
    if dtype == FLOAT64:
        return _redirect_sum(total, error, rounding)
    return convert(round_to_odd(total, error), dtype, rounding)


def _whole(x: Value, rounding: str) -> Value:
    if rounding != "round":
        return x.unary(Primitive[rounding.upper()])
    truncated = x.unary(Primitive.TRUNC)
    return select(abs(x - truncated) >= 0.5, truncated + copysign(x.like(1), x), truncated)


def _float_to_integer(x: Value, dtype: DType, rounding: str) -> Value:
    """A float as an integer type. It saturates, and NaN gives 0."""
    limits = np.iinfo(dtype)
    whole = x if rounding == "trunc" else _whole(x, rounding)
    whole = at_least(select(is_nan(x), 0, whole), limits.min)
    if dtype.itemsize <= 2:
        return at_most(whole, limits.max).to(INT32).to(dtype)
    # The largest integer may be no float, but its successor is.
    too_large = whole >= limits.max + 1
    return select(too_large, limits.max, select(too_large, 0, whole).to(dtype))
