"""The logarithm, in the pieces that other functions are built from.

Everywhere, u = 2**e * (1 + f) with f near 0, so that log(u) = e * ln 2 + log1p(f).
"""

import math
from fractions import Fraction
from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, UINT64
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.fits import LN2, SQRT2, polynomial
from tilewise.ops.numerics.floats import (
    at_least,
    fraction_bits,
    ordered_two_sum,
    split_constant,
    two_sum,
)
from tilewise.ops.numerics.formats import DOUBLE, SINGLE, format_of
from tilewise.ops.numerics.value import Value, fma, literal, primitive_value, select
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


def log1p_reduced(f: Value, bits: int) -> Value:
    return fma(f * f, polynomial(f, "log1p", bits), f)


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


class Split(NamedTuple):
    """2**e * m. e comes times `unit`, which saves a shift where a constant can make up for it."""

    scaled_e: Value
    unit: int
    m: Value

    @property
    def e(self) -> Value:
        return self.scaled_e if self.unit == 1 else self.scaled_e * (1 / self.unit)


def split(x: Value, start: float | Fraction = 1 / SQRT2) -> Split:
    """A positive, finite x, with start <= m < 2 * start. The parts of any other x mean nothing."""
    form = format_of(x)
    places = form.fraction_bits
    # A subnormal is its own bits, read as a whole number, times a power of two.
    whole = x.bits.to(FLOAT32) if x.dtype == FLOAT32 else _laid_in(x.view(UINT64), 0)
    normalized = whole.bits - ((places - form.min_exponent) << places)
    bits = select(x.bits < x.like(form.smallest_normal).bits, normalized, x.bits)
    field = (bits - x.like(start).bits) & (-1 << places)
    parts = Split(*as_float(field), (bits - field).view(x.dtype))
    if x.dtype == FLOAT32:  # The shorthands would save one instruction.
        return parts
    least = float(start).hex()
    e = primitive_value(Primitive.EXPONENT, x.dtype, x, parts.e, attribute=least)
    return Split(e, 1, primitive_value(Primitive.MANTISSA, x.dtype, x, parts.m, attribute=least))


def as_float(field: Value) -> tuple[Value, int]:
    """A signed number in the place of a float's sign and exponent, times a unit, and that unit."""
    if field.dtype.itemsize == 4:
        return field.to(FLOAT32), 2**SINGLE.fraction_bits
    return _laid_in(field.view(UINT64) >> DOUBLE.fraction_bits, 2**11), 1


def _laid_in(number: Value, sign: int) -> Value:
    """A whole number under 2**52 as a float64. `sign` is its bit, if any, that counts negative."""
    base = literal(2**52 + sign, FLOAT64)
    return (number ^ base.view(UINT64)).view(FLOAT64) - base


def with_special_cases(y: Value, x: Value, *, may_be_negative: bool = True) -> Value:
    """y where x is positive and finite, else log(x). y is finite, and log(x) or near it."""
    # Only an infinity or a NaN outdoes y here.
    beyond = x - format_of(x).largest
    result = select(y > beyond, y, beyond)
    if may_be_negative:
        result = select(x < 0, -math.nan, result)  # The very NaN that x86 makes.
    result = select(x == 0, -math.inf, result)
    return primitive_value(Primitive.LOG_EDGES, x.dtype, y, x, result)


def log1p_by_quotient(f: Value, two_plus_f: Value, bits: int, addend: Value | None = None) -> Value:
    """log1p(f) = 2 atanh(s), where s = f / (2 + f). Since 2 s = f - s f, only a fifth is rounded.

    f is from -0.3 to 0.42, or to 0.5 in float32. A division costs less than the terms it saves.
    """
    s = f / two_plus_f
    z = s * s
    factor = fma(-z, polynomial(z, "log_quotient", bits), f)
    return fma(-s, factor, f) if addend is None else f - fma(s, factor, -addend)


def log_everywhere(x: Value, bits: int) -> Value:
    """Within 1 ULP at `high_bits`: where the last sum could round too much, it is exact."""
    e, unit, m = split(x)
    ln2_head, ln2_tail = split_constant(LN2 / unit, x.dtype, 2)
    # ln 2 is off by a sixteenth of its ULP in float32, and by a fifth in float64.
    needs_tail = x.dtype == FLOAT64 and bits > format_of(x).fast_bits
    fraction = log1p_by_quotient(m - 1, m + 1, bits, e * ln2_tail if needs_tail else None)
    return with_special_cases(fma(e, ln2_head, fraction), x)


def split_one_plus(t: Value, start: float | Fraction) -> tuple[Split, Value]:
    """With the e of 1 + t: -e beside t * 2**-e, and 2**-e, or zero if that is subnormal."""
    places, one = format_of(t).fraction_bits, t.like(1).bits
    field = (t.like(start).bits + (2**places - 1) - (t + 1).bits) & (-1 << places)
    scaled = Split(*as_float(field), (t.bits + field).view(t.dtype))
    return scaled, at_least((one + field).view(t.dtype), 0)


def sum_of_parts(e: Value, f: Value, f_tail: Value | None) -> tuple[Value, Value]:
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


def log_as_sum(u: Value) -> tuple[Value, Value]:
    """log(u) to the format's `sum_bits`, rounded and with its rest, for a positive normal u."""
    e = exponent(u)
    return sum_of_parts(e.value, e.remove_from(u) - 1, None)


def positive_log_as_sum(u: Value) -> tuple[Value, Value]:
    """As `log_as_sum`, for a u that may be subnormal."""
    e, unit, m = split(u)
    return sum_of_parts(e if unit == 1 else e * (1 / unit), m - 1, None)


def log1p_as_sum(t: Value, t_tail: Value) -> tuple[Value, Value]:
    """As `log_as_sum`, for log(1 + t + t_tail), however small t is. Gives +0 at -0."""
    u, error = two_sum(t, t.like(1))
    e = exponent(u)
    f, f_tail = ordered_two_sum(e.remove_from(u) - 1, error * e.inverse_power)
    return sum_of_parts(e.value, f, fma(t_tail, e.inverse_power, f_tail))
