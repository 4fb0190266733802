"""What polynomials are fitted to, and the numbers that tools/fit_coefficients.py finds."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

from tilewise.ops.numerics.floats import horner
from tilewise.ops.numerics.value import Value, fma, pick

_DATA = json.loads(files(__package__).joinpath("coefficients.json").read_bytes())


def _sum_of_floats(text: str) -> Fraction:
    return sum((Fraction(float.fromhex(part)) for part in text.split()), Fraction())


def _numbers(line: str) -> tuple[Fraction, ...]:
    return tuple(map(_sum_of_floats, line.split(",")))


PI, LN2, LN10, SQRT2, SQRT_PI = (
    _sum_of_floats(_DATA["constants"][name]) for name in ("pi", "ln2", "ln10", "sqrt2", "sqrt_pi")
)


@cache
def coefficients(name: str, bits: int) -> tuple[Fraction, ...]:
    """The shortest fit of this name that is good to `bits`, lowest degree first."""
    fits = _DATA["polynomials"][name]
    enough = min(level for level in map(int, fits) if level >= bits)
    return _numbers(fits[str(enough)])


def polynomial(x: Value, name: str, bits: int) -> Value:
    """A fit in x's dtype, whose coefficients were chosen to be floats of it."""
    return horner(x, coefficients(f"{name}/{x.dtype.name}", bits))


def piecewise(x: Value, index: Value, names: Sequence[str], bits: int) -> Value:
    """In each lane, the fit that the index picks. All have one number of terms."""
    rows = (coefficients(f"{name}/{x.dtype.name}", bits) for name in names)
    highest, *lower = (
        pick(index, column, x.dtype) for column in reversed([*zip(*rows, strict=True)])
    )
    for coefficient in lower:
        highest = fma(highest, x, coefficient)
    return highest


@cache
def constants(name: str) -> tuple[Fraction, ...]:
    """The numbers that an op's record lists under this name, as `Constants`."""
    return _numbers(",".join(_DATA["lists"][name]))


@cache
def table(name: str) -> tuple[tuple[float, ...], ...]:
    """As `constants`, but by rows, for numbers of one word."""
    return tuple(tuple(map(float.fromhex, row.split(","))) for row in _DATA["lists"][name])


# (the mpmath module, t) to a number.
Function: TypeAlias = Callable[[Any, Any], Any]
# The number of coefficients for each accuracy that is asked for, in bits.
Terms: TypeAlias = Mapping[int, int]


class Constants(NamedTuple):
    """Numbers that take mpmath to find, such as a table's entries."""

    # The mpmath module to the numbers.
    of: Callable[[Any], Iterable[Any]]
    # Each is kept as a sum of this many float64 values.
    words: int = 2
    # So many make a row.
    columns: int = 4


class Fit(NamedTuple):
    """The P that gives f(t) = base + factor * P(v) the least relative error, from low to high.

    A fit whose name ends in /float32 or /float64 gets coefficients of that dtype. An interval
    reaches a little past its nominal end wherever the rounding in an argument reduction can.
    """

    # v to (t, base, factor).
    form: Callable[[Any], tuple[Any, Any, Any]]
    low: float
    high: float
    terms: Terms
    # f. None: the op itself.
    of: Function | None = None
    # The share of f's relative error that reaches the op's result.
    gain: Function = lambda mp, t: 1


def after_linear(low: float, high: float, terms: Terms, of: Function | None = None) -> Fit:
    """f(t) = t + t**2 * P(t)"""
    return Fit(lambda t: (t, t, t**2), low, high, terms, of)


def odd(limit: float, terms: Terms, of: Function | None = None, slope: int = 1) -> Fit:
    """f(t) = slope * t + t**3 * P(t**2)"""
    return Fit(lambda z: (z**0.5, slope * z**0.5, z**1.5), 0, limit * limit, terms, of)


def odd_whole(limit: float, terms: Terms, of: Function | None = None, lead: int = 0) -> Fit:
    """f(t) = lead * t + t * P(t**2)"""
    return Fit(lambda z: (z**0.5, lead * z**0.5, z**0.5), 0, limit * limit, terms, of)


def even(limit: float, terms: Terms, of: Function | None = None) -> Fit:
    """f(t) = 1 + t**2 * P(t**2)"""
    return Fit(lambda z: (z**0.5, 1, z), 0, limit * limit, terms, of)
