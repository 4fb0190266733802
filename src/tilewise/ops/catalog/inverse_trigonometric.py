"""asin, acos, atan and atan2.

Past 1/2, asin(a) = pi / 2 - 2 asin(s), where s**2 = (1 - a) / 2. The chord, 2 s, is the square
root of 2 - 2 a.
"""

import math
from collections.abc import Callable

import numpy as np

from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.definitions import has_sign_bit, where
from tilewise.ops.gradients import Direction, one_minus_square
from tilewise.ops.numerics.anchors import Anchors
from tilewise.ops.numerics.fits import PI, SQRT2, odd
from tilewise.ops.numerics.floats import (
    at_least,
    at_most,
    flip_sign,
    is_negative,
    nearest_integer,
    sign_bit,
    split_constant,
    with_sign_of,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.long_polynomial import long_polynomial
from tilewise.ops.numerics.tiers import (
    HALF_BITS,
    SCREENING_BITS,
    Screened,
    in_both_widths,
    refuse_exact,
)
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Goal, composition, register
from tilewise.ops.traced import Traced, apply

# Just past tan(1/2). From there on the result's ULP is twice as large, which makes room for the
# errors of a division.
_ATAN_LIMIT = 0.55
# Rounding a times this picks the anchor, so the first two reach to _ATAN_LIMIT. Each of the others
# halves its interval's angle, the last of which runs to infinity.
_ANCHORS_PER_UNIT = 1.5 / _ATAN_LIMIT
_ATAN_ANCHORS = Anchors(
    "atan_anchors", lambda mp, a: mp.atan(a), (0, 0, 0.72, 1.08, 1.45, 1.82, 2.19, 5)
)


def _wide_asin_piece(a: Wide) -> tuple[Value, Wide]:
    """Whether a > 1/2, and there asin(s), else asin(a)."""
    is_large = a.head > 0.5
    z = (a * a).where(is_large, a.times_plus(-0.5, 0.5))
    s = a.where(is_large, z.sqrt())
    return is_large, (s * z).times_plus(z.polynomial("asin"), s)


def _wide_asin(x: Wide) -> Wide:
    is_large, piece = _wide_asin_piece(abs(x))
    return piece.where(is_large, piece.times_plus(-2, PI / 2)).times_sign_of(x)


def _wide_acos(x: Wide) -> Wide:
    is_large, piece = _wide_asin_piece(abs(x))
    signed = piece.times_sign_of(x)
    return (PI / 2 - signed).where(is_large, signed.times_plus(2, x.like(0).where(x.head < 0, PI)))


def _wide_atan(x: Wide) -> Wide:
    """Turning the point back by 0, 45 or 90 degrees leaves a slope of at most tan(pi / 8)."""
    a = abs(x)
    middle, steep = a.head > SQRT2 - 1, a.head > SQRT2 + 1
    t = a.where(middle, a - 1).where(steep, -1) / a.like(1).where(middle, a + 1).where(steep, a)
    turned = a.like(0).where(middle, PI / 4).where(steep, PI / 2)
    z = t * t
    return (turned + (t * z).times_plus(z.polynomial("atan"), t)).times_sign_of(x)


def _halved(a: Value) -> tuple[Value, Value, Value]:
    """Whether a > 1/2; there s**2, else a**2; and the chord's square."""
    return a > 0.5, at_most(a * a, fma(a, -0.5, 0.5)), fma(a, -2, 2)


def _rough_half_inverse(x: Value) -> Value:
    """1 / (2 x) to within 6%, which is enough to mend a square root.

    Negating the exponent gives up to 12.5% too much. Taking 13/128 off the fraction shares that
    error between both sides.
    """
    bits = x.like(1).bits + x.like(0.5).bits - (13 << (format_of(x).fraction_bits - 7))
    return (bits - x.bits).view(x.dtype)


def _high_asin(x: Value) -> Value:
    a = abs(x)
    is_large, z, square = _halved(a)
    right_head, right_tail = split_constant(PI / 2, x.dtype, 2)
    head = right_head - sqrt(square)
    # Minus the chord as the head holds it, so that one residual mends both roundings.
    taken = head - right_head
    mending = fma(fma(-taken, taken, square), _rough_half_inverse(taken), right_tail)
    series = select(is_large, taken, a) * z, long_polynomial(z, "asin", format_of(x).high_bits)
    return with_sign_of(select(is_large, head, a) + fma(*series, select(is_large, mending, 0)), x)


def _high_acos(x: Value) -> Value:
    """base + v + v**3 P: near the ends v is the chord with x's sign, and between them it is -x."""
    is_large, z, square = _halved(abs(x))
    right_head, right_tail = split_constant(PI / 2, x.dtype, 2)
    base = select(is_large, select(is_negative(x), 2 * right_head, x.like(0)), right_head)
    v = select(is_large, with_sign_of(sqrt(square), x), -x)
    head = base + v
    taken = head - base
    mending = select(is_large, fma(-taken, taken, square) * _rough_half_inverse(taken), v - taken)
    mending = fma(base, right_tail / right_head, mending)
    return head + fma(v * z, long_polynomial(z, "asin", format_of(x).high_bits), mending)


def _asin_piece(a: Value, bits: int) -> tuple[Value, Value]:
    """Whether a > 1/2, and there asin(s), else asin(a)."""
    is_large, z, _ = _halved(a)
    s = at_most(sqrt(fma(a, -0.5, 0.5)), a)
    return is_large, fma(s * z, long_polynomial(z, "asin", bits), s)


def _asin_size(a: Value, bits: int) -> Value:
    is_large, piece = _asin_piece(a, bits)
    return select(is_large, fma(piece, -2, PI / 2), piece)


def _fast_acos(x: Value, bits: int) -> Value:
    is_large, piece = _asin_piece(abs(x), bits)
    signed = with_sign_of(piece, x)
    near_the_ends = fma(signed, 2, select(is_negative(x), PI, x.like(0)))
    return select(is_large, near_the_ends, PI / 2 - signed)


def _high_atan(x: Value) -> Value:
    """atan(a) = atan(b) + atan((a - b) / (1 + a b)), for an anchor b."""
    form = format_of(x)
    # From here on the result rounds to pi / 2.
    a = at_most(abs(x), 2.0**form.sum_bits)
    last = (len(_ATAN_ANCHORS.starts) - 1) / _ANCHORS_PER_UNIT
    b, angle = _ATAN_ANCHORS.pick(nearest_integer(at_most(a, last), _ANCHORS_PER_UNIT).low_bits, a)
    t = (a - b) / fma(a, b, 1)
    z = t * t
    return with_sign_of(angle + fma(t * z, long_polynomial(z, "atan", form.high_bits), t), x)


def _unfolded_angle(t: Value, is_steep: Value, bits: int) -> Value:
    """atan(t), or for a steep point atan(1 / t), where t is from 0 to 1."""
    z = t * t
    angle = fma(t * z, long_polynomial(z, "atan_unit", bits), t)
    return select(is_steep, PI / 2 - angle, angle)


def _atan_size(a: Value, bits: int) -> Value:
    return _unfolded_angle(at_most(a, 1) / at_least(a, 1), a > 1, bits)


def _fast_atan2(y: Value, x: Value, bits: int) -> Value:
    height, width = abs(y), abs(x)
    slope = at_most(height, width) / at_least(width, height)
    # Two zeros lie on an axis, and two infinities on a diagonal.
    slope = select(height == width, select(height > 0, 1, x.like(0)), slope)
    angle = _unfolded_angle(slope, height > width, bits)
    return with_sign_of(select(is_negative(x), PI - angle, angle), y)


def _moderate_legs(height: Value, width: Value) -> tuple[Value, Value]:
    """The shorter and the longer leg, scaled so that no quotient or residual leaves the range."""
    form = format_of(height)
    shorter, longer = at_most(height, width), at_least(width, height)
    # Lifted by this, the smallest subnormal has room for a residual below it.
    lift = 2.0 ** (2 * form.digits + 8)
    is_infinite = longer == math.inf
    factor = select(is_infinite, 0, select(longer < lift, lift, height.like(1 / 16)))
    longer = select(is_infinite, 1, at_least(longer * factor, form.smallest_normal))
    return select(shorter == math.inf, 1, shorter * factor), longer


def _high_atan2(y: Value, x: Value) -> Value:
    """Whole eighths of a turn, and atan(t) for the slope t of the point turned back by them."""
    shorter, longer = _moderate_legs(abs(y), abs(x))
    eighths = select(shorter > longer * _ATAN_LIMIT, 1, x.like(0))
    rise, run = fma(-eighths, longer, shorter), fma(eighths, shorter, longer)
    # Mirror in the diagonal for a steep point, and in the y axis for one on the left.
    steep = select(abs(y) > abs(x), -0.0, x.like(0)).bits
    from_upright = flip_sign(eighths, steep) - select(abs(y) > abs(x), 0, x.like(2))
    eighths = flip_sign(from_upright, sign_bit(x)) + 2
    rise = flip_sign(rise, steep ^ sign_bit(x))
    inverse = 1 / run
    t = rise * inverse
    z, t_error = t * t, fma(-t, run, rise) * inverse
    # The slope of atan is near enough to 1 - z.
    tail = fma(z, fma(t, long_polynomial(z, "atan", format_of(x).high_bits), -t_error), t_error)
    turn_head, turn_tail = split_constant(PI / 4, x.dtype, 2)
    total = fma(eighths, turn_head, t)
    error = fma(eighths, turn_head, -total) + t
    return with_sign_of(total + (fma(eighths, turn_tail, tail) + error), y)


def _atan2(goal: Goal, y: Value, x: Value) -> Value:
    if goal.precision == "exact":
        refuse_exact(goal)
    if goal.precision == "high":
        return _high_atan2(y, x)
    return _fast_atan2(y, x, HALF_BITS if goal.is_half else format_of(x).fast_bits)


def _odd(
    size: Callable[[Value, int], Value],
) -> tuple[Callable[[Value, int], Value], Callable[[Value], Screened]]:
    """`fast`, and the first try at `exact`, given the function of |x|."""

    def screened(x: Value) -> Screened:
        return Screened(size(abs(x).to(FLOAT64), SCREENING_BITS), lambda y: with_sign_of(y, x))

    return lambda x, bits: with_sign_of(size(abs(x), bits), x), screened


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
    expand=in_both_widths(_wide_asin, _high_asin, *_odd(_asin_size)),
    reference=np.arcsin,
    precise=lambda mp, x: mp.asin(x),
    derivative=lambda g, y, x: g * apply("rsqrt", one_minus_square(x)),
    onnx="Asin",
    fits={
        "asin": odd(0.5, {40: 9, 70: 17}),
        "asin/float32": odd(0.5, {12: 2, 26: 5}),
        "asin/float64": odd(0.5, {40: 9, 55: 12}),
    },
    aten="asin",
)
register(
    "acos",
    "The inverse cosine of x.",
    expand=in_both_widths(
        _wide_acos,
        _high_acos,
        _fast_acos,
        lambda x: Screened(_fast_acos(x.to(FLOAT64), SCREENING_BITS)),
    ),
    reference=np.arccos,
    precise=lambda mp, x: mp.acos(x),
    derivative=lambda g, y, x: -g * apply("rsqrt", one_minus_square(x)),
    # It has no identity by asin: an edge code just outside -1..1 breaks Qualcomm's Asin.
    onnx="Acos",
    aten="acos",
)
register(
    "atan",
    "The inverse tangent of x.",
    expand=in_both_widths(_wide_atan, _high_atan, *_odd(_atan_size)),
    reference=np.arctan,
    precise=lambda mp, x: mp.atan(x),
    derivative=lambda g, y, x: _atan2_gradient(g, y, x, 1)[0],
    onnx="Atan",
    fits={
        "atan": odd(0.4143, {40: 8, 70: 14}),  # Up to tan(pi / 8).
        "atan/float32": odd(_ATAN_LIMIT, {26: 6}),
        "atan/float64": odd(_ATAN_LIMIT, {55: 13}),
        "atan_unit/float32": odd(1, {12: 4, 23: 8}),
        "atan_unit/float64": odd(1, {40: 14, 52: 18}),
        **_ATAN_ANCHORS.fits("float32", "float64"),
    },
    aten="atan",
)
register(
    "atan2",
    "The angle of the point (x2, x1), from -pi to pi.",
    expand=_atan2,
    reference=np.arctan2,
    precise=lambda mp, y, x: mp.atan2(y, x),
    derivative=_atan2_gradient,
    definitions=(composition(_composed_atan2),),
    aten="atan2",
)
