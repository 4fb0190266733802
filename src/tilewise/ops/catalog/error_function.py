"""erf and erfc."""

from tilewise.ops.numerics import bell
from tilewise.ops.numerics.exp import expm1_reduced
from tilewise.ops.numerics.fits import LN2, SQRT_PI, Fit, Terms, odd_whole, polynomial
from tilewise.ops.numerics.floats import at_least, at_most, nearest_power, with_sign_of
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import register
from tilewise.ops.slopes import saturated
from tilewise.ops.traced import Traced, apply

# erfc(4) is under 2**-25, half the gap below 1.
_ERF_IS_ONE = 4
# Past its fit, u only has to grow: here far enough to give 1, and not so far that u**2 overflows.
_FAST_ERF_IS_ONE = 6
# Where two fits of six terms each can meet.
_LARGE = 0.875
# erfc turns subnormal at 9.19.
_ERFC_IS_NORMAL = 9.125
_ERFC_TAIL = bell.BellTail("erfc", decay=1, slope=2, pole=2)


def _wide_erf(x: Wide) -> Wide:
    """erf(x) = u / sqrt(1 + u**2), where the odd polynomial u matters less the more it grows."""
    x = x.at_most(_ERF_IS_ONE).at_least(-_ERF_IS_ONE)
    u = x.times_plus((x * x).polynomial("erf"), x)
    return u / u.times_plus(u, 1).sqrt()


def _large_erf(a: Value) -> Value:
    """erf(a) = -expm1(-a - a * P(a)), reduced without rounding that argument first."""
    p = polynomial(a, "erf_large", HIGH_BITS)
    n, scale = nearest_power(fma(a, p, a), -1 / LN2)
    r = fma(-a, p, fma(n, -LN2, -a))
    return fma(-scale, expm1_reduced(r, HIGH_BITS), 1 - scale)


def _high_erf(x: Value) -> Estimate:
    a = at_most(abs(x), _ERF_IS_ONE)
    small = fma(a, polynomial(a * a, "erf_small", HIGH_BITS), a)
    return Estimate(with_sign_of(select(a < _LARGE, small, _large_erf(a)), x))


def _fast_erf(x: Value, bits: int) -> Estimate:
    """The general algorithm, in float32."""
    x = at_least(at_most(x, _FAST_ERF_IS_ONE), -_FAST_ERF_IS_ONE)
    u = fma(x, polynomial(x * x, "erf", bits), x)
    return Estimate(u / sqrt(fma(u, u, 1)))


def _fast_erfc(x: Value, bits: int) -> Estimate:
    a = at_most(abs(x), _ERFC_IS_NORMAL)
    tail = _ERFC_TAIL.at(a, bits)
    return Estimate(select(x < 0, 2 - tail, tail), x < _ERFC_IS_NORMAL)


def _erf_slope(x: Traced) -> Traced:
    return apply("exp", -apply("square", saturated(x))) * float(2 / SQRT_PI)


def _fit_of_u(square_limit: int, terms: Terms) -> Fit:
    fit = odd_whole(1, terms, lambda mp, t: mp.tan(mp.asin(mp.erf(t))), lead=1)
    return fit._replace(high=square_limit, gain=lambda mp, t: 1 - mp.erf(t) ** 2)


register(
    "erf",
    "The error function of x.",
    expand=Tiers(_wide_erf, "erf", high=_high_erf, fast=_fast_erf),
    reference=bell.special_function("erf"),
    precise=lambda mp, x: mp.erf(x),
    derivative=lambda g, y, x: g * _erf_slope(x),
    onnx="Erf",
    fits={
        "erf": _fit_of_u(_ERF_IS_ONE**2, {26: 10, 40: 18, 70: 37}),
        # From the root of 14 on, 1 is within the bound of "fast".
        "erf/float32": _fit_of_u(14, {12: 5, 23: 9}),
        "erf_small": odd_whole(bell.SMALL_ERF_LIMIT, {70: 11}),
        "erf_small/float32": odd_whole(_LARGE, {26: 6}, lead=1),
        "erf_large/float32": Fit(
            lambda a: (a, a, a),
            _LARGE,
            _ERF_IS_ONE,
            {26: 6},
            of=lambda mp, a: -mp.log(mp.erfc(a)),
            gain=lambda mp, a: -mp.log(mp.erfc(a)) * mp.erfc(a) / mp.erf(a),
        ),
    },
)
register(
    "erfc",
    "1 - erf(x), accurate for large x.",
    expand=Tiers(bell.wide_erfc, "erfc", fast=_fast_erfc),
    reference=bell.special_function("erfc"),
    precise=lambda mp, x: mp.erfc(x),
    derivative=lambda g, y, x: -g * _erf_slope(x),
    fits={
        "erfc": bell.wide_erfc_fit({26: 11, 40: 16, 70: 28}),
        "erfc/float32": _ERFC_TAIL.fit(9.2, {12: 6, 23: 10}),
    },
)
