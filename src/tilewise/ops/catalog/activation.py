"""sigmoid, silu, softplus and gelu, with their relative accuracy kept in the negative tail."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tilewise.ops.definitions import composed, where
from tilewise.ops.numerics import bell, exp
from tilewise.ops.numerics.exp import ORDINARY_EXPONENT, SATURATED_EXPONENT, wide_exp
from tilewise.ops.numerics.fits import (
    LN2,
    SQRT2,
    SQRT_PI,
    after_linear,
    polynomial,
)
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    fma_with_error,
    nearest_power,
    split_constant,
    two_product,
)
from tilewise.ops.numerics.log import wide_log1p
from tilewise.ops.numerics.tiers import DECIDING_BITS, FAST_BITS, HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, libm, rare, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Option, composition, identity, register
from tilewise.ops.slopes import saturated
from tilewise.ops.traced import Traced, apply

# The tanh form of gelu is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * SQRT2 / SQRT_PI
_BEND = "0.044715"  # A part of its definition.
_CUBIC = _LINEAR * Fraction(_BEND)

_GELU_TAIL = bell.BellTail("gelu", decay=0.5, slope=1, pole=3)
# Within these, the argument of exp stays under 82, and so gelu's gate is a normal float32.
_GELU_IS_NORMAL = 12.75
_TANH_GELU_IS_NORMAL = 9.75
# Every float64 activation is zero well before this, so it stands in for minus infinity.
_FAR_LEFT = -2000
# float64's exp turns subnormal at -708.4.
_EXP_IS_NORMAL = -700


def _wide_silu(x: Wide) -> Wide:
    return x.at_least(-SATURATED_EXPONENT) / (wide_exp(-x) + 1)


def _wide_softplus(x: Wide) -> Wide:
    return wide_log1p(wide_exp(-abs(x))) + x.at_least(0)


def _wide_gelu(x: Wide) -> Wide:
    t = x * (1 / SQRT2)
    twice_cdf = bell.wide_erfc(-t)
    if x.is_double_word:
        # At tiny x, x / 2 can be a tie, and only this form keeps the term that breaks it.
        twice_cdf = twice_cdf.where(abs(t.head) < bell.SMALL_ERF_LIMIT, bell.wide_small_erf(t) + 1)
    return x.at_least(-SATURATED_EXPONENT) * 0.5 * twice_cdf


def _wide_tanh_gelu(x: Wide) -> Wide:
    argument = x * (x * x).times_plus(-_CUBIC, -_LINEAR)
    return x.at_least(-SATURATED_EXPONENT) / (wide_exp(argument) + 1)


def _with_headroom(bits: int) -> int:
    """The roundings that follow leave no room for the error of fast exp in float32."""
    return HIGH_BITS if bits == FAST_BITS else bits


def _over_one_plus_exp(numerator: Value, x: Value, bits: int) -> Estimate:
    """numerator / (1 + exp(-x))."""
    scale, r = exp.reduce(-at_most(x, ORDINARY_EXPONENT))
    denominator = fma(exp.exp_reduced(r, _with_headroom(bits)), scale, 1)
    return Estimate(numerator / denominator, x > -ORDINARY_EXPONENT)


def _fast_softplus(x: Value, bits: int) -> Estimate:
    """softplus(x) = max(x, 0) + log1p(exp(-|x|))."""
    e = exp.exp(-at_most(abs(x), ORDINARY_EXPONENT), _with_headroom(bits))
    result = at_least(x, 0) + fma(e * e, polynomial(e, "softplus", bits), e)
    return Estimate(result, x > -ORDINARY_EXPONENT)


def _fast_gelu(x: Value, bits: int) -> Estimate:
    a = at_most(abs(x), _GELU_IS_NORMAL)
    twice_tail = _GELU_TAIL.at(a, bits)
    cdf = select(x < 0, twice_tail * 0.5, fma(twice_tail, -0.5, 1))
    return Estimate(x * cdf, x > -_GELU_IS_NORMAL)


def _cubic_as_sum(x: Value, linear: Fraction, cubic: Fraction) -> tuple[Value, Value]:
    """linear + cubic * x**2 as a head and a tail: exp magnifies its error by its argument."""
    square, square_error = two_product(x, x)
    # A short head keeps the subtraction inside fma_with_error exact.
    linear_head = Fraction(round(linear * 256), 256)
    cubic_head, cubic_tail = split_constant(cubic, x.dtype, 2)
    head, error = fma_with_error(square, cubic_head, x.like(linear_head))
    tail = fma(square, cubic_tail, fma(square_error, cubic_head, error + (linear - linear_head)))
    return head, tail


def _fast_tanh_gelu(x: Value, bits: int) -> Estimate:
    bounded = at_most(x, _TANH_GELU_IS_NORMAL)
    head, tail = _cubic_as_sum(bounded, -_LINEAR / LN2, -_CUBIC / LN2)
    n, scale = nearest_power(bounded, head + tail)
    r = fma(bounded, tail, fma(bounded, head, -n))
    denominator = fma(exp.exp2_reduced(r, _with_headroom(bits)), scale, 1)
    return Estimate(x / denominator, x > -_TANH_GELU_IS_NORMAL)


def _float64_gated(factor: Value, x: Value) -> Value:
    """factor * sigmoid(x). Where exp(x) is subnormal, it is applied in two halves."""

    def far_left(factor: Value, x: Value) -> Value:
        root = libm("exp", x * 0.5)
        return factor * root * root

    e = libm("exp", -abs(x))
    return rare(~(x < _EXP_IS_NORMAL), factor * select(x < 0, e, 1) / (e + 1), far_left, factor, x)


def _float64_gelu(x: Value) -> Value:
    """erfc magnifies the rounding of its argument t by about 2 t, which is put back."""
    x = at_least(x, _FAR_LEFT)
    head, tail = split_constant(-1 / SQRT2, x.dtype, 2)
    t, error = two_product(x, head)
    # Above -1 there is nothing to magnify, and 1 / t would blow up.
    correction = select(x < -1, -(t + t + 1 / t) * fma(x, tail, error), 0)
    twice_cdf = libm("erfc", t)
    return x * 0.5 * fma(twice_cdf, correction, twice_cdf)


def _float64_tanh_gelu(x: Value) -> Value:
    x = at_least(x, _FAR_LEFT)
    wide = Wide.of(at_most(x, -_FAR_LEFT), DECIDING_BITS)
    argument = wide * (wide * wide).times_plus(_CUBIC, _LINEAR)
    assert argument.tail is not None
    # The slope of log(sigmoid(u)) is sigmoid(-u).
    correction = argument.tail * _float64_gated(x.like(1), -argument.head)
    return _float64_gated(x * (correction + 1), argument.head)


def _gated_reference(x: Any, argument: Any) -> Any:
    return np.maximum(x, _FAR_LEFT) / (1 + np.exp(-argument))


def _tanh_gelu_argument(x: Any) -> Any:
    return x * (float(_LINEAR) + float(_CUBIC) * (x * x))


def _tanh_gelu_precise(mp: Any, x: Any) -> Any:
    return x / (1 + mp.exp(-2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf(_BEND) * x**3)))


def _sigmoid_slope(x: Traced) -> Traced:
    return apply("sigmoid", x) * apply("sigmoid", -x)


def _silu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    return g * (apply("sigmoid", x) + saturated(x) * _sigmoid_slope(x))


def _gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    x = saturated(x)
    density = apply("exp", x * x * -0.5) * float(1 / (SQRT2 * SQRT_PI))
    return g * (apply("erfc", x * float(-1 / SQRT2)) * 0.5 + x * density)


def _tanh_gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    x = saturated(x)
    argument = _tanh_gelu_argument(x)
    steepness = float(_LINEAR) + float(3 * _CUBIC) * (x * x)
    return g * (apply("sigmoid", argument) + x * _sigmoid_slope(argument) * steepness)


def _composed_sigmoid(x: Traced) -> Traced:
    small = apply("exp", -abs(x))
    return where(x < 0, small, 1) / (small + 1)


def _gated(x: Traced, gate: Traced) -> Traced:
    """Far left the gate is zero in float32. Clamping keeps -inf * 0 out."""
    return apply("maximum", x, -float(SATURATED_EXPONENT)) * gate


def _composed_tanh_gelu(x: Traced) -> Traced:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel."""
    return _gated(x, _composed_sigmoid(x * float(_LINEAR) * (x * x * float(_BEND) + 1)))


def _softplus_by(log1p: Callable[[Traced], Traced], x: Traced) -> Traced:
    decay = apply("exp", -abs(x))  # Never above 1, so it can't overflow.
    return apply("relu", x) + log1p(decay)


def _gelu_by_erf(x: Traced) -> Traced:
    """In the very order that toolchains fuse."""
    step = apply("erf", x / math.sqrt(2))
    return x * (step + 1) * 0.5


def _gelu_by_tanh(x: Traced) -> Traced:
    step = apply("tanh", (x + x * x * x * float(_BEND)) * math.sqrt(2 / math.pi))
    return x * (step + 1) * 0.5


register(
    "sigmoid",
    "1 / (1 + exp(-x)).",
    expand=Tiers(
        lambda x: 1 / (wide_exp(-x) + 1),
        lambda x: _float64_gated(x.like(1), x),
        fast=lambda x, bits: _over_one_plus_exp(x.like(1), x, bits),
    ),
    reference=lambda x: 1 / (1 + np.exp(-x)),
    precise=lambda mp, x: 1 / (1 + mp.exp(-x)),
    derivative=lambda g, y, x: g * (y * apply("sigmoid", -x)),
    onnx="Sigmoid",
    definitions=(
        composition(_composed_sigmoid),
        identity("a squeezed Tanh", lambda x: apply("tanh", x * 0.5) * 0.5 + 0.5),
    ),
)
register(
    "silu",
    "x * sigmoid(x).",
    expand=Tiers(
        _wide_silu,
        lambda x: _float64_gated(at_least(x, _FAR_LEFT), x),
        fast=lambda x, bits: _over_one_plus_exp(x, x, bits),
    ),
    reference=lambda x: _gated_reference(x, x),
    precise=lambda mp, x: x / (1 + mp.exp(-x)),
    derivative=_silu_gradient,
    definitions=(
        composition(lambda x: _gated(x, _composed_sigmoid(x))),
        identity("x times Sigmoid", lambda x: x * apply("sigmoid", x)),
    ),
)
register(
    "softplus",
    "log(1 + exp(x)).",
    expand=Tiers(
        _wide_softplus,
        lambda x: at_least(x, 0) + libm("log1p", libm("exp", -abs(x))),
        fast=_fast_softplus,
    ),
    reference=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    precise=lambda mp, x: max(x, 0) + mp.log1p(mp.exp(-abs(x))),
    derivative=lambda g, y, x: g * apply("sigmoid", x),
    onnx="Softplus",
    fits={"softplus/float32": after_linear(0, 1, {12: 4, 23: 8}, lambda mp, t: mp.log1p(t))},
    definitions=(
        composition(partial(_softplus_by, partial(composed, "log1p"))),
        identity("Relu, Log and Exp", partial(_softplus_by, lambda t: apply("log", t + 1))),
    ),
)
register(
    "gelu",
    'x times the normal distribution function of x, or with approximate="tanh" its tanh form.',
    expand=Tiers(_wide_gelu, _float64_gelu, fast=_fast_gelu),
    reference=lambda x: np.maximum(x, _FAR_LEFT) * bell.special_function("ndtr")(x),
    precise=lambda mp, x: x * mp.ncdf(x),
    derivative=_gelu_gradient,
    fits={"gelu/float32": _GELU_TAIL.fit(math.ceil(_GELU_IS_NORMAL), {12: 6, 23: 10})},
    definitions=(
        composition(lambda x: _gated(x, apply("erfc", x * -math.sqrt(0.5)) * 0.5)),
        identity("its definition", _gelu_by_erf),
    ),
    option=Option("approximate", {"none": "gelu", "tanh": "gelu_tanh"}),
    onnx="Gelu",
)
register(
    "gelu_tanh",
    'gelu(x, approximate="tanh").',
    expand=Tiers(_wide_tanh_gelu, _float64_tanh_gelu, fast=_fast_tanh_gelu),
    reference=lambda x: _gated_reference(x, np.sqrt(8 / np.pi) * (x + 0.044715 * (x * x * x))),
    precise=_tanh_gelu_precise,
    derivative=_tanh_gelu_gradient,
    public=False,
    definitions=(composition(_composed_tanh_gelu), identity("its definition", _gelu_by_tanh)),
)
