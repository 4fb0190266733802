"""erfinv and ndtri: the inverses of erf and of the normal distribution function.

Each is the distance from its centre, times a smooth function of q, the probability in the nearer
tail. Far out in a tail, on the rare path, it is a smooth function of log(q).
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from tilewise.ops.definitions import polynomial_of, where
from tilewise.ops.numerics import log
from tilewise.ops.numerics.bell import special_function
from tilewise.ops.numerics.curves import Curve, Pieces, interpolate
from tilewise.ops.numerics.fits import SQRT2, SQRT_PI, Constants, constants
from tilewise.ops.numerics.floats import at_most, ordered_two_sum, split_constant, with_sign_of
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.tiers import Native
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

# What SciPy's inverses are good to. Each step of Newton's method doubles it.
_STARTING_BITS = 45


def _inverse(mp: Any, erf: Any, erfc: Any) -> Any:
    """The y that has this erf and this erfc. The smaller of the two is the more exact."""
    if not erfc > 0:
        return mp.nan
    is_central = bool(erf < 0.5)
    if is_central:
        y = mp.mpf(special_function("erfinv")(np.asarray(erf, float)))
    else:
        logarithm = np.asarray(mp.log(erfc / 2), float)
        y = mp.mpf(special_function("ndtri_exp")(logarithm)) / -mp.sqrt(2)
    for _ in range(math.ceil(math.log2(mp.mp.prec / _STARTING_BITS))):
        residual = erf - mp.erf(y) if is_central else mp.erfc(y) - erfc
        y += residual * mp.exp(y * y) * (mp.sqrt(mp.pi) / 2)
    return y


def _precise_ndtri(mp: Any, p: Any) -> Any:
    return _inverse(mp, abs(2 * p - 1), 2 * min(p, 1 - p)) * mp.sign(p - 0.5) * mp.sqrt(2)


def _erfinv_over_x(mp: Any, q: Any) -> Any:
    return _inverse(mp, 1 - 2 * q, 2 * q) / (1 - 2 * q) if q != 0.5 else mp.sqrt(mp.pi) / 2


# The ratio changes so slowly that wide pieces will do.
_PIECES = {"float32": Pieces(2.0**-16, 0.5, 6, 2), "float64": Pieces(2.0**-16, 0.5, 12, 2)}
_ERFINV = Curve("erfinv", [_erfinv_over_x], _PIECES)
_NDTRI = Curve("ndtri", [lambda mp, q: _erfinv_over_x(mp, q) * mp.sqrt(8)], _PIECES)
# -ndtri(q), in -log(q), from the end of those to the smallest float.
_FAR = Curve(
    "ndtri_far",
    [lambda mp, w: _inverse(mp, 1 - 2 * mp.exp(-w), 2 * mp.exp(-w)) * mp.sqrt(2)],
    {"float32": Pieces(11, 103.3, 6, bits=2), "float64": Pieces(11, 744.5, 13, bits=2)},
)


def _is_central(q: Value) -> Value:
    return q >= _ERFINV.range_in(q.dtype).low


def _far_out(q: Value, side: Value, factor: Fraction) -> Value:
    """The result in a tail, at its end, or past that."""
    log_q, log_tail = log.positive_log_as_sum(q)
    head, tail = _FAR.at(-log_q, -log_tail)
    factor_head, factor_tail = split_constant(factor, q.dtype, 2)
    size = fma(head, factor_head, fma(head, factor_tail, tail * factor_head))
    return with_sign_of(select(q > 0, size, select(q == 0, math.inf, q.like(math.nan))), side)


def _erfinv(x: Value) -> Value:
    """The inverse of erf, from q = (1 - abs(x)) / 2.

    The rounding of q, for a small x, moves the result by a sixth of an ULP at most.
    """
    q = fma(abs(x), -0.5, 0.5)
    head, tail = _ERFINV.at(q)
    # Scaled up, or a tiny x would lose bits in its product with the tail.
    scale = 4.0 ** format_of(x).digits
    a = abs(x) * scale
    central = with_sign_of(fma(a, head, a * tail) * (1 / scale), x)
    return rare(_is_central(q), central, lambda q, x: _far_out(q, x, 1 / SQRT2), q, x)


def _ndtri(p: Value) -> Value:
    q = at_most(1 - p, p)
    head, tail = _NDTRI.at(q)
    offset, offset_tail = ordered_two_sum(p.like(-0.5), p)
    central = fma(offset, head, fma(offset, tail, offset_tail * (head + tail)))
    return rare(_is_central(q), central, lambda q, side: _far_out(q, side, Fraction(1)), q, offset)


# For tile plans: erfinv(x) / x as a polynomial in sqrt(-log(1 - x**2) + 1), over each of these
# ranges. The last ends past the smallest float32.
_TILE_PIECES = ((1, 2), (2, 4), (4, 10.2))
_TILE_TERMS = 10


def _tile_coefficients(mp: Any) -> Iterator[Any]:
    def function(mp: Any, root: Any) -> Any:
        product = mp.exp(1 - root * root)
        erf = mp.sqrt(1 - product)
        return _inverse(mp, erf, product / (1 + erf)) / erf

    for low, high in _TILE_PIECES:
        yield from interpolate(mp, function, mp.mpf((low + high) / 2), low, high, _TILE_TERMS - 1)


def _composed_inverse(erf: Traced, erfc: Traced) -> Traced:
    """The y with this `erf`, which has a sign, and whose magnitude has this `erfc`."""
    root = apply("sqrt", 1 - apply("log", erfc * (2 - erfc)))
    factor: Traced | float = math.inf
    for number, (low, high) in reversed([*enumerate(_TILE_PIECES)]):
        terms = constants("erfinv_in_tiles")[number * _TILE_TERMS :][:_TILE_TERMS]
        factor = where(root > high, factor, polynomial_of(root - (low + high) / 2, terms))
    return erf * factor


def _composed_ndtri(p: Traced) -> Traced:
    return _composed_inverse(2 * p - 1, 2 * where(p < 0.5, p, 1 - p)) * float(SQRT2)


register(
    "erfinv",
    "The inverse of erf.",
    expand=Native(_erfinv),
    # SciPy drops the sign of a zero.
    reference=lambda x: np.copysign(special_function("erfinv")(x), x),
    precise=lambda mp, x: _inverse(mp, abs(x), 1 - abs(x)) * mp.sign(x),
    derivative=lambda g, y, x: g * (apply("exp", y * y) * float(SQRT_PI / 2)),
    ufunc="erfinv",
    fits={**_ERFINV.fits, "erfinv_in_tiles": Constants(_tile_coefficients, words=1)},
    definitions=(composition(lambda x: _composed_inverse(x, 1 - abs(x))),),
    aten="erfinv",
)
register(
    "ndtri",
    "The inverse of ndtr: the standard normal quantile of x.",
    expand=Native(_ndtri),
    reference=special_function("ndtri"),
    precise=_precise_ndtri,
    derivative=lambda g, y, p: g * (apply("exp", y * y * 0.5) * float(SQRT2 * SQRT_PI)),
    ufunc="ndtri",
    fits=_NDTRI.fits | _FAR.fits,
    definitions=(composition(_composed_ndtri),),
    aten="special_ndtri",
)
