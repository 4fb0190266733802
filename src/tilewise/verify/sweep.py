"""A unary op on every 32-bit input.

Each input is run and compared, in blocks that stay in the cache. A quick screen passes the results
that are plainly within the bound, and hands the judge all others, and the worst of each block.
"""

from functools import cache, cached_property

import numpy as np

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT32, UINT64, Array, unsigned_like
from tilewise.ops.registry import Precision
from tilewise.verify.cases import Case
from tilewise.verify.close_calls import REFERENCE_ERROR
from tilewise.verify.judge import ERROR_MARGIN, Tally, judge
from tilewise.verify.shortcuts import PlainAnswer, parity, plain_answers
from tilewise.verify.ulps import EXPONENT_MASK, bound_of

# A part is one float32 exponent, with both signs.
PARTS = 256
_PART_SIZE = 2**23
_BLOCK = 2**16
_SIGN = 1 << 31
_EVERY_PLACE = np.arange(_BLOCK, dtype=UINT32)
_LAST_PLACE = _EVERY_PLACE[-1:]

# Subtracting a float64's bits from this negates its exponent, and leaves 1 / (its float32 ULP).
# A value that may truly lie below a power of two gets the smaller ULP.
_NEAR_POWER_OF_TWO = int(REFERENCE_ERROR * 2**52)
_INVERT_ULP = np.uint64(((2 * 1023 + 24) << 52) + _NEAR_POWER_OF_TWO)
# The range of 1 / ULP over normal float32 values, short of the last exponent.
_LEAST_SCALE, _GREATEST_SCALE = 2.0 ** (23 - 126), 2.0 ** (23 + 126)


@np.errstate(all="ignore")
def sweep_part(case: Case, part: int) -> dict[Precision, Tally]:
    starts = np.arange(part * _PART_SIZE, (part + 1) * _PART_SIZE, _BLOCK)
    suspects = {precision: _Suspects(case, precision) for precision in case.precisions}
    if case.op.precise is None:
        _sweep_exact_op(case, starts, suspects)
    else:
        _sweep_approximation(case, starts, suspects)
    return {precision: each.tally() for precision, each in suspects.items()}


class _Suspects:
    """Counts the inputs that were screened, and gathers the judge's into batches."""

    def __init__(self, case: Case, precision: Precision) -> None:
        self._case, self._precision = case, precision
        self._waiting: list[tuple[Array, Array]] = []
        self._screened = 0
        self._judged = Tally()

    def add(self, x: Array, results: Array, places: Array) -> None:
        self._screened += len(x)
        self._waiting.append((x[places], results[places]))
        if len(places) > _BLOCK // 64:
            self._judge()

    def _judge(self) -> None:
        if self._waiting:
            x, results = map(np.concatenate, zip(*self._waiting, strict=True))
            self._judged = self._judged.plus(judge(self._case, self._precision, [x], results))
            self._waiting.clear()

    def tally(self) -> Tally:
        self._judge()
        return self._judged._replace(inputs=self._screened)


class _Screen:
    """The reference of one block, and the buffers to compare with it."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._scale = np.empty(_BLOCK, FLOAT64)
        self._errors = np.empty(_BLOCK, FLOAT64)
        self._expected = np.empty(_BLOCK, case.result_dtype)
        self._flags = np.empty(_BLOCK, BOOL)
        self.reference: Array | None = None

    def load(self, reference: Array | None) -> None:
        self.reference = reference
        self.__dict__.pop("_is_ordinary", None)

    @cached_property
    def _is_ordinary(self) -> bool:
        """Fills in the scale. Whether all of the reference is a normal float32 in size."""
        assert self.reference is not None
        bits = self._scale.view(UINT64)
        np.subtract(_INVERT_ULP, self.reference.view(UINT64), out=bits)
        bits &= EXPONENT_MASK
        return bool(self._scale.min() >= _LEAST_SCALE and self._scale.max() <= _GREATEST_SCALE)

    def same_bits(self, results: Array, expected: Array) -> bool:
        """Any NaN is as good as another."""
        bits = unsigned_like(results.dtype)
        if np.equal(results.view(bits), expected.view(bits), out=self._flags).all():
            return True
        return bool((self._flags | (np.isnan(results) & np.isnan(expected))).all())

    def is_multiple(self, results: Array, factor: float, of: Array) -> bool:
        expected = of if factor == 1 else np.multiply(of, factor, out=self._expected)
        return self.same_bits(results, expected)

    def is_plain(self, results: Array, answer: PlainAnswer, x: Array) -> bool:
        if answer.is_slope:
            return self.is_multiple(results, answer.value, x)
        if np.isnan(answer.value):
            return bool(np.isnan(results, out=self._flags).all())
        return self.same_bits(results, np.array(answer.value, FLOAT32))

    def is_rounded_reference(self, results: Array) -> bool:
        assert self.reference is not None
        np.copyto(self._expected, self.reference, casting="unsafe")
        return self.same_bits(results, self._expected)

    def worst_places(self, results: Array, bound: float) -> Array | None:
        """The worst result, and all near or past the bound. None if the block is not ordinary."""
        if not self._is_ordinary:
            return None
        assert self.reference is not None
        errors = self._errors
        np.copyto(errors, results)
        errors -= self.reference
        errors *= self._scale
        worst = np.abs(errors, out=errors).argmax(keepdims=True)

        limit = bound - 2 * ERROR_MARGIN
        peak = errors[worst[0]]
        if int(self.reference.view(UINT64)[worst[0]]) % 2**52 <= _NEAR_POWER_OF_TWO and peak > 0:
            limit = min(limit, peak / 2)  # This one's error may be only half of what it seems.
        return worst if peak < limit else np.flatnonzero(~(errors < limit))


def _fill_block(x: Array, start: int) -> None:
    np.add(_EVERY_PLACE, np.uint32(start), out=x.view(UINT32))


def _sweep_exact_op(case: Case, starts: Array, suspects: dict[Precision, _Suspects]) -> None:
    x, results = np.empty(_BLOCK, case.dtype), np.empty(_BLOCK, case.result_dtype)
    screen = _Screen(case)
    rounds = _ever_rounds(case)
    for start in (*starts, *(starts | _SIGN)):
        _fill_block(x, start)
        screen.load(case.reference([x]))
        for precision in case.precisions:
            case.run(precision, [x], results)
            places: Array | None = _EVERY_PLACE
            if screen.is_rounded_reference(results):
                # All are right. What is left to find is the largest rounding error.
                places = screen.worst_places(results, np.inf) if rounds else None
            suspects[precision].add(x, results, _LAST_PLACE if places is None else places)


@cache
def _ever_rounds(case: Case) -> bool:
    """Whether an exact op has rounding errors to report, as sqrt has and floor has not."""
    if case.result_dtype != FLOAT32:
        return False
    reference = case.reference([np.linspace(1, 2, 100, dtype=FLOAT32)])
    return not np.array_equal(reference, reference.astype(FLOAT32))


_parity = cache(parity)


def _sweep_approximation(case: Case, starts: Array, suspects: dict[Precision, _Suspects]) -> None:
    x = np.empty(_BLOCK, FLOAT32)
    screen = _Screen(case)
    symmetry = _parity(case)
    bounds = {it: bound_of(case.op, FLOAT32, it) for it in case.precisions}
    outputs = {(it, sign): np.empty_like(x) for it in case.precisions for sign in (0, _SIGN)}
    answers = {sign: plain_answers(case, starts | sign, _BLOCK) for sign in (0, _SIGN)}

    for block, start in enumerate(starts):
        # The suspects among the positive inputs, by precision.
        mirrored: dict[Precision, Array] = {}
        for sign in (0, _SIGN):
            _fill_block(x, start | sign)
            answer = answers[sign][block]
            at_minus_x = screen.reference if sign and symmetry else None
            screen.load(None)
            for precision in case.precisions:
                results = case.run(precision, [x], outputs[precision, sign])
                places: Array | None
                if answer is not None and screen.is_plain(results, answer, x):
                    places = _LAST_PLACE
                elif precision in mirrored and screen.is_multiple(
                    results, symmetry, outputs[precision, 0]
                ):
                    places = mirrored[precision]
                else:
                    if screen.reference is None:
                        is_known = at_minus_x is not None
                        screen.load(symmetry * at_minus_x if is_known else case.reference([x]))
                    places = screen.worst_places(results, bounds[precision])
                    if places is None:
                        places = _EVERY_PLACE
                    if symmetry:
                        mirrored[precision] = places
                suspects[precision].add(x, results, places)
