"""The logarithm, in the pieces that other functions are built from.

Everywhere, u = 2**e * (1 + f) with f near 0, so that log(u) = e * ln 2 + log1p(f).
"""

import math
from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, UINT64
from tilewise.ops.numerics.fits import LN2, SQRT2, polynomial
from tilewise.ops.numerics.floats import SMALLEST_NORMAL, fraction_bits, is_within, split_constant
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
