"""The logarithm, in the pieces that other functions are built from.

Everywhere, u = 2**e * (1 + f) with f near 0, so that log(u) = e * ln 2 + log1p(f).
"""

import math
from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, UINT64
from tilewise.ops.numerics.fits import LN2, SQRT2, polynomial
from tilewise.ops.numerics.floats import (
    SMALLEST_NORMAL,
    fraction_bits,
    is_within,
    ordered_two_sum,
    split_constant,
    two_sum,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Value, fma, select
from tilewise.ops.numerics.wide import Wide


class Exponent(NamedTuple):
    """e as a float, and in the place of a float's exponent."""

    value: Value
    field: Value

    def remove_from(self, u: Value) -> Value:
        """u * 2**-e."""
        return (u.bits - self.field).view(u.dtype)

    @property
    def inverse_power(self) -> Value:
        return self.remove_from(self.value.like(1))


def exponent(u: Value) -> Exponent:
    """The e that puts 1 + f in [2/3, 4/3) in float32, and in [1/sqrt 2, sqrt 2) in float64."""
    digits = fraction_bits(u.dtype)
    field = (u.bits - u.like(2 / 3 if u.dtype == FLOAT32 else 1 / SQRT2).bits) & (-1 << digits)
    if u.dtype == FLOAT32:
        return Exponent((field >> digits).to(FLOAT32), field)
    # Few vector units convert 64-bit integers, so e + 1023 is laid into the low bits of 2**52.
    biased = (field + u.like(1).bits).view(UINT64) >> digits
    laid_in = (biased | u.like(2**digits).view(UINT64)).view(FLOAT64)
    return Exponent(laid_in - (2**digits + 1023), field)


def _wide_assemble(u: Value, e: Exponent, f: Wide) -> Wide:
    """log1p(f) = 2 atanh(s), where s = f / (2 + f)."""
    s = f / (f + 2)
    z = s * s
    result = s.times_plus(z.times_plus(z.polynomial("log"), 2), f.like(e.value) * LN2)
    special = select(u == 0, -math.inf, select(u > 0, u, math.nan))
    return result.where(~((u > 0) & (u < math.inf)), special)


def wide_log(u: Wide) -> Wide:
    e = exponent(u.head)
    return _wide_assemble(u.head, e, u.times_plus(e.inverse_power, -1))


def wide_log1p(t: Wide) -> Wide:
    u = t.head + 1
    e = exponent(u)
    return _wide_assemble(u, e, t.times_plus(e.inverse_power, t.like(e.inverse_power) - 1))


def is_ordinary(u: Value) -> Value:
    """Whether u and 2**-e are both positive and normal."""
    return is_within(u, SMALLEST_NORMAL, 1 / SMALLEST_NORMAL)


def log1p_reduced(f: Value, bits: int) -> Value:
    return fma(f * f, polynomial(f, "log1p", bits), f)


def log(u: Value, bits: int) -> Value:
    e = exponent(u)
    return fma(e.value, LN2, log1p_reduced(e.remove_from(u) - 1, bits))


def log1p(t: Value, bits: int) -> Value:
    """f comes from t itself, not from the rounded 1 + t. Gives +0 at -0."""
    e = exponent(t + 1)
    f = fma(t, e.inverse_power, e.inverse_power - 1)
    return fma(e.value, LN2, log1p_reduced(f, bits))


def corrected_log(u: Value, correction: Value, bits: int) -> Value:
    """log(u) + correction, rounded about once. With u's relative error, it is the log of a sum."""
    e = exponent(u)
    f = e.remove_from(u) - 1
    ln2_head, ln2_tail = split_constant(LN2, u.dtype, 2)
    head = fma(e.value, ln2_head, f)
    error = fma(e.value, ln2_head, -head) + f
    small = fma(e.value, ln2_tail, correction) + error
    return head + fma(f * f, polynomial(f, "log1p", bits), small)


def _as_sum(e: Value, f: Value, f_tail: Value | None) -> tuple[Value, Value]:
    """e * ln 2 + log1p(f + f_tail). That is 2 atanh(t / 2), where t = f / (1 + f / 2)."""
    half = f * 0.5
    t = f / (half + 1)
    z = t * t
    residual = fma(-t, half, f - t)
    # The slope of the result is 1 / (1 + f) in f, and 1 / (1 + t / 2) in the residual.
    slope = fma(t, fma(t, 0.25, -0.5), 1)
    ln2_head, ln2_tail = split_constant(LN2, f.dtype, 2)
    head = fma(e, ln2_head, t)
    small = fma(e, ln2_tail, fma(e, ln2_head, -head) + t)
    if f_tail is not None:
        residual = fma(f_tail, fma(t, -0.5, 1), residual)
    series = polynomial(z, "log_series", format_of(f).sum_bits)
    return ordered_two_sum(head, fma(t * z, series, fma(residual, slope, small)))


def log_as_sum(u: Value, u_tail: Value | None = None) -> tuple[Value, Value]:
    """log(u + u_tail) to the format's `sum_bits`, as the rounded result and the rest.

    u is positive and normal. With a tail, of an ULP at most, 1 / u is normal too.
    """
    e = exponent(u)
    f = e.remove_from(u) - 1
    if u_tail is None:
        return _as_sum(e.value, f, None)
    return _as_sum(e.value, *ordered_two_sum(f, u_tail * e.inverse_power))


def log1p_as_sum(t: Value, t_tail: Value | None = None) -> tuple[Value, Value]:
    """The same for log(1 + t + t_tail), however small t is. Gives +0 at -0."""
    u, error = two_sum(t, t.like(1))
    e = exponent(u)
    f, f_tail = ordered_two_sum(e.remove_from(u) - 1, error * e.inverse_power)
    if t_tail is not None:
        f_tail = fma(t_tail, e.inverse_power, f_tail)
    return _as_sum(e.value, f, f_tail)
