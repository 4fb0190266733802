"""The errors of float64 results, which take a reference wider than float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import FLOAT64, INT32, INT64, Array
from tilewise.ops.registry import Op
from tilewise.verify.close_calls import precise_value
from tilewise.verify.extended import functions
from tilewise.verify.extended.number import Extended, branching, extended, from_mpmath

# The relative error that the extended reference is allowed, and what that is in ULP.
EXTENDED_ERROR = 2.0**-72
_MARGIN = EXTENDED_ERROR * 2**53
# After so many failures in a batch that mpmath confirms, the rest are taken on trust.
_ENOUGH_FAILURES = 4
_FORMAT = np.finfo(np.float64)
_BIAS = _FORMAT.maxexp - 1
# A true value with an exponent past this is plainly zero or infinite in float64.
_OUT_OF_RANGE = 1100
# So many binades from the format's range, it no longer matters how far a true value is.
_FAR_OFF = 200


class TrueValues(NamedTuple):
    numbers: Extended
    # Where the answer is a special value, or an operand is: there the float64 reference rules.
    special_places: Array
    special_values: Array


@np.errstate(all="ignore")
def true_values(op: Op, inputs: Sequence[Array]) -> TrueValues:
    precise = op.precise
    assert precise is not None
    count = len(inputs[0])
    numbers = branching(lambda *operands: precise(functions, *operands))(*map(extended, inputs))
    if not numbers.rows.flags.writeable:  # A constant.
        numbers = numbers.take(np.zeros(count, INT32))
    is_special: Array = np.asarray(
        ~np.isfinite(inputs).all(axis=0) | np.equal(inputs, 0).any(axis=0)
    )
    places = np.flatnonzero(is_special | ~(np.abs(numbers.head[:count]) > 0))
    # The product makes a NaN quiet, which pow(NaN, 0) and hypot(NaN, inf) need in libm.
    values = np.asarray(op.reference(*(array[places] * 1 for array in inputs)))

    is_plain = np.isfinite(values) & (values != 0)
    is_missing = is_plain & ~(np.abs(numbers.head[places]) > 0)
    if len(missing := places[is_missing & ~is_special[places]]):
        numbers.put(missing, _by_mpmath(op, inputs, missing))
    # Extended zeros have no sign, and so know nothing of atan2(-0.0, -1).
    keep = ~is_plain | (is_special[places] & (np.sign(values) != np.sign(numbers.head[places])))
    return TrueValues(numbers, places[keep], values[keep])


def _by_mpmath(op: Op, inputs: Sequence[Array], places: Array) -> Extended:
    return from_mpmath(
        precise_value(op, *(operand[place] for operand in inputs)) for place in places
    )


def _power_of_two(exponent: Array) -> Array:
    return np.asarray((exponent + _BIAS) << _FORMAT.nmant).view(FLOAT64)


class Gaps(NamedTuple):
    """Each result less its true value, in ULP, and the exponent whose ULP that is."""

    ulps: Array
    exponent: Array

    @property
    def unit(self) -> Array:
        return np.asarray(np.ldexp(1.0, self.exponent.astype(INT32) - _FORMAT.nmant))


def gaps(results: Array, true: Extended, floor: Array) -> Gaps:
    count = len(results)
    head, tail, exponent = true.head[:count], true.tail[:count], true.exponent[:count]
    # Where a power of two is not plainly reached, the ULP is the smaller one below it.
    binade = exponent - ((np.abs(head) == 1) & (head * tail <= 0))
    lowest = np.maximum((floor.view(INT64) >> _FORMAT.nmant) - _BIAS, _FORMAT.minexp)
    leading = np.minimum(np.maximum(binade, lowest), _BIAS)
    # Both are scaled so that the ULP is 2**-51.
    scale = _power_of_two(np.clip(exponent - leading + 1, -_FAR_OFF, _FAR_OFF))
    scaled = results * _power_of_two(1 - leading)
    return Gaps((scaled - head * scale - tail * scale) * 2.0**51, leading)


def _distances(results: Array, true: Extended, floor: Array) -> Array:
    """In ULP, with the rules of `ulp_errors`, for true values that are finite and not zero."""
    errors: Array = np.abs(gaps(results, true, floor).ulps)
    if len(infinite := np.flatnonzero(np.isinf(results))):
        # Infinity counts as the float after the largest, once the true value is past that one.
        excess = (abs(true.take(infinite)) - _FORMAT.max) / math.ulp(_FORMAT.max)
        short = 1 - np.asarray(excess)[: len(infinite)]
        errors[infinite] = np.where(short < 1, short.clip(0), np.inf)
    flipped = np.flatnonzero(np.signbit(results) != (true.head[: len(results)] < 0))
    if len(flipped):
        size = np.abs(np.asarray(true.take(flipped)))[: len(flipped)]
        errors[flipped[size >= floor[flipped]]] = np.inf
    errors[np.isnan(errors)] = np.inf
    return errors


@np.errstate(all="ignore")
def rounded_errors(results: Array, reference: Array) -> Array:
    """Distances from a reference that is itself a float64. Special values must match exactly."""
    is_same = (results == reference) & (np.signbit(results) == np.signbit(reference))
    errors = np.where(is_same | (np.isnan(results) & np.isnan(reference)), 0, np.inf)
    if len(places := np.flatnonzero((errors > 0) & np.isfinite(reference) & (reference != 0))):
        no_floor = np.zeros(len(places))
        errors[places] = _distances(results[places], extended(reference[places]), no_floor)
    return errors


def double_errors(
    op: Op, inputs: Sequence[Array], results: Array, true: TrueValues, bound: float, floor: Array
) -> Array:
    """Each result's error in ULP. mpmath has the last word near or past the bound."""
    errors = _distances(results, true.numbers, floor)
    errors[true.special_places] = 0
    in_range = np.abs(true.numbers.exponent[: len(results)]) < _OUT_OF_RANGE
    doubtful = np.flatnonzero((errors > bound - _MARGIN) & in_range)
    failures = 0
    for place in doubtful[np.argsort(-errors[doubtful])].reshape(-1, 1):
        errors[place] = _distances(results[place], _by_mpmath(op, inputs, place), floor[place])
        failures += int(errors[place[0]] > bound)
        if failures == _ENOUGH_FAILURES:
            break
    if len(places := true.special_places):
        errors[places] = rounded_errors(results[places], true.special_values)
    return errors
