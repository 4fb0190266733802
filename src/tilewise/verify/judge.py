"""The verdict on a batch of results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import FLOAT64, FLOATS, Array, unsigned_like
from tilewise.ops.registry import CORRECTLY_ROUNDED, Precision
from tilewise.verify.cases import Case
from tilewise.verify.close_calls import REFERENCE_ERROR, sharpened
from tilewise.verify.doubles import TrueValues, double_errors, rounded_errors, true_values
from tilewise.verify.ulps import ulp_errors

# How far a float64 reference may move an error, in ULP of float32. Narrower types move less.
ERROR_MARGIN = REFERENCE_ERROR * 2**24


class Tally(NamedTuple):
    """What has been found so far."""

    inputs: int = 0
    failures: int = 0
    max_ulp: float = 0.0
    # One number for each operand.
    worst_input: tuple[float, ...] = ()

    def plus(self, other: "Tally") -> "Tally":
        worse = max(
            self,
            other,
            key=lambda tally: (tally.failures > 0, tally.max_ulp, bool(tally.worst_input)),
        )
        return worse._replace(
            inputs=self.inputs + other.inputs, failures=self.failures + other.failures
        )


def reference_for(case: Case, inputs: Sequence[Array]) -> Array | TrueValues:
    if case.dtype == FLOAT64 and case.op.precise:
        return true_values(case.op, inputs)
    return case.reference(inputs)


@np.errstate(all="ignore")
def judge(
    case: Case,
    precision: Precision,
    inputs: Sequence[Array],
    results: Array,
    reference: Array | TrueValues | None = None,
) -> Tally:
    if reference is None:
        reference = reference_for(case, inputs)
    bound = case.op.bound(results.dtype, precision)
    if isinstance(reference, TrueValues):
        floor = case.floor(precision, inputs)
        errors = double_errors(case.op, inputs, results, reference, bound, floor)
        failed = errors > bound
    elif results.dtype == FLOAT64:
        # NumPy's result is the correctly rounded one.
        errors = rounded_errors(results, reference)
        failed = errors > 0
    elif results.dtype in FLOATS:
        errors = _float_errors(case, precision, inputs, results, reference)
        failed = errors > bound
        # With three operands, a tie in the float64 reference may come of its own rounding.
        if bound == CORRECTLY_ROUNDED and case.op.arity < 3:
            is_odd = results.view(unsigned_like(results.dtype)) & 1 == 1
            failed |= (errors == bound) & is_odd
    else:
        failed = results != reference
        errors = np.where(failed, np.inf, 0.0)

    failures = int(np.count_nonzero(failed))
    worst = np.argmax(np.where(failed, errors, 0) if failures else errors)
    worst_input = tuple(array[worst].item() for array in inputs)
    return Tally(len(results), failures, float(errors[worst]), worst_input)


def _float_errors(
    case: Case, precision: Precision, inputs: Sequence[Array], results: Array, reference: Array
) -> Array:
    """Errors from float64, and from mpmath wherever float64 could change a verdict or the worst."""
    floor = case.floor(precision, inputs)
    errors = ulp_errors(results, reference, floor)
    if case.op.precise is None:
        return errors

    bound = case.op.bound(results.dtype, precision)
    notable = min(errors.max() + 2 * ERROR_MARGIN, bound - ERROR_MARGIN)
    places = np.flatnonzero((2 * errors >= notable) & (errors <= bound + ERROR_MARGIN))
    # If the true value is just below a power of two, its ULP is half that of the reference.
    if_smaller = ulp_errors(
        results[places], reference[places] * (1 - REFERENCE_ERROR), floor[places]
    )
    places = places[np.maximum(errors[places], if_smaller - ERROR_MARGIN) >= notable]
    if len(places):
        operands = [array[places] for array in inputs]
        sharp = sharpened(case.op, operands, reference[places], results.dtype)
        errors[places] = ulp_errors(results[places], sharp, floor[places])
    return errors
