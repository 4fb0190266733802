"""Tests of data that a replay puts off, so that they share the passes of the work behind them.

The recording gets its answer from a kernel that leaves no trace. The script *assumes* that answer,
computes the condition along with its next results, and misses then if it was wrong.
"""

import copy
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from tilewise.frontends.python.blame import current_frame
from tilewise.frontends.python.membrane.scopes import Globals
from tilewise.runtime.recording.float_errors import raises_float_errors
from tilewise.runtime.recording.pending.running import run_segment
from tilewise.runtime.recording.pending.values import Value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# Each answer computes all of its steps again. In a loop, that would grow with each round.
_MOST_WAITING, _MOST_STEPS, _MOST_ROUNDS = 16, 96, 2


def _site() -> Hashable:
    """Where the function is, with the calls that led there."""
    frame, places = current_frame(Globals), []
    while frame:
        if type(frame.f_globals) is Globals:
            places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(places)


class Assumptions:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._script = recorder, recorder.script
        self._answers: dict[Value, bool] = {}
        self._rounds = Counter[Hashable]()

    @property
    def waiting(self) -> list[Value]:
        """The conditions that the script has yet to test."""
        if not self._script.is_open:
            self._answers.clear()
        return list(self._answers)

    def answer(self, steps: Sequence[Value]) -> bool | None:
        """The truth of the last of these pending steps. None: it must be computed for good."""
        recorder, script, condition = self._recorder, self._script, steps[-1]
        if condition in self._answers:
            return self._answers[condition]
        if script.has_written or recorder.arrays.written or raises_float_errors():
            return None
        if not script.is_open or script.outer or recorder.libraries or recorder.is_strict:
            return None
        self._rounds[_site()] += 1
        is_long = len(self._answers) >= _MOST_WAITING or len(steps) > _MOST_STEPS
        if is_long or max(self._rounds.values()) > _MOST_ROUNDS:
            return None
        self._answers[condition] = answer = self._computed_aside(steps)
        script.has_assumptions = True
        return answer

    def _computed_aside(self, steps: Sequence[Value]) -> bool:
        recorder, copies = self._recorder, dict[Value, Value]()
        for step in steps:
            copies[step] = copy.copy(step)
            copies[step].operands = tuple(copies.get(one, one) for one in step.operands)
        condition, ledger = copies[steps[-1]], recorder.ledger
        recorder.ledger, self._script.is_open = ledger.scratch(), False
        try:
            run_segment(recorder, list(copies.values()), [condition], {}, None)
        finally:
            recorder.ledger, self._script.is_open = ledger, self._script.obstacle is None
        return bool(condition.array)

    def take(self) -> dict[Value, bool]:
        """For whoever is about to compute the conditions, and then calls `guard`."""
        answers, self._answers = self._answers if self._script.is_open else {}, {}
        return answers

    def guard(self, answers: dict[Value, bool]) -> None:
        if not answers:
            return
        if any(bool(value.array) != answer for value, answer in answers.items()):
            self._script.close("one of its tests of data depends on rounding")
        tests = [f"{'' if true else 'not '}{{{n}}}" for n, true in enumerate(answers.values())]
        self._script.guard(" and ".join(tests), *(value.operand for value in answers))
        self._script.has_assumptions = False
