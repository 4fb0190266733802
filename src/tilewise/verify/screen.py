"""Quick comparisons of one block of a sweep, in a few passes over buffers that stay in the cache.

They only clear results that are plainly within the bound. Every verdict of failure is the judge's.
"""

import numpy as np

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT64, Array, DType, unsigned_like
from tilewise.verify.close_calls import REFERENCE_ERROR
from tilewise.verify.judge import ERROR_MARGIN
from tilewise.verify.shortcuts import PlainAnswer
from tilewise.verify.ulps import EXPONENT_MASK

# Subtracting a float64's bits from this negates its exponent, and leaves 1 / (its float32 ULP).
# A value that may truly lie below a power of two gets the smaller ULP.
_NEAR_POWER_OF_TWO = int(REFERENCE_ERROR * 2**52)
_INVERT_ULP = np.uint64(((2 * 1023 + 24) << 52) + _NEAR_POWER_OF_TWO)
# The range of 1 / ULP over normal float32 values, short of the last exponent.
_LEAST_SCALE, _GREATEST_SCALE = 2.0 ** (23 - 126), 2.0 ** (23 + 126)


class Screen:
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
        """Any NaN is as good as another."""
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
