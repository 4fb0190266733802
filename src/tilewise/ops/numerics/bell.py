"""The tail of the bell curve, which erfc and gelu share.

erfc(a) = exp(-a**2) * g(a), and g, which falls like 1 / a, is smooth in (a - k) / (a + k).
"""

from tilewise.ops.numerics.exp import expm1_reduced, reduce_exactly, wide_exp
from tilewise.ops.numerics.floats import two_product
from tilewise.ops.numerics.tables import polynomial
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide

# Up to this, `wide_small_erf` holds.
SMALL_ERF_LIMIT = 0.5
_ERFC_VANISHES = 11
_POLE = 3


def wide_small_erf(x: Wide) -> Wide:
    return x * (x * x).polynomial("erf_small")


def wide_erfc(x: Wide) -> Wide:
    a = abs(x).at_most(_ERFC_VANISHES)
    inverse = 1 / (a + _POLE)
    tail = wide_exp(-(a * a)) * inverse * inverse.times_plus(-2 * _POLE, 1).polynomial("erfc")
    return tail.where(x.head < 0, 2 - tail)


def bell_tail(a: Value, fit: str, bits: int, *, decay: float, slope: int, pole: int) -> Value:
    """exp(-decay * a**2) * (1 + P) / (1 + slope * a) in float32, while that is normal."""
    square, square_error = two_product(a * -decay, a)
    scale, r_head, r_tail = reduce_exactly(square)
    from_exp = expm1_reduced(r_head + (r_tail + square_error), bits)
    from_fit = polynomial((a - pole) / (a + pole), fit, bits)
    # The numerator is 1 + excess. Neither it nor the denominator is ever rounded for good.
    excess = fma(from_exp, from_fit, from_fit) + from_exp
    line = a * slope
    inverse = 1 / (line + 1)
    quotient = fma(excess, inverse, inverse)
    residual = fma(-line, quotient, 1) + (excess - quotient)
    return scale * fma(residual, inverse, quotient)
