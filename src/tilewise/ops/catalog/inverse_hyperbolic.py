"""asinh, acosh and atanh: each the logarithm of something that must not cancel near 1."""

import math

import numpy as np

from tilewise.ir.dtypes import FLOAT32
from tilewise.ops.gradients import one_minus_square
from tilewise.ops.numerics import log
from tilewise.ops.numerics.fits import LN2
from tilewise.ops.numerics.floats import (
    at_least,
    is_within,
    ordered_two_sum,
    two_product,
    with_sign_of,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.log import wide_log1p
from tilewise.ops.numerics.tiers import in_both_widths
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import register
from tilewise.ops.traced import apply

# A huge argument is divided by 2 to this power, since log1p takes no number near the largest.
_SHRINKING = 4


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


def _is_huge(a: Value) -> Value:
    """Whether 4 * a**2 is about to overflow. asinh and acosh have long been log(2 a) by then."""
    return a > 2.0 ** (format_of(a).max_exponent // 2 - 3)


def _linear_limit(a: Value) -> float:
    """Below this, asinh and atanh are within a third of an ULP of their argument."""
    return 2.0 ** -((format_of(a).digits + 1) // 2)


def _log_plus(u: Value, correction: Value) -> Value:
    """In float64, a division costs less than the terms that it saves."""
    if u.dtype == FLOAT32:
        return log.corrected_log(u, correction, format_of(u).high_bits)
    head, tail = log.log_as_sum(u)
    return head + (tail + correction)


def _log1p(t: Value, bits: int) -> Value:
    if t.dtype == FLOAT32:
        return log.log1p(t, bits)
    e = log.exponent(t + 1)
    f = fma(t, e.inverse_power, e.inverse_power - 1)
    # The roundings of t leave no room for the error of a shorter fit.
    return fma(e.value, LN2, log.log1p_by_quotient(f, f + 2, format_of(t).high_bits))


def _log_with_root(a: Value, pair: tuple[Value, Value], root: Value, residual: Value) -> Value:
    """log(a + root), given the two with the larger first, and what the root's square lacks."""
    u, error = ordered_two_sum(*pair)
    twice_root = root + root
    # At a root of 0 the residual is 0 too.
    divisor = at_least(twice_root * u, format_of(a).smallest_normal)
    correction = fma(twice_root, error, residual) / divisor
    return _log_plus(select(_is_huge(a), a, u), select(_is_huge(a), LN2, correction))


def _high_asinh(x: Value) -> Value:
    a = abs(x)
    radicand = fma(a, a, 1)
    root = sqrt(radicand)
    residual = fma(-root, root, radicand) + fma(a, a, 1 - radicand)
    size = _log_with_root(a, (root, a), root, residual)
    return select(is_within(a, _linear_limit(a), math.inf), with_sign_of(size, x), x)


def _acosh_root(x: Value) -> Value:
    """sqrt(x**2 - 1), and NaN for every x under 1."""
    return sqrt(fma(x, abs(x), -1))


def _high_acosh(x: Value) -> Value:
    square, square_error = two_product(x, x)
    root = _acosh_root(x)
    residual = fma(-root, root, square - 1) + square_error
    return select(x == math.inf, x, _log_with_root(x, (x, root), root, residual))


def _atanh_with_poles(size: Value, x: Value) -> Value:
    a = abs(x)
    return with_sign_of(select(a < 1, size, select(a == 1, math.inf, a.like(math.nan))), x)


def _high_atanh(x: Value) -> Value:
    a, one = abs(x), x.like(1)
    (above, above_error), (below, below_error) = ordered_two_sum(one, a), ordered_two_sum(one, -a)
    u = above / below
    residual = fma(-u, below, above) + fma(-u, below_error, above_error)
    size = select(a < _linear_limit(a), a, _log_plus(u, residual / above) * 0.5)
    return _atanh_with_poles(size, x)


def _log1p_unless_huge(t: Value, a: Value, bits: int) -> Value:
    """log1p(t), or log(2 a) where a is huge."""
    shrunk = select(_is_huge(a), a * 2.0**-_SHRINKING, t)
    size = _log1p(shrunk, bits) + select(_is_huge(a), (_SHRINKING + 1) * LN2, a.like(0))
    return select(a == math.inf, a, size)


def _fast_asinh(x: Value, bits: int) -> Value:
    a = abs(x)
    return with_sign_of(_log1p_unless_huge(fma(a, a / (sqrt(fma(a, a, 1)) + 1), a), a, bits), x)


def _fast_acosh(x: Value, bits: int) -> Value:
    return _log1p_unless_huge((x - 1) + _acosh_root(x), x, bits)


def _fast_atanh(x: Value, bits: int) -> Value:
    a = abs(x)
    return _atanh_with_poles(_log1p((a + a) / (1 - a), bits) * 0.5, x)


register(
    "asinh",
    "The inverse hyperbolic sine of x.",
    expand=in_both_widths(_wide_asinh, _high_asinh, _fast_asinh),
    reference=np.arcsinh,
    precise=lambda mp, x: mp.asinh(x),
    derivative=lambda g, y, x: g / apply("hypot", x, 1),
    onnx="Asinh",
    aten="asinh",
)
register(
    "acosh",
    "The inverse hyperbolic cosine of x.",
    expand=in_both_widths(_wide_acosh, _high_acosh, _fast_acosh),
    reference=np.arccosh,
    precise=lambda mp, x: mp.acosh(x),
    derivative=lambda g, y, x: g / apply("sqrt", x - 1) / apply("sqrt", x + 1),
    onnx="Acosh",
    aten="acosh",
)
register(
    "atanh",
    "The inverse hyperbolic tangent of x.",
    expand=in_both_widths(_wide_atanh, _high_atanh, _fast_atanh),
    reference=np.arctanh,
    precise=lambda mp, x: mp.atanh(x),
    derivative=lambda g, y, x: g / one_minus_square(x),
    onnx="Atanh",
    aten="atanh",
)
