"""Stands in for the mpmath module. Each function is a textbook series, with nothing fitted.

Every series is cut off below 2**-90 of its sum, at the end of its range.
"""

import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import mpmath
import numpy as np

from tilewise.ir.dtypes import INT64, Array
from tilewise.verify.extended.number import (
    CONSTANT_BITS,
    Extended,
    Term,
    branching,
    extended,
    from_mpmath,
    polynomial,
)

mpf = extended
mp = SimpleNamespace(prec=90)
pi, euler, ln2, ln10, nan = map(mpf, (mpmath.pi, mpmath.euler, mpmath.ln2, mpmath.ln10, math.nan))


def __getattr__(name: str) -> Any:
    """What has no series here comes from mpmath itself, one value at a time."""
    function = getattr(mpmath, name)

    def one_by_one(*terms: Term) -> Extended:
        operands = list(map(extended, terms))
        with mpmath.workprec(CONSTANT_BITS):
            return from_mpmath(
                function(*(operand.to_mpmath(place % len(operand)) for operand in operands))
                for place in range(max(map(len, operands)))
            )

    return one_by_one


def _series(term: Callable[[Any], Any], count: int) -> Callable[[Extended], Extended]:
    return polynomial(lambda: (term(mpmath.mpf(k)) for k in range(count)))


def sign(x: Extended) -> Extended:
    return mpf(np.sign(x.head))


def _root(x: Extended, degree: int, rough: Callable[[Array], Array]) -> Extended:
    """One step of Newton's method. The rough root of zero is taken as that of a tiny number."""
    shift = x.exponent // degree
    y = mpf(rough(x.head * (1 << (x.exponent - shift * degree)))).times_power_of_two(shift)
    y.head[x.head == 0] = 1
    return (y + (x / y ** (degree - 1) - y) / degree).times_sign(x.head != 0)


def sqrt(x: Term) -> Extended:
    return _root(mpf(x), 2, np.sqrt)


def cbrt(x: Term) -> Extended:
    return _root(mpf(x), 3, np.cbrt)


def hypot(x: Extended, y: Extended) -> Extended:
    return sqrt(x * x + y * y)


_EXPM1_OVER_X = _series(lambda k: 1 / mpmath.factorial(k + 1), 20)
# exp's argument is cut down to about 2**this, which leaves the result far out of any float's range.
_EXP_SATURATES = 24


def exp(x: Term) -> Extended:
    x = mpf(x)
    x = x.times_power_of_two(np.minimum(_EXP_SATURATES - x.exponent, 0))
    n = np.rint(np.asarray(x) / math.log(2))
    r = x - mpf(n) * ln2
    return (r * _EXPM1_OVER_X(r) + 1).times_power_of_two(np.where(n == n, n, 0).astype(INT64))


@branching
def expm1(x: Extended) -> Extended:
    return x * _EXPM1_OVER_X(x) if abs(x) < 0.25 else exp(x) - 1


def sinh(x: Extended) -> Extended:
    e = expm1(abs(x))
    return ((e + e / (e + 1)) / 2).times_sign(np.sign(x.head))


def cosh(x: Extended) -> Extended:
    e = exp(x)
    return (e + 1 / e) / 2


def tanh(x: Extended) -> Extended:
    e = expm1(2 * x)
    return e / (e + 2)


# In x**2, for |x| <= (sqrt(2) - 1) / (sqrt(2) + 1).
_TWICE_ATANH_OVER_X = _series(lambda k: 2 / (2 * k + 1), 18)


def log(x: Term, base: float | None = None) -> Extended:
    x = mpf(x)
    exponent = x.exponent + (x.head > math.sqrt(2))
    m = x.times_power_of_two(-exponent)
    s = (m - 1) / (m + 1)
    result = s * _TWICE_ATANH_OVER_X(s * s) + mpf(np.where(x.head > 0, exponent, np.nan)) * ln2
    return result if base is None else result / log(base)


def log10(x: Extended) -> Extended:
    return log(x) / ln10


@branching
def log1p(x: Extended) -> Extended:
    if abs(x) < 0.25:
        s = x / (x + 2)
        return s * _TWICE_ATANH_OVER_X(s * s)
    return log(x + 1)


@branching
def power(x: Extended, y: Extended) -> Extended:
    if x >= 0:
        return exp(y * log(x))
    half = np.asarray(y) / 2
    fraction = np.where((y.tail == 0) & (y.exponent >= 0) | (y.head == 0), half - np.floor(half), 1)
    signs = np.select([fraction == 0, fraction == 0.5], [1, -1], np.nan)
    return exp(y * log(-x)).times_sign(signs)


def asinh(x: Extended) -> Extended:
    square = x * x
    return log1p(abs(x) + square / (sqrt(square + 1) + 1)).times_sign(np.sign(x.head))


@branching
def acosh(x: Extended) -> Extended:
    return log1p(x - 1 + sqrt((x - 1) * (x + 1))) if x >= 1 else nan


def atanh(x: Extended) -> Extended:
    a = abs(x)
    return (log1p(2 * a / (1 - a)) / 2).times_sign(np.sign(x.head))


# In x**2, for |x| <= pi / 2.
_SIN_OVER_X = _series(lambda k: (-1) ** k / mpmath.factorial(2 * k + 1), 16)
# No float64 is within 2**-62 of a multiple of pi / 2. Four words leave 90 bits after that, and
# after the 53 that multiplying by the float uses up.
_WORDS = 4
_LARGEST_EXPONENT = 1023


@cache
def _half_turns_of_last_place() -> Array:
    """For each exponent, 2**(exponent - 52) / pi modulo 2, as a sum of words."""
    bits = _LARGEST_EXPONENT + 53 * _WORDS
    with mpmath.workprec(bits):
        inverse = int(mpmath.ldexp(1 / mpmath.pi, bits))

    def word(exponent: int, n: int) -> float:
        last = 53 * n + 52
        return math.ldexp(inverse >> (bits - last - exponent + 52) & (2**53 - 1), -last)

    exponents = range(_LARGEST_EXPONENT + 1)
    return np.array([[word(exponent, n) for exponent in exponents] for n in range(_WORDS)])


def _sine_of_half_turns(whole: Array, rest: Extended) -> Extended:
    """sin((whole + rest) * pi), for |rest| <= 1/2."""
    angle = rest * pi
    is_odd = np.rint(whole / 2) * 2 != whole
    return (angle * _SIN_OVER_X(angle * angle)).times_sign(1 - 2.0 * is_odd)


@branching
def _shifted_sine(x: Extended, half_turns: Extended) -> Extended:
    """sin(x + half_turns * pi). A large x must be a float64, whose products below are exact."""
    if abs(x) < 1:
        return sinpi(x / pi + half_turns)
    digits = mpf(np.where(x.tail == 0, x.head * 2.0**52, np.nan))
    words = _half_turns_of_last_place().take(x.exponent, axis=1, mode="clip")
    first, second, *others = (digits * mpf(word) for word in words)
    head = np.asarray(first)
    first = first - mpf(2 * np.rint(head / 2)) + half_turns
    whole = np.rint(np.asarray(first) + np.asarray(second))
    return _sine_of_half_turns(whole, sum(others, first - mpf(whole) + second))


def sinpi(x: Extended) -> Extended:
    whole = np.rint(np.asarray(x))
    return _sine_of_half_turns(whole, x - mpf(whole))


def cospi(x: Extended) -> Extended:
    whole = np.rint(np.asarray(x))
    return _sine_of_half_turns(whole, 0.5 - abs(x - mpf(whole)))


def sin(x: Extended) -> Extended:
    return _shifted_sine(x, 0)


def cos(x: Extended) -> Extended:
    return _shifted_sine(x, 0.5)


def tan(x: Extended) -> Extended:
    return sin(x) / cos(x)


# In x**2, for |x| <= tan(pi / 8).
_ATAN_OVER_X = _series(lambda k: (-1) ** k / (2 * k + 1), 35)


def atan2(y: Extended, x: Term) -> Extended:
    """The point is turned by the nearest multiple of pi / 4, which takes only sums."""
    eighths = np.rint(np.arctan2(np.asarray(y), np.asarray(x)) * (4 / math.pi))
    turn = (eighths + 4).astype(INT64)
    cosine = mpf(np.array([-1.0, -1, 0, 1, 1, 1, 0, -1, -1]).take(turn, mode="clip"))
    sine = mpf(np.array([0.0, -1, -1, -1, 0, 1, 1, 1, 0]).take(turn, mode="clip"))
    t = (y * cosine - x * sine) / (x * cosine + y * sine)
    return t * _ATAN_OVER_X(t * t) + mpf(eighths) * (pi / 4)


def atan(x: Extended) -> Extended:
    return atan2(x, 1)


def asin(x: Extended) -> Extended:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Extended) -> Extended:
    return atan2(sqrt((1 - x) * (1 + x)), x)


# Below it, erfc is 1 - erf, which cancels 17 bits. Above, the continued fraction is short enough.
_ERF_SERIES_LIMIT = 2.5
_ERF_OVER_X = _series(
    lambda k: 2 * (-1) ** k / (mpmath.factorial(k) * (2 * k + 1) * mpmath.sqrt(mpmath.pi)), 56
)


def _convergent(before: list[int], last: list[int]) -> list[int]:
    """One side of 1 / (1 + z / (1 + 2 z / (1 + 3 z / ...))), as a polynomial in z."""
    for k in range(1, 96):
        shifted = [0, *(k * term for term in before)]
        before, last = last, [a + b for a, b in zip([*last, 0], shifted, strict=False)]
    return last


_ERFC_NUMERATOR = polynomial(lambda: _convergent([0], [1]))
_ERFC_DENOMINATOR = polynomial(lambda: _convergent([1], [1]))


@branching
def erf(x: Extended) -> Extended:
    if abs(x) < _ERF_SERIES_LIMIT:
        return x * _ERF_OVER_X(x * x)
    return (1 - erfc(abs(x))).times_sign(np.sign(x.head))


@branching
def erfc(x: Extended) -> Extended:
    if not abs(x) >= _ERF_SERIES_LIMIT:
        return 1 - x * _ERF_OVER_X(x * x)
    square = x * x
    z = 0.5 / square
    tail = exp(-square) * _ERFC_NUMERATOR(z) / (_ERFC_DENOMINATOR(z) * x * sqrt(pi))
    return tail + mpf(2.0 * (x.head < 0))


def ncdf(x: Extended) -> Extended:
    return erfc(x * -sqrt(0.5)) / 2


# From here up, Stirling's series are good. Smaller arguments are shifted by this much.
_STIRLING_HOLDS = 16
_LOG_GAMMA_REST = _series(lambda k: mpmath.bernoulli(2 * k + 2) / ((2 * k + 2) * (2 * k + 1)), 18)
_DIGAMMA_REST = _series(lambda k: mpmath.bernoulli(2 * k + 2) / (2 * k + 2), 18)
# (x + 1) (x + 2) ... (x + 15), and its derivative. Their coefficients are exact in float64.
_RISING_TERMS = np.polynomial.polynomial.polyfromroots(-np.arange(1, _STIRLING_HOLDS))
_RISING = polynomial(lambda: _RISING_TERMS)
_RISING_SLOPE = polynomial(lambda: np.polynomial.polynomial.polyder(_RISING_TERMS))
# log(gamma(2 + t)) / t, for |t| <= 1/8.
_LOG_GAMMA_NEAR_TWO = _series(
    lambda k: (-1) ** (k + 1) * (mpmath.zeta(k + 1) - 1) / (k + 1) if k else 1 - mpmath.euler, 24
)
# The float nearest to digamma's zero, and Taylor's series about it, for |t| <= 2**-10.
_DIGAMMA_ZERO = 1.4616321449683622
_DIGAMMA_NEAR_ZERO = _series(lambda k: mpmath.psi(k, _DIGAMMA_ZERO) / mpmath.factorial(k), 11)


@branching
def loggamma(x: Extended) -> Extended:
    """log(gamma(x)), for positive x."""
    if not x < _STIRLING_HOLDS:
        return (x - 0.5) * log(x) - x + log(2 * pi) / 2 + _LOG_GAMMA_REST(1 / (x * x)) / x
    if abs(abs(x - 1.5) - 0.5) < 0.125:
        if x < 1.5:
            return (x - 1) * _LOG_GAMMA_NEAR_TWO(x - 1) - log(x)
        return (x - 2) * _LOG_GAMMA_NEAR_TWO(x - 2)
    return loggamma(x + _STIRLING_HOLDS) - log(x * _RISING(x)) if x > 0 else nan


@branching
def digamma(x: Extended) -> Extended:
    """The derivative of log(gamma(x)), for positive x."""
    if not x < _STIRLING_HOLDS:
        z = 1 / (x * x)
        return log(x) - 0.5 / x - z * _DIGAMMA_REST(z)
    if abs(x - _DIGAMMA_ZERO) < 2**-10:
        return _DIGAMMA_NEAR_ZERO(x - _DIGAMMA_ZERO)
    return digamma(x + _STIRLING_HOLDS) - 1 / x - _RISING_SLOPE(x) / _RISING(x) if x > 0 else nan
