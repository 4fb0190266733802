"""Angles less their whole quarter or half turns. No angle here is negative."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, UINT64
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.fits import PI, Constants, constants
from tilewise.ops.numerics.floats import (
    Integer,
    flip_sign,
    is_within,
    nearest_integer,
    split_constant,
    two_product,
    two_sum,
)
from tilewise.ops.numerics.formats import DOUBLE
from tilewise.ops.numerics.tiers import DECIDING_BITS
from tilewise.ops.numerics.value import Value, fma, pick, rare
from tilewise.ops.numerics.wide import Wide

# Below these, three parts of pi reduce every float, and the rounding of 2 / pi moves n little.
_LIMITS = {FLOAT32: 2.0**16, FLOAT64: 2.0**40}
# pi / 4 and pi / 2, and what that rounding can add to them.
EIGHTH_TURN = {FLOAT32: 0.79, FLOAT64: 0.7856}
QUARTER_TURN = {FLOAT32: 1.576, FLOAT64: 1.5712}
# Below this, two float64 parts of 1 / pi reduce every float32.
_WIDE_LIMIT = 2.0**30

# A chunk times a float32 is exact in float64. Eight reach 100 bits past the largest float32.
_CHUNK_BITS = 29
_CHUNKS = 8

# A huge float64 takes its digits of 2 / pi from a table, with a row for every 2**4 binades.
_ROW_SHIFT = 4
_FIRST_ROW, _ROWS = 64, 64
# Four parts leave an error of 2**-135 quarter turns, and no float64 is within 2**-62 of one.
_PARTS = 4


class Reduced(NamedTuple):
    """n * pi / 2 + head + tail. Only the last two bits of n are known."""

    n: Integer
    head: Value
    tail: Value


def is_moderate(a: Value) -> Value:
    """Whether three parts of pi are enough. Infinity and NaN give NaN, as they should."""
    return ~is_within(a, _LIMITS[a.dtype], math.inf)


def quarter_turns(a: Value) -> Reduced:
    """A moderate angle, reduced by multiples of pi / 2."""
    n = nearest_integer(a, 2 / PI)
    first, second, third = split_constant(PI / 2, a.dtype, 3)
    exact = fma(n.value, -first, a)
    head = exact - n.value * second
    return Reduced(n, head, fma(n.value, -third, fma(n.value, -second, exact - head)))


def _table_entries(mp: Any) -> Iterator[Any]:
    """For each row, 2 / pi times the row's unit, less whole turns, in parts of 52 bits."""
    with mp.workprec(DOUBLE.max_exponent + DOUBLE.digits * (_PARTS + 2)):
        for row in range(_FIRST_ROW, _FIRST_ROW + _ROWS):
            unit = (row << _ROW_SHIFT) - DOUBLE.max_exponent - DOUBLE.fraction_bits
            rest = mp.fmod(mp.ldexp(2 / mp.pi, unit), 4)
            for part in range(1, _PARTS + 1):
                places = DOUBLE.fraction_bits * part - 2
                entry = mp.ldexp(mp.nint(mp.ldexp(rest, places)), -places)
                rest -= entry
                yield entry


TWO_OVER_PI = Constants(_table_entries, words=1)


def _less_whole_turns(quarters: Value) -> Value:
    return fma((quarters * 0.25).unary(Primitive.RINT), -4, quarters)


def quarter_turns_of_huge(a: Value) -> Reduced:
    """As `quarter_turns`, for a finite float64 past the limit.

    Such an angle is a whole number, under 2**68, of its row's unit.
    """
    places = DOUBLE.fraction_bits + _ROW_SHIFT
    row = a.view(UINT64) >> places
    whole = ((a.bits & (2**places - 1)) + a.like(2**DOUBLE.fraction_bits).bits).view(FLOAT64)
    table = constants("two_over_pi")
    first, second, third, fourth = (pick(row, table[at::_PARTS], FLOAT64) for at in range(_PARTS))

    # The large terms are summed exactly, so that what cancels is gone before anything is rounded.
    product, error = map(_less_whole_turns, two_product(whole, first))
    next_product, next_error = two_product(whole, second)
    large, large_error = two_sum(product + error, next_product)
    n = nearest_integer(large)
    rest = Wide.of(large - n.value, DECIDING_BITS)
    third_product, third_error = two_product(whole, third)
    for term in (large_error, next_error, third_product, fma(whole, fourth, third_error)):
        rest += term
    r = rest * (PI / 2)
    assert r.tail is not None
    return Reduced(n, r.head, r.tail)


def _chunks_of_inverse_pi() -> list[float]:
    chunks, rest = [], 1 / PI
    for place in range(1, _CHUNKS + 1):
        unit = Fraction(1, 2 ** (_CHUNK_BITS * place))
        chunks.append(math.floor(rest / unit) * unit)
        rest -= chunks[-1]
    return [float(chunk) for chunk in chunks]


def half_turns_of_any(a: Value, lead: float) -> Wide:
    """The r in [-1/2, 1/2] with sin(a + pi * lead) = sin(pi * r), for a float32 in float64."""
    total = Wide.of(a.like(lead), DECIDING_BITS)
    for chunk in _chunks_of_inverse_pi():
        piece = a * chunk
        total += fma((piece * 0.5).unary(Primitive.RINT), -2, piece)
    n = nearest_integer(total.head)
    return (total - n.value).flip_sign(n.parity_sign)


def half_turns(a: Value, lead: float) -> Value:
    """As `half_turns_of_any`, in one float64.

    The angle may still be in float32, where its test costs less.
    """
    wide = a.to(FLOAT64)
    head, tail = split_constant(1 / PI, FLOAT64, 2)
    n = nearest_integer(fma(wide, head, lead)) if lead else nearest_integer(wide, head)
    r = flip_sign(fma(wide, tail, fma(wide, head, lead - n.value)), n.parity_sign)
    ordinary = ~is_within(a, _WIDE_LIMIT, math.inf)
    return rare(ordinary, r, lambda huge: half_turns_of_any(huge.to(FLOAT64), lead).head, a)
