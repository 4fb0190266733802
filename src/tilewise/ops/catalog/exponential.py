"""exp, exp2 and expm1."""

import math

import numpy as np

from tilewise.ops.definitions import where
from tilewise.ops.numerics import exp
from tilewise.ops.numerics.exp import ORDINARY_EXPONENT, REDUCED_LIMIT, SATURATED_EXPONENT
from tilewise.ops.numerics.fits import LN2, Fit, Terms, after_linear
from tilewise.ops.numerics.floats import at_least, copysign, nearest_power
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply, clip

# Within this, 2**n times anything from 1/2 to 2 is a normal float32.
_ORDINARY_POWER = 125
# Past this, a power of two is zero or infinite in float32.
_SATURATED_POWER = 160
# Within this, |n| <= 24, so that 2**n - 1 is a float32. It is cut to tenths, to stay clear.
_EXPM1_LIMIT = math.floor(24.5 * LN2 * 10) / 10
# So few bits that its product with any exponent is a float32.
_LN2_HEAD = math.floor(LN2 * 2**15) / 2**15


def _exp(x: Value, bits: int = HIGH_BITS) -> Estimate:
    return Estimate(exp.exp(x, bits), abs(x) < ORDINARY_EXPONENT)


def _wide_exp2(x: Wide) -> Wide:
    """Reduced before the change of base, so that a whole x gives its power exactly."""
    x = x.at_most(SATURATED_EXPONENT).at_least(-SATURATED_EXPONENT)
    n, scale = nearest_power(x.head)
    return exp.wide_expm1_reduced((x - n) * LN2).times_plus(scale, scale)


def _exp2(x: Value, bits: int = HIGH_BITS) -> Estimate:
    n, scale = nearest_power(x)
    return Estimate(scale * exp.exp2_reduced(x - n, bits), abs(x) < _ORDINARY_POWER)


def _high_expm1(x: Value) -> Estimate:
    # Just past n = 0 the sum cancels, and magnifies the polynomial's error.
    head, _ = exp.expm1_as_sum(x, HIGH_BITS + 2)
    return Estimate(copysign(head, x), abs(x) < _EXPM1_LIMIT)


def _fast_expm1(x: Value, bits: int) -> Estimate:
    result = exp.expm1(at_least(x, -ORDINARY_EXPONENT), bits)
    return Estimate(copysign(result, x), x < ORDINARY_EXPONENT)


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
    expand=Tiers(exp.wide_exp, "exp", high=_exp, fast=_exp),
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
)
register(
    "exp2",
    "2 to the power x.",
    expand=Tiers(_wide_exp2, "exp2", high=_exp2, fast=_exp2),
    reference=np.exp2,
    precise=lambda mp, x: mp.power(2, x),
    derivative=lambda g, y, x: g * y * float(LN2),
    fits={"exp2/float32": Fit(lambda r: (r, 1, r), -0.5, 0.5, {12: 3, 23: 5, 26: 6})},
    definitions=(composition(_composed_exp2),),
)
register(
    "expm1",
    "exp(x) - 1, accurate near zero.",
    expand=Tiers(
        lambda x: exp.wide_expm1(x).where(x.head == 0, x),
        "expm1",
        high=_high_expm1,
        fast=_fast_expm1,
    ),
    reference=np.expm1,
    precise=lambda mp, x: mp.expm1(x),
    derivative=lambda g, y, x: g * apply("exp", x),
    onnx="Expm1",
    fits={
        "expm1": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {12: 3, 26: 5, 40: 8, 70: 13}),
        "expm1/float32": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {12: 3, 26: 5, 30: 6}),
        "expm1/float64": after_linear(-REDUCED_LIMIT, REDUCED_LIMIT, {55: 10}),
        "expm1_cubic/float32": _cubic({28: 5}),
        "expm1_cubic/float64": _cubic({57: 10}),
    },
    definitions=(composition(_composed_expm1),),
)
