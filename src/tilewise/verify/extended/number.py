"""Arrays of numbers with two float64 words and an exponent that never overflows.

They behave like one mpmath number each, even in an `if`: see `branching`.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any, TypeAlias

import mpmath
import numpy as np

from tilewise.ir.dtypes import FLOAT64, INT32, INT64, Array
from tilewise.verify.extended import loops
from tilewise.verify.extended.loops import LANES, ZERO_EXPONENT

# What mpmath works to when it makes constants: well past the 106 bits that are kept.
CONSTANT_BITS = 160
# Far outside float64's range, and still an int32.
FAR_EXPONENT = 2**30

Term: TypeAlias = "Extended | float"


class _DivergenceError(Exception):
    def __init__(self, mask: Array) -> None:
        self.mask = mask


class Condition:
    """The outcome of a comparison."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def __bool__(self) -> bool:
        count = np.count_nonzero(self.mask)
        if 0 < count < len(self.mask):
            raise _DivergenceError(self.mask)
        return bool(count)


def _arithmetic(operation: Any, *, reflected: bool = False) -> Callable[[Any, Term], "Extended"]:
    def method(self: "Extended", other: Term) -> "Extended":
        operands = (self.rows, extended(other).rows)
        return Extended(loops.elementwise(operation, *operands[:: -1 if reflected else 1]))

    return method


def _comparison(compare: np.ufunc) -> Callable[[Any, Term], Condition]:
    def method(self: "Extended", other: Term) -> Condition:
        is_zero = not isinstance(other, Extended) and other == 0
        return Condition(compare((self if is_zero else self - other).head, 0))

    return method


class Extended:
    """The length is a multiple of `LANES`. What has no real value, or an infinite one, is NaN."""

    __array_ufunc__ = None

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.head, self.tail, self.exponent = rows[0], rows[1], rows[2].view(INT64)

    __add__ = __radd__ = _arithmetic(loops.add)
    __mul__ = __rmul__ = _arithmetic(loops.multiply)
    __sub__, __rsub__ = _arithmetic(loops.subtract), _arithmetic(loops.subtract, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(loops.divide), _arithmetic(loops.divide, reflected=True)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.head)

    def __neg__(self) -> "Extended":
        return self.times_sign(-1.0)

    def __abs__(self) -> "Extended":
        return self.times_sign(np.sign(self.head))

    def __pow__(self, count: int) -> "Extended":
        return self if count == 1 else self * self ** (count - 1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The values, rounded to float64."""
        return np.asarray(np.ldexp(self.head, self.short_exponent))

    @property
    def short_exponent(self) -> Array:
        return np.asarray(self.exponent.clip(-FAR_EXPONENT, FAR_EXPONENT).astype(INT32))

    def times_sign(self, sign: Array | float) -> "Extended":
        rows = np.empty_like(self.rows)
        np.multiply(self.rows[:2], sign, out=rows[:2])
        rows[2] = self.rows[2]
        return Extended(rows)

    def times_power_of_two(self, exponent: Array | int) -> "Extended":
        result = Extended(self.rows.copy())
        result.exponent += exponent
        return result

    def take(self, places: Array) -> "Extended":
        return Extended(self.rows.take(padded(places), axis=1))

    def put(self, places: Array, values: "Extended") -> None:
        for row, source in zip(self.rows, values.rows, strict=True):
            row[places] = source[: len(places)] if len(source) >= len(places) else source[0]

    def to_mpmath(self, place: int) -> Any:
        words = mpmath.fadd(self.head[place], self.tail[place], exact=True)
        return mpmath.ldexp(words, int(self.exponent[place]))


def padded(values: Array) -> Array:
    """The last value is repeated, so the extra places take no branch of their own."""
    extra = -len(values) % LANES
    return np.concatenate([values, values[-1:].repeat(extra)]) if extra else values


def extended(value: Any) -> Extended:
    """From an array of floats, or from one number: Python's, mpmath's, or a decimal string."""
    if isinstance(value, Extended):
        return value
    if not isinstance(value, np.ndarray):
        return _constant(value)
    value = padded(value)
    rows = np.empty((3, len(value)))
    rows[0] = value
    return Extended(loops.elementwise(loops.from_float, rows))


@lru_cache(maxsize=1024)
def _constant(value: Any) -> Extended:
    with mpmath.workprec(CONSTANT_BITS):
        constant = from_mpmath([mpmath.mpf(value)])
    constant.rows.flags.writeable = False
    return constant


def _words(value: Any) -> tuple[float, float]:
    return float(value), float(mpmath.fsub(value, float(value), exact=True))


def from_mpmath(values: Iterable[Any]) -> Extended:
    def parts(value: Any) -> tuple[float, float, int]:
        if mpmath.im(value) or not mpmath.isfinite(value):
            return math.nan, math.nan, 0
        if not value:
            return 0, 0, ZERO_EXPONENT
        fraction, exponent = mpmath.frexp(mpmath.re(value))
        shift = 0 if abs(float(fraction)) == 1 else 1
        exponent = min(max(exponent - shift, -FAR_EXPONENT), FAR_EXPONENT)
        return *_words(mpmath.ldexp(fraction, shift)), exponent

    heads, tails, exponents = zip(*map(parts, values), strict=True)
    rows = (np.array(heads, FLOAT64), np.array(tails, FLOAT64), np.array(exponents, INT64))
    return Extended(np.stack([padded(row.view(FLOAT64)) for row in rows]))


def polynomial(coefficients: Callable[[], Iterable[Any]]) -> Callable[[Extended], Extended]:
    """The coefficients, lowest degree first, are worked out by mpmath on first use."""

    @lru_cache(maxsize=1)
    def table() -> Array:
        with mpmath.workprec(CONSTANT_BITS):
            words = [(*_words(mpmath.mpf(coefficient)), 0) for coefficient in coefficients()]
        return np.array(words[::-1]).T.repeat(LANES, axis=1).copy()

    return lambda x: Extended(loops.polynomial(x.rows, table()))


def branching(function: Callable[..., Term]) -> Callable[..., Extended]:
    """Lets a function branch on its values. Where they disagree, it is run again on each group."""

    @wraps(function)
    def run(*terms: Term) -> Extended:
        operands = list(map(extended, terms))
        try:
            return extended(function(*operands))
        except _DivergenceError as divergence:
            mask = divergence.mask
        result = Extended(np.empty((3, len(mask))))
        for places in (np.flatnonzero(mask), np.flatnonzero(~mask)):
            group = (
                operand.take(places) if len(operand) == len(mask) else operand
                for operand in operands
            )
            result.put(places, run(*group))
        return result

    return run
