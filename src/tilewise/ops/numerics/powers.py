"""Powers within 1 ULP, in their own dtype: small whole ones by products, others by exp and log."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewise.ops.numerics import log
from tilewise.ops.numerics.exp import exp_reduced
from tilewise.ops.numerics.fits import LN2, Constants, Fit, constants, odd, polynomial
from tilewise.ops.numerics.floats import (
    PowerOfTwo,
    at_most,
    horner,
    ordered_two_sum,
    split_constant,
    two_product,
    with_sign_of,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.tiers import Estimate
from tilewise.ops.numerics.value import Value, fma, pick, select, sqrt

# exp multiplies the logarithm's relative error by up to 2**7 in float32, and 2**10 in float64.
# With so many centres in a binade, only 2**-11 or 2**-15 of the logarithm is rounded.
_CENTRES = {FLOAT32: 8, FLOAT64: 32}
_LOG_BITS = {FLOAT32: 35, FLOAT64: 68}
_BINOMIAL_TERMS = {FLOAT32: 5, FLOAT64: 3}
# Of 1 / sqrt(t), where t is x times the square of a first guess at its inverse root.
ROOT_FITS = {
    f"inverse_root/{name}": Fit(lambda t: (t, 0, 1), 0.9999, 1.1853, terms, lambda mp, t: t**-0.5)
    for name, terms in (("float32", {9: 2}), ("float64", {18: 4}))
}


def _start(centres: int) -> float:
    """The centres are the shortest floats from 3/4 up to 3/2. Their cells begin here."""
    return 0.75 - 1 / (4 * centres)


def _logs_of_centres(centres: int, mp: Any) -> Iterator[Any]:
    for cell in range(centres):
        below_one = 0.75 + cell / (2 * centres)
        yield mp.log(below_one if below_one <= 1 else 2 * below_one - 1)


def log_fits(dtype: DType, terms: int) -> dict[str, Fit | Constants]:
    centres = _CENTRES[dtype]
    series = odd(0.5 / centres, {_LOG_BITS[dtype]: terms}, lambda mp, t: 2 * mp.atanh(t / 2))
    return {
        f"pow_series/{dtype.name}": series,
        f"pow_centres/{dtype.name}": Constants(partial(_logs_of_centres, centres)),
    }


def long_log(a: Value) -> tuple[Value, Value]:
    """log(a) as a sum, for a positive, finite a. It is e ln 2 + log(centre) + 2 atanh(t / 2)."""
    form, centres = format_of(a), _CENTRES[a.dtype]
    places = form.digits - centres.bit_length()
    e, unit_of_e, m = log.split(a, _start(centres))
    cell = (m.bits - m.like(_start(centres)).bits) >> places
    centre = ((m.bits + (1 << places - 1)) & (-1 << places)).view(a.dtype)

    distance = m - centre
    half = distance * 0.5
    inverse = 1 / (centre + half)
    t = distance * inverse
    t_tail = fma(-t, half, fma(-t, centre, distance)) * inverse

    # The heads are so short that their sum is exact for any e.
    unit = 2 ** (form.digits - form.vanishing_exponent.bit_length())
    logs = (LN2, *constants(f"pow_centres/{a.dtype.name}"))
    ln2_head, *heads = (round(log * unit) / unit for log in logs)
    ln2_tail, *tails = ((log * unit - round(log * unit)) / unit for log in logs)
    head, error = ordered_two_sum(fma(e, ln2_head / unit_of_e, pick(cell, heads, a.dtype)), t)
    small = fma(e, ln2_tail / unit_of_e, pick(cell, tails, a.dtype)) + (error + t_tail)
    z = t * t
    series = fma(t, polynomial(z, "pow_series", _LOG_BITS[a.dtype]), t_tail * 0.25)
    return ordered_two_sum(head, fma(z, series, small))


def exp_of_sum(p: Value, p_tail: Value, is_fast: bool = False) -> Value:
    """exp(p + p_tail), for a clamped p and a tail of a few of its ULP.

    It leaves room for the error of the sum.
    """
    power = PowerOfTwo.nearest(p, 1 / LN2)
    ln2_head, ln2_tail = split_constant(LN2, p.dtype, 2)
    r_head, r_tail = fma(power.n.value, -ln2_head, p), fma(power.n.value, -ln2_tail, p_tail)
    r = r_head + r_tail
    if is_fast:
        return power.times(exp_reduced(r, format_of(p).high_bits))
    head, error = ordered_two_sum(p.like(1), r_head)
    curve = polynomial(r, "exp", format_of(p).high_bits)
    return power.times(head + fma(r * r, curve, error + r_tail))


def _above(x: Value, limit: float) -> Value:
    """The larger of the two, in one instruction. A NaN gives the limit."""
    return select(x > limit, x, limit)


class _Product(NamedTuple):
    """a * b, and two factors of the small error in that."""

    a: Value
    b: Value
    error: tuple[Value, Value] | None


def _last_product(base: Value, excess: Value | None, count: int) -> _Product:
    """(base * (1 + excess))**count.

    The error is one product, so that it is off by half a ULP at most where the result is subnormal.
    """
    lower = count - 1 if count % 2 else count // 2
    if lower == 1:
        return _Product(base, base, None if excess is None else ((excess + excess) * base, base))
    a, b, error = _last_product(base, excess, lower)
    part, tail = two_product(a, b)
    tail = tail if error is None else fma(*error, tail)
    if count % 2 == 0:
        return _Product(part, part, (part + part, tail))
    return _Product(part, base, (tail if excess is None else fma(part, excess, tail), base))


def whole_power(x: Value, exponent: int) -> Value:
    """x**exponent, which is not 0, 1, 2 or -1. Each product's rounding error is carried along."""
    # In any other odd power, an error that is zero could have the wrong sign.
    takes_sign_apart = exponent % 2 and exponent != 3
    base, excess = abs(x) if takes_sign_apart else x, None
    if exponent < 0:
        base, excess = 1 / base, _above(fma(-base, 1 / base, 1), -1)
    a, b, factors = _last_product(base, excess, abs(exponent))
    assert factors is not None
    # Only beside a product that overflows can the error be infinite or NaN.
    limit = format_of(x).largest / 2
    error = _above(factors[0] * factors[1], -limit)
    result = fma(a, b, at_most(error, limit) if exponent == 3 else error)
    return with_sign_of(result, x) if takes_sign_apart else result


def root_power(x: Value, halves: int) -> Value:
    """x**(halves / 2), for -1, 3 or 5 halves. The root's own error is carried along."""
    x = select(x == -math.inf, math.inf, x)
    root, limit = abs(sqrt(x)), format_of(x).largest / 2
    if halves == -1:
        base = 1 / root
        product, tail = two_product(x, base)
        excess = _above(fma(-tail, base, fma(-product, base, 1)), -1) * 0.5
        return base + _above(base * excess, -limit)
    # What the root lacks, times the root.
    a, lack = abs(x), fma(-root, root, x) * 0.5
    if halves == 5:
        a, tail = two_product(x, x)
        lack = fma(lack, x, tail)
    return fma(a, root, _above(lack * root, -limit))


def _short_inverse_root(x: Value) -> Value:
    """Near 1 / sqrt(x), with so few digits that its cube is exact."""
    form = format_of(x)
    kept = form.digits // 3
    # Halving the bits halves the exponent, and is off by 9% at most.
    guess = ((3 * form.max_exponent << form.fraction_bits - 1) - (x.bits >> 1)).view(x.dtype)
    better = guess * polynomial(x * guess * guess, "inverse_root", kept + 1)
    return (better.bits & (-1 << form.digits - kept)).view(x.dtype)


def inverse_root_power(x: Value, halves: int) -> Estimate:
    """x**(-halves / 2), for 3 or 5 halves, by products: a root and a division are slower.

    It is y**halves * (1 - e)**(-halves / 2), where e = 1 - x * y**2 is small.
    """
    form, y = format_of(x), _short_inverse_root(x)
    square = y * y
    e = fma(-x, square, 1)
    count = _BINOMIAL_TERMS[x.dtype]
    series = [*accumulate((Fraction(halves + 2 * n, 2 * n + 2) for n in range(count)), mul)]
    a, b = (square, y) if halves == 3 else (square * y, square)
    value = fma(a, b, a * (b * e) * horner(e, series))
    # Within this, the correction is a normal number. A NaN passes.
    limit = 2.0 ** (2 * (form.max_exponent - 2 * form.digits) // halves)
    return Estimate(value, ~((x < 1 / limit) | (x > limit)))
