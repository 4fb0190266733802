"""exp, exp2 and expm1."""

import numpy as np

from tilewise.ops import promotion
from tilewise.ops.numerics import exp
from tilewise.ops.numerics.exp import ORDINARY_EXPONENT, SATURATED_EXPONENT
from tilewise.ops.numerics.floats import at_least, copysign, nearest_power
from tilewise.ops.numerics.tables import LN2
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Op, register
from tilewise.ops.traced import apply


def _exp(x: Value, bits: int = HIGH_BITS) -> Estimate:
    return Estimate(exp.exp(x, bits), abs(x) < ORDINARY_EXPONENT)


def _wide_exp2(x: Wide) -> Wide:
    """Reduced before the change of base, so that a whole x gives its power exactly."""
    x = x.at_most(SATURATED_EXPONENT).at_least(-SATURATED_EXPONENT)
    n, scale = nearest_power(x.head)
    return exp.wide_expm1_reduced((x - n) * LN2).times_plus(scale, scale)


def _exp2(x: Value, bits: int = HIGH_BITS) -> Estimate:
    n, scale = nearest_power(x)
    return Estimate(scale * exp.exp2_reduced(x - n, bits), abs(x) < 125)


def _high_expm1(x: Value) -> Estimate:
    # Just past n = 0 the sum cancels, and magnifies the polynomial's error.
    head, _ = exp.expm1_as_sum(x, HIGH_BITS + 2)
    return Estimate(copysign(head, x), abs(x) < 16.9)


def _fast_expm1(x: Value, bits: int) -> Estimate:
    result = exp.expm1(at_least(x, -ORDINARY_EXPONENT), bits)
    return Estimate(copysign(result, x), x < ORDINARY_EXPONENT)


register(
    Op(
        "exp",
        "e to the power x.",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(exp.wide_exp, "exp", high=_exp, fast=_exp),
        reference=np.exp,
        precise=lambda mp, x: mp.exp(x),
        derivative=lambda g, y, x: g * y,
        onnx="Exp",
        ufunc="exp",
    )
)
register(
    Op(
        "exp2",
        "2 to the power x.",
        arity=1,
        rule=promotion.floating,
        expand=Tiers(_wide_exp2, "exp2", high=_exp2, fast=_exp2),
        reference=np.exp2,
        precise=lambda mp, x: mp.power(2, x),
        derivative=lambda g, y, x: g * y * float(LN2),
        ufunc="exp2",
    )
)
register(
    Op(
        "expm1",
        "exp(x) - 1, accurate near zero.",
        arity=1,
        rule=promotion.floating,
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
        ufunc="expm1",
    )
)
