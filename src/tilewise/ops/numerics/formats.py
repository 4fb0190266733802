"""What an algorithm must know of float32 and float64, so that one can serve both."""

from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ops.numerics.value import Value


class Format(NamedTuple):
    # Of the significand, with the leading one that is not stored.
    digits: int
    # Of the largest float. It is also the bias.
    max_exponent: int

    @property
    def fraction_bits(self) -> int:
        return self.digits - 1

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal float."""
        return 1 - self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction_bits) * 2.0**self.max_exponent

    @property
    def vanishing_exponent(self) -> int:
        """2 to the minus this is a quarter of the smallest subnormal, and so rounds to zero."""
        return self.max_exponent + self.digits

    @property
    def clamp_exponent(self) -> int:
        """Clamps hold a vanishing result under 2 to the minus this.

        Intel's cores take 150 cycles over a subnormal product, and over one that rounds to zero,
        unless it is under the normal floats by more than the width of the format.
        """
        width = self.digits + self.max_exponent.bit_length() + 1
        return self.max_exponent + width + 2

    @property
    def fast_bits(self) -> int:
        """A polynomial this accurate is off by up to 2 ULP."""
        return self.digits - 1

    @property
    def high_bits(self) -> int:
        """A polynomial this accurate is off by up to a quarter of an ULP."""
        return self.digits + 2

    @property
    def sum_bits(self) -> int:
        """What a head and a tail are good to, so that a few of them still fit in half an ULP."""
        return self.digits + 4


SINGLE = Format(24, 127)
DOUBLE = Format(53, 1023)


def format_of(x: Value) -> Format:
    return {FLOAT32: SINGLE, FLOAT64: DOUBLE}[x.dtype]
