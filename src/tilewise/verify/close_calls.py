"""mpmath's word on the references that float64 leaves too close to call.

Every verdict turns on a multiple of half an ULP: a midpoint between two floats, a bound's distance
from a float, or a power of two, where the ULP changes. So all that is asked of mpmath is on which
side of the nearest such multiple, the pivot, the true value lies.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import mpmath
import numpy as np

from tilewise.ir.dtypes import FLOAT64, Array, DType
from tilewise.ops.registry import Op
from tilewise.verify.ulps import ulp_of

# The relative error that a float64 reference is allowed: about a thousand of its own ULP.
REFERENCE_ERROR = 2.0**-42
# At the smallest float32, x / 2 + x**2 needs 150 bits to differ from x / 2.
_PRECISE_BITS = 320
# Two float64 ULP, so that the step survives rounding.
_LEAST_STEP = 2.0**-51
# A shorter run could be chance, and saves little.
_SHORTEST_RUN = 16


def sharpened(op: Op, inputs: Sequence[Array], reference: Array, dtype: DType) -> Array:
    """The reference, moved wherever need be to the true value's side of the pivot."""
    half_ulp = ulp_of(reference, dtype) / 2
    pivots = np.rint(reference / half_ulp) * half_ulp
    close = np.flatnonzero(np.abs(reference - pivots) <= np.abs(reference) * REFERENCE_ERROR)
    operands = [array[close].astype(FLOAT64) for array in inputs]
    pivots = pivots[close]

    distances = np.maximum(np.abs(reference[close] - pivots), np.abs(pivots) * _LEAST_STEP)
    sharp = reference.copy()
    sharp[close] = pivots + _sides(op, operands, pivots) * distances
    return sharp


def precise_value(op: Op, *operands: float) -> Any:
    """The op's value as an mpmath number."""
    assert op.precise is not None
    with mpmath.workprec(_PRECISE_BITS):
        return +op.precise(mpmath, *map(mpmath.mpf, operands))


def _sides(op: Op, operands: Sequence[Array], pivots: Array) -> Array:
    """-1, 0 or 1, as each true value is below, at or above its pivot."""

    @cache
    def side(place: int) -> int:
        value = precise_value(op, *(float(array[place]) for array in operands))
        pivot = float(pivots[place])
        return int(value > pivot) - int(value < pivot)

    sides = np.full(len(pivots), np.nan)
    for run in _runs(operands[0], pivots) if op.arity == 1 else ():
        _fill_run(sides, run, side)
    for place in np.flatnonzero(np.isnan(sides)):
        sides[place] = side(place)
    return sides


def _runs(x: Array, pivots: Array) -> Iterator[Array]:
    """Long runs of neighbouring inputs of one sign, whose pivots are one constant c, or c * x.

    They occur only where f follows an asymptote or its first Taylor term, as gelu follows x / 2
    through millions of midpoints. There f, or f(x) / x, is monotonic, so it passes c at most once.
    """
    order = np.argsort(x)
    x, pivots = x[order], pivots[order]
    for constant in (pivots, pivots / x):
        breaks = (constant[1:] != constant[:-1]) | (np.sign(x[1:]) != np.sign(x[:-1]))
        edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(x)]])
        for place in np.flatnonzero(np.diff(edges) >= _SHORTEST_RUN):
            yield order[edges[place] : edges[place + 1]]


def _fill_run(sides: Array, run: Array, side: Callable[[int], int]) -> None:
    """Where a run's two ends agree, so does all between them."""
    if side(run[0]) == side(run[-1]):
        sides[run] = side(run[0])
    else:
        for half in np.array_split(run, 2):
            _fill_run(sides, half, side)
