"""A float64 op on 10**8 inputs, in rows of evenly spaced floats that start at random inputs.

The wide reference costs a hundred times what the op does. Along a row the true value hardly moves,
so float64 can interpolate how far it has moved, to a small part of an ULP. That only clears results
that are plainly within the bound. The judge gets all other rows whole.
"""

from collections.abc import Sequence

import numpy as np

from tilewise.ir.dtypes import FLOAT64, INT64, Array
from tilewise.ops.numerics.formats import DOUBLE
from tilewise.ops.registry import Precision
from tilewise.verify.boundaries import landmarks
from tilewise.verify.cases import Case
from tilewise.verify.doubles import TrueValues, gaps, true_values
from tilewise.verify.judge import Tally, judge
from tilewise.verify.samples import random_inputs
from tilewise.verify.screen import ROW, ROW_PLACES, interpolated

ROWS = 2**11
# A row is narrowed until the function changes and bends by less than these shares of itself. The
# interpolation is then good to some 2**-10 ULP.
_CHANGE, _BEND = 2.0**-12, 2.0**-30
# A stride has this many bits at first, and loses these at a time.
_STRIDE_BITS, _NARROWING = 30, 6
# In ULP: how far the interpolation may miss a row's ends, and how near the bound it still decides.
_MISS, _MARGIN = 2.0**-7, 2.0**-5
# The judge measures the worst result of so many cleared rows, for the largest error.
_WORST_ROWS = 8
_JUDGED_AT_ONCE = 2**14 // ROW


@np.errstate(all="ignore")
def random_rows(case: Case, seed: int, count: int = ROWS) -> list[Array]:
    """Rows of inputs for each operand. Strides are odd, so that every bit changes along a row."""
    starts = random_inputs(FLOAT64, case.op.arity, seed, count, landmarks(case))
    bits = np.array(starts).view(INT64)
    strides = np.random.default_rng([seed, 1]).integers(
        -(2**_STRIDE_BITS), 2**_STRIDE_BITS, bits.shape
    )
    # Of two operands, one that is a round number or a special value stays that.
    is_still = bits % 2**_STRIDE_BITS == 0
    is_still[0] &= ~is_still.all(axis=0)

    def moved(steps: Array) -> list[Array]:
        offsets = np.where(is_still, 0, strides | 1)[..., None] * steps
        offsets += bits[..., None]
        return list(offsets.view(FLOAT64))

    # Floats are evenly spaced only within a binade, so a row that would leave its own turns round.
    strides[(bits ^ (bits + strides * ROW)) >> DOUBLE.fraction_bits != 0] *= -1
    for _ in range(_STRIDE_BITS // _NARROWING):
        first, middle, last = case.reference(moved(np.array([0, ROW // 2, ROW]))).T
        is_gentle = np.abs(last - first) <= np.abs(first) * _CHANGE
        is_gentle &= np.abs((last - middle) - (middle - first)) <= np.abs(first) * _BEND
        strides[:, ~is_gentle & (np.isfinite(first) | np.isfinite(last))] >>= _NARROWING
    return moved(np.arange(ROW))


@np.errstate(all="ignore")
def check_rows(case: Case, rows: Sequence[Array]) -> dict[Precision, Tally]:
    probes = [operand[:, ROW_PLACES].ravel() for operand in rows]
    true = true_values(case.op, probes)
    is_doubtful = np.zeros(len(rows[0]), bool)
    outputs, tallies = {}, {}
    for precision in case.precisions:
        results = case.run(precision, [operand.ravel() for operand in rows]).reshape(-1, ROW)
        errors = _estimated_errors(results, true, case.floor(precision, probes))
        peaks = errors.max(axis=1)
        is_clear = peaks < case.op.bound(FLOAT64, precision) - _MARGIN
        is_doubtful |= ~is_clear & ~_is_constant(results, ~is_clear)

        worst_rows = np.argsort(np.where(is_clear, peaks, -1))[-_WORST_ROWS:]
        worst = worst_rows, errors[worst_rows].argmax(axis=1)
        at_worst = judge(case, precision, [operand[worst] for operand in rows], results[worst])
        at_probes = judge(case, precision, probes, results[:, ROW_PLACES].ravel(), true)
        outputs[precision], tallies[precision] = results, at_probes.plus(at_worst)

    # A failure is counted once, when its whole row is judged.
    if any(tally.failures for tally in tallies.values()):
        is_doubtful[:], tallies = True, dict.fromkeys(tallies, Tally())
    doubtful = np.flatnonzero(is_doubtful)
    for first in range(0, len(doubtful), _JUDGED_AT_ONCE):
        chosen = doubtful[first : first + _JUDGED_AT_ONCE]
        inputs = [operand[chosen].ravel() for operand in rows]
        true = true_values(case.op, inputs)
        for precision, results in outputs.items():
            tally = judge(case, precision, inputs, results[chosen].ravel(), true)
            tallies[precision] = tallies[precision].plus(tally)
    return {precision: tally._replace(inputs=rows[0].size) for precision, tally in tallies.items()}


def _is_constant(results: Array, among: Array) -> Array:
    """A row of one result, such as NaN or infinity, is vouched for by its probes."""
    chosen, is_constant = results[among], np.zeros(len(results), bool)
    is_same = (chosen.view(INT64) == chosen[:, :1].view(INT64)).all(axis=1)
    is_constant[among] = is_same | np.isnan(chosen).all(axis=1)
    return is_constant


def _estimated_errors(results: Array, true: TrueValues, floor: Array) -> Array:
    """In ULP. NaN throughout a row where the interpolation does not hold."""
    base = results[:, :1]
    known = gaps(base.repeat(len(ROW_PLACES)), true.numbers, floor)
    known.ulps[true.special_places] = np.nan
    ulps, exponents = (array.reshape(len(results), -1) for array in known)
    errors, misses = interpolated(ulps)

    bits = results.view(INT64)
    holds = (misses < _MISS) & (np.abs(ulps).max(axis=1) < _CHANGE * 2**54)
    holds &= (exponents == exponents[:, :1]).all(axis=1)
    # No distance tells the sign of a zero.
    holds &= (np.bitwise_or.reduce(bits, axis=1) < 0) == (np.bitwise_and.reduce(bits, axis=1) < 0)
    moves = results - base
    moves /= np.where(holds, known.unit[:: len(ROW_PLACES)], np.nan)[:, None]
    errors += moves
    return np.asarray(np.abs(errors, out=errors))
