"""The exponential, in the pieces that other functions are built from.

Everywhere, x = n * ln 2 + r with |r| <= ln(2) / 2, so that exp(x) = 2**n * (1 + expm1(r)).
"""

from typing import NamedTuple

from tilewise.ops.numerics.fits import LN2, polynomial
from tilewise.ops.numerics.floats import (
    PowerOfTwo,
    at_least,
    at_most,
    fma_with_error,
    nearest_integer,
    nearest_power,
    ordered_two_sum,
    split_constant,
    subtract_multiple,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Number, Value, fma
from tilewise.ops.numerics.wide import Wide

# ln(2) / 2, and room for the rounding of n.
REDUCED_LIMIT = 0.3467
# Past this, a float32 result has long been zero or infinite, and float64 is far from either.
SATURATED_EXPONENT = 200


def wide_expm1_reduced(r: Wide) -> Wide:
    return (r * r).times_plus(r.polynomial("expm1"), r)


def _wide_parts(x: Wide) -> tuple[Wide, Wide]:
    x = x.at_most(SATURATED_EXPONENT).at_least(-SATURATED_EXPONENT)
    n, scale = nearest_power(x.head, 1 / LN2)
    return x.like(scale), wide_expm1_reduced(x.like(n).times_plus(-LN2, x))


def wide_exp(x: Wide) -> Wide:
    scale, excess = _wide_parts(x)
    return scale.times_plus(excess, scale)


def wide_expm1(x: Wide) -> Wide:
    scale, excess = _wide_parts(x)
    return scale.times_plus(excess, scale - 1)


def reduce(x: Value, offset: int = 0) -> tuple[Value, Value]:
    """2**(n + offset) and r, where x = n ln 2 + r."""
    n, scale = nearest_power(x, 1 / LN2, offset)
    return scale, subtract_multiple(x, n, LN2, parts=2)


def exp_reduced(r: Value, bits: int) -> Value:
    return fma(fma(polynomial(r, "exp", bits), r, 1), r, 1)


def exp2_reduced(r: Value, bits: int) -> Value:
    """2**r for |r| <= 1/2."""
    return fma(polynomial(r, "exp2", bits), r, 1)


def expm1_reduced(r: Value, bits: int) -> Value:
    return fma(r * r, polynomial(r, "expm1", bits), r)


def clamp(x: Value, unit: Number = LN2) -> Value:
    """x, held to where 2**(x / unit) is zero or infinite already. A NaN passes.

    At the lower end `PowerOfTwo.times` multiplies by zero, which is quicker than an underflow.
    """
    form = format_of(x)
    return at_least(at_most(x, form.vanishing_exponent * unit), -2 * form.max_exponent * unit)


def split(x: Value, bits: int, offset: int = 0) -> tuple[PowerOfTwo, Value]:
    """2**(n + offset) and exp(r), for an n within what `PowerOfTwo` holds."""
    power = PowerOfTwo.nearest(x, 1 / LN2, offset)
    n = nearest_integer(x, 1 / LN2, 2 * format_of(x).max_exponent + offset).value
    return power, exp_reduced(subtract_multiple(x, n, LN2, parts=2), bits)


def exp_everywhere(x: Value, bits: int) -> Value:
    power, reduced = split(clamp(x), bits)
    return power.times(reduced)


class Exponential(NamedTuple):
    """power * (1 + head + tail), where head + tail is expm1(r) to the format's `sum_bits`.

    The tail is up to a fortieth of the head.
    """

    power: PowerOfTwo
    head: Value
    tail: Value

    def significand(self) -> tuple[Value, Value]:
        """exp(r), from 0.7 to 1.42, as the rounded sum and the rest."""
        total, error = ordered_two_sum(self.head.like(1), self.head)
        return ordered_two_sum(total, error + self.tail)


def exponential(x: Value, x_tail: Value | None = None, offset: int = 0) -> Exponential:
    """exp(x + x_tail) * 2**offset, for a finite x, and a tail of a few of its ULP at most."""
    power = PowerOfTwo.nearest(x, 1 / LN2, offset)
    n = nearest_integer(x, 1 / LN2, 2 * format_of(x).max_exponent + offset).value
    ln2_head, ln2_tail = split_constant(LN2, x.dtype, 2)
    r = fma(n, -ln2_head, x)
    r_tail = n * -ln2_tail if x_tail is None else fma(n, -ln2_tail, x_tail)
    head, error = fma_with_error(r * 0.5, r, r)
    cubic = polynomial(r, "expm1_cubic", format_of(x).sum_bits)
    rest = fma(r * r * r, cubic, error)
    return Exponential(power, head, rest + fma(r_tail, head + rest, r_tail))
