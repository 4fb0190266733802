"""The tail of the bell curve, which erfc and gelu share.

erfc(a) = exp(-a**2) * g(a), and g, which falls like 1 / a, is smooth in (a - k) / (a + k).
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise.ops.numerics.exp import expm1_reduced, reduce_exactly, wide_exp
from tilewise.ops.numerics.fits import Fit, Function, Terms, polynomial
from tilewise.ops.numerics.floats import two_product
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide

# Up to this, `wide_small_erf` holds.
SMALL_ERF_LIMIT = 0.5
# erfc is 1e-54 here: even times gelu's x, it is zero in float32.
_ERFC_VANISHES = 11
# The k above. Any small number will do, since the fit makes up for it.
_POLE = 3


def special_function(name: str) -> Callable[..., Any]:
    """One of SciPy's, for references. SciPy is slow to import, so it loads on first use."""
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


def _tail_fit(of: Function, pole: int, limit: float, terms: Terms, lead: int) -> Fit:
    """f(a) = lead + P((a - pole) / (a + pole)), for a from 0 to the limit"""
    high = (limit - pole) / (limit + pole)
    return Fit(lambda q: (pole * (1 + q) / (1 - q), lead, 1), -1, high, terms, of)


def wide_erfc_fit(terms: Terms) -> Fit:
    return _tail_fit(
        lambda mp, a: mp.erfc(a) * mp.exp(a * a) * (a + _POLE), _POLE, _ERFC_VANISHES, terms, 0
    )


def wide_small_erf(x: Wide) -> Wide:
    return x * (x * x).polynomial("erf_small")


def wide_erfc(x: Wide) -> Wide:
    a = abs(x).at_most(_ERFC_VANISHES)
    inverse = 1 / (a + _POLE)
    tail = wide_exp(-(a * a)) * inverse * inverse.times_plus(-2 * _POLE, 1).polynomial("erfc")
    return tail.where(x.head < 0, 2 - tail)


class BellTail(NamedTuple):
    """erfc(a * sqrt(decay)) = exp(-decay * a**2) * (1 + P) / (1 + slope * a), in float32."""

    name: str
    decay: float
    # A power of two, so that its product is exact, and one that keeps P small.
    slope: int
    pole: int

    def fit(self, limit: float, terms: Terms) -> Fit:
        def one_plus_p(mp: Any, a: Any) -> Any:
            t = a * mp.sqrt(self.decay)
            return mp.erfc(t) * mp.exp(t * t) * (1 + self.slope * a)

        return _tail_fit(one_plus_p, self.pole, limit, terms, lead=1)

    def at(self, a: Value, bits: int) -> Value:
        """It holds while the result is normal."""
        square, square_error = two_product(a * -self.decay, a)
        scale, r_head, r_tail = reduce_exactly(square)
        from_exp = expm1_reduced(r_head + (r_tail + square_error), bits)
        from_fit = polynomial((a - self.pole) / (a + self.pole), self.name, bits)
        # The numerator is 1 + excess. Neither it nor the denominator is ever rounded for good.
        excess = fma(from_exp, from_fit, from_fit) + from_exp
        line = a * self.slope
        inverse = 1 / (line + 1)
        quotient = fma(excess, inverse, inverse)
        residual = fma(-line, quotient, 1) + (excess - quotient)
        return scale * fma(residual, inverse, quotient)
