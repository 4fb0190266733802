"""What makes a sweep quick: facts that spare it the reference, and comparisons that stay in cache.

They only clear results that are plainly within the bound. Every verdict of failure is the judge's.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    UINT16,
    UINT32,
    UINT64,
    Array,
    DType,
    unsigned_like,
)
from tilewise.verify.cases import Case
from tilewise.verify.close_calls import REFERENCE_ERROR
from tilewise.verify.judge import ERROR_MARGIN
from tilewise.verify.ulps import EXPONENT_MASK, ulp_errors

# Subtracting a float64's bits from this negates its exponent, and leaves 1 / (its float32 ULP).
# A value that may truly lie below a power of two gets the smaller ULP.
_NEAR_POWER_OF_TWO = int(REFERENCE_ERROR * 2**52)
_INVERT_ULP = np.uint64(((2 * 1023 + 24) << 52) + _NEAR_POWER_OF_TWO)
# The range of 1 / ULP over normal float32 values, short of the last exponent.
_LEAST_SCALE, _GREATEST_SCALE = 2.0 ** (23 - 126), 2.0 ** (23 + 126)
_PROBES = 16
_SLOPES = (1.0, 0.5)
# Far enough from a midpoint that no rounding is in doubt.
_WELL_WITHIN = 0.25


# Between these places in a row of evenly spaced floats, the reference is interpolated. They are
# Chebyshev's points, so the error is as large at the row's two ends as anywhere.
ROW = 256
_NODES = np.array([6, 53, 128, 202, 249])
ROW_PLACES = np.array([0, ROW - 1, *_NODES])
_WEIGHTS = np.array(
    [np.prod([(np.arange(ROW) - b) / (a - b) for b in _NODES if b != a], axis=0) for a in _NODES]
)
_INTERPOLATION_ERROR = REFERENCE_ERROR / 8
# So many rows at a time keep BLAS from starting threads.
_ROWS_AT_ONCE = 64


class PlainAnswer(NamedTuple):
    """The correctly rounded result throughout a block: `value`, or `value * x` if it is a slope."""

    value: float
    is_slope: bool = False


def ever_rounds(case: Case) -> bool:
    """Whether an op that approximates nothing still rounds, as sqrt does and floor does not."""
    if case.result_dtype != FLOAT32:
        return False
    reference = case.reference([np.linspace(1, 2, 100, dtype=FLOAT32)])
    return not np.array_equal(reference, reference.astype(FLOAT32))


@cache
def parity(case: Case) -> int:
    """1 if the reference is even, -1 if it is odd, else 0.

    That must hold exactly on every 16-bit float, which covers every float32 exponent. Were it false
    between them, a right kernel would be reported as wrong.
    """
    positive = np.arange(2**15, dtype=UINT16)
    x = np.concatenate([positive.view(half).astype(FLOAT32) for half in (FLOAT16, BFLOAT16)])
    at_x, at_minus_x = case.reference([x]), case.reference([-x])
    for sign in (1, -1):
        if np.array_equal(at_minus_x, sign * at_x, equal_nan=True):
            return sign
    return 0


def plain_answers(case: Case, starts: Array, size: int) -> list[PlainAnswer | None]:
    """For blocks of consecutive float32 bit patterns, the answer of each that has a plain one.

    Most float32 values are so small, so large or so far outside an op's domain that its result is
    a constant, x or x / 2. There f, or f(x) / x, is monotonic, so the ends of a block vouch for all
    between them. Probes between the ends tell such a block from one where f has come round again.
    """
    between = np.random.default_rng(0).integers(size, size=_PROBES - 2)
    x = (starts[:, None] + [0, *between, size - 1]).astype(UINT32).view(FLOAT32)
    reference = case.reference([x])

    def fitting_blocks(guess: Array) -> Array:
        return np.flatnonzero(ulp_errors(guess, reference).max(axis=1) < _WELL_WITHIN)

    answers: list[PlainAnswer | None] = [None] * len(starts)
    for slope in _SLOPES:
        for block in fitting_blocks(x * slope):
            answers[block] = PlainAnswer(slope, is_slope=True)
    constants = reference[:, 0].astype(FLOAT32)
    for block in fitting_blocks(np.broadcast_to(constants[:, None], x.shape)):
        answers[block] = PlainAnswer(float(constants[block]))
    return answers


def interpolated(known: Array) -> tuple[Array, Array]:
    """Whole rows from their values at `ROW_PLACES`, and by how much each misses its two ends."""
    rows = (known[:, 2:].reshape(-1, _ROWS_AT_ONCE, len(_NODES)) @ _WEIGHTS).reshape(-1, ROW)
    return rows, np.abs(rows[:, 0] - known[:, 0]) + np.abs(rows[:, -1] - known[:, 1])


def block_reference(case: Case, x: Array) -> Array:
    """The reference for consecutive floats, interpolated in each row where that proves right."""
    rows = x.reshape(-1, ROW)
    known = case.reference([rows[:, ROW_PLACES]])
    reference, misses = interpolated(known)
    first, last = known[:, 0], known[:, 1]
    # Beside a zero, a small error is no small share of the value.
    is_smooth = (misses < np.abs(first) * _INTERPOLATION_ERROR) & (np.abs(last / first - 1) < 0.5)
    if not is_smooth.all():
        reference[~is_smooth] = case.reference([rows[~is_smooth]])
    return np.ravel(reference)


class Screen:
    """Compares one block, in a few passes over its own buffers."""

    def __init__(self, size: int, result_dtype: DType) -> None:
        self._expected = np.empty(size, result_dtype)
        self._flags = np.empty(size, BOOL)
        self._errors = np.empty(size, FLOAT64)
        self._scale = np.empty(size, FLOAT64)
        # The reference that the scale was last made for, and whether the scale is of use.
        self._scaled: Array | None = None
        self._is_ordinary = False

    def is_multiple(self, results: Array, factor: float, of: Array) -> bool:
        expected = of if factor == 1 else np.multiply(of, factor, out=self._expected)
        return self._same_bits(results, expected)

    def is_plain(self, results: Array, answer: PlainAnswer, x: Array) -> bool:
        if answer.is_slope:
            return self.is_multiple(results, answer.value, x)
        if np.isnan(answer.value):
            return bool(np.isnan(results, out=self._flags).all())
        return self._same_bits(results, np.array(answer.value, FLOAT32))

    def is_rounded(self, results: Array, reference: Array) -> bool:
        np.copyto(self._expected, reference, casting="unsafe")
        return self._same_bits(results, self._expected)

    def _same_bits(self, results: Array, expected: Array) -> bool:
        """Whether the results have the expected bits. Any NaN is as good as another."""
        bits = unsigned_like(results.dtype)
        if np.equal(results.view(bits), expected.view(bits), out=self._flags).all():
            return True
        return bool((self._flags | (np.isnan(results) & np.isnan(expected))).all())

    def worst_places(self, results: Array, reference: Array, bound: float) -> Array | None:
        """The worst result, and all that are near or past the bound.

        None unless all of the reference has the size of a normal float32.
        """
        if reference is not self._scaled:
            self._make_scale(reference)
        if not self._is_ordinary:
            return None
        errors = self._errors
        np.copyto(errors, results)
        errors -= reference
        errors *= self._scale
        worst = np.abs(errors, out=errors).argmax()

        peak, limit = errors[worst], bound - 2 * ERROR_MARGIN
        if peak > 0 and int(reference.view(UINT64)[worst]) % 2**52 <= _NEAR_POWER_OF_TWO:
            limit = min(limit, peak / 2)  # This one's error may be only half of what it seems.
        return np.array([worst]) if peak < limit else np.flatnonzero(~(errors < limit))

    def _make_scale(self, reference: Array) -> None:
        bits = self._scale.view(UINT64)
        np.subtract(_INVERT_ULP, reference.view(UINT64), out=bits)
        bits &= EXPONENT_MASK
        self._scaled = reference
        self._is_ordinary = (
            _LEAST_SCALE <= self._scale.min() <= self._scale.max() <= _GREATEST_SCALE
        )
