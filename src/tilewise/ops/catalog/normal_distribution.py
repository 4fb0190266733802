"""ndtr and log_ndtr: the standard normal distribution function, and its logarithm.

Its tail is Q(a) = exp(-a**2 / 2) * g(a), where g is smooth and falls like 1 / a.
"""

import math
from typing import Any

from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.definitions import composed, polynomial_of, where
from tilewise.ops.gradients import saturated
from tilewise.ops.numerics import exp, log
from tilewise.ops.numerics.bell import special_function
from tilewise.ops.numerics.curves import Curve, Pieces
from tilewise.ops.numerics.fits import SQRT2, SQRT_PI
from tilewise.ops.numerics.floats import (
    at_most,
    fma_with_error,
    horner,
    ordered_two_sum,
    two_product,
    two_sum,
)
from tilewise.ops.numerics.tiers import Native
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

_SQRT_TAU = SQRT2 * SQRT_PI
# a * sqrt(2 pi) * g(a) tends to this series in 1 / a**2.
_FAR_TAIL = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(7)]


def _times_bell(mp: Any, value: Any, a: Any) -> Any:
    return value * mp.exp(a * a / 2)


# Each reaches just past where Q is zero in its dtype.
_TAIL = Curve(
    "ndtr",
    [lambda mp, a: _times_bell(mp, mp.ncdf(-a), a)],
    {"float32": Pieces(0, 14.375, 6), "float64": Pieces(0, 39, 12)},
    shift=1,
)
# log_ndtr(a) = -exp(-a**2 / 2) * first(a), and log_ndtr(-a) = -a**2 / 2 - second(a).
_LOG_TAILS = Curve(
    "log_ndtr",
    [
        lambda mp, a: _times_bell(mp, -mp.log1p(-mp.ncdf(-a)), a),
        lambda mp, a: -mp.log(_times_bell(mp, mp.ncdf(-a), a)),
    ],
    {"float32": Pieces(0, 14.375, 6), "float64": Pieces(0, 39, 14)},
    shift=1,
)


def _bell_times(a: Value, head: Value, tail: Value) -> Value:
    """exp(-a**2 / 2) * (head + tail). exp would magnify the rounding of the square."""
    bell = exp.exponential(*two_product(a * -0.5, a))
    product, error = fma_with_error(head, bell.head, head)
    rest = fma(head, bell.tail, fma(tail, bell.head, tail) + error)
    return bell.power.times(product + rest)


def _ndtr(x: Value) -> Value:
    a = at_most(abs(x), _TAIL.range_in(x.dtype).high)
    tail = _bell_times(a, *ordered_two_sum(*_TAIL.at(a)))
    return select(x > 0, 1 - tail, tail)


def _minus_half_square(a: Value, head: Value, tail: Value) -> Value:
    """-a**2 / 2 - (head + tail)"""
    square, error = two_product(a * -0.5, a)
    total, carry = two_sum(square, -head)
    return total + (carry + (error - tail))


def _far_log_ndtr(x: Value) -> Value:
    """log_ndtr far left, where the logarithm is a hundredth of the result and one word will do."""
    a = -x
    series = horner(1 / (a * a), _FAR_TAIL)
    # A large a only has to stay finite, since its square drowns the rest.
    size, _ = log.log_as_sum(at_most(a, 2.0**100) * _SQRT_TAU / series)
    return fma(a * -0.5, a, -size)


def _log_ndtr(x: Value) -> Value:
    limit = _LOG_TAILS.range_in(x.dtype).high
    a, is_left = at_most(abs(x), limit), x < 0
    curve = ordered_two_sum(*_LOG_TAILS.at(a, second=is_left))
    near = select(is_left, _minus_half_square(a, *curve), -_bell_times(a, *curve))
    return rare(~(x < -limit), near, _far_log_ndtr, x)


def _precise_log_ndtr(mp: Any, x: Any) -> Any:
    if x > 0:
        return mp.log1p(-mp.ncdf(-x))
    if x > -1000:
        return mp.log(mp.ncdf(x))
    # mpmath's own erfc overflows far out. Here the series is good to 140 bits.
    series = sum(term / x ** (2 * k + 1) for k, term in enumerate(_FAR_TAIL))
    return -x * x / 2 + mp.log(-series / mp.sqrt(2 * mp.pi))


def _density(x: Traced) -> Traced:
    x = saturated(x)
    return apply("exp", x * x * -0.5) * float(1 / _SQRT_TAU)


# Below minus this, the gradient of log_ndtr comes from a continued fraction. Its depths give every
# digit of float32 and float64 there, in the higher derivatives too.
_FRACTION_HOLDS = 3
_DEPTHS = (20, 64)


def _hazard_excess(a: Traced) -> Traced:
    """density(a) / Q(a) - a = 1 / (a + 2 / (a + 3 / ...)), as polynomials in 1 / a**2."""
    inverse = 1 / a
    z = inverse * inverse

    def side(before: list[int], last: list[int]) -> Traced:
        for k in range(2, _DEPTHS[a.dtype == FLOAT64] + 1):
            shifted = [0, *(k * term for term in before)]
            before, last = last, [p + q for p, q in zip([*last, 0], shifted, strict=False)]
        return polynomial_of(z, last)

    return inverse * (side([0], [1]) / side([1], [1]))


def _log_ndtr_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    """density / ndtr. Far left both vanish, and the quotient's own gradients cancel."""
    is_left = x < -_FRACTION_HOLDS
    a, near = where(is_left, -x, _FRACTION_HOLDS), where(is_left, 0, x)
    return g * where(is_left, a + _hazard_excess(a), _density(near) / apply("ndtr", near))


def _composed_ndtr(x: Traced) -> Traced:
    return apply("erfc", x * -math.sqrt(0.5)) * 0.5


def _composed_log_ndtr(x: Traced) -> Traced:
    tail, z = _composed_ndtr(-abs(x)), apply("reciprocal", x * x)
    series = polynomial_of(z, _FAR_TAIL[:4])
    far = x * -0.5 * x + apply("log", series / (x * -float(_SQRT_TAU)))
    # The tail is still a normal float32 at -10, and the series is already good.
    return where(x > 0, composed("log1p", -tail), where(x < -10, far, apply("log", tail)))


register(
    "ndtr",
    "The standard normal distribution function of x.",
    expand=Native(_ndtr),
    reference=special_function("ndtr"),
    precise=lambda mp, x: mp.ncdf(x),
    derivative=lambda g, y, x: g * _density(x),
    ufunc="ndtr",
    fits=_TAIL.fits,
    definitions=(composition(_composed_ndtr),),
)
register(
    "log_ndtr",
    "log(ndtr(x)), accurate in both tails.",
    expand=Native(_log_ndtr),
    reference=special_function("log_ndtr"),
    precise=_precise_log_ndtr,
    derivative=_log_ndtr_gradient,
    ufunc="log_ndtr",
    fits=_LOG_TAILS.fits,
    definitions=(composition(_composed_log_ndtr),),
    aten="special_log_ndtr",
)
