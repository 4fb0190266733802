"""gelu in both its forms, with its relative accuracy kept in the negative tail."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ops.catalog.activation import gated, sigmoid_gradient
from tilewise.ops.definitions import composed
from tilewise.ops.gradients import SATURATED, saturated
from tilewise.ops.numerics import bell, exp, logistic
from tilewise.ops.numerics.exp import SATURATED_EXPONENT, wide_exp
from tilewise.ops.numerics.exp_table import exp_of_product, headroom
from tilewise.ops.numerics.fits import LN2, SQRT2, SQRT_PI
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    fma_with_error,
    is_negative,
    is_within,
    nearest_power,
    ordered_two_sum,
    split_constant,
    two_product,
)
from tilewise.ops.numerics.formats import SINGLE, format_of
from tilewise.ops.numerics.tiers import SCREENING_BITS, Screened, in_both_widths
from tilewise.ops.numerics.value import Value, fma, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Option, composition, identity, register
from tilewise.ops.traced import Traced, apply

# The tanh form of gelu is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * SQRT2 / SQRT_PI
_BEND = "0.044715"  # A part of its definition.
_CUBIC = _LINEAR * Fraction(_BEND)
# Outside these, the tanh form is 0 or x: its argument has left the range of `logistic.clamp`.
_TANH_RANGE = {FLOAT32: (-11.125, 5.25), FLOAT64: (-21.75, 7.25)}

_NORMAL_TAIL = bell.BellTail(
    "gelu",
    decay=0.5,
    share_exponent=-1,
    slope=1.0625,
    poles={"float32": 3, "float64": 3},
    limits={"float32": 14.5, "float64": 38.625},
)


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


def _screened_gelu(x: Value) -> Screened:
    """max(x, 0) - a * erfc(a / sqrt(2)) / 2, for a = |x|."""
    a = Wide.of(at_most(abs(x), bell.ERFC_VANISHES * SQRT2), SCREENING_BITS)
    y = (a * -0.5).times_plus(bell.wide_tail(a * (1 / SQRT2)), at_least(x, 0).to(FLOAT64))
    # Where x / 2 is subnormal, it can be a tie.
    is_tiny = is_within(abs(x), 2.0**-149, 2 * SINGLE.smallest_normal)
    return Screened(y.head, ordinary=~is_tiny)


def _high_gelu(x: Value) -> Value:
    """a * (step - tail), for a = |x| and a step from 0 to 1 at x = 0."""
    a, scale = _NORMAL_TAIL.size(x), 2.0 ** bell.headroom(x)
    y, residual, inverse = _NORMAL_TAIL.high(a)
    gate, error = ordered_two_sum(select(is_negative(x), 0, x.like(scale)), -y)
    # Negated as a whole, so that it leaves the sign of a zero alone.
    rest = -(a * fma(residual, inverse, -error))
    return select(x > a, x, fma(a, gate, rest) * logistic.zero_if(abs(x) > a, x.like(1 / scale)))


def _fast_gelu(x: Value, bits: int) -> Value:
    deficit = _NORMAL_TAIL.fast(_NORMAL_TAIL.size(x), bits, times_a=True)
    return fma(deficit, -(2.0 ** -bell.headroom(x)), at_least(x, 0))


def _cubic_as_sum(x: Value, linear: Fraction, cubic: Fraction) -> tuple[Value, Value]:
    """linear + cubic * x**2 as a head and a tail: exp magnifies its error by its argument."""
    square, square_error = two_product(x, x)
    # The sum is under 2**6, so this head keeps the subtraction inside fma_with_error exact.
    unit = Fraction(2**6, 2 ** format_of(x).digits)
    linear_head = round(linear / unit) * unit
    cubic_head, cubic_tail = split_constant(cubic, x.dtype, 2)
    head, error = fma_with_error(square, cubic_head, x.like(linear_head))
    tail = fma(square, cubic_tail, fma(square_error, cubic_head, error + (linear - linear_head)))
    return head, tail


def _high_tanh_gelu(x: Value) -> Value:
    lowest, highest = _TANH_RANGE[x.dtype]
    clamped = at_least(at_most(x, highest), lowest)
    head, tail = _cubic_as_sum(clamped, -_LINEAR, -_CUBIC)
    decay = exp_of_product(clamped, head, clamped * tail, -headroom(x), format_of(x).high_bits)
    return select(x > highest, x, logistic.high(clamped, decay, x < clamped))


def _fast_tanh_gelu(x: Value, bits: int) -> Value:
    lowest, highest = _TANH_RANGE[x.dtype]
    clamped = at_least(at_most(x, highest), lowest)
    head, tail = _cubic_as_sum(clamped, _LINEAR / LN2, _CUBIC / LN2)
    n, power = nearest_power(clamped, head, headroom(x))
    r = fma(-clamped, tail, fma(-clamped, head, n))
    reduced = exp.exp2_reduced(r, logistic.exp_bits(x, bits))
    return select(x > highest, x, logistic.fast(clamped, power, reduced))


def _tanh_gelu_reference(x: Any) -> Any:
    argument = np.sqrt(8 / np.pi) * (x + 0.044715 * (x * x * x))
    return np.maximum(x, -SATURATED) / (1 + np.exp(-argument))


def _tanh_gelu_argument(x: Any) -> Any:
    return x * (float(_LINEAR) + float(_CUBIC) * (x * x))


def _tanh_gelu_precise(mp: Any, x: Any) -> Any:
    return x / (1 + mp.exp(-2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf(_BEND) * x**3)))


def _gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    x = saturated(x)
    density = apply("exp", x * x * -0.5) * float(1 / (SQRT2 * SQRT_PI))
    return g * (apply("erfc", x * float(-1 / SQRT2)) * 0.5 + x * density)


def _tanh_gelu_gradient(g: Traced, _: Traced, x: Traced) -> Traced:
    x = saturated(x)
    argument = _tanh_gelu_argument(x)
    steepness = float(_LINEAR) + float(3 * _CUBIC) * (x * x)
    return g * (apply("sigmoid", argument) + x * sigmoid_gradient(argument) * steepness)


def _composed_tanh_gelu(x: Traced) -> Traced:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel."""
    return gated(x, composed("sigmoid", x * float(_LINEAR) * (x * x * float(_BEND) + 1)))


def _gelu_by_erf(x: Traced) -> Traced:
    """GELU by erf, with its ops in the very order that toolchains fuse."""
    step = apply("erf", x / math.sqrt(2))
    return x * (step + 1) * 0.5


def _gelu_by_tanh(x: Traced) -> Traced:
    step = apply("tanh", (x + x * x * x * float(_BEND)) * math.sqrt(2 / math.pi))
    return x * (step + 1) * 0.5


register(
    "gelu",
    'x times the normal distribution function of x, or with approximate="tanh" its tanh form.',
    expand=in_both_widths(_wide_gelu, _high_gelu, _fast_gelu, _screened_gelu),
    reference=lambda x: np.maximum(x, -SATURATED) * bell.special_function("ndtr")(x),
    precise=lambda mp, x: x * mp.ncdf(x),
    derivative=_gelu_gradient,
    fits=_NORMAL_TAIL.fits({"float32": {12: 4, 23: 10, 26: 11}, "float64": {52: 24, 55: 26}}),
    definitions=(
        composition(lambda x: gated(x, apply("erfc", x * -math.sqrt(0.5)) * 0.5)),
        identity("its definition", _gelu_by_erf),
    ),
    option=Option("approximate", {"none": "gelu", "tanh": "gelu_tanh"}),
    onnx="Gelu",
)
register(
    "gelu_tanh",
    'gelu(x, approximate="tanh").',
    expand=in_both_widths(_wide_tanh_gelu, _high_tanh_gelu, _fast_tanh_gelu),
    reference=_tanh_gelu_reference,
    precise=_tanh_gelu_precise,
    derivative=_tanh_gelu_gradient,
    public=False,
    definitions=(composition(_composed_tanh_gelu), identity("its definition", _gelu_by_tanh)),
)
