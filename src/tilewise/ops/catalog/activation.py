"""sigmoid, silu, softplus and gelu, with their relative accuracy kept in the negative tail."""

from fractions import Fraction
from typing import Any

import numpy as np

from tilewise.ops import promotion
from tilewise.ops.numerics import bell, exp
from tilewise.ops.numerics.exp import ORDINARY_EXPONENT, SATURATED_EXPONENT, wide_exp
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    fma_with_error,
    nearest_power,
    split_constant,
    two_product,
)
from tilewise.ops.numerics.log import wide_log1p
from tilewise.ops.numerics.special import special_function
from tilewise.ops.numerics.tables import LN2, SQRT2, SQRT_PI, polynomial
from tilewise.ops.numerics.tiers import FAST_BITS, HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, libm, rare, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Op, register
from tilewise.ops.traced import Traced, apply, clip

# The tanh form of gelu is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * SQRT2 / SQRT_PI
_CUBIC = _LINEAR * Fraction("0.044715")

_GELU_IS_NORMAL = 12.75
_TANH_GELU_IS_NORMAL = 9.75
# Every float64 activation is zero well before this, so it stands in for minus infinity.
_FAR_LEFT = -2000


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
    twice_tail = bell.bell_tail(a, "gelu", bits, decay=0.5, slope=1, pole=3)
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
    return rare(~(x < -700), factor * select(x < 0, e, 1) / (e + 1), far_left, factor, x)


def _float64_gelu(x: Value) -> Value:
    """erfc magnifies the rounding of its argument t by about 2 t, which is put back."""
    x = at_least(x, _FAR_LEFT)
    head, tail = split_constant(-1 / SQRT2, x.dtype, 2)
    t, error = two_product(x, head)
    correction = select(x < -1, -(t + t + 1 / t) * fma(x, tail, error), 0)
    twice_cdf = libm("erfc", t)
    return x * 0.5 * fma(twice_cdf, correction, twice_cdf)


def _float64_tanh_gelu(x: Value) -> Value:
    x = at_least(x, _FAR_LEFT)
    wide = Wide(at_most(x, -_FAR_LEFT), None, 100)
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
    return x / (1 + mp.exp(-2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


def _sigmoid_slope(x: Traced) -> Traced:
    return apply("sigmoid", x) * apply("sigmoid", -x)


def _gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    density = apply("exp", x * x * -0.5) * float(1 / (SQRT2 * SQRT_PI))
    return g * (apply("erfc", x * float(-1 / SQRT2)) * 0.5 + x * density)


def _tanh_gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    # Far out, the slope is 0 or 1, but the cubic would overflow.
    x = clip(x, _FAR_LEFT, -_FAR_LEFT)
    argument = _tanh_gelu_argument(x)
    steepness = float(_LINEAR) + float(3 * _CUBIC) * (x * x)
    return g * (apply("sigmoid", argument) + x * _sigmoid_slope(argument) * steepness)


register(
    Op(
        "sigmoid",
        "1 / (1 + exp(-x)).",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(
            lambda x: 1 / (wide_exp(-x) + 1),
            lambda x: _float64_gated(x.like(1), x),
            fast=lambda x, bits: _over_one_plus_exp(x.like(1), x, bits),
        ),
        reference=lambda x: 1 / (1 + np.exp(-x)),
        precise=lambda mp, x: 1 / (1 + mp.exp(-x)),
        derivative=lambda g, y, x: g * (y * apply("sigmoid", -x)),
        onnx="Sigmoid",
    )
)
register(
    Op(
        "silu",
        "x * sigmoid(x).",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(
            _wide_silu,
            lambda x: _float64_gated(at_least(x, _FAR_LEFT), x),
            fast=lambda x, bits: _over_one_plus_exp(x, x, bits),
        ),
        reference=lambda x: _gated_reference(x, x),
        precise=lambda mp, x: x / (1 + mp.exp(-x)),
        derivative=lambda g, y, x: g * (apply("sigmoid", x) + x * _sigmoid_slope(x)),
    )
)
register(
    Op(
        "softplus",
        "log(1 + exp(x)).",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(
            _wide_softplus,
            lambda x: at_least(x, 0) + libm("log1p", libm("exp", -abs(x))),
            fast=_fast_softplus,
        ),
        reference=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        precise=lambda mp, x: max(x, 0) + mp.log1p(mp.exp(-abs(x))),
        derivative=lambda g, y, x: g * apply("sigmoid", x),
        onnx="Softplus",
    )
)
register(
    Op(
        "gelu",
        "x times the normal distribution function of x.",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(_wide_gelu, _float64_gelu, fast=_fast_gelu),
        reference=lambda x: np.maximum(x, _FAR_LEFT) * special_function("ndtr")(x),
        precise=lambda mp, x: x * mp.ncdf(x),
        derivative=_gelu_gradient,
        public=False,
    )
)
register(
    Op(
        "gelu_tanh",
        'gelu(x, approximate="tanh").',
        arity=1,
        rule=promotion.floating,
        expand=Tiers(_wide_tanh_gelu, _float64_tanh_gelu, fast=_fast_tanh_gelu),
        reference=lambda x: _gated_reference(x, np.sqrt(8 / np.pi) * (x + 0.044715 * (x * x * x))),
        precise=_tanh_gelu_precise,
        derivative=_tanh_gelu_gradient,
        public=False,
    )
)
