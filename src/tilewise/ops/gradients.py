"""What the formulas of `Op.derivative` share.

A formula is differentiated in turn, so no step of it may cancel, overflow or meet 0 * inf where
the higher derivatives are ordinary numbers. That goes for the side of a `where` not taken too.
"""

from typing import NamedTuple

from tilewise.ops.definitions import where
from tilewise.ops.traced import Traced, apply

# Past this, exp(-|x|) is zero in every dtype, even times a power of x.
SATURATED = 2000


def saturated(x: Traced) -> Traced:
    """x, kept finite, for a gradient that is constant far out."""
    return where(x > SATURATED, SATURATED, where(x < -SATURATED, -SATURATED, x))


def one_minus_square(x: Traced) -> Traced:
    return apply("fma", -x, x, 1)


class Direction(NamedTuple):
    """The point (a, b) as its longer coordinate and their ratio, which is safe to square."""

    a_is_longer: Traced
    longer: Traced
    # The shorter over the longer, and 0 at the origin.
    ratio: Traced

    @staticmethod
    def of(a: Traced, b: Traced | int) -> "Direction":
        a_is_longer = abs(a) > abs(b)
        longer = where(a_is_longer, a, b)
        ratio = where(a_is_longer, b, a) / where(longer == 0, 1, longer)
        return Direction(a_is_longer, longer, ratio)

    def scaled(self, factor: Traced) -> tuple[Traced, Traced]:
        """(a, b) * factor / longer."""
        shorter = self.ratio * factor
        return where(self.a_is_longer, factor, shorter), where(self.a_is_longer, shorter, factor)
