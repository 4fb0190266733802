"""exp(x) as level * (1 + excess), good to a sixth of an ULP, for formulas that go on to divide.

The level is a float near a whole power of 2**(1 / 4) or 2**(1 / 8), from a table. That leaves the
excess under a tenth, so its roundings hardly count.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewise.ops.numerics.fits import LN2, Fit, Terms, after_linear, polynomial
from tilewise.ops.numerics.floats import Integer, nearest_integer
from tilewise.ops.numerics.formats import Format, format_of
from tilewise.ops.numerics.value import Value, fma, pick

# The table has 2 to this many entries. With AVX2, four floats are much the quicker to pick from,
# while eight doubles cost what they save in terms.
_INDEX_BITS = {FLOAT32: 2, FLOAT64: 3}


def _step(dtype: DType) -> Fraction:
    return LN2 / (1 << _INDEX_BITS[dtype])


def _fit(dtype: DType, terms: Terms) -> Fit:
    # With room for the rounding of n.
    limit = float(_step(dtype)) * 0.5003
    fit = after_linear(-limit, limit, terms, lambda mp, r: mp.expm1(r))
    return fit._replace(gain=lambda mp, r: mp.expm1(-r))


FITS = {
    "exp_table/float32": _fit(FLOAT32, {12: 1, 26: 3}),
    "exp_table/float64": _fit(FLOAT64, {55: 6}),
}


def headroom(x: Value) -> int:
    """Scaled by 2 to this power, a result that would be subnormal is far from it."""
    return (format_of(x).max_exponent + 1) // 2


def vanishing_point(form: Format, *, times_x: bool = False) -> Fraction:
    """The x at which to clamp exp(-x), or x * exp(-x), which has become zero."""
    x_bits = form.max_exponent.bit_length() if times_x else 0
    return (form.clamp_exponent + x_bits) * LN2


class Leveled(NamedTuple):
    level: Value
    excess: Value


def _short_step(x: Value) -> Fraction:
    """So few bits of the step that its product with any n is a float."""
    form = format_of(x)
    most = math.ceil(vanishing_point(form, times_x=True) / _step(x.dtype))
    unit = 2 ** (form.digits - most.bit_length())
    return Fraction(round(LN2 * unit), unit << _INDEX_BITS[x.dtype])


def _leveled(n: Integer, head: Value, tail: Value | None, offset: int, bits: int) -> Leveled:
    """The exponential of n short steps plus head + tail, scaled by 2**offset."""
    dtype, count = head.dtype, 1 << _INDEX_BITS[head.dtype]
    places = format_of(head).fraction_bits - _INDEX_BITS[dtype]
    levels = [2.0**step for step in range(count)]
    for _ in range(_INDEX_BITS[dtype]):
        levels = [float(dtype.type(math.sqrt(level))) for level in levels]
    # What the rounding of a level takes from the argument.
    losses = [(1 - Fraction(level) ** count / 2**step) / count for step, level in enumerate(levels)]
    # Few of their bits matter, and with AVX2 a double is picked faster if its low half is zero.
    unit = 2 ** (format_of(head).digits + 16)
    loss = pick(n.low_bits, [Fraction(round(loss * unit), unit) for loss in losses], dtype)
    r = head + fma(n.value, _short_step(head) - _step(dtype), loss if tail is None else loss + tail)
    # Shifted, n adds to the exponent, but its lowest bits land in the fraction.
    starts = [
        int(head.like(math.ldexp(level, offset)).node.attribute) - (step << places)
        for step, level in enumerate(levels)
    ]
    level = pick(n.low_bits, starts, n.low_bits.dtype) + (n.low_bits << places)
    return Leveled(level.view(dtype), fma(r * r, polynomial(r, "exp_table", bits), r))


def exp_of_negative(x: Value, offset: int, bits: int) -> Leveled:
    """2**offset * exp(-x), provided that this is normal."""
    n = nearest_integer(x, -1 / _step(x.dtype))
    return _leveled(n, fma(n.value, -_short_step(x), -x), None, offset, bits)


def exp_of_product(a: Value, b: Value, tail: Value | None, offset: int, bits: int) -> Leveled:
    """2**offset * exp(a * b + tail), for a tiny tail. The product is never rounded."""
    n = nearest_integer(a * b, 1 / _step(a.dtype))
    return _leveled(n, fma(a, b, n.value * -_short_step(a)), tail, offset, bits)
