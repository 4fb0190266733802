"""A unary op on every 32-bit input.

Each input is run and compared, in blocks. A quick screen clears the results that are plainly within
the bound. The judge gets all others, and the worst of each block.
"""

import numpy as np

from tilewise.ir.dtypes import FLOAT32, UINT32, Array
from tilewise.ops.registry import Precision
from tilewise.verify.cases import Case
from tilewise.verify.judge import Tally, judge
from tilewise.verify.screen import Screen, block_reference, ever_rounds, parity, plain_answers

# A part is one float32 exponent, with both signs.
PARTS = 256
_PART_SIZE = 2**23
BLOCK = 2**16
_SIGN = 1 << 31
_EVERY_PLACE = np.arange(BLOCK, dtype=UINT32)
_LAST_PLACE = _EVERY_PLACE[-1:]
_MOST_PLACES_TO_HOLD = 2**10


def sweep_part(case: Case, part: int) -> dict[Precision, Tally]:
    return sweep_blocks(case, np.arange(part * _PART_SIZE, (part + 1) * _PART_SIZE, BLOCK))


@np.errstate(all="ignore")
def sweep_blocks(case: Case, starts: Array) -> dict[Precision, Tally]:
    """The blocks that start at these bit patterns, and the same blocks with the sign bit set."""
    suspects = {precision: _Suspects(case, precision) for precision in case.precisions}
    if case.op.precise is None:
        _sweep_rounded_op(case, starts, suspects)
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
        if len(places) > _MOST_PLACES_TO_HOLD:
            self._judge()

    def _judge(self) -> None:
        if self._waiting:
            x, results = map(np.concatenate, zip(*self._waiting, strict=True))
            self._judged = self._judged.plus(judge(self._case, self._precision, [x], results))
            self._waiting.clear()

    def tally(self) -> Tally:
        self._judge()
        return self._judged._replace(inputs=self._screened)


def _fill_block(x: Array, start: int) -> None:
    np.add(_EVERY_PLACE, np.uint32(start), out=x.view(UINT32))


def _sweep_rounded_op(case: Case, starts: Array, suspects: dict[Precision, _Suspects]) -> None:
    x, results = np.empty(BLOCK, case.dtype), np.empty(BLOCK, case.result_dtype)
    screen = Screen(BLOCK, case.result_dtype)
    rounds = ever_rounds(case)
    for start in (*starts, *(starts | _SIGN)):
        _fill_block(x, start)
        reference = case.reference([x])
        for precision in case.precisions:
            case.run(precision, [x], results)
            places: Array | None = _EVERY_PLACE
            if screen.is_rounded(results, reference):
                # All are right. What is left to find is the largest rounding error.
                places = screen.worst_places(results, reference, np.inf) if rounds else None
            suspects[precision].add(x, results, _LAST_PLACE if places is None else places)


def _sweep_approximation(case: Case, starts: Array, suspects: dict[Precision, _Suspects]) -> None:
    """The reference is the costly step, so it is evaluated only where no shortcut applies."""
    x = np.empty(BLOCK, FLOAT32)
    screen = Screen(BLOCK, FLOAT32)
    symmetry = parity(case)
    outputs = {
        (precision, sign): np.empty_like(x) for precision in case.precisions for sign in (0, _SIGN)
    }
    answers = {sign: plain_answers(case, starts | sign, BLOCK) for sign in (0, _SIGN)}

    for block, start in enumerate(starts):
        # Where results mirror those at the positive inputs, so do their errors.
        mirrored_places: dict[Precision, Array] = {}
        reference: Array | None = None
        for sign in (0, _SIGN):
            _fill_block(x, start | sign)
            answer = answers[sign][block]
            at_minus_x = reference if symmetry else None
            reference = None
            for precision in case.precisions:
                results = case.run(precision, [x], outputs[precision, sign])
                if answer is not None and screen.is_plain(results, answer, x):
                    suspects[precision].add(x, results, _LAST_PLACE)
                    continue
                places = mirrored_places.get(precision)
                if places is not None and screen.is_multiple(
                    results, symmetry, outputs[precision, 0]
                ):
                    suspects[precision].add(x, results, places)
                    continue

                if reference is None:
                    reference = (
                        block_reference(case, x) if at_minus_x is None else symmetry * at_minus_x
                    )
                bound = case.op.bound(FLOAT32, precision)
                worst = screen.worst_places(results, reference, bound)
                places = _EVERY_PLACE if worst is None else worst
                suspects[precision].add(x, results, places)
                if symmetry:
                    mirrored_places[precision] = places
