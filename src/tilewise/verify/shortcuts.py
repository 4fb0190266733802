"""Facts about a reference that spare a sweep from evaluating it on every input."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT32, Array
from tilewise.verify.cases import Case
from tilewise.verify.ulps import ulp_errors

_PROBES = 16
_SLOPES = (1.0, 0.5)
# Far enough from a midpoint that no rounding is in doubt.
_WELL_WITHIN = 0.25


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
