"""Small tools on floats: signs, clamps, exact sums, and powers of two."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import DType, unsigned_like
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Number, Term, Value, fma, primitive_value, select


def fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype).nmant)


def is_nan(x: Value) -> Value:
    return x != x


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0.0."""
    return x.bits < 0


def sign_bit(x: Value) -> Value:
    return x.bits & x.like(-0.0).bits


def flip_sign(x: Value, sign: Value) -> Value:
    """x, negated where `sign`, which has no other bit, is set."""
    return (x.bits ^ sign).view(x.dtype)


def with_sign_of(magnitude: Value, x: Value) -> Value:
    """For odd functions: `magnitude` must not be negative."""
    return flip_sign(magnitude, sign_bit(x))


def copysign(x: Value, sign: Value) -> Value:
    return with_sign_of(abs(x), sign)


def at_most(x: Value, limit: Term) -> Value:
    """The smaller of the two, in one instruction. A NaN in x passes."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: Term) -> Value:
    return select(x < limit, limit, x)


def is_within(x: Value, low: float, high: float) -> Value:
    """low <= x < high, for limits that aren't negative, in one signed integer comparison."""
    unsigned = unsigned_like(x.dtype)
    start, stop = (int(x.like(limit).node.attribute) for limit in (low, high))
    half: int = 1 << (8 * x.dtype.itemsize - 1)
    return (x.view(unsigned) + (half - start)).bits < stop - start - half


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, rounded, and the exact rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def ordered_two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, smaller - (total - larger)


def two_product(a: Value, b: Term) -> tuple[Value, Value]:
    product = a * b
    return product, fma(a, b, -product)


def fma_with_error(a: Value, b: Term, c: Value) -> tuple[Value, Value]:
    """a * b + c and its rounding error, provided that c minus the result is exact."""
    total = fma(a, b, c)
    return total, fma(a, b, c - total)


def split_constant(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats that add up to the number, each the rounded remainder of those before."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number))))
        number -= Fraction(parts[-1])
    return parts


def subtract_multiple(x: Value, n: Value, number: Fraction, parts: int) -> Value:
    """x - n * number. The first step cancels, and so is exact."""
    for part in split_constant(number, x.dtype, parts):
        x = fma(n, -part, x)
    return x


def horner(x: Value, coefficients: Sequence[Number]) -> Value:
    """The polynomial with these coefficients, lowest degree first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


class Integer(NamedTuple):
    """A whole number n, as a float, and in the low bits of an integer."""

    value: Value
    low_bits: Value

    @property
    def parity_sign(self) -> Value:
        """A sign bit, set where n is odd."""
        return self.low_bits << (8 * self.value.dtype.itemsize - 1)


def nearest_integer(x: Value, factor: Value | Number | None = None, bias: int = 0) -> Integer:
    """round(x * factor): adding 1.5 * 2**p pushes the fraction off the end of the float.

    The bias is added to the low bits alone, at no cost.
    """
    shifter = 1.5 * 2 ** fraction_bits(x.dtype) + bias
    shifted = x + shifter if factor is None else fma(x, factor, shifter)
    return Integer(shifted - shifter, shifted.bits)


def nearest_power(
    x: Value, factor: Value | Number | None = None, offset: int = 0
) -> tuple[Value, Value]:
    """n = round(x * factor), and 2**(n + offset), provided that this is normal."""
    n = nearest_integer(x, factor, bias=int(np.finfo(x.dtype).maxexp) - 1 + offset)
    return n.value, (n.low_bits << fraction_bits(x.dtype)).view(x.dtype)


class PowerOfTwo(NamedTuple):
    """2**n, where n may be twice as far out as a float's exponent."""

    # Its low bits hold n plus twice the bias.
    n: Integer

    @staticmethod
    def nearest(x: Value, factor: Value | Number | None = None, offset: int = 0) -> "PowerOfTwo":
        """2**(round(x * factor) + offset)"""
        n = nearest_integer(x, factor, bias=2 * format_of(x).max_exponent + offset)
        return PowerOfTwo(n._replace(value=n.value + offset) if offset else n)

    def inverse(self) -> Value:
        """2**-n, or zero where that is too small to be normal."""
        form = format_of(self.n.value)
        biased = 3 * form.max_exponent - self.n.low_bits
        return at_least((biased << form.fraction_bits).view(self.n.value.dtype), 0)

    def times(self, y: Value) -> Value:
        """y * 2**n, rounded once, even to a subnormal, zero or infinity.

        y * 2**(n / 2) must be exact, unless the result is zero or not finite. A NaN for n needs a
        NaN for y.
        """
        places, low_bits = format_of(y).fraction_bits, self.n.low_bits
        first = (low_bits << (places - 1)) & y.like(math.inf).bits
        second = (low_bits << places) - first
        product = y * first.view(y.dtype) * second.view(y.dtype)
        return primitive_value(Primitive.SCALE, y.dtype, y, self.n.value, product)
