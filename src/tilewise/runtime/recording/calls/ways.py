"""From one recorded run: the way that later calls take, and the words for it."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.frontends.python.membrane.crossing import Abandoned
from tilewise.runtime.recording.caches import keep
from tilewise.runtime.recording.recorder import Recorder

_MOST_FAMILIES, _MOST_NEEDLESS_SCRIPTS, _REST = 64, 8, 64


class Run(NamedTuple):
    """One recorded run. It has an error, an `abandoned`, or else a result."""

    recorder: Recorder
    argument_lines: int
    result: Any = None
    # The result, in the script.
    name: Any = None
    error: Exception | None = None
    abandoned: Abandoned | None = None

    @property
    def raised(self) -> Exception | None:
        """The function's own error, or the refusal that ended the run."""
        return self.abandoned.error if self.abandoned else self.error


def choose_way(run: Run) -> tuple[str, str | None]:
    """For later calls like this one: "replay", "record" or "plain", and why it is not the first."""
    recorder = run.recorder
    script, ledger = recorder.script, recorder.ledger
    if run.abandoned:
        return "plain", run.abandoned.reason
    if script.obstacle is None:
        return "replay", None
    if recorder.must_fuse or recorder.libraries or ledger.pays_to_record(recorder.uses):
        return "record", script.obstacle
    if ledger.is_exact or not recorder.has_effects or ledger.is_large:
        return "plain", f"{script.obstacle}, and to record it would cost more than fusing gains"
    return "record", script.obstacle


def is_needless(run: Run, way: str, wrote_script: bool) -> bool:
    """Whether the plain function would have done as well as this recording."""
    recorder, ledger = run.recorder, run.recorder.ledger
    if way == "plain":
        return True
    if recorder.must_fuse or recorder.libraries or not ledger.is_large:
        return False
    if wrote_script:
        is_cheap = ledger.is_exact and not ledger.pays_for_a_script()
        return way == "replay" and (is_cheap or not ledger.pays_to_record(recorder.uses))
    return not ledger.pays_to_record(recorder.uses)


class Backoff:
    """After a needless recording, the next calls of its family go to the plain function.

    A script spares the calls that repeat, so those that leave one count only if several follow
    each other. The calls are then each new in something, such as a label or a count.
    """

    def __init__(self) -> None:
        # The needless recordings in a row, and the calls that are left of the rest.
        self._families: dict[Hashable, list[int]] = {}

    def note(self, arguments: Sequence[Any], was_needless: bool, left_script: bool) -> None:
        family = _family(arguments)
        count = self._families.get(family, [0])[0] + 1 if was_needless else 0
        rest = _REST * (count >= (_MOST_NEEDLESS_SCRIPTS if left_script else 1))
        keep(self._families, family, [count, rest], _MOST_FAMILIES)

    def rests(self, arguments: Sequence[Any]) -> bool:
        """For a call that no replay has served. It counts towards the rest."""
        state = self._families.get(_family(arguments))
        if state is None or state[1] <= 0:
            return False
        state[1] -= 1
        return True


def _family(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        (one.dtype, one.size.bit_length()) if type(one) is np.ndarray else type(one)
        for one in arguments
    )


def explanation(title: str, run: Run, way: str, reason: str | None) -> str:
    if way == "plain":
        lines = [f"{title} runs as it is at each call, in NumPy, because {reason}."]
        if run.recorder.ledger.obstacle and not run.abandoned:
            lines.append(f"  {run.recorder.ledger.obstacle}")
        return "\n".join(lines)
    head = f"{title} is replayed: its function does not run again while what it reads stays alike."
    if way == "record":
        head = f"{title} runs its function again at each call, because {reason}."
    notes = list(dict.fromkeys(run.recorder.ledger.notes or ())) or ["There is nothing to fuse."]
    return "\n  ".join([head, *notes])
