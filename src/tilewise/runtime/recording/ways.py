"""From one recorded run: the way that later calls take, and the words for it."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.frontends.python.membrane.crossing import Abandoned
from tilewise.runtime.recording.recorder import Recorder
from tilewise.runtime.recording.segments import keep

_MOST_FAMILIES, _MOST_NEEDLESS = 64, 8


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


class Churn:
    """Notices calls that are each new in a size, a label or a count, and gain nothing by a record.

    Only calls whose bits the plain function would match count for that.
    """

    def __init__(self) -> None:
        self._needless: dict[Hashable, int] = {}

    def note(self, arguments: Sequence[Any], run: Run, way: str) -> None:
        recorder, ledger, family = run.recorder, run.recorder.ledger, _family(arguments)
        is_slight = ledger.is_exact and ledger.is_large and not ledger.pays_for_a_script()
        is_needless = way == "plain" or (way == "replay" and is_slight)
        is_free = not (recorder.must_fuse or recorder.libraries)
        count = self._needless.get(family, 0) + 1 if is_needless and is_free else 0
        keep(self._needless, family, count, _MOST_FAMILIES)

    def is_high(self, arguments: Sequence[Any]) -> bool:
        return self._needless.get(_family(arguments), 0) >= _MOST_NEEDLESS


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
