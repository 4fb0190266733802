"""exp, exp2 and expm1."""

import math
from fractions import Fraction

import numpy as np

from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.definitions import where
from tilewise.ops.numerics import exp
from tilewise.ops.numerics.exp import REDUCED_LIMIT, SATURATED_EXPONENT
from tilewise.ops.numerics.fits import LN2, Fit, Terms, after_linear, coefficients
from tilewise.ops.numerics.floats import (
    PowerOfTwo,
    at_least,
    at_most,
    horner,
    nearest_integer,
    nearest_power,
    ordered_two_sum,
    sign_bit,
    subtract_multiple,
)
from tilewise.ops.numerics.formats import DOUBLE, format_of
from tilewise.ops.numerics.tiers import SCREENING_BITS, Screened, Tiers
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply, clip

# Past this, a power of two is zero or infinite in float32.
_SATURATED_POWER = 160
# So few bits that its product with any exponent is a float32.
_LN2_HEAD = math.floor(LN2 * 2**15) / 2**15


def _exp(x: Value, bits: int | None = None) -> Value:
    return exp.exp_everywhere(x, bits or format_of(x).high_bits)


def _screened_exp2(x: Value, factor: Fraction | None) -> Screened:
    """2**(x * factor), for a clamped x. The power of two is added into the exponent's bits."""
    wide = x.to(FLOAT64)
    n = nearest_integer(wide, factor)
    r = wide - n.value if factor is None else fma(wide, factor, -n.value)
    reduced = horner(r, [1, *coefficients("exp2", SCREENING_BITS)])
    # A NaN from float32 has no low bits, and so stays one.
    return Screened((reduced.bits + (n.low_bits << DOUBLE.fraction_bits)).view(FLOAT64))


def _wide_exp2(x: Wide) -> Wide:
    """Reduced before the change of base, so that a whole x gives its power exactly."""
    x = x.at_most(SATURATED_EXPONENT).at_least(-SATURATED_EXPONENT)
    n, scale = nearest_power(x.head)
    return exp.wide_expm1_reduced((x - n) * LN2).times_plus(scale, scale)


def _exp2(x: Value, bits: int | None = None) -> Value:
    x = exp.clamp(x, 1)
    power = PowerOfTwo.nearest(x)
    return power.times(exp.exp2_reduced(x - power.n.value, bits or format_of(x).high_bits))


def _clamp_for_expm1(x: Value) -> Value:
    """Further down, exp(x) is under a quarter of the ULP of the result, -1."""
    form = format_of(x)
    return at_least(at_most(x, form.vanishing_exponent * LN2), -(form.digits + 2) * LN2)


def _keep_sign(y: Value, x: Value) -> Value:
    """y with x's sign bit, which it has already unless x is -0."""
    return (y.bits | sign_bit(x)).view(y.dtype)


def _high_expm1(x: Value) -> Value:
    """2**n * (1 - 2**-n + expm1(r)), which overflows no sooner than it must."""
    power, head, tail = exp.exponential(_clamp_for_expm1(x))
    lead, lead_error = ordered_two_sum(x.like(1), -power.inverse())
    total, error = ordered_two_sum(lead, head)
    return _keep_sign(power.times(total + (error + lead_error + tail)), x)


def _fast_expm1(x: Value, bits: int) -> Value:
    clamped = _clamp_for_expm1(x)
    power = PowerOfTwo.nearest(clamped, 1 / LN2)
    excess = exp.expm1_reduced(subtract_multiple(clamped, power.n.value, LN2, parts=2), bits)
    return _keep_sign(power.times((1 - power.inverse()) + excess), x)


def _screened_expm1(x: Value) -> Screened:
    wide = _clamp_for_expm1(x).to(FLOAT64)
    n, scale = nearest_power(wide, 1 / LN2)
    r = fma(n, -LN2, wide)
    slope = horner(r, [1, *coefficients("expm1", SCREENING_BITS)])
    return Screened(fma(scale * r, slope, scale - 1), lambda y: _keep_sign(y, x))


def _of_base_two(terms: Terms) -> Fit:
    return Fit(lambda r: (r, 1, r), -0.5, 0.5, terms)


def _cubic(terms: Terms) -> Fit:
    return Fit(lambda r: (r, r + r**2 / 2, r**3), -REDUCED_LIMIT, REDUCED_LIMIT, terms)


def _composed_exp2(x: Traced) -> Traced:
    """exp(x ln 2) in two factors. The first has the large part of the exponent, and no rounding."""
    x = clip(x, -_SATURATED_POWER, _SATURATED_POWER)
    whole = apply("trunc", x)
    rest = (x - whole) * float(LN2) + whole * (float(LN2) - _LN2_HEAD)
    return apply("exp", whole * _LN2_HEAD) * apply("exp", rest)


def _composed_expm1(x: Traced) -> Traced:
    """The rounding error of u = exp(x) cancels in (u - 1) / log(u)."""
    u = apply("exp", x)
    near_zero = where(u == 1, x, (u - 1) * (x / apply("log", u)))
    return where(abs(x) < 1, near_zero, u - 1)


register(
    "exp",
    "e to the power x.",
    expand=Tiers(
        exp.wide_exp,
        _exp,
        high=_exp,
        fast=_exp,
        exact=lambda x: _screened_exp2(exp.clamp(x), 1 / LN2),
    ),
    reference=np.exp,
    precise=lambda mp, x: mp.exp(x),
    derivative=lambda g, y, x: g * y,
    onnx="Exp",
    fits={
        "exp/float32": Fit(
            lambda r: (r, 1 + r, r**2), -REDUCED_LIMIT, REDUCED_LIMIT, {12: 2, 23: 4, 26: 5}
        ),
        "exp/float64": Fit(lambda r: (r, 1 + r, r**2), -REDUCED_LIMIT, REDUCED_LIMIT, {55: 10}),
    },
    aten="exp",
)
register(
    "exp2",
    "2 to the power x.",
    expand=Tiers(
        _wide_exp2,
        _exp2,
        high=_exp2,
        fast=_exp2,
        exact=lambda x: _screened_exp2(exp.clamp(x, 1), None),
    ),
    reference=np.exp2,
    precise=lambda mp, x: mp.power(2, x),
    derivative=lambda g, y, x: g * y * float(LN2),
    fits={
        "exp2": _of_base_two({40: 8}),
        "exp2/float32": _of_base_two({12: 3, 23: 5, 26: 6}),
        "exp2/float64": _of_base_two({55: 11}),
    },
    definitions=(composition(_composed_exp2),),
    aten="exp2",
)
register(
    "expm1",
    "exp(x) - 1, accurate near zero.",
    expand=Tiers(
        lambda x: exp.wide_expm1(x).where(x.head == 0, x),
        _high_expm1,
        high=_high_expm1,
        fast=_fast_expm1,
        fast_float64=lambda x: _fast_expm1(x, DOUBLE.fast_bits),
        exact=_screened_expm1,
    ),
    reference=np.expm1,
    precise=lambda mp, x: mp.expm1(x),
    derivative=lambda g, y, x: g * apply("exp", x),
    onnx="Expm1",
    fits={
        "expm1": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {26: 5, 40: 8, 70: 13}),
        "expm1/float32": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {12: 3, 26: 5}),
        "expm1/float64": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {55: 10}),
        "expm1_cubic/float32": _cubic({28: 5}),
        "expm1_cubic/float64": _cubic({57: 10}),
    },
    definitions=(composition(_composed_expm1),),
    aten="expm1",
)
