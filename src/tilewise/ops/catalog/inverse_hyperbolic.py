"""asinh, acosh and atanh: each the logarithm of something that must not cancel near 1."""

import math

import numpy as np

from tilewise.ops.numerics.floats import (
    SMALLEST_NORMAL,
    at_least,
    is_within,
    ordered_two_sum,
    two_product,
    with_sign_of,
)
from tilewise.ops.numerics.log import corrected_log, log1p, wide_log1p
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import register
from tilewise.ops.slopes import one_minus_square
from tilewise.ops.traced import apply

# Below this, 4 * x**2 is a float32.
_SQUARE_IS_FINITE = 2.0**60
# Below this, asinh and atanh round to their argument: x**2 / 3 is under 2**-25.
_LINEAR = 2.0**-12


def _wide_asinh(x: Wide) -> Wide:
    a, square = abs(x), x * x
    t = (a + square / ((square + 1).sqrt() + 1)).where(a.head == math.inf, math.inf)
    return wide_log1p(t).times_sign_of(x)


def _wide_acosh(x: Wide) -> Wide:
    t = (x - 1).where(x.head < 1, math.nan)
    return wide_log1p(t + (t * (t + 2)).sqrt())


def _wide_atanh(x: Wide) -> Wide:
    a = abs(x)
    return (wide_log1p(a * 2 / (1 - a)) * 0.5).times_sign_of(x)


def _log_with_root(larger: Value, smaller: Value, root: Value, root_residual: Value) -> Value:
    """log(larger + smaller), one of which is `root`, whose square falls short by the residual."""
    u, error = ordered_two_sum(larger, smaller)
    twice_root = root + root
    # At a root of 0 the residual is 0 too.
    correction = fma(twice_root, error, root_residual) / at_least(twice_root * u, SMALLEST_NORMAL)
    return corrected_log(u, correction, HIGH_BITS)


def _high_asinh(x: Value) -> Estimate:
    a = abs(x)
    radicand = fma(a, a, 1)
    root = sqrt(radicand)
    residual = fma(-root, root, radicand) + fma(a, a, 1 - radicand)
    result = select(a < _LINEAR, a, _log_with_root(root, a, root, residual))
    return Estimate(with_sign_of(result, x), a < _SQUARE_IS_FINITE)


def _high_acosh(x: Value) -> Estimate:
    square, square_error = two_product(x, x)
    root = sqrt(fma(x, x, -1))
    residual = fma(-root, root, square - 1) + square_error
    return Estimate(_log_with_root(x, root, root, residual), is_within(x, 1, _SQUARE_IS_FINITE))


def _high_atanh(x: Value) -> Estimate:
    a, one = abs(x), x.like(1)
    (above, above_error), (below, below_error) = ordered_two_sum(one, a), ordered_two_sum(one, -a)
    u = above / below
    residual = fma(-u, below, above) + fma(-u, below_error, above_error)
    result = select(a < _LINEAR, a, corrected_log(u, residual / above, HIGH_BITS) * 0.5)
    return Estimate(with_sign_of(result, x), a < 1)


def _fast_asinh(x: Value, bits: int) -> Estimate:
    a = abs(x)
    t = fma(a, a / (sqrt(fma(a, a, 1)) + 1), a)
    return Estimate(with_sign_of(log1p(t, bits), x), a < _SQUARE_IS_FINITE)


def _fast_acosh(x: Value, bits: int) -> Estimate:
    t = (x - 1) + sqrt(fma(x, x, -1))
    return Estimate(log1p(t, bits), is_within(x, 1, _SQUARE_IS_FINITE))


def _fast_atanh(x: Value, bits: int) -> Estimate:
    a = abs(x)
    return Estimate(with_sign_of(log1p((a + a) / (1 - a), bits) * 0.5, x), a < 1)


register(
    "asinh",
    "The inverse hyperbolic sine of x.",
    expand=Tiers(_wide_asinh, "asinh", high=_high_asinh, fast=_fast_asinh),
    reference=np.arcsinh,
    precise=lambda mp, x: mp.asinh(x),
    derivative=lambda g, y, x: g / apply("hypot", x, 1),
    onnx="Asinh",
)
register(
    "acosh",
    "The inverse hyperbolic cosine of x.",
    expand=Tiers(_wide_acosh, "acosh", high=_high_acosh, fast=_fast_acosh),
    reference=np.arccosh,
    precise=lambda mp, x: mp.acosh(x),
    derivative=lambda g, y, x: g / apply("sqrt", x - 1) / apply("sqrt", x + 1),
    onnx="Acosh",
)
register(
    "atanh",
    "The inverse hyperbolic tangent of x.",
    expand=Tiers(_wide_atanh, "atanh", high=_high_atanh, fast=_fast_atanh),
    reference=np.arctanh,
    precise=lambda mp, x: mp.atanh(x),
    derivative=lambda g, y, x: g / one_minus_square(x),
    onnx="Atanh",
)
