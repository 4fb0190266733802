"""sin, cos and tan. All work on a = |x|, and cos is a sine that leads by a quarter turn."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewise.ops.numerics import turns
from tilewise.ops.numerics.fits import (
    PI,
    Fit,
    Terms,
    coefficients,
    even,
    odd,
    odd_whole,
    polynomial,
)
from tilewise.ops.numerics.floats import (
    flip_sign,
    fma_with_error,
    horner,
    nearest_integer,
    ordered_two_sum,
    split_constant,
    subtract_multiple,
    two_product,
    with_sign_of,
)
from tilewise.ops.numerics.formats import DOUBLE, format_of
from tilewise.ops.numerics.tiers import SCREENING_BITS, Estimate, Screened, Tiers
from tilewise.ops.numerics.turns import EIGHTH_TURN, QUARTER_TURN, Reduced
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Definition, identity, register
from tilewise.ops.traced import apply


def _wide_sine(x: Wide, lead: float) -> Wide:
    a = abs(x.head)
    r = turns.half_turns_of_any(a, lead) if x.is_double_word else x.like(turns.half_turns(a, lead))
    return r * (r * r).polynomial("sin_pi")


def _wide_sin(x: Wide) -> Wide:
    return _wide_sine(x, 0).times_sign_of(x)


_wide_cos = partial(_wide_sine, lead=0.5)


def _screened_sine(a: Value, lead: float) -> Value:
    r = turns.half_turns(a, lead)
    return r * horner(r * r, coefficients("sin_pi", SCREENING_BITS))


def _high_sine(angle: Reduced, lead_in_quarters: int = 0) -> Value:
    n, r, r_tail = angle
    form, top = format_of(r), 8 * r.dtype.itemsize - 1
    z = fma(r, r, r * (r_tail + r_tail))
    sine = r + fma(r * z, polynomial(z, "sin", form.high_bits), r_tail)
    cosine = fma(z, polynomial(z, "cos", form.high_bits), 1)
    quadrant = n.low_bits + lead_in_quarters if lead_in_quarters else n.low_bits
    sign = (quadrant << top - 1) & r.like(-0.0).bits
    return flip_sign(select(quadrant << top < 0, cosine, sine), sign)


def _sine_of_remainder(a: Value, half_turns: Value, bits: int) -> Value:
    """sin(a - half_turns * pi), which one polynomial covers from -pi / 2 to pi / 2."""
    r = subtract_multiple(a, half_turns, PI, 3)
    z = r * r
    return fma(r * z, polynomial(z, "sin_half_turn", bits), r)


def _fast_sin(a: Value, bits: int) -> Value:
    n = nearest_integer(a, 1 / PI)
    return flip_sign(_sine_of_remainder(a, n.value, bits), n.parity_sign)


def _fast_cos(a: Value, bits: int) -> Value:
    n = nearest_integer(fma(a, 1 / PI, 0.5))
    return flip_sign(_sine_of_remainder(a, n.value - 0.5, bits), n.parity_sign)


def _high_tan(angle: Reduced) -> Value:
    """r / g or -g / r, where g = r / tan(r) = 1 - r**2 / 3 - ... is a sum, as r is."""
    r, r_tail = ordered_two_sum(angle.head, angle.tail)
    z, z_tail = two_product(r, r)
    third, third_tail = split_constant(Fraction(-1, 3), r.dtype, 2)
    g, error = fma_with_error(z, third, r.like(1))
    higher = fma(z, polynomial(z, "cot", format_of(r).sum_bits), third_tail)
    error = fma(fma(r + r, r_tail, z_tail), fma(higher, 2, third), error)
    g, g_tail = ordered_two_sum(g, fma(z, higher, error))

    sign = angle.n.parity_sign
    top, top_tail, bottom, bottom_tail = (
        select(sign < 0, when_odd, when_even)
        for when_odd, when_even in ((g, r), (g_tail, r_tail), (r, g), (r_tail, g_tail))
    )
    inverse = 1 / bottom
    quotient = top * inverse
    residual = fma(-quotient, bottom_tail, fma(-quotient, bottom, top) + top_tail)
    return flip_sign(fma(residual, inverse, quotient), sign)


def _fast_tan(a: Value, bits: int) -> Value:
    n, head, tail = turns.quarter_turns(a)
    r = head + tail
    g = fma(r * r, polynomial(r * r, "cot_short", bits), 1)
    is_odd = n.parity_sign < 0
    return flip_sign(select(is_odd, g, r) / select(is_odd, r, g), n.parity_sign)


def _tiers(
    general: Callable[[Wide], Wide],
    screened: Callable[[Value], Value],
    high: Callable[[Reduced], Value],
    fast: Callable[[Value, int], Value],
    *,
    is_odd: bool,
) -> Tiers:
    """A trigonometric op's tiers. All but the general algorithm are given the magnitude of x."""

    def signed(y: Value, x: Value) -> Value:
        return with_sign_of(y, x) if is_odd else y

    def estimate(x: Value, bits: int | None = None) -> Estimate:
        y = fast(abs(x), bits) if bits else high(turns.quarter_turns(abs(x)))
        return Estimate(signed(y, x), turns.is_moderate(abs(x)))

    def of_huge(x: Value) -> Value:
        return signed(high(turns.quarter_turns_of_huge(abs(x))), x)

    def float64(x: Value, bits: int | None = None) -> Value:
        return rare(turns.is_moderate(abs(x)), estimate(x, bits).value, of_huge, x)

    return Tiers(
        general,
        float64,
        high=estimate,
        fast=estimate,
        fast_float64=partial(float64, bits=DOUBLE.fast_bits),
        exact=lambda x: Screened(screened(abs(x)), partial(signed, x=x)),
    )


def _angle_over_tangent(mp: Any, t: Any) -> Any:
    return t / mp.tan(t)


def _cot_fits(dtype: DType, long: Terms, short: Terms) -> dict[str, Fit]:
    limit = EIGHTH_TURN[dtype]
    after_square = Fit(lambda z: (z**0.5, 1 - z / 3, z * z), 0, limit**2, long, _angle_over_tangent)
    return {
        f"cot/{dtype.name}": after_square,
        f"cot_short/{dtype.name}": even(limit, short, _angle_over_tangent),
    }


def _shifted(other: str, angle: float) -> Definition:
    return identity("the other wave, a quarter turn on", lambda x: apply(other, x + angle))


register(
    "sin",
    "The sine of x.",
    expand=_tiers(_wide_sin, partial(_screened_sine, lead=0), _high_sine, _fast_sin, is_odd=True),
    reference=np.sin,
    precise=lambda mp, x: mp.sin(x),
    derivative=lambda g, y, x: g * apply("cos", x),
    onnx="Sin",
    fits={
        "sin_pi": odd_whole(0.5001, {26: 5, 40: 7, 70: 10}, lambda mp, t: mp.sinpi(t)),
        "sin/float32": odd(EIGHTH_TURN[FLOAT32], {26: 3}),
        "sin/float64": odd(EIGHTH_TURN[FLOAT64], {55: 6}),
        "sin_half_turn/float32": odd(QUARTER_TURN[FLOAT32], {12: 2, 23: 4}),
        "sin_half_turn/float64": odd(QUARTER_TURN[FLOAT64], {52: 8}),
        "two_over_pi": turns.TWO_OVER_PI,
    },
    definitions=(_shifted("cos", -math.pi / 2),),
    aten="sin",
)
register(
    "cos",
    "The cosine of x.",
    expand=_tiers(
        _wide_cos,
        partial(_screened_sine, lead=0.5),
        partial(_high_sine, lead_in_quarters=1),
        _fast_cos,
        is_odd=False,
    ),
    reference=np.cos,
    precise=lambda mp, x: mp.cos(x),
    derivative=lambda g, y, x: -g * apply("sin", x),
    onnx="Cos",
    fits={
        "cos/float32": even(EIGHTH_TURN[FLOAT32], {26: 4}),
        "cos/float64": even(EIGHTH_TURN[FLOAT64], {55: 7}),
    },
    definitions=(_shifted("sin", math.pi / 2),),
    aten="cos",
)
register(
    "tan",
    "The tangent of x.",
    expand=_tiers(
        lambda x: _wide_sin(x) / _wide_cos(x),
        lambda a: _screened_sine(a, 0) / _screened_sine(a, 0.5),
        _high_tan,
        _fast_tan,
        is_odd=True,
    ),
    reference=np.tan,
    precise=lambda mp, x: mp.tan(x),
    derivative=lambda g, y, x: g * (1 + y * y),
    onnx="Tan",
    fits=_cot_fits(FLOAT32, {28: 4}, {12: 2, 24: 4}) | _cot_fits(FLOAT64, {57: 9}, {54: 9}),
    definitions=(
        Definition(lambda x: apply("sin", x) / apply("cos", x), "Sin over Cos", tiles=True),
    ),
    aten="tan",
)
