"""The error of a result in units in the last place (ULP)."""

from typing import Any

import ml_dtypes
import numpy as np

from tilewise.ir.dtypes import FLOAT64, UINT64, Array, DType

EXPONENT_MASK = np.uint64(0x7FF << 52)


def format_of(dtype: DType) -> Any:
    """NumPy's finfo, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def ulp_of(values: Array, dtype: DType, floor: Array | float = 0.0) -> Array:
    """The spacing of `dtype` at each float64 value, or at `floor` if that is larger."""
    format_ = format_of(dtype)
    powers = (values.view(UINT64) & EXPONENT_MASK).view(FLOAT64)
    lowest, highest = np.maximum(floor, 2.0**format_.minexp), 2.0 ** (format_.maxexp - 1)
    spacing: Array = powers.clip(lowest, highest) * 2.0**-format_.nmant
    return spacing


@np.errstate(all="ignore")
def ulp_errors(results: Array, reference: Array, floor: Array | float = 0.0) -> Array:
    """Each result's distance from its float64 reference.

    It is infinite for a wrong sign (of zero too), a wrong or missing NaN, a missed zero or
    infinity, and an overflow where the reference is in range.
    """
    format_ = format_of(results.dtype)
    past_largest = 2.0**format_.maxexp
    values, size = results.astype(FLOAT64), np.abs(reference)
    distance = np.abs(values.clip(-past_largest, past_largest) - reference)
    errors: Array = distance / ulp_of(reference, results.dtype, floor)

    overflows = np.isinf(values)
    errors[(overflows & (size >= past_largest)) | (np.isnan(values) & np.isnan(size))] = 0
    wrong_kind = (np.signbit(values) != np.signbit(reference)) | ((size == 0) & (values != 0))
    too_early = overflows & (size <= float(format_.max))
    errors[np.isnan(errors) | too_early | (wrong_kind & (size >= floor))] = np.inf
    return errors
