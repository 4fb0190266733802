"""log, log2, log10, log1p and logaddexp."""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.definitions import where
from tilewise.ops.numerics import exp, log
from tilewise.ops.numerics.exp import wide_exp
from tilewise.ops.numerics.fits import LN2, LN10, SQRT2, Fit, Terms, after_linear, coefficients, odd
from tilewise.ops.numerics.floats import at_least, horner, split_constant, two_sum
from tilewise.ops.numerics.formats import DOUBLE, format_of
from tilewise.ops.numerics.tiers import DECIDING_BITS, HIGH_BITS, SCREENING_BITS, Screened, Tiers
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

# With 1 + f from here to twice as much, f is exact for any 1 + x.
_EXACT_START = 0.75
# Near its zero logaddexp cancels, so there errors count in the ULP of these.
_FLOORS = {"fast": 2.0**-3, "high": 2.0**-12}


def _log(x: Value, bits: int | None = None) -> Value:
    return log.log_everywhere(x, bits or format_of(x).high_bits)


def _high_log_to(log_of_base: Fraction, x: Value) -> Value:
    parts = log.split(x)
    head, tail = log.sum_of_parts(parts.e, parts.m - 1, None)
    factor, factor_tail = split_constant(1 / log_of_base, x.dtype, 2)
    return log.with_special_cases(fma(head, factor, fma(head, factor_tail, tail * factor)), x)


def _fast_log_to(log_of_base: Fraction, x: Value, bits: int) -> Value:
    e, unit, m = log.split(x)
    whole = e * (LN2 / log_of_base / unit)
    fraction = log.log1p_by_quotient(m - 1, m + 1, bits)
    return log.with_special_cases(fma(fraction, 1 / log_of_base, whole), x)


def _screened(log_of_base: Fraction, e: Value, unit: int, f: Value) -> Value:
    s = f / (f + 2)
    series = [
        coefficient / log_of_base
        for coefficient in (Fraction(2), *coefficients("log", SCREENING_BITS))
    ]
    return fma(s, horner(s * s, series), e.to(FLOAT64) * (LN2 / log_of_base / unit))


def _screened_log_to(log_of_base: Fraction, x: Value) -> Screened:
    e, unit, m = log.split(x)
    y = _screened(log_of_base, e, unit, (m - 1).to(FLOAT64))
    return Screened(y, lambda rounded: log.with_special_cases(rounded, x))


def _to_base(log_of_base: Fraction) -> Tiers:
    high, fast = partial(_high_log_to, log_of_base), partial(_fast_log_to, log_of_base)
    return Tiers(
        lambda x: log.wide_log(x) * (1 / log_of_base),
        high,
        high=high,
        fast=fast,
        fast_float64=lambda x: fast(x, DOUBLE.high_bits),
        exact=partial(_screened_log_to, log_of_base),
    )


def _log1p(x: Value, bits: int = HIGH_BITS) -> Value:
    """log(1 + x), in steps that each keep the sign of -0."""
    start = 1 / SQRT2 if x.dtype == FLOAT64 else _EXACT_START
    (minus_e, unit, scaled), inverse = log.split_one_plus(x, start)
    f = scaled - (1 - inverse)
    return log.with_special_cases(
        fma(minus_e, -LN2 / unit, log.log1p_by_quotient(f, f + 2, bits)), x + 1
    )


def _high_log1p_float64(x: Value) -> Value:
    (minus_e, _, scaled), inverse = log.split_one_plus(x, 1 / SQRT2)
    lead = inverse - 1
    f = scaled + lead
    head, _ = log.sum_of_parts(-minus_e, f, (lead - f) + scaled)
    return select(x == 0, x, log.with_special_cases(head, x + 1))


def _screened_log1p(x: Value) -> Screened:
    (minus_e, unit, scaled), inverse = log.split_one_plus(x, 1 / SQRT2)
    y = _screened(Fraction(1), minus_e, -unit, scaled.to(FLOAT64) - (1 - inverse.to(FLOAT64)))
    return Screened(y, lambda rounded: log.with_special_cases(rounded, x + 1))


def _quotient_fit(limit: float, terms: Terms) -> Fit:
    return odd(limit, terms, lambda mp, s: 2 * mp.atanh(s), slope=2)


def _larger_and_gap(a: Value, b: Value) -> tuple[Value, Value]:
    """max(a, b) and -|a - b|, which is 0 for equal infinities and NaN for any NaN."""
    return select(a > b, a, b), select(a == b, 0, -abs(a - b))


def _wide_logaddexp(a: Wide, b: Wide, bits: int = SCREENING_BITS) -> Wide:
    """The sum cancels near zero, so its second term takes more bits than other ops need."""
    larger, gap = _larger_and_gap(a.head, b.head)
    term = log.wide_log1p(wide_exp(Wide.of(gap, bits)))
    return term.where(gap == -math.inf, 0) + larger


def _fast_logaddexp(a: Value, b: Value, _: int) -> Value:
    result = _wide_logaddexp(Wide.of(a, HIGH_BITS), Wide.of(b, HIGH_BITS), HIGH_BITS)
    return result.head.to(a.dtype)


def _larger_and_exact_gap(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """The gap as a sum, held to where its exponential is zero."""
    larger, gap = _larger_and_gap(a, b)
    _, error = two_sum(select(a > b, b, a), -larger)
    clamped = exp.clamp(gap)
    return larger, clamped, select((clamped == gap) & (gap < 0), error, 0)


def _float64_logaddexp(a: Value, b: Value) -> tuple[Value, Value]:
    """log(exp(a) + exp(b)), and the term that this adds to the larger operand."""
    larger, gap, gap_tail = _larger_and_exact_gap(a, b)
    exponential = exp.exponential(gap, gap_tail)
    head, tail = exponential.significand()
    # Where the power is subnormal, the tail's product would be too, and is far too small to count.
    small = exponential.power.times(head)
    term, term_tail = log.log1p_as_sum(small, small * (tail / head))
    total, error = two_sum(larger, term)
    return select(abs(total) < math.inf, total + (error + term_tail), total), term


def _cancelling_logaddexp(a: Value, b: Value) -> Value:
    larger, *gap = _larger_and_exact_gap(a, b)
    return (log.wide_log1p(wide_exp(Wide(gap[0], gap[1], DECIDING_BITS))) + larger).head


def _high_logaddexp_float64(a: Value, b: Value) -> Value:
    """logaddexp, with a rare path for a sum that cancels.

    The added term is good to 57 bits, so the result may be 4 times smaller, and no more.
    """
    result, term = _float64_logaddexp(a, b)
    cancels = term * 0.25 > at_least(abs(result), _FLOORS["high"])
    return rare(~cancels, result, _cancelling_logaddexp, a, b)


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
    expand=Tiers(
        log.wide_log,
        _log,
        high=_log,
        fast=_log,
        fast_float64=lambda x: _log(x, DOUBLE.fast_bits),
        exact=partial(_screened_log_to, Fraction(1)),
    ),
    reference=np.log,
    precise=lambda mp, x: mp.log(x),
    derivative=lambda g, y, x: g / x,
    onnx="Log",
    # Up to s = (sqrt(2) - 1) / (sqrt(2) + 1).
    fits={
        "log": _quotient_fit(0.1716, {26: 3, 40: 5, 70: 9}),
        "log_quotient/float32": _quotient_fit(0.2001, {12: 1, 26: 3}),
        "log_quotient/float64": _quotient_fit(0.1716, {52: 6, 55: 7}),
        "log_series/float32": odd(0.4001, {28: 3}, lambda mp, t: 2 * mp.atanh(t / 2)),
        "log_series/float64": odd(0.3432, {57: 7}, lambda mp, t: 2 * mp.atanh(t / 2)),
    },
    aten="log",
)
register(
    "log2",
    "The logarithm of x to base 2.",
    expand=_to_base(LN2),
    reference=np.log2,
    precise=lambda mp, x: mp.log(x, 2),
    derivative=lambda g, y, x: g / (x * float(LN2)),
    definitions=(composition(lambda x: apply("log", x) / float(LN2)),),
    aten="log2",
)
register(
    "log10",
    "The logarithm of x to base 10.",
    expand=_to_base(LN10),
    reference=np.log10,
    precise=lambda mp, x: mp.log10(x),
    derivative=lambda g, y, x: g / x / float(LN10),
    definitions=(composition(lambda x: apply("log", x) / float(LN10)),),
    aten="log10",
)
register(
    "log1p",
    "log(1 + x), accurate near zero.",
    expand=Tiers(
        lambda x: log.wide_log1p(x).where(x.head == 0, x),
        _high_log1p_float64,
        high=_log1p,
        fast=_log1p,
        fast_float64=lambda x: _log1p(x, DOUBLE.high_bits),
        exact=_screened_log1p,
    ),
    reference=np.log1p,
    precise=lambda mp, x: mp.log1p(x),
    derivative=lambda g, y, x: g / (1 + x),
    onnx="Log1p",
    fits={"log1p/float32": after_linear(-0.33334, 0.33334, {12: 4, 23: 8, 26: 9})},
    definitions=(composition(_composed_log1p),),
    aten="log1p",
)
register(
    "logaddexp",
    "log(exp(x1) + exp(x2)), without overflow.",
    expand=Tiers(
        _wide_logaddexp,
        _high_logaddexp_float64,
        fast=_fast_logaddexp,
        fast_float64=lambda a, b: _float64_logaddexp(a, b)[0],
    ),
    reference=np.logaddexp,
    precise=lambda mp, a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))),
    derivative=_logaddexp_gradient,
    definitions=(composition(_composed_logaddexp),),
    ulp_floors=_FLOORS,
    aten="logaddexp",
)
