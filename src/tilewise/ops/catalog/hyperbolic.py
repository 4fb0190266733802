"""sinh, cosh and tanh."""

import math
from typing import NamedTuple

import numpy as np

from tilewise.ops.definitions import composed, where
from tilewise.ops.numerics import exp
from tilewise.ops.numerics.exp import ORDINARY_EXPONENT, wide_exp, wide_expm1
from tilewise.ops.numerics.fits import LN2, even, odd, polynomial
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    nearest_power,
    ordered_two_sum,
    with_sign_of,
)
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, identity, register
from tilewise.ops.traced import Traced, apply

# 1 - tanh(x) falls under 2**-25, half the gap below 1, at 13 ln 2 = 9.01.
_TANH_IS_ONE = 9.25


def _wide_sinh(x: Wide) -> Wide:
    excess = wide_expm1(abs(x))
    return ((excess + excess / (excess + 1)) * 0.5).times_sign_of(x)


def _wide_cosh(x: Wide) -> Wide:
    growth = wide_exp(x)
    return growth.times_plus(0.5, 0.5 / growth)


def _wide_tanh(x: Wide) -> Wide:
    excess = wide_expm1(abs(x) * 2)
    return (excess / (excess + 2)).times_sign_of(x)


class _Addition(NamedTuple):
    """f(n ln 2 + r) = f(n ln 2) cosh(r) + f'(n ln 2) sinh(r), for f either sinh or cosh."""

    level: Value
    level_error: Value
    slope: Value
    slope_error: Value

    @staticmethod
    def at(rising: Value, is_sinh: bool) -> "_Addition":
        """Given 2**(n - 1), whose exponent mirrors that of 2**(-n - 1) around 1/2."""
        half = rising.like(0.5).bits
        falling = (half + half - rising.bits).view(rising.dtype)
        falling = -falling if is_sinh else falling
        return _Addition(*ordered_two_sum(rising, falling), *ordered_two_sum(rising, -falling))


def _high(a: Value, *, is_sinh: bool) -> Value:
    rising, r_head, r_tail = exp.reduce_exactly(a, offset=-1)
    level, level_error, slope, slope_error = _Addition.at(rising, is_sinh)
    r = r_head + r_tail
    z = r * r
    rest = fma(slope_error, r, level_error)
    rest = fma(slope, fma(r * z, polynomial(z, "sinh", HIGH_BITS), r_tail), rest)
    rest = fma(level * z, polynomial(z, "cosh", HIGH_BITS), rest)
    return level + fma(slope, r_head, rest)


def _fast(a: Value, bits: int, *, is_sinh: bool) -> Value:
    rising, r = exp.reduce(a, offset=-1)
    level, _, slope, _ = _Addition.at(rising, is_sinh)
    z = r * r
    sinh_r = fma(r * z, polynomial(z, "sinh", bits), r)
    return fma(level * z, polynomial(z, "cosh", bits), fma(slope, sinh_r, level))


def _high_sinh(x: Value) -> Estimate:
    return Estimate(with_sign_of(_high(abs(x), is_sinh=True), x), abs(x) < ORDINARY_EXPONENT)


def _fast_sinh(x: Value, bits: int) -> Estimate:
    return Estimate(with_sign_of(_fast(abs(x), bits, is_sinh=True), x), abs(x) < ORDINARY_EXPONENT)


def _high_cosh(x: Value) -> Estimate:
    return Estimate(_high(abs(x), is_sinh=False), abs(x) < ORDINARY_EXPONENT)


def _fast_cosh(x: Value, bits: int) -> Estimate:
    return Estimate(_fast(abs(x), bits, is_sinh=False), abs(x) < ORDINARY_EXPONENT)


def _high_tanh(x: Value) -> Estimate:
    """y = E / (E + 2) with E = expm1(2 a), mended by its residual E (1 - y) - 2 y."""
    a = at_most(abs(x), _TANH_IS_ONE)
    excess, excess_error = exp.expm1_as_sum(a + a, HIGH_BITS)
    inverse = 1 / (excess + 2)
    y = excess * inverse
    rest, rest_error = ordered_two_sum(y.like(1), -y)
    residual = fma(excess_error, rest, fma(excess, rest_error, fma(excess, rest, -(y + y))))
    return Estimate(with_sign_of(fma(residual, inverse, y), x))


def _fast_tanh(x: Value, bits: int) -> Estimate:
    """The addition formula on x = n ln(2) / 2 + r, where s = 2**n gives (s - 1) / (s + 1).

    Where one part of ln 2 is too few, the result no longer depends on r.
    """
    x = at_least(at_most(x, _TANH_IS_ONE), -_TANH_IS_ONE)
    n, s = nearest_power(x, 2 / LN2)
    r = fma(n, -LN2 / 2, x)
    t = r * fma(r * r, polynomial(r * r, "tanh", bits), 1)
    # Unlike s - 1, this is -0 at s = 1, and so keeps the sign of a zero.
    below, above = -(1 - s), s + 1
    return Estimate(fma(t, above, below) / fma(t, below, above))


def _tanh_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    """1 - y**2 cancels as y nears 1, so there it is exp(-2 |x|) * (1 + |y|)**2."""
    far = apply("exp", abs(x) * -2) * apply("square", abs(y) + 1)
    return g * where(abs(x) < 0.5, 1 - y * y, far)


def _composed_tanh(x: Traced) -> Traced:
    rise = composed("expm1", apply("minimum", x, math.ceil(_TANH_IS_ONE)) * 2)
    return rise / (rise + 2)


register(
    "sinh",
    "The hyperbolic sine of x.",
    expand=Tiers(_wide_sinh, "sinh", high=_high_sinh, fast=_fast_sinh),
    reference=np.sinh,
    precise=lambda mp, x: mp.sinh(x),
    derivative=lambda g, y, x: g * apply("cosh", x),
    onnx="Sinh",
    fits={"sinh/float32": odd(exp.REDUCED_LIMIT, {12: 1, 23: 2, 26: 3})},
    definitions=(
        identity("two exponentials", lambda x: (apply("exp", x) - apply("exp", -x)) * 0.5),
    ),
)
register(
    "cosh",
    "The hyperbolic cosine of x.",
    expand=Tiers(_wide_cosh, "cosh", high=_high_cosh, fast=_fast_cosh),
    reference=np.cosh,
    precise=lambda mp, x: mp.cosh(x),
    derivative=lambda g, y, x: g * apply("sinh", x),
    onnx="Cosh",
    fits={"cosh/float32": even(exp.REDUCED_LIMIT, {12: 1, 26: 3})},
    definitions=(
        identity("two exponentials", lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5),
    ),
)
register(
    "tanh",
    "The hyperbolic tangent of x.",
    expand=Tiers(_wide_tanh, "tanh", high=_high_tanh, fast=_fast_tanh),
    reference=np.tanh,
    precise=lambda mp, x: mp.tanh(x),
    derivative=_tanh_gradient,
    onnx="Tanh",
    # Up to ln(2) / 4.
    fits={"tanh/float32": even(0.1734, {12: 1, 23: 2}, lambda mp, t: mp.tanh(t) / t)},
    definitions=(
        composition(_composed_tanh),
        identity("a stretched Sigmoid", lambda x: apply("sigmoid", x * 2) * 2 - 1),
    ),
)
