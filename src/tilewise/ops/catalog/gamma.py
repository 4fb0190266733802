"""gamma, lgamma and digamma.

A table serves from 9/16 to 8, Stirling's series above, and one step of the recurrence below.
Negative x is reflected, on the rare path, and in float64 since the terms cancel there. gamma is
the exponential of lgamma in two words.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from tilewise.ir.dtypes import FLOAT64
from tilewise.ir.primitives import Primitive
from tilewise.ops.definitions import polynomial_of, where
from tilewise.ops.numerics import exp, log
from tilewise.ops.numerics.bell import special_function
from tilewise.ops.numerics.curves import Curve, Pieces
from tilewise.ops.numerics.fits import (
    PI,
    Constants,
    Fit,
    Function,
    coefficients,
    constants,
    polynomial,
)
from tilewise.ops.numerics.floats import (
    at_most,
    flip_sign,
    fma_with_error,
    horner,
    is_within,
    ordered_two_sum,
    sign_bit,
    split_constant,
    two_product,
    two_sum,
)
from tilewise.ops.numerics.formats import DOUBLE, format_of
from tilewise.ops.numerics.powers import long_log
from tilewise.ops.numerics.tiers import Native
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

_Sum: TypeAlias = tuple[Value, Value]
_Logarithm: TypeAlias = Callable[[Value], _Sum]

# That makes 32 pieces, which one AVX-512 permute reaches in float32.
_SMALL, _LARGE = 0.5625, 8
# Below this, either function is its pole alone: -log|x|, or -1 / x.
_TINY = 2.0**-64
# The two terms of a reflection cancel beside each pole, so for negative x the bound is absolute
# where the result is smaller than this.
_FLOORS = {"fast": 0.5, "high": 0.5}
# Past this magnitude, gamma is infinite or zero in float64, even beside a pole.
_SATURATED = 256

_LGAMMA = Curve(
    "lgamma",
    [lambda mp, x: mp.loggamma(x)],
    {"float32": Pieces(_SMALL, _LARGE, 5), "float64": Pieces(_SMALL, _LARGE, 11)},
    is_fine=True,
)
_DIGAMMA = Curve(
    "digamma",
    [lambda mp, x: mp.digamma(x)],
    {"float32": Pieces(_SMALL, _LARGE, 5), "float64": Pieces(_SMALL, _LARGE, 11)},
    is_fine=True,
    zero=1.4616321449683622,
)
# What pi cot(pi f) has besides its pole.
_COTANGENT_REST = Curve(
    "digamma_reflected",
    [lambda mp, f: mp.pi * mp.cospi(f) / mp.sinpi(f) - 1 / f if f else f],
    {"float64": Pieces(0, 0.5, 15)},
    shift=1,
    is_fine=True,
)
# sin(pi f) / (pi f) = 1 - _SINC_BEND * f**2 + f**4 * P(f**2)
_SINC_BEND, _SINC_BITS = PI**2 / 6, 60


def _stirling_fits(name: str, rest: Function, power: int) -> dict[str, Fit]:
    """rest(x) = P(1 / x**2) / x**power. It is under a 700th of the result."""

    def fit(bits: int, terms: int) -> Fit:
        return Fit(lambda z: (z**-0.5, 0, z ** (power / 2)), 0, _LARGE**-2, {bits: terms}, rest)

    return {f"{name}/float32": fit(19, 2), f"{name}/float64": fit(48, 7)}


def _stirling_series(z: Value, name: str) -> Value:
    return polynomial(z, name, format_of(z).digits - 5)


def _choose(condition: Value, chosen: _Sum, otherwise: _Sum) -> _Sum:
    return select(condition, chosen[0], otherwise[0]), select(condition, chosen[1], otherwise[1])


def _from_table(curve: Curve, x: Value) -> _Sum:
    """The curve's value at x, or at x + 1 if x is small."""
    return curve.at(*ordered_two_sum(select(x < _SMALL, 1, x.like(0)), x))


def _added(a: _Sum, b: _Sum) -> _Sum:
    total, carry = two_sum(a[0], b[0])
    return total, carry + (a[1] + b[1])


def _positive_lgamma(x: Value, logarithm: _Logarithm) -> _Sum:
    """A large x gives (x - 1/2) (log(x) - 1) + (log(2 pi) - 1) / 2 + the series."""
    is_large, zero = x >= _LARGE, x.like(0)
    log_x, log_tail = logarithm(x)
    log_x = log_x - select(is_large, 1, zero)
    factor, factor_tail = _choose(
        is_large, ordered_two_sum(x, x.like(-0.5)), (select(x < _SMALL, -1, zero), zero)
    )
    product, error = two_product(factor, log_x)
    error = fma(factor, log_tail, fma(factor_tail, log_x, error))

    inverse = 1 / x
    head, tail = split_constant(constants("stirling")[0], x.dtype, 2)
    series = fma(inverse, _stirling_series(inverse * inverse, "lgamma_large"), tail)
    rest = _choose(is_large, (x.like(head), series), _from_table(_LGAMMA, x))
    return _added((product, error), rest)


def _reciprocal(x: Value) -> _Sum:
    inverse = 1 / x
    return inverse, fma(-inverse, x, 1) * inverse


def _positive_digamma(x: Value, logarithm: _Logarithm) -> _Sum:
    """A large x gives log(x) - 1 / (2 x) - the series."""
    is_large, zero = x >= _LARGE, x.like(0)
    inverse, inverse_tail = _reciprocal(x)
    z = inverse * inverse
    series = inverse * -0.5, fma(-z, _stirling_series(z, "digamma_large"), inverse_tail * -0.5)
    pole = _choose(x < _SMALL, (-inverse, -inverse_tail), (zero, zero))
    return _added(
        _choose(is_large, logarithm(x), pole), _choose(is_large, series, _from_table(_DIGAMMA, x))
    )


def _reflection_log(given: Value) -> _Logarithm:
    """A float64 result needs more of the logarithms that cancel than `log_as_sum` gives."""
    return long_log if given.dtype == FLOAT64 else log.log_as_sum


def _from_pole(a: Value) -> Value:
    return a - a.unary(Primitive.RINT)


def _sinc(f: Value) -> _Sum:
    z, z_tail = two_product(f, f)
    bend, bend_tail = split_constant(-_SINC_BEND, FLOAT64, 2)
    head, error = fma_with_error(z, bend, z.like(1))
    series = horner(z, coefficients("lgamma_sinc", _SINC_BITS))
    small = fma(z_tail, fma(z + z, series, bend), fma(z, bend_tail, error))
    return ordered_two_sum(head, fma(z * z, series, small))


def _times(a: Value, b: _Sum) -> _Sum:
    product, error = two_product(a, b[0])
    return product, fma(a, b[1], error)


def _lgamma_anywhere(given: Value) -> Value:
    """gamma(-a) gamma(a) = -pi / (a sin(pi a))"""
    x = given.to(FLOAT64)
    logarithm = _reflection_log(given)
    a = abs(x)
    f = abs(_from_pole(a))
    direct = _positive_lgamma(a, logarithm)
    product, error = _times(a, _times(f, _sinc(f)))
    head, tail = _added(direct, logarithm(product))
    result = select(x < -_TINY, -(head + (tail + error / product)), direct[0] + direct[1])
    # A sum's tail turns an overflow into NaN.
    is_infinite = ((x <= 0) & (f == 0)) | (result != result)
    return select(a < math.inf, select(is_infinite, math.inf, result), a).to(given.dtype)


def _digamma_anywhere(given: Value) -> Value:
    """digamma(-a) = digamma(a) + 1 / a + pi cot(pi a)"""
    x = given.to(FLOAT64)
    a = abs(x)
    f = _from_pole(a)
    direct = _positive_digamma(a, _reflection_log(given))
    rest, rest_tail = (flip_sign(word, sign_bit(f)) for word in _COTANGENT_REST.at(abs(f)))
    cotangent = _added(_reciprocal(f), (rest, rest_tail))
    head, tail = _added(_added(direct, _reciprocal(a)), cotangent)
    reflected = select(f == 0, math.nan, head + tail)
    result = select(x < 0, reflected, select(x < math.inf, direct[0] + direct[1], x))
    return select(a < _TINY, -1 / x, result).to(given.dtype)


def _exp_of(logarithm: _Sum) -> Value:
    head, tail = two_sum(*logarithm)
    clamped = exp.clamp(head)
    parts = exp.exponential(clamped, select(clamped == head, tail, 0))
    return parts.power.times(parts.significand()[0])


def _gamma_anywhere(given: Value) -> Value:
    """gamma(-a) = -pi / (a sin(pi a) gamma(a)), which is negative where floor(-a) is odd."""
    x = given.to(FLOAT64)
    a, f = at_most(abs(x), _SATURATED), abs(_from_pole(x))
    direct = _positive_lgamma(a, long_log)
    product, error = _times(a, _times(f, _sinc(f)))
    head, tail = _added(direct, long_log(product))
    size = _exp_of(_choose(x < 0, (-head, -(tail + error / product)), direct))
    half = x.unary(Primitive.FLOOR) * 0.5
    signed = select(half == half.unary(Primitive.FLOOR), size, -size)
    result = select(x > 0, size, select(f > 0, signed, math.nan))
    return select(a < _TINY, 1 / x, result).to(given.dtype)


def _gamma(x: Value) -> Value:
    """exp magnifies the error of the logarithm, so that is the long one."""
    common = _exp_of(_positive_lgamma(x, long_log))
    return rare(is_within(x, _TINY, _SATURATED), common, _gamma_anywhere, x)


def _expansion(
    positive: Callable[[Value, _Logarithm], _Sum], anywhere: Callable[[Value], Value]
) -> Native:
    def expand(x: Value) -> Value:
        head, tail = positive(x, log.log_as_sum)
        # Within these, x * log(x) is finite.
        form = format_of(x)
        ordinary = is_within(x, form.smallest_normal, form.largest / DOUBLE.max_exponent)
        return rare(ordinary, head + tail, anywhere, x)

    return Native(expand)


# The Bernoulli numbers B2 to B16. By dtype: how far x is shifted up, and how many of them serve.
_BERNOULLI = "1/6 -1/30 1/42 -1/30 5/66 -691/2730 7/6 -3617/510"
_TRIGAMMA_SHAPES = {False: (6, 4), True: (14, 8)}


def _bernoulli_series(z: Traced, terms: int, divisor: Callable[[int], int] = lambda n: 1) -> Traced:
    """B2 / divisor(2) + z * B4 / divisor(4) + ..."""
    numbers = enumerate(_BERNOULLI.split()[:terms], 1)
    return polynomial_of(z, [Fraction(number) / divisor(2 * k) for k, number in numbers])


def _trigamma(x: Traced) -> Traced:
    """The derivative of digamma, in ops that have gradients themselves."""
    shift, terms = _TRIGAMMA_SHAPES[x.dtype == FLOAT64]
    is_negative = x < 0
    a = where(is_negative, 1 - x, x)
    inverse = 1 / (a + shift)
    z = inverse * inverse
    total = inverse + z * (inverse * _bernoulli_series(z, terms) + 0.5)
    for step in reversed(range(shift)):
        total = total + apply("square", 1 / (a + step))
    return where(is_negative, _squared_cosecant(where(is_negative, x, 0.5)) - total, total)


def _squared_cosecant(x: Traced) -> Traced:
    """(pi / sin(pi x))**2, by a tangent whose argument keeps its digits."""
    f = abs(x - apply("round", x))
    is_far = f > 0.25
    tangent = apply("tan", where(is_far, 0.5 - f, f) * math.pi)
    cotangent = where(is_far, tangent, 1 / where(is_far, 1, tangent))
    return (cotangent * cotangent + 1) * math.pi**2


# In a tile plan, Stirling's series takes over here, with this many terms.
_TILE_SHIFT, _TILE_TERMS = 4, 4


def _composed_lgamma(x: Traced) -> Traced:
    a = abs(x)
    is_small = a < _TILE_SHIFT
    u = where(is_small, a + _TILE_SHIFT, a)
    rising = where(is_small, (a + 1) * (a + 2) * (a + 3), 1)
    series = _bernoulli_series(1 / (u * u), _TILE_TERMS, lambda n: n * (n - 1)) / u
    direct = (u - 0.5) * (apply("log", u) - 1) + (series + float(constants("stirling")[0]))
    direct = direct - apply("log", rising) - where(is_small, apply("log", a), 0)
    sine = apply("sin", abs(x - apply("round", x)) * math.pi)
    reflected = -(direct + apply("log", a) + apply("log", sine / math.pi))
    result = where(x < 0, where(sine == 0, math.inf, reflected), direct)
    return where((x == 1) | (x == 2), 0, where(a == math.inf, a, result))


def _composed_gamma(x: Traced) -> Traced:
    size, whole = apply("exp", _composed_lgamma(x)), apply("floor", x)
    signed = where(apply("floor", whole * 0.5) * 2 == whole, size, -size)
    return where(x > 0, size, where(x == 0, 1 / x, where(x == whole, math.nan, signed)))


def _composed_digamma(x: Traced) -> Traced:
    a = where(x < 0, 1 - x, x)
    inverse = 1 / (a + _TILE_SHIFT)
    z = inverse * inverse
    total = inverse * 0.5 + z * _bernoulli_series(z, _TILE_TERMS, lambda n: n)
    for step in reversed(range(1, _TILE_SHIFT)):
        total = total + 1 / (a + step)
    direct = apply("log", a + _TILE_SHIFT) - total - 1 / a
    angle = (x - apply("round", x)) * math.pi
    reflected = direct - apply("cos", angle) * math.pi / apply("sin", angle)
    return where(x < 0, where(angle == 0, math.nan, reflected), direct)


def _lgamma_reference(x: Any) -> Any:
    """SciPy's, which cancels beside 1 and 2, overflows at subnormals, and is negative at -inf."""
    x = np.where(np.isneginf(x), math.inf, x)
    result = np.where(np.abs(x) < _TINY, -np.log(np.abs(x)), special_function("gammaln")(x))
    near = np.abs(np.abs(x - 1.5) - 0.5) < 0.1
    result[near] = special_function("loggamma")(x[near] + 0j).real + 0.0
    return result


def _gamma_reference(x: Any) -> Any:
    """SciPy's, whose values at the poles depend on its version."""
    result = np.where(np.abs(x) < _TINY, 1 / x, special_function("gamma")(x))
    return np.where((x < 0) & (x == np.floor(x)), math.nan, result)


def _precise_gamma(mp: Any, x: Any) -> Any:
    if x > 0:
        return mp.exp(mp.loggamma(x))
    return -mp.pi / (x * mp.sinpi(x) * mp.exp(mp.loggamma(-x)))


def _precise_lgamma(mp: Any, x: Any) -> Any:
    if x > 0:
        return mp.loggamma(x)
    return mp.log(mp.pi / abs(x * mp.sinpi(x))) - mp.loggamma(-x)


def _precise_digamma(mp: Any, x: Any) -> Any:
    if x > 0:
        return mp.digamma(x)
    return mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


register(
    "lgamma",
    "The logarithm of the magnitude of the gamma function of x.",
    expand=_expansion(_positive_lgamma, _lgamma_anywhere),
    reference=_lgamma_reference,
    precise=_precise_lgamma,
    derivative=lambda g, y, x: g * apply("digamma", x),
    ufunc="gammaln",
    fits={
        **_LGAMMA.fits,
        "lgamma_sinc": Fit(
            lambda z: (z**0.5, 1 - z * _SINC_BEND.numerator / _SINC_BEND.denominator, z * z),
            0,
            0.25,
            {_SINC_BITS: 7},
            lambda mp, f: mp.sincpi(f),
        ),
        **_stirling_fits(
            "lgamma_large",
            lambda mp, x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
            power=1,
        ),
        "stirling": Constants(lambda mp: [(mp.log(2 * mp.pi) - 1) / 2]),
    },
    definitions=(composition(_composed_lgamma),),
    ulp_floors=_FLOORS,
    floors_where=lambda x: x < 0,
    aten="lgamma",
)
register(
    "digamma",
    "The derivative of lgamma.",
    expand=_expansion(_positive_digamma, _digamma_anywhere),
    reference=special_function("digamma"),
    precise=_precise_digamma,
    derivative=lambda g, y, x: g * _trigamma(x),
    ufunc="psi",
    fits={
        **_DIGAMMA.fits,
        **_COTANGENT_REST.fits,
        **_stirling_fits("digamma_large", lambda mp, x: mp.log(x) - 0.5 / x - mp.digamma(x), 2),
    },
    definitions=(composition(_composed_digamma),),
    ulp_floors=_FLOORS,
    floors_where=lambda x: x < 0,
)
register(
    "gamma",
    "The gamma function of x.",
    expand=Native(_gamma),
    reference=_gamma_reference,
    precise=_precise_gamma,
    derivative=lambda g, y, x: g * (y * apply("digamma", x)),
    ufunc="gamma",
    definitions=(composition(_composed_gamma),),
    public=False,
)
