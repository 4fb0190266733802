"""logit and xlogy: the logarithms of probabilities."""

import math
from typing import Any

from tilewise.ir.dtypes import FLOAT32
from tilewise.ops.definitions import composed, where
from tilewise.ops.numerics import log
from tilewise.ops.numerics.bell import special_function
from tilewise.ops.numerics.fits import LN2, odd, polynomial
from tilewise.ops.numerics.floats import is_within, split_constant
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.tiers import Native
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply


def _logit(p: Value, *, is_fast: bool = False) -> Value:
    """With q = 1 - p, and p = 2**e * m for an m near q: e ln 2 + 2 atanh((m - q) / (m + q))."""
    form = format_of(p)
    q = 1 - p
    q_tail = (1 - q) - p
    # Their bits are nearly their logarithms, so m is within a factor of 3/2 of q.
    field = (p.bits - q.bits + (1 << form.fraction_bits - 1)) & (-1 << form.fraction_bits)
    e, unit = log.as_float(field)
    gap = (p.bits - field).view(p.dtype) - q
    half = gap * 0.5
    inverse = 1 / (q + half)
    t = (gap - q_tail) / fma(gap, 0.5, q) if is_fast else gap * inverse
    z = t * t
    series = polynomial(z, "logit", form.sum_bits)
    ln2_head, ln2_tail = split_constant(LN2 / unit, p.dtype, 2)
    head = fma(e, ln2_head, t)
    if is_fast:
        result = fma(t * z, series, head)
    else:
        residual = fma(fma(t, -0.5, -1), q_tail, fma(-t, half, fma(-t, q, gap)))
        small = fma(e, ln2_head, -head) + t
        # ln 2 is off by a sixteenth of its ULP in float32, and by a fifth in float64.
        small = small if p.dtype == FLOAT32 else fma(e, ln2_tail, small)
        result = head + fma(t * z, series, fma(residual, inverse, small))
    return rare(is_within(p, form.smallest_normal, 1), result, _logit_at_the_ends, p)


def _logit_at_the_ends(p: Value) -> Value:
    near_zero = log.with_special_cases(log.positive_log_as_sum(p)[0], p)
    return select(p < 1, near_zero, select(p == 1, math.inf, p.like(math.nan)))


def _xlogy_anywhere(x: Value, y: Value) -> Value:
    """A tiny x is scaled up, or its product with the tail would lose bits."""
    form = format_of(x)
    head, tail = log.positive_log_as_sum(y)
    is_tiny = abs(x) < 1
    scaled = x * select(is_tiny, 8.0**form.digits, x.like(1))
    product = fma(scaled, head, scaled * tail) * select(is_tiny, 8.0**-form.digits, x.like(1))
    is_regular = (y > 0) & (y < math.inf)
    result = select(is_regular & (abs(x) < math.inf), product, x * log.with_special_cases(head, y))
    return select((x == 0) & (y == y), 0, result)


def _xlogy(x: Value, y: Value) -> Value:
    """x * log(y). A zero x is common, often beside a zero y, so it stays on the common path."""
    form = format_of(x)
    head, tail = log.log_as_sum(y)
    is_zero = (x == 0) & (y == y)
    # log(y) is 0 or at least 2**-digits, and its tail has as many digits again.
    is_moderate = is_within(abs(x), form.smallest_normal * 4.0**form.digits, math.inf)
    ordinary = is_zero | (is_moderate & is_within(y, form.smallest_normal, math.inf))
    return rare(ordinary, select(is_zero, 0, fma(x, head, x * tail)), _xlogy_anywhere, x, y)


def _fast_xlogy(x: Value, y: Value) -> Value:
    return select((x == 0) & (y == y), 0, x * log.log_everywhere(y, format_of(y).high_bits))


def _xlogy_gradient(g: Traced, _: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    """Where a zero x hides a logarithm that does not exist, no gradient flows."""
    y = where((x == 0) & (y <= 0), 1, y)
    return g * apply("log", y), g * (x / y)


def _composed_logit(p: Traced) -> Traced:
    near_half = composed("log1p", (2 * p - 1) / (1 - p))
    return where(p < 0.25, apply("log", p / (1 - p)), near_half)


def _precise_logit(mp: Any, p: Any) -> Any:
    return mp.log(p / (1 - p)) if p < 0.25 else mp.log1p((2 * p - 1) / (1 - p))


register(
    "logit",
    "log(x / (1 - x)), the inverse of sigmoid.",
    expand=Native(_logit, lambda p: _logit(p, is_fast=True)),
    reference=special_function("logit"),
    precise=_precise_logit,
    derivative=lambda g, y, p: g / apply("fma", -p, p, p),
    ufunc="logit",
    fits={
        f"logit/{dtype}": odd(0.4001, terms, lambda mp, t: 2 * mp.atanh(t / 2))
        for dtype, terms in (("float32", {28: 3}), ("float64", {57: 8}))
    },
    definitions=(composition(_composed_logit),),
)
register(
    "xlogy",
    "x1 * log(x2), and 0 where x1 is 0.",
    arity=2,
    expand=Native(_xlogy, _fast_xlogy),
    reference=special_function("xlogy"),
    precise=lambda mp, x, y: x * mp.log(y),
    derivative=_xlogy_gradient,
    ufunc="xlogy",
    definitions=(composition(lambda x, y: where((x == 0) & (y == y), 0, x * apply("log", y))),),
    aten="xlogy",
)
