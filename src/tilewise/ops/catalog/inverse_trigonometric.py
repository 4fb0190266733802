"""asin, acos, atan and atan2."""

import math

import numpy as np

from tilewise.ops.definitions import has_sign_bit, where
from tilewise.ops.numerics.fits import (
    PI,
    SQRT2,
    odd,
    polynomial,
)
from tilewise.ops.numerics.floats import (
    SMALLEST_NORMAL,
    at_least,
    at_most,
    copysign,
    flip_sign,
    is_negative,
    is_within,
    sign_bit,
    split_constant,
    with_sign_of,
)
from tilewise.ops.numerics.tiers import HIGH_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.slopes import Direction, one_minus_square
from tilewise.ops.traced import Traced, apply

# Less the bits of s, those of 1 plus those of 1/2 give 1 / (2 s), up to 12.5% too large. Taking
# 13/128 off the fraction shares that error between both sides.
_HALF_INVERSE = ((127 + 126) << 23) - (13 << 16)
# Just past tan(1/2). From there on a - 1 is exact, and the result's ULP is twice as large, which
# makes room for the error of the division.
_ATAN_LIMIT = 0.55
# Just past 1 / _ATAN_LIMIT, so that the same fit covers -1 / a.
_STEEP = 1.85


def _first_quadrant_angle(y: Wide, x: Wide) -> Wide:
    """Turning the point back by 0, 45 or 90 degrees leaves a slope of at most tan(pi / 8)."""
    middle = y.head > x.head * (SQRT2 - 1)
    steep = y.head > x.head * (SQRT2 + 1)
    t = y.where(middle, y - x).where(steep, -x) / x.where(middle, x + y).where(steep, y)
    turned = y.like(0).where(middle, PI / 4).where(steep, PI / 2)
    z = t * t
    return turned + (t * z).times_plus(z.polynomial("atan"), t)


def _upper_half_angle(y: Wide, x: Wide) -> Wide:
    angle = _first_quadrant_angle(y, abs(x))
    return angle.where(is_negative(x.head), PI - angle)


def _other_leg(x: Wide) -> Wide:
    return (-x).times_plus(x, 1).sqrt()


def _wide_asin(x: Wide) -> Wide:
    return _first_quadrant_angle(abs(x), _other_leg(x)).times_sign_of(x)


def _wide_atan(x: Wide) -> Wide:
    return _first_quadrant_angle(abs(x), x.like(1)).times_sign_of(x)


def _wide_atan2(y: Wide, x: Wide) -> Wide:
    height, width = abs(y.head), abs(x.head)
    both_infinite = (height == math.inf) & (width == math.inf)
    both_zero = (height == 0) & (width == 0)
    x = x.where(both_infinite | both_zero, copysign(x.head.like(1), x.head))
    return _upper_half_angle(abs(y).where(both_infinite, 1), x).times_sign_of(y)


def _plus_eighth_turns(head: Value, tail: Value, count: Value) -> Value:
    """count * pi / 4 + head + tail, rounded about once. The first is 0, or the largest."""
    turn_head, turn_tail = split_constant(PI / 4, head.dtype, 2)
    total = fma(count, turn_head, head)
    error = fma(count, turn_head, -total) + head
    return total + (fma(count, turn_tail, tail) + error)


def _halved(a: Value) -> tuple[Value, Value, Value]:
    """Whether a > 1/2, and there s and s**2 with asin(a) = pi / 2 - 2 asin(s); else a and a**2."""
    is_large = a > 0.5
    z = at_most(a * a, fma(a, -0.5, 0.5))
    return is_large, select(is_large, sqrt(z), a), z


def _asin_as_sum(a: Value) -> tuple[Value, Value, Value]:
    """Whether a > 1/2, and as a head and a tail there acos(a), else asin(a)."""
    is_large, s, z = _halved(a)
    # Negating the exponent gives 1 / (2 s) to within 6%, which is enough to mend the root.
    half_inverse = (_HALF_INVERSE - s.bits).view(s.dtype)
    root_error = select(is_large, fma(-s, s, z) * half_inverse, 0)
    tail = fma(s * z, polynomial(z, "asin", HIGH_BITS), root_error)
    doubling = select(is_large, 2, a.like(1))
    return is_large, s * doubling, tail * doubling


def _high_asin(x: Value) -> Estimate:
    is_large, head, tail = _asin_as_sum(abs(x))
    # acos(a) - pi / 2 is -asin(a); only the magnitude is kept.
    magnitude = _plus_eighth_turns(head, tail, select(is_large, -2, x.like(0)))
    return Estimate(copysign(magnitude, x))


def _acos_eighth_turns(x: Value, is_large: Value) -> tuple[Value, Value]:
    """acos(x) is this many eighth turns, plus the piece for |x| with this sign."""
    count = select(is_large, select(x < 0, 4, x.like(0)), 2)
    return count, sign_bit(select(is_large, x, -x))


def _high_acos(x: Value) -> Estimate:
    is_large, head, tail = _asin_as_sum(abs(x))
    count, sign = _acos_eighth_turns(x, is_large)
    return Estimate(_plus_eighth_turns(flip_sign(head, sign), flip_sign(tail, sign), count))


def _fast_asin_piece(a: Value, bits: int) -> tuple[Value, Value]:
    is_large, s, z = _halved(a)
    return is_large, fma(s * z, polynomial(z, "asin", bits), s)


def _fast_asin(x: Value, bits: int) -> Estimate:
    is_large, piece = _fast_asin_piece(abs(x), bits)
    return Estimate(with_sign_of(select(is_large, fma(piece, -2, PI / 2), piece), x))


def _fast_acos(x: Value, bits: int) -> Estimate:
    is_large, piece = _fast_asin_piece(abs(x), bits)
    signed = with_sign_of(piece, x)
    near_the_ends = fma(signed, 2, select(x < 0, PI, x.like(0)))
    return Estimate(select(is_large, near_the_ends, PI / 2 - signed))


def _high_atan(x: Value) -> Estimate:
    """atan(a) = pi / 4 + atan((a - 1) / (a + 1)) = pi / 2 + atan(-1 / a)."""
    a = abs(x)
    past_first = select(a > _ATAN_LIMIT, 1, a.like(0))
    is_steep = a > _STEEP
    t = select(is_steep, -1, a - past_first) / select(is_steep, a, fma(past_first, a, 1))
    z = t * t
    tail = t * z * polynomial(z, "atan", HIGH_BITS)
    return Estimate(with_sign_of(_plus_eighth_turns(t, tail, select(is_steep, 2, past_first)), x))


def _fast_angle(height: Value, width: Value, bits: int) -> Value:
    t = at_most(height, width) / at_least(width, height)
    z = t * t
    angle = fma(t * z, polynomial(z, "atan_unit", bits), t)
    return select(height > width, PI / 2 - angle, angle)


def _fast_atan(x: Value, bits: int) -> Estimate:
    return Estimate(with_sign_of(_fast_angle(abs(x), x.like(1), bits), x))


def _fast_atan2(y: Value, x: Value, bits: int) -> Estimate:
    angle = _fast_angle(abs(y), abs(x), bits)
    result = with_sign_of(select(is_negative(x), PI - angle, angle), y)
    return Estimate(result, is_within(abs(x) + abs(y), SMALLEST_NORMAL, math.inf))


def _atan2_gradient(g: Traced, _: Traced, y: Traced, x: Traced | int) -> tuple[Traced, Traced]:
    """(x, -y) / (x**2 + y**2), and 0 at the origin."""
    point = Direction.of(y, x)
    divisor = where(point.longer == 0, math.inf, point.longer)
    along_y, along_x = point.scaled(g / (1 + point.ratio * point.ratio))
    return along_x / divisor, -along_y / divisor


def _composed_atan2(y: Traced, x: Traced) -> Traced:
    slope = where(abs(y) == abs(x), np.float32(1), abs(y) / abs(x))  # Two infinities: the diagonal.
    acute = apply("atan", where((y == 0) & (x == 0), 0, slope))
    angle = where(has_sign_bit(x), math.pi - acute, acute)
    return where(has_sign_bit(y), -angle, angle)


register(
    "asin",
    "The inverse sine of x.",
    expand=Tiers(_wide_asin, "asin", high=_high_asin, fast=_fast_asin),
    reference=np.arcsin,
    precise=lambda mp, x: mp.asin(x),
    derivative=lambda g, y, x: g * apply("rsqrt", one_minus_square(x)),
    onnx="Asin",
    fits={"asin/float32": odd(0.5, {12: 2, 26: 5})},
)
register(
    "acos",
    "The inverse cosine of x.",
    expand=Tiers(
        lambda x: _upper_half_angle(_other_leg(x), x), "acos", high=_high_acos, fast=_fast_acos
    ),
    reference=np.arccos,
    precise=lambda mp, x: mp.acos(x),
    derivative=lambda g, y, x: -g * apply("rsqrt", one_minus_square(x)),
    # It has no identity by asin: an edge code just outside -1..1 breaks Qualcomm's Asin.
    onnx="Acos",
)
register(
    "atan",
    "The inverse tangent of x.",
    expand=Tiers(_wide_atan, "atan", high=_high_atan, fast=_fast_atan),
    reference=np.arctan,
    precise=lambda mp, x: mp.atan(x),
    derivative=lambda g, y, x: _atan2_gradient(g, y, x, 1)[0],
    onnx="Atan",
    fits={
        "atan": odd(0.4143, {26: 5, 40: 8, 70: 14}),  # Up to tan(pi / 8).
        "atan/float32": odd(_ATAN_LIMIT, {26: 6}),
        "atan_unit/float32": odd(1, {12: 4, 23: 8}),
    },
)
register(
    "atan2",
    "The angle of the point (x2, x1), from -pi to pi.",
    expand=Tiers(_wide_atan2, "atan2", fast=_fast_atan2),
    reference=np.arctan2,
    precise=lambda mp, y, x: mp.atan2(y, x),
    derivative=_atan2_gradient,
    definitions=(composition(_composed_atan2),),
)
