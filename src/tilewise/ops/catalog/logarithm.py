"""log, log2, log10, log1p and logaddexp."""

import math

import numpy as np

from tilewise.ops.definitions import where
from tilewise.ops.numerics import log
from tilewise.ops.numerics.exp import wide_exp
from tilewise.ops.numerics.fits import LN2, LN10, after_linear, odd
from tilewise.ops.numerics.floats import copysign, two_sum
from tilewise.ops.numerics.tiers import HIGH_BITS, SCREENING_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, libm, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

# Below this, x - x**2 / 2 is log1p(x) to a relative 2**-27.
_SERIES_LIMIT = 2.0**-13


def _log(x: Value, bits: int = HIGH_BITS) -> Estimate:
    return Estimate(log.log(x, bits), log.is_ordinary(x))


def _fast_log2(x: Value, bits: int) -> Estimate:
    e = log.exponent(x)
    fraction = log.log1p_reduced(e.remove_from(x) - 1, bits)
    return Estimate(fma(fraction, 1 / LN2, e.value), log.is_ordinary(x))


def _fast_log10(x: Value, bits: int) -> Estimate:
    return Estimate(log.log(x, bits) * (1 / LN10), log.is_ordinary(x))


def _high_log1p(x: Value) -> Estimate:
    u, error = two_sum(x, x.like(1))
    series = fma(x * -0.5, x, x)
    result = select(abs(x) < _SERIES_LIMIT, series, log.corrected_log(u, error / u, HIGH_BITS))
    return Estimate(result, log.is_ordinary(u))


def _fast_log1p(x: Value, bits: int) -> Estimate:
    return Estimate(copysign(log.log1p(x, bits), x), log.is_ordinary(x + 1))


def _larger_and_gap(a: Value, b: Value) -> tuple[Value, Value]:
    """max(a, b) and -|a - b|, which is 0 for equal infinities and NaN for any NaN."""
    return select(a > b, a, b), select(a == b, 0, -abs(a - b))


def _wide_logaddexp(a: Wide, b: Wide, bits: int = SCREENING_BITS) -> Wide:
    """The sum cancels near zero, so its second term takes more bits than other ops need."""
    larger, gap = _larger_and_gap(a.head, b.head)
    term = log.wide_log1p(wide_exp(Wide.of(gap, bits)))
    return term.where(gap == -math.inf, 0) + larger


def _fast_logaddexp(a: Value, b: Value, _: int) -> Estimate:
    result = _wide_logaddexp(Wide.of(a, HIGH_BITS), Wide.of(b, HIGH_BITS), HIGH_BITS)
    return Estimate(result.head.to(a.dtype))


def _float64_logaddexp(a: Value, b: Value) -> Value:
    larger, gap = _larger_and_gap(a, b)
    return larger + libm("log1p", libm("exp", gap))


def _logaddexp_gradient(g: Traced, _: Traced, a: Traced, b: Traced) -> tuple[Traced, Traced]:
    lead = where((a == b) & apply("isinf", a), 0, a - b)  # Equal infinities share alike.
    return g * apply("sigmoid", lead), g * apply("sigmoid", -lead)


def _composed_log1p(x: Traced) -> Traced:
    """The rounding error of u = 1 + x cancels in log(u) / (u - 1)."""
    u = x + 1
    correction = where(x < 1, x / (u - 1), 1)
    return where(u == 1, x, apply("log", u) * correction)


def _composed_logaddexp(a: Traced, b: Traced) -> Traced:
    distance = where(a == b, 0, abs(a - b))  # Equal infinities are no distance apart.
    return apply("maximum", a, b) + _composed_log1p(apply("exp", -distance))


register(
    "log",
    "The natural logarithm of x.",
    expand=Tiers(log.wide_log, "log", high=_log, fast=_log),
    reference=np.log,
    precise=lambda mp, x: mp.log(x),
    derivative=lambda g, y, x: g / x,
    onnx="Log",
    # Up to s = (sqrt(2) - 1) / (sqrt(2) + 1).
    fits={
        "log": odd(0.1716, {26: 3, 35: 4, 40: 5, 70: 9}, lambda mp, s: 2 * mp.atanh(s), slope=2),
        "log_series/float32": odd(0.4001, {28: 3}, lambda mp, t: 2 * mp.atanh(t / 2)),
        "log_series/float64": odd(0.3432, {57: 7}, lambda mp, t: 2 * mp.atanh(t / 2)),
    },
)
register(
    "log2",
    "The logarithm of x to base 2.",
    expand=Tiers(lambda x: log.wide_log(x) * (1 / LN2), "log2", fast=_fast_log2),
    reference=np.log2,
    precise=lambda mp, x: mp.log(x, 2),
    derivative=lambda g, y, x: g / (x * float(LN2)),
    definitions=(composition(lambda x: apply("log", x) / float(LN2)),),
)
register(
    "log10",
    "The logarithm of x to base 10.",
    expand=Tiers(lambda x: log.wide_log(x) * (1 / LN10), "log10", fast=_fast_log10),
    reference=np.log10,
    precise=lambda mp, x: mp.log10(x),
    derivative=lambda g, y, x: g / x / float(LN10),
    definitions=(composition(lambda x: apply("log", x) / float(LN10)),),
)
register(
    "log1p",
    "log(1 + x), accurate near zero.",
    expand=Tiers(
        lambda x: log.wide_log1p(x).where(x.head == 0, x),
        "log1p",
        high=_high_log1p,
        fast=_fast_log1p,
    ),
    reference=np.log1p,
    precise=lambda mp, x: mp.log1p(x),
    derivative=lambda g, y, x: g / (1 + x),
    onnx="Log1p",
    fits={"log1p/float32": after_linear(-0.33334, 0.33334, {12: 4, 23: 8, 26: 9})},
    definitions=(composition(_composed_log1p),),
)
register(
    "logaddexp",
    "log(exp(x1) + exp(x2)), without overflow.",
    expand=Tiers(_wide_logaddexp, _float64_logaddexp, fast=_fast_logaddexp),
    reference=np.logaddexp,
    precise=lambda mp, a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))),
    derivative=_logaddexp_gradient,
    definitions=(composition(_composed_logaddexp),),
    # Near its zero it cancels, so there its bound is absolute.
    ulp_floors={"fast": 2.0**-3, "high": 2.0**-12},
)
