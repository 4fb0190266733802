"""sinh, cosh and tanh."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ops.definitions import composed, where
from tilewise.ops.numerics.anchors import Anchors
from tilewise.ops.numerics.exp import REDUCED_LIMIT, wide_exp, wide_expm1
from tilewise.ops.numerics.fits import LN2, even, odd, polynomial
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    fma_with_error,
    nearest_power,
    ordered_two_sum,
    split_constant,
    subtract_multiple,
    with_sign_of,
)
from tilewise.ops.numerics.formats import DOUBLE, SINGLE, format_of
from tilewise.ops.numerics.tiers import SCREENING_BITS, Screened, in_both_widths
from tilewise.ops.numerics.value import Value, fma, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, identity, register
from tilewise.ops.traced import Traced, apply

# 1 - tanh(x) falls under half the gap below 1 at 9.01, and at 19.06.
_TANH_IS_ONE = {FLOAT32: 9.25, FLOAT64: 19.25}
# For a from 0, 1/2, 1, 2, 3, 5 and 7 on: the half binades of a + 1. Each point is left of its
# interval's middle, where the result's ULP is smaller and the formula magnifies errors.
_TANH_ANCHORS = Anchors(
    "tanh_anchors", lambda mp, a: mp.tanh(a), (0, 0.62, 1.4, 2.4, 3.8, 5.7, 7.7)
)
# How far past 1/2 the fraction of 2 a / ln 2 must be to be rounded up. At n = 1 it keeps the
# numerator of tanh above 1/2, which makes its rounding error exact.
_LATE_ROUNDING = 0.03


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

    # a = n ln 2 + r
    a: Value
    n: Value
    level: Value
    level_error: Value
    slope: Value
    slope_error: Value
    # What the level and the slope were divided by, so that they don't overflow before the result.
    scale: Value

    @staticmethod
    def at(x: Value, is_sinh: bool) -> "_Addition":
        form = format_of(x)
        a = at_most(abs(x), (form.max_exponent + 3) * LN2)
        # 2**(-n - 1) is lost beside 2**(n - 1) long before this, so it needn't be scaled too.
        is_large, spare = a > form.digits, 8
        shifter = 1.5 * 2**form.fraction_bits + form.max_exponent - 1
        shifters = select(is_large, shifter - spare, a.like(shifter))
        shifted = fma(a, 1 / LN2, shifters)
        # The exponents of 2**(n - 1) and 2**(-n - 1) mirror each other around that of 1/2.
        rising, half = shifted.bits << form.fraction_bits, a.like(0.5).bits
        falling = (half + half - rising).view(a.dtype)
        falling = -falling if is_sinh else falling
        return _Addition(
            a,
            shifted - shifters,
            *ordered_two_sum(rising.view(a.dtype), falling),
            *ordered_two_sum(rising.view(a.dtype), -falling),
            select(is_large, 2**spare, a.like(1)),
        )


def _high(x: Value, *, is_sinh: bool) -> Value:
    a, n, level, level_error, slope, slope_error, scale = _Addition.at(x, is_sinh)
    bits, (ln2_head, ln2_tail) = format_of(x).high_bits, split_constant(LN2, x.dtype, 2)
    r_head, r_tail = fma(n, -ln2_head, a), n * -ln2_tail
    r = r_head + r_tail
    z = r * r
    rest = fma(slope_error, r, level_error)
    rest = fma(slope, fma(r * z, polynomial(z, "sinh", bits), r_tail), rest)
    rest = fma(level * z, polynomial(z, "cosh", bits), rest)
    if x.dtype == FLOAT32:
        size = (level + fma(slope, r_head, rest)) * scale
    else:
        # The errors above can add up to 1.05 ULP. No float32 input has them all, but there are
        # too many float64 inputs to hope for that, so the largest is taken out.
        head, error = fma_with_error(slope, r_head, level)
        size = (head + (rest + error)) * scale
    return with_sign_of(size, x) if is_sinh else size


def _fast(x: Value, bits: int, *, is_sinh: bool) -> Value:
    a, n, level, _, slope, _, scale = _Addition.at(x, is_sinh)
    r = subtract_multiple(a, n, LN2, parts=2)
    z = r * r
    sinh_r = fma(r * z, polynomial(z, "sinh", bits), r)
    size = fma(level * z, polynomial(z, "cosh", bits), fma(slope, sinh_r, level)) * scale
    return with_sign_of(size, x) if is_sinh else size


def _tanh_from_anchor(a: Value) -> Value:
    """tanh(a) = m + (1 - m**2) * r / (r coth(r) + m r), for m = tanh(a - r)."""
    anchor, m = _TANH_ANCHORS.pick(fma(a, 2, 2).bits >> (SINGLE.fraction_bits - 1), a)
    r = a - anchor
    excess = fma(r * r, polynomial(r * r, "r_coth", SINGLE.high_bits), m * r)
    return fma(fma(-m, m, 1), fma(-r, excess / (excess + 1), r), m)


def _tanh_in_double_words(a: Value) -> Value:
    """The quotient of `_tanh_by_addition`, mended by its residual."""
    n, s = nearest_power(fma(a, 2 / LN2, -_LATE_ROUNDING))
    below, above = s - 1, s + 1
    step_head, step_tail = split_constant(LN2 / 2, a.dtype, 2)
    r = fma(n, -step_head, a)
    t_tail = fma(r * r * r, polynomial(r * r, "tanh", DOUBLE.high_bits), n * -step_tail)

    def times_t_plus(factor: Value, addend: Value) -> tuple[Value, Value]:
        head, error = fma_with_error(r, factor, addend)
        return head, fma(t_tail, factor, error)

    (top, top_tail), (bottom, bottom_tail) = times_t_plus(above, below), times_t_plus(below, above)
    # Where the result is almost 1, s is too large to hold the 1 that is added and taken away.
    lost = (above - below) - 2
    top_tail += fma(lost, -r, lost)
    inverse = 1 / (bottom + bottom_tail)
    y = (top + top_tail) * inverse
    return fma(fma(-y, bottom, top) + fma(-y, bottom_tail, top_tail), inverse, y)


def _high_tanh(x: Value) -> Value:
    """tanh at `high`, from a table in float32 only.

    A table that is small enough for registers saves too few terms in float64.
    """
    a = at_most(abs(x), _TANH_IS_ONE[x.dtype])
    return with_sign_of(_tanh_from_anchor(a) if x.dtype == FLOAT32 else _tanh_in_double_words(a), x)


def _tanh_by_addition(x: Value, bits: int) -> Value:
    """The addition formula on x = n ln(2) / 2 + r, where s = 2**n gives (s - 1) / (s + 1).

    Where one part of ln 2 is too few, the result no longer depends on r.
    """
    n, s = nearest_power(x, 2 / LN2)
    r = fma(n, -LN2 / 2, x)
    t = r * fma(r * r, polynomial(r * r, "tanh", bits), 1)
    # Unlike s - 1, this is -0 at s = 1, and so keeps the sign of a zero.
    below, above = -(1 - s), s + 1
    return fma(t, above, below) / fma(t, below, above)


def _clamp_for_tanh(x: Value) -> Value:
    return at_least(at_most(x, _TANH_IS_ONE[x.dtype]), -_TANH_IS_ONE[x.dtype])


def _tanh_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    """1 - y**2 cancels as y nears 1, so there it is exp(-2 |x|) * (1 + |y|)**2."""
    far = apply("exp", abs(x) * -2) * apply("square", abs(y) + 1)
    return g * where(abs(x) < 0.5, 1 - y * y, far)


def _composed_tanh(x: Traced) -> Traced:
    rise = composed("expm1", apply("minimum", x, math.ceil(_TANH_IS_ONE[FLOAT32])) * 2)
    return rise / (rise + 2)


register(
    "sinh",
    "The hyperbolic sine of x.",
    expand=in_both_widths(_wide_sinh, partial(_high, is_sinh=True), partial(_fast, is_sinh=True)),
    reference=np.sinh,
    precise=lambda mp, x: mp.sinh(x),
    derivative=lambda g, y, x: g * apply("cosh", x),
    onnx="Sinh",
    fits={
        "sinh/float32": odd(REDUCED_LIMIT, {12: 1, 23: 2, 26: 3}),
        "sinh/float64": odd(REDUCED_LIMIT, {55: 5}),
    },
    definitions=(
        identity("two exponentials", lambda x: (apply("exp", x) - apply("exp", -x)) * 0.5),
    ),
    aten="sinh",
)
register(
    "cosh",
    "The hyperbolic cosine of x.",
    expand=in_both_widths(_wide_cosh, partial(_high, is_sinh=False), partial(_fast, is_sinh=False)),
    reference=np.cosh,
    precise=lambda mp, x: mp.cosh(x),
    derivative=lambda g, y, x: g * apply("sinh", x),
    onnx="Cosh",
    fits={
        "cosh/float32": even(REDUCED_LIMIT, {12: 1, 26: 3}),
        "cosh/float64": even(REDUCED_LIMIT, {55: 5}),
    },
    definitions=(
        identity("two exponentials", lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5),
    ),
    aten="cosh",
)
register(
    "tanh",
    "The hyperbolic tangent of x.",
    expand=in_both_widths(
        _wide_tanh,
        _high_tanh,
        lambda x, bits: _tanh_by_addition(_clamp_for_tanh(x), bits),
        lambda x: Screened(_tanh_by_addition(_clamp_for_tanh(x).to(FLOAT64), SCREENING_BITS)),
    ),
    reference=np.tanh,
    precise=lambda mp, x: mp.tanh(x),
    derivative=_tanh_gradient,
    onnx="Tanh",
    fits={
        # Up to ln(2) / 4, and in float64 as much further as the late rounding takes r.
        "tanh/float32": odd(0.1734, {12: 1, 23: 2}),
        "tanh/float64": odd(0.1838, {40: 4, 55: 6}),
        # Only anchors at which tanh is nearly flat leave an r past 1/2.
        "r_coth/float32": even(1.6, {26: 4}, lambda mp, r: r * mp.coth(r))._replace(
            gain=lambda mp, r: min(1, mp.exp(5 - 10 * r))
        ),
        **_TANH_ANCHORS.fits("float32"),
    },
    definitions=(
        composition(_composed_tanh),
        identity("a stretched Sigmoid", lambda x: apply("sigmoid", x * 2) * 2 - 1),
    ),
    aten="tanh",
)
