"""sin, cos and tan. All work on a = |x|, and cos is a sine that leads by a quarter turn."""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.fits import PI, even, odd, odd_whole, polynomial
from tilewise.ops.numerics.floats import (
    Integer,
    flip_sign,
    nearest_integer,
    sign_bit,
    split_constant,
    subtract_multiple,
)
from tilewise.ops.numerics.tiers import DECIDING_BITS, HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Definition, identity, register
from tilewise.ops.traced import apply

# Up to these, three float32 parts of pi, or two float64 parts of 1 / pi, reduce every float32.
_FLOAT32_LIMIT = 2.0**16
_FLOAT64_LIMIT = 2.0**30
# pi / 4, and what the rounding of 2 / pi can add to it below _FLOAT32_LIMIT.
_EIGHTH_TURN = 0.79

# A chunk times a float32 is exact in float64. Eight reach 100 bits past the largest float32.
_CHUNK_BITS = 29
_CHUNKS = 8


def _chunks_of_inverse_pi() -> list[float]:
    chunks, rest = [], 1 / PI
    for place in range(1, _CHUNKS + 1):
        unit = Fraction(1, 2 ** (_CHUNK_BITS * place))
        chunks.append(math.floor(rest / unit) * unit)
        rest -= chunks[-1]
    return [float(chunk) for chunk in chunks]


def _half_turns_of_any(a: Value, lead: float) -> Wide:
    """The r in [-1/2, 1/2] with sin(a + pi * lead) = sin(pi * r). Whole turns drop out exactly."""
    total = Wide.of(a.like(lead), DECIDING_BITS)
    for chunk in _chunks_of_inverse_pi():
        piece = a * chunk
        total += fma((piece * 0.5).unary(Primitive.RINT), -2, piece)
    n = nearest_integer(total.head)
    return (total - n.value).flip_sign(n.parity_sign)


def _half_turns(a: Wide, lead: float) -> Wide:
    if a.is_double_word:
        return _half_turns_of_any(a.head, lead)
    head, tail = split_constant(1 / PI, a.head.dtype, 2)
    n = nearest_integer(fma(a.head, head, lead))
    r = flip_sign(fma(a.head, tail, fma(a.head, head, lead - n.value)), n.parity_sign)
    # Infinity and NaN give NaN on either path.
    ordinary = ~(a.head > _FLOAT64_LIMIT)
    return a.like(rare(ordinary, r, lambda huge: _half_turns_of_any(huge, lead).head, a.head))


def _wide_sine(x: Wide, lead: float) -> Wide:
    r = _half_turns(abs(x), lead)
    return r * (r * r).polynomial("sin_pi")


def _wide_sin(x: Wide) -> Wide:
    return _wide_sine(x, 0).times_sign_of(x)


_wide_cos = partial(_wide_sine, lead=0.5)


def _quarter_turns(a: Value) -> tuple[Integer, Value, Value]:
    """a = n * pi / 2 + r, with r as a head and a tail."""
    n = nearest_integer(a, 2 / PI)
    first, second, third = split_constant(PI / 2, a.dtype, 3)
    exact = fma(n.value, -first, a)
    head = exact - n.value * second
    return n, head, fma(n.value, -third, fma(n.value, -second, exact - head))


def _high_sine(a: Value, lead_in_quarters: int) -> Value:
    n, r, r_tail = _quarter_turns(a)
    z = fma(r, r, r * (r_tail + r_tail))
    sine = r + fma(r * z, polynomial(z, "sin", HIGH_BITS), r_tail)
    cosine = fma(z, polynomial(z, "cos", HIGH_BITS), 1)
    quadrant = n.low_bits + lead_in_quarters
    return flip_sign(select(quadrant << 31 < 0, cosine, sine), (quadrant << 30) & -(2**31))


def _high_sin(x: Value) -> Estimate:
    return Estimate(flip_sign(_high_sine(abs(x), 0), sign_bit(x)), abs(x) < _FLOAT32_LIMIT)


def _high_cos(x: Value) -> Estimate:
    return Estimate(_high_sine(abs(x), 1), abs(x) < _FLOAT32_LIMIT)


def _sine_of_remainder(a: Value, half_turns: Value, bits: int) -> Value:
    """sin(a - half_turns * pi), which one polynomial covers from -pi / 2 to pi / 2."""
    r = subtract_multiple(a, half_turns, PI, 3)
    z = r * r
    return fma(r * z, polynomial(z, "sin_half_turn", bits), r)


def _fast_sin(x: Value, bits: int) -> Estimate:
    a = abs(x)
    n = nearest_integer(a, 1 / PI)
    sine = _sine_of_remainder(a, n.value, bits)
    return Estimate(flip_sign(sine, n.parity_sign ^ sign_bit(x)), a < _FLOAT32_LIMIT)


def _fast_cos(x: Value, bits: int) -> Estimate:
    a = abs(x)
    n = nearest_integer(fma(a, 1 / PI, 0.5))
    sine = _sine_of_remainder(a, n.value - 0.5, bits)
    return Estimate(flip_sign(sine, n.parity_sign), a < _FLOAT32_LIMIT)


def _fast_tan(x: Value, bits: int) -> Estimate:
    """tan(r + pi / 2) = -1 / tan(r)."""
    n, r, r_tail = _quarter_turns(abs(x))
    z = r * r
    tangent = r + fma(r * z, polynomial(z, "tan", bits), fma(z, r_tail, r_tail))
    result = select(n.parity_sign < 0, -1 / tangent, tangent)
    return Estimate(flip_sign(result, sign_bit(x)), abs(x) < _FLOAT32_LIMIT)


def _shifted(other: str, angle: float) -> Definition:
    return identity("the other wave, a quarter turn on", lambda x: apply(other, x + angle))


register(
    "sin",
    "The sine of x.",
    expand=Tiers(_wide_sin, "sin", high=_high_sin, fast=_fast_sin),
    reference=np.sin,
    precise=lambda mp, x: mp.sin(x),
    derivative=lambda g, y, x: g * apply("cos", x),
    onnx="Sin",
    fits={
        "sin_pi": odd_whole(0.5001, {26: 5, 40: 7, 70: 10}, lambda mp, t: mp.sinpi(t)),
        "sin/float32": odd(_EIGHTH_TURN, {26: 3}),
        "sin_half_turn/float32": odd(1.576, {12: 2, 23: 4}),  # Just past pi / 2.
    },
    definitions=(_shifted("cos", -math.pi / 2),),
)
register(
    "cos",
    "The cosine of x.",
    expand=Tiers(_wide_cos, "cos", high=_high_cos, fast=_fast_cos),
    reference=np.cos,
    precise=lambda mp, x: mp.cos(x),
    derivative=lambda g, y, x: -g * apply("sin", x),
    onnx="Cos",
    fits={"cos/float32": even(_EIGHTH_TURN, {26: 4})},
    definitions=(_shifted("sin", math.pi / 2),),
)
register(
    "tan",
    "The tangent of x.",
    expand=Tiers(lambda x: _wide_sin(x) / _wide_cos(x), "tan", fast=_fast_tan),
    reference=np.tan,
    precise=lambda mp, x: mp.tan(x),
    derivative=lambda g, y, x: g * (1 + y * y),
    onnx="Tan",
    fits={"tan/float32": odd(_EIGHTH_TURN, {12: 3, 23: 6})},
    definitions=(
        Definition(lambda x: apply("sin", x) / apply("cos", x), "Sin over Cos", tiles=True),
    ),
)
