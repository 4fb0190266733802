"""Smooth functions as tables of polynomials, for those that have no identity to reduce by.

The pieces are centred on the floats with few bits, so they widen with the argument, as the distance
to a singularity at zero does. A piece is f(c + t) = f(c) + t * P(t), with f(c) in two words.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewise.ir.dtypes import DType, unsigned_like
from tilewise.ops.numerics.fits import Constants, Function, table
from tilewise.ops.numerics.floats import ordered_two_sum, two_product, two_sum
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Value, fma, pick_row, select

# Interpolation loses some 50 bits to cancellation.
_WORKING_BITS = 130


class Pieces(NamedTuple):
    """How a curve is cut up in one dtype."""

    low: float
    high: float
    # Of P.
    terms: int
    # The centres' bits of fraction. With 3, each term gains 5 bits, and t * P(t) is a sixteenth of
    # a function that grows like x, so its roundings add under a fifth of an ULP.
    bits: int = 3

    def number(self, x: float) -> int:
        """The number of the piece that holds x. The piece that holds 1 has the number 0."""
        fraction, exponent = math.frexp(x)
        return ((exponent - 2) << self.bits) + math.floor(math.ldexp(fraction, self.bits + 1) + 0.5)

    def centre(self, number: int) -> float:
        exponent, step = divmod(number, 1 << self.bits)
        return math.ldexp(1 + step / (1 << self.bits), exponent)


@dataclass(frozen=True)
class Curve:
    name: str
    # One function, or two that `second` chooses between.
    functions: Sequence[Function]
    # By dtype.
    pieces: Mapping[str, Pieces]
    # The pieces are those of x + shift, for a curve that starts at zero.
    shift: int = 0
    # Whether f'(c) has two words too. That gains 4 bits, and keeps them beside a zero of f.
    is_fine: bool = False
    # A zero of f that is not a centre already. It becomes that of its piece.
    zero: float | None = None

    @property
    def fits(self) -> dict[str, Constants]:
        """The tables of coefficients, for the `fits` of the op's record."""
        return {
            f"{self.name}/{dtype}": Constants(
                partial(self._entries, dtype), words=1, columns=pieces.terms + 2 + self.is_fine
            )
            for dtype, pieces in self.pieces.items()
        }

    def range_in(self, dtype: DType) -> Pieces:
        return self.pieces[dtype.name]

    def at(
        self, x: Value, x_tail: Value | None = None, second: Value | None = None
    ) -> tuple[Value, Value]:
        """f(x + x_tail) as a sum, whose second part may be a sixteenth of it unless it is fine.

        Out of range, it is anything.
        """
        t, (head, tail, slope, *higher) = self._piece(x, second)
        rough = t if x_tail is None else t + x_tail
        if not self.is_fine:
            return head, fma(rough, _polynomial(rough, [slope, *higher]), tail)
        product, error = two_product(t, slope)
        total, carry = two_sum(head, product)
        small = carry + (tail + (error if x_tail is None else fma(x_tail, slope, error)))
        return ordered_two_sum(total, fma(rough, _polynomial(rough, higher), small))

    def _piece(self, x: Value, second: Value | None) -> tuple[Value, list[Value]]:
        pieces, numbers = self.range_in(x.dtype), self._numbers(x.dtype.name)
        dropped = format_of(x).fraction_bits - pieces.bits
        key = (x + self.shift if self.shift else x).view(unsigned_like(x.dtype))
        rounded = key + (1 << (dropped - 1))
        centre = (rounded & (256**x.dtype.itemsize - (1 << dropped))).view(x.dtype)
        centre = centre - self.shift if self.shift else centre
        if self.zero is not None:
            centre = select(centre == pieces.centre(pieces.number(self.zero)), self.zero, centre)

        index = (rounded >> dropped) - ((format_of(x).max_exponent << pieces.bits) + numbers.start)
        if second is not None:
            index = index + select(second, len(numbers), index.like(0))
        return x - centre, pick_row(index, table(f"{self.name}/{x.dtype.name}"), x.dtype)

    def _numbers(self, dtype: str) -> range:
        pieces = self.pieces[dtype]
        first, last = (pieces.number(end + self.shift) for end in (pieces.low, pieces.high))
        return range(first, last + 1)

    def _entries(self, dtype: str, mp: Any) -> list[Any]:
        def words(value: Any, count: int) -> Iterator[Any]:
            for _ in range(count):
                yield (word := mp.fadd(value, 0, prec=np.finfo(dtype).nmant + 1))
                value -= word

        pieces = self.pieces[dtype]
        entries: list[Any] = []
        with mp.workprec(_WORKING_BITS):
            for function, number in itertools.product(self.functions, self._numbers(dtype)):
                below, centre, above = (pieces.centre(number + n) - self.shift for n in (-1, 0, 1))
                low = max((below + centre) / 2, pieces.low)
                high = min((centre + above) / 2, pieces.high)
                if self.zero is not None and low < self.zero < high:
                    [centre] = words(self.zero, 1)
                terms = interpolate(mp, function, mp.mpf(centre), low, high, pieces.terms)
                for degree, term in enumerate(terms):
                    entries += words(term, 2 if degree <= self.is_fine else 1)
        return entries


def interpolate(
    mp: Any, function: Function, centre: Any, low: Any, high: Any, terms: int
) -> list[Any]:
    """f(c), then P by Newton's differences at Chebyshev's points."""
    value, low = function(mp, centre), mp.mpf(low)
    # A little off, so that no point is the centre itself.
    angles = ((2 * n + mp.mpf(1.001)) / (2 * terms) for n in range(terms))
    points = [(low + high) / 2 - centre + (high - low) / 2 * mp.cospi(angle) for angle in angles]
    differences = [(function(mp, centre + t) - value) / t for t in points]
    for order in range(1, terms):
        for n in reversed(range(order, terms)):
            differences[n] = (differences[n] - differences[n - 1]) / (points[n] - points[n - order])
    result: list[Any] = []
    for difference, t in zip(differences[::-1], points[::-1], strict=True):
        result = [a - t * b for a, b in zip([difference, *result], [*result, 0], strict=True)]
    return [value, *result]


def _polynomial(t: Value, coefficients: Sequence[Value]) -> Value:
    """The higher terms go in pairs, which halves the chain and frees each row's registers."""
    first, second, *higher = coefficients
    square = t * t
    *pairs, total = (
        fma(higher[at + 1], t, higher[at]) if at + 1 < len(higher) else higher[at]
        for at in range(0, len(higher), 2)
    )
    for pair in reversed(pairs):
        total = fma(total, square, pair)
    return fma(fma(total, t, second), t, first)
