"""erf and erfc.

The fourth root of erfc is nearly a polynomial, so erf(a) = 1 - (1 - v / 4)**4, where
v = a + a * P(a). Each squaring is a step from v to v - c * v**2, which keeps a small v's digits.
"""

from typing import Any

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ir.primitives import Primitive
from tilewise.ops.gradients import saturated
from tilewise.ops.numerics import bell
from tilewise.ops.numerics.fits import SQRT_PI, Fit, Terms, odd_whole, piecewise
from tilewise.ops.numerics.floats import (
    at_most,
    fma_with_error,
    is_negative,
    is_within,
    nearest_integer,
    with_sign_of,
)
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.long_polynomial import long_polynomial, wide_long_polynomial
from tilewise.ops.numerics.tiers import HALF_BITS, SCREENING_BITS, Screened, in_both_widths
from tilewise.ops.numerics.value import Value, fma, pick, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import register
from tilewise.ops.traced import Traced, apply

# erfc is about a quarter of the gap below 1 here.
_ERF_IS_ONE = {FLOAT32: 4, FLOAT64: 6}
# The same in 16 bits. Further on, so short a fit strays from the root.
_HALF_ERF_IS_ONE = 2.75
# The c of each step.
_SQUARINGS = (1 / 8, 1 / 4)
# Where each piece's variable is zero: near the end at which its rounding errors count most.
_CENTRES = (0.5, 1.25, 2.25, 3.25)
_PIECES = [f"erf_from_{whole}" for whole in range(len(_CENTRES))]
# erf rounds to 1 from 3.92 on, and 4 would begin a fifth piece.
_LAST_PIECE_ENDS = 3.96875
_ERFC_TAIL = bell.BellTail(
    "erfc",
    decay=1,
    share_exponent=0,
    slope=1.5,
    poles={"float32": 2, "float64": 2.125},
    limits={"float32": 10.125, "float64": 27.25},
)


def _size(x: Value) -> Value:
    return at_most(abs(x), _ERF_IS_ONE[x.dtype])


def _wide_magnitude(a: Wide) -> Wide:
    v = a.times_plus(wide_long_polynomial(a, "erf"), a)
    for factor in _SQUARINGS:
        v = (v * -factor).times_plus(v, v)
    return v


def _wide_erf(x: Wide) -> Wide:
    return _wide_magnitude(abs(x).at_most(_ERF_IS_ONE[FLOAT32])).times_sign_of(x)


def _screened_erf(x: Value) -> Screened:
    magnitude = _wide_magnitude(Wide.of(_size(x), SCREENING_BITS))
    is_subnormal = is_within(abs(x), 2.0**-149, format_of(x).smallest_normal)
    return Screened(magnitude.head, lambda y: with_sign_of(y, x), ~is_subnormal)


def _erf_by_pieces(x: Value) -> Value:
    """a + a * P(a**2) up to 1, and 1 + P(a) from each later whole number on."""
    a = at_most(abs(x), _LAST_PIECE_ENDS)
    index, lead = nearest_integer(a.unary(Primitive.FLOOR)).low_bits, at_most(a, 1)
    offset = fma(a, lead, pick(index, [-centre for centre in _CENTRES], a.dtype))
    return fma(lead, piecewise(offset, index, _PIECES, format_of(x).high_bits), lead)


def _erf_in_double_words(x: Value) -> Value:
    """Each step's rounding error is carried to the end, by the slopes of the later steps."""
    a = _size(x)
    v, error = fma_with_error(a, long_polynomial(a, "erf", format_of(x).high_bits), a)
    for factor in _SQUARINGS:
        # The first step's slope falls from 1 to 0.6 while it matters, so a constant will do.
        slope = fma(v, -2 * factor, 1) if factor == _SQUARINGS[-1] else v.like(0.875)
        v, new_error = fma_with_error(v * -factor, v, v)
        error = fma(error, slope, new_error)
    return v + error


def _high_erf(x: Value) -> Value:
    """erf at `high`, by pieces in float32 only.

    Picking a double from a table costs more than the terms that pieces would save.
    """
    return with_sign_of(_erf_by_pieces(x) if x.dtype == FLOAT32 else _erf_in_double_words(x), x)


def _fast_erf(x: Value, bits: int) -> Value:
    a = at_most(abs(x), _HALF_ERF_IS_ONE) if bits == HALF_BITS else _size(x)
    v = fma(a, long_polynomial(a, "erf", bits), a)
    for factor in _SQUARINGS:
        v = fma(v * -factor, v, v)
    return with_sign_of(v, x)


def _reflected(scaled_tail: Value, x: Value) -> Value:
    """erfc(-a) = 2 - erfc(a)."""
    return abs(fma(scaled_tail, -(2.0 ** -bell.headroom(x)), select(is_negative(x), 2, x.like(0))))


def _high_erfc(x: Value) -> Value:
    y, residual, inverse = _ERFC_TAIL.high(_ERFC_TAIL.size(x))
    return _reflected(fma(residual, inverse, y), x)


def _fast_erfc(x: Value, bits: int) -> Value:
    return _reflected(_ERFC_TAIL.fast(_ERFC_TAIL.size(x), bits), x)


def _screened_erfc(x: Value) -> Screened:
    tail = bell.wide_tail(Wide.of(at_most(abs(x), bell.ERFC_VANISHES), SCREENING_BITS))
    return Screened(select(x < 0, 2, x.like(0)).to(FLOAT64) - tail.head, abs)


def _erf_gradient(x: Traced) -> Traced:
    return apply("exp", -apply("square", saturated(x))) * float(2 / SQRT_PI)


def _piece_fit(whole: int) -> Fit:
    def form(offset: Any) -> tuple[Any, Any, Any]:
        variable = offset + _CENTRES[whole]
        return (variable, 1, 1) if whole else (variable**0.5,) * 3

    return Fit(form, whole - _CENTRES[whole], whole + 1 - _CENTRES[whole], {26: 9})


def _root_fit(limit: float, terms: Terms, end_weight: int = 0) -> Fit:
    """`end_weight` holds a short fit so close at the limit that the result there rounds to 1."""

    def gain(mp: Any, a: Any) -> Any:
        slope = 4 * (mp.erfc(a) ** 0.75 - mp.erfc(a)) / mp.erf(a)
        return slope * (1 + end_weight * (a / limit) ** 32)

    return Fit(
        lambda a: (a, a, a), 0, limit, terms, lambda mp, a: 4 * (1 - mp.erfc(a) ** 0.25), gain
    )


register(
    "erf",
    "The error function of x.",
    expand=in_both_widths(_wide_erf, _high_erf, _fast_erf, _screened_erf),
    reference=bell.special_function("erf"),
    precise=lambda mp, x: mp.erf(x),
    derivative=lambda g, y, x: g * _erf_gradient(x),
    onnx="Erf",
    fits={
        "erf": _root_fit(_ERF_IS_ONE[FLOAT32], {40: 17, 70: 33}),
        "erf/float32": _root_fit(_ERF_IS_ONE[FLOAT32], {12: 5, 23: 10}, end_weight=3),
        "erf/float64": _root_fit(_ERF_IS_ONE[FLOAT64], {52: 25, 55: 26}),
        **{f"{name}/float32": _piece_fit(whole) for whole, name in enumerate(_PIECES)},
        "erf_small": odd_whole(bell.SMALL_ERF_LIMIT, {70: 11}),
    },
    aten="erf",
)
register(
    "erfc",
    "1 - erf(x), accurate for large x.",
    expand=in_both_widths(bell.wide_erfc, _high_erfc, _fast_erfc, _screened_erfc),
    reference=bell.special_function("erfc"),
    precise=lambda mp, x: mp.erfc(x),
    derivative=lambda g, y, x: -g * _erf_gradient(x),
    fits={
        "erfc": bell.wide_erfc_fit({40: 16, 70: 28}),
        **_ERFC_TAIL.fits({"float32": {12: 4, 23: 10, 26: 11}, "float64": {52: 24, 55: 26}}),
    },
    aten="erfc",
)
