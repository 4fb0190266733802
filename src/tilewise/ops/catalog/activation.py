"""sigmoid, silu and softplus, with their relative accuracy kept in the negative tail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewise.ops.definitions import composed, where
from tilewise.ops.gradients import SATURATED, saturated
from tilewise.ops.numerics import exp, exp_table, logistic
from tilewise.ops.numerics.exp import SATURATED_EXPONENT, wide_exp
from tilewise.ops.numerics.exp_table import exp_of_negative, headroom
from tilewise.ops.numerics.fits import after_linear, odd
from tilewise.ops.numerics.floats import at_least, at_most, fma_with_error, ordered_two_sum
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.log import wide_log1p
from tilewise.ops.numerics.long_polynomial import long_polynomial
from tilewise.ops.numerics.tiers import in_both_widths
from tilewise.ops.numerics.value import Value, fma, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, identity, register
from tilewise.ops.traced import Traced, apply


def _wide_silu(x: Wide) -> Wide:
    return x.at_least(-SATURATED_EXPONENT) / (wide_exp(-x) + 1)


def _wide_softplus(x: Wide) -> Wide:
    return wide_log1p(wide_exp(-abs(x))) + x.at_least(0)


def _high_logistic(x: Value, *, times_x: bool = False) -> Value:
    clamped = logistic.clamp(x, times_x=times_x)
    decay = exp_of_negative(clamped, -headroom(x), format_of(x).high_bits)
    return logistic.high(clamped if times_x else None, decay, x < clamped)


def _fast_logistic(numerator: Value | None, x: Value, bits: int) -> Value:
    power, r = exp.reduce(x, headroom(x))
    return logistic.fast(numerator, power, exp.exp_reduced(-r, logistic.exp_bits(x, bits)))


def _high_silu(x: Value) -> Value:
    return select(x > logistic.saturation(x), x, _high_logistic(x, times_x=True))


def _fast_silu(x: Value, bits: int) -> Value:
    clamped = logistic.clamp(x, times_x=True)
    return select(x > logistic.saturation(x), x, _fast_logistic(clamped, clamped, bits))


def _high_softplus(x: Value) -> Value:
    """max(x, 0) + log1p(e), for e = exp(-|x|). That is 2 atanh(t / 2), for t = e / (1 + e / 2)."""
    clamped, bits = logistic.clamp(x), format_of(x).high_bits
    level, excess = exp_of_negative(abs(clamped), headroom(x), bits)
    scale = logistic.zero_if(x < clamped, x.like(2.0 ** -headroom(x)))
    e, e_tail = (word * scale for word in fma_with_error(level, excess, level))
    t = e / fma(e, 0.5, 1)
    residual = fma(t, -0.5 * (e + e_tail), e - t) + e_tail
    # The result's slope in the residual is 1 / (1 + t / 2), which this line is within 2% of.
    mending = residual * fma(t, -0.4, 1)
    tail = fma(t * t * t, long_polynomial(t * t, "softplus_series", bits), mending)
    total, error = ordered_two_sum(at_least(clamped, t), at_most(at_least(clamped, 0), t))
    return at_least(total + (error + tail), x)


def _fast_softplus(x: Value, bits: int) -> Value:
    a = at_most(abs(x), exp_table.vanishing_point(format_of(x)))
    power, r = exp.reduce(-a, headroom(x))
    e = exp.exp_reduced(r, logistic.exp_bits(x, bits)) * power * 2.0 ** -headroom(x)
    return at_least(x, 0) + fma(e * e, long_polynomial(e, "softplus", bits), e)


def sigmoid_gradient(x: Traced) -> Traced:
    return apply("sigmoid", x) * apply("sigmoid", -x)


def _silu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    return g * (apply("sigmoid", x) + saturated(x) * sigmoid_gradient(x))


def _composed_sigmoid(x: Traced) -> Traced:
    small = apply("exp", -abs(x))
    return where(x < 0, small, 1) / (small + 1)


def gated(x: Traced, gate: Traced) -> Traced:
    """x * gate. Far left the gate is zero in float32, and clamping x keeps -inf * 0 out."""
    return apply("maximum", x, -float(SATURATED_EXPONENT)) * gate


def _softplus_by(log1p: Callable[[Traced], Traced], x: Traced) -> Traced:
    decay = apply("exp", -abs(x))  # Never above 1, so it can't overflow.
    return apply("relu", x) + log1p(decay)


def _twice_atanh_of_half(mp: Any, t: Any) -> Any:
    return 2 * mp.atanh(t / 2)


register(
    "sigmoid",
    "1 / (1 + exp(-x)).",
    expand=in_both_widths(
        lambda x: 1 / (wide_exp(-x) + 1),
        _high_logistic,
        lambda x, bits: _fast_logistic(None, logistic.clamp(x), bits),
    ),
    reference=lambda x: 1 / (1 + np.exp(-x)),
    precise=lambda mp, x: 1 / (1 + mp.exp(-x)),
    derivative=lambda g, y, x: g * (y * apply("sigmoid", -x)),
    onnx="Sigmoid",
    fits=exp_table.FITS,
    definitions=(
        composition(_composed_sigmoid),
        identity("a squeezed Tanh", lambda x: apply("tanh", x * 0.5) * 0.5 + 0.5),
    ),
    aten="sigmoid",
)
register(
    "silu",
    "x * sigmoid(x).",
    expand=in_both_widths(_wide_silu, _high_silu, _fast_silu),
    reference=lambda x: np.maximum(x, -SATURATED) / (1 + np.exp(-x)),
    precise=lambda mp, x: x / (1 + mp.exp(-x)),
    derivative=_silu_gradient,
    definitions=(
        composition(lambda x: gated(x, _composed_sigmoid(x))),
        identity("x times Sigmoid", lambda x: x * apply("sigmoid", x)),
    ),
    aten="silu",
)
register(
    "softplus",
    "log(1 + exp(x)).",
    expand=in_both_widths(_wide_softplus, _high_softplus, _fast_softplus),
    reference=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    precise=lambda mp, x: max(x, 0) + mp.log1p(mp.exp(-abs(x))),
    derivative=lambda g, y, x: g * apply("sigmoid", x),
    onnx="Softplus",
    fits={
        "softplus/float32": after_linear(0, 1, {12: 4, 23: 8}, lambda mp, t: mp.log1p(t)),
        "softplus/float64": after_linear(0, 1, {52: 19}, lambda mp, t: mp.log1p(t)),
        "softplus_series/float32": odd(0.6667, {26: 4}, _twice_atanh_of_half),
        "softplus_series/float64": odd(0.6667, {55: 10}, _twice_atanh_of_half),
    },
    definitions=(
        composition(partial(_softplus_by, partial(composed, "log1p"))),
        identity("Relu, Log and Exp", partial(_softplus_by, lambda t: apply("log", t + 1))),
    ),
)
