"""erf and erfc."""

from tilewise.ops import promotion
from tilewise.ops.numerics import bell
from tilewise.ops.numerics.exp import expm1_reduced
from tilewise.ops.numerics.floats import at_least, at_most, nearest_power, with_sign_of
from tilewise.ops.numerics.special import special_function
from tilewise.ops.numerics.tables import LN2, SQRT_PI, polynomial
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Op, register
from tilewise.ops.traced import apply

_ERF_IS_ONE = 4
_FAST_ERF_IS_ONE = 6
_ERFC_IS_NORMAL = 9.125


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
    return Estimate(with_sign_of(select(a < 0.875, small, _large_erf(a)), x))


def _fast_erf(x: Value, bits: int) -> Estimate:
    """The general algorithm, in float32."""
    x = at_least(at_most(x, _FAST_ERF_IS_ONE), -_FAST_ERF_IS_ONE)
    u = fma(x, polynomial(x * x, "erf", bits), x)
    return Estimate(u / sqrt(fma(u, u, 1)))


def _fast_erfc(x: Value, bits: int) -> Estimate:
    a = at_most(abs(x), _ERFC_IS_NORMAL)
    tail = bell.bell_tail(a, "erfc", bits, decay=1, slope=2, pole=2)
    return Estimate(select(x < 0, 2 - tail, tail), x < _ERFC_IS_NORMAL)


register(
    Op(
        "erf",
        "The error function of x.",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(_wide_erf, "erf", high=_high_erf, fast=_fast_erf),
        reference=special_function("erf"),
        precise=lambda mp, x: mp.erf(x),
        derivative=lambda g, y, x: g * (apply("exp", -(x * x)) * float(2 / SQRT_PI)),
        onnx="Erf",
    )
)
register(
    Op(
        "erfc",
        "1 - erf(x), accurate for large x.",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(bell.wide_erfc, "erfc", fast=_fast_erfc),
        reference=special_function("erfc"),
        precise=lambda mp, x: mp.erfc(x),
        derivative=lambda g, y, x: g * (apply("exp", -(x * x)) * float(-2 / SQRT_PI)),
    )
)
