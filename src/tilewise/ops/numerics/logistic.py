"""x / (1 + exp(-u)), which sigmoid, silu and the tanh form of gelu all are.

Far left the result is subnormal, so numerator and denominator are scaled by a power of two.
"""

from fractions import Fraction

from tilewise.ops.numerics.exp_table import Leveled, headroom, vanishing_point
from tilewise.ops.numerics.fits import LN2
from tilewise.ops.numerics.floats import at_least, at_most
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.tiers import HALF_BITS
from tilewise.ops.numerics.value import Value, fma, select


def saturation(x: Value) -> Fraction:
    """From here on exp(-x) is under a quarter of the gap below 1."""
    return (format_of(x).digits + 2) * LN2


def clamp(x: Value, *, times_x: bool = False) -> Value:
    """x, held to the range outside which the result is 0 or the numerator."""
    return at_least(at_most(x, saturation(x)), -vanishing_point(format_of(x), times_x=times_x))


def zero_if(vanished: Value, scale: Value) -> Value:
    """The scale, or zero where the result has vanished.

    Zen 5 is slow over any product that underflows, but not over one with zero.
    """
    return select(vanished, 0, scale)


def exp_bits(x: Value, bits: int) -> int:
    """The bits that exp needs. At `fast`, the later roundings leave no room for a fast exp."""
    return bits if bits == HALF_BITS else format_of(x).high_bits


def high(numerator: Value | None, decay: Leveled, vanished: Value) -> Value:
    """numerator / (1 + exp(-u)), at `high`.

    `decay` is exp(-u), scaled down by the headroom. No numerator means 1.
    """
    level, excess = decay
    one = level.like(2.0 ** -headroom(level))
    total = level + one
    rest = fma(level, excess, at_most(level, one) - (total - at_least(level, one)))
    inverse = 1 / (total + rest)
    residual = fma(-inverse, rest, fma(-inverse, total, 1))
    if numerator is None:
        return fma(inverse, residual, inverse) * zero_if(vanished, one)
    return fma(numerator, inverse, numerator * inverse * residual) * zero_if(vanished, one)


def fast(numerator: Value | None, power: Value, reduced: Value) -> Value:
    """exp(u) is power / reduced, scaled up by the headroom."""
    denominator = fma(reduced, 2.0 ** headroom(power), power)
    return (power if numerator is None else numerator * power) / denominator
