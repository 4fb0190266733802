"""The tail of the bell curve, which erfc and gelu share.

erfc(a) = exp(-a**2) * g(a), and g, which falls like 1 / a, is smooth in (a - k) / (a + k).
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise.ops.numerics.exp import wide_expm1_reduced
from tilewise.ops.numerics.exp_table import Leveled, exp_of_product
from tilewise.ops.numerics.fits import LN2, Fit, Terms
from tilewise.ops.numerics.floats import at_most, nearest_power
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.long_polynomial import long_polynomial, wide_long_polynomial
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide

# Up to this, `wide_small_erf` holds.
SMALL_ERF_LIMIT = 0.5
# erfc is 1e-54 here: even times gelu's x, it is zero in float32.
ERFC_VANISHES = 11
# The k above. Any small number will do, since the fit makes up for it.
_POLE = 3
# This much further out than where it becomes zero, a tail is past the format's `clamp_exponent`.
_PAST_THE_LIMIT = 0.5


def special_function(name: str) -> Callable[..., Any]:
    """One of SciPy's, for references. SciPy is slow to import, so it loads on first use."""
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


def _unfolded(q: Any, pole: float) -> Any:
    return pole * (1 + q) / (1 - q)


def wide_erfc_fit(terms: Terms) -> Fit:
    """g(a) = P(q) / (a + k)"""
    return Fit(
        lambda q: (_unfolded(q, _POLE), 0, 1),
        -1,
        (ERFC_VANISHES - _POLE) / (ERFC_VANISHES + _POLE),
        terms,
        lambda mp, a: mp.erfc(a) * mp.exp(a * a) * (a + _POLE),
    )


def wide_small_erf(x: Wide) -> Wide:
    return x * (x * x).polynomial("erf_small")


def wide_tail(a: Wide) -> Wide:
    """erfc(a), from 0 to ERFC_VANISHES."""
    exponent = -(a * a)
    n, scale = nearest_power(exponent.head, 1 / LN2)
    excess = wide_expm1_reduced(a.like(n).times_plus(-LN2, exponent))
    inverse = 1 / (a + _POLE)
    product = inverse * scale * wide_long_polynomial(inverse.times_plus(-2 * _POLE, 1), "erfc")
    return product.times_plus(excess, product)


def wide_erfc(x: Wide) -> Wide:
    tail = wide_tail(abs(x).at_most(ERFC_VANISHES))
    return tail.where(x.head < 0, 2 - tail)


def headroom(x: Value) -> int:
    """Scaled by 2 to this power, even the rounding error of a vanished tail is normal."""
    return 3 * (format_of(x).max_exponent + 1) // 4


class Quotient(NamedTuple):
    """dividend / divisor, as its rounded value and what that lacks, over the divisor."""

    value: Value
    residual: Value
    inverse: Value


class BellTail(NamedTuple):
    """share * erfc(a * sqrt(decay)) = share * exp(-decay * a**2) / (1 + slope * a + a * P(q)).

    Results are scaled up by the headroom, since they may be subnormal.
    """

    name: str
    decay: float
    # A power of two.
    share_exponent: int
    # It keeps a * P under a seventh of the divisor.
    slope: float
    # By dtype: the k above, and where the op's result has become zero.
    poles: dict[str, float]
    limits: dict[str, float]

    def fits(self, terms: dict[str, Terms]) -> dict[str, Fit]:
        def divisor(mp: Any, a: Any) -> Any:
            t = a * mp.sqrt(self.decay)
            return mp.exp(-t * t) / mp.erfc(t)

        def fit(dtype: str) -> Fit:
            pole, limit = self.poles[dtype], self.limits[dtype]

            def form(q: Any) -> tuple[Any, Any, Any]:
                a = _unfolded(q, pole)
                return a, 1 + self.slope * a, a

            return Fit(form, -1, (limit - pole) / (limit + pole), terms[dtype], divisor)

        return {f"{self.name}/{dtype}": fit(dtype) for dtype in terms}

    def size(self, x: Value) -> Value:
        """The a of the formula: the magnitude of x, clamped just past the limit."""
        return at_most(abs(x), self.limits[x.dtype.name] + _PAST_THE_LIMIT)

    def _parts(self, a: Value, bits: int) -> tuple[Leveled, Value]:
        pole, offset = self.poles[a.dtype.name], headroom(a) + self.share_exponent
        bell = exp_of_product(a, -a if self.decay == 1 else a * -self.decay, None, offset, bits)
        return bell, long_polynomial((a - pole) / (a + pole), self.name, bits)

    def high(self, a: Value) -> Quotient:
        (level, excess), bend = self._parts(a, format_of(a).high_bits)
        line = fma(a, self.slope, 1)
        divisor = fma(a, bend, line)
        divisor_error = fma(a, bend, line - divisor) + fma(a, self.slope, 1 - line)
        inverse = 1 / divisor
        y = fma(level, excess, level) * inverse
        residual = fma(-y, divisor_error, fma(level, excess, fma(-y, divisor, level)))
        return Quotient(y, residual, inverse)

    def fast(self, a: Value, bits: int, *, times_a: bool = False) -> Value:
        (level, excess), bend = self._parts(a, bits)
        dividend = fma(a, level, a * level * excess) if times_a else fma(level, excess, level)
        return dividend / fma(a, bend + self.slope, 1)
