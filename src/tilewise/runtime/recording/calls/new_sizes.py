"""The replays that serve many sizes, and the calls that they have served."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.frontends.python.wrapper import MISS
from tilewise.runtime.recording.caches import keep
from tilewise.runtime.recording.calls.replays import Replay
from tilewise.runtime.recording.pending.sizes import SizeHistory

_MOST_REPLAYS, _MOST_TESTING_REPLAYS, _MOST_CALLS = 16, 2, 128
# A script for one size alone saves some microseconds a call, and takes a millisecond to record.
CALLS_FOR_OWN_SCRIPT = 128


class GeneralReplays:
    def __init__(self) -> None:
        self.history = SizeHistory()
        # The latest first, each with whether it tests data, and with a call that has no data.
        self._replays: list[tuple[Replay, bool, tuple[Any, ...]]] = []
        # By their keys and integers: how often each has come, and a call that differs in those.
        self._calls: dict[tuple[Any, ...], list[Any]] = {}

    def add(self, replay: Replay, tests_data: bool, example: tuple[Any, ...]) -> None:
        """One that tests data does work before it misses, so fewer of those are kept."""
        replays = [(replay, tests_data, example), *self._replays]
        surplus = [entry for entry in replays if entry[1]][_MOST_TESTING_REPLAYS:]
        kept = [entry for entry in replays if not any(entry is other for other in surplus)]
        self._replays = kept[:_MOST_REPLAYS]

    @property
    def test_data(self) -> bool:
        return any(entry[1] for entry in self._replays)

    def drop_testing(self) -> None:
        self._replays = [entry for entry in self._replays if not entry[1]]

    def call(self, key: tuple[Any, ...], arguments: tuple[Any, ...], out: Any) -> tuple[Any, bool]:
        """The results or MISS, and whether the call has now earned a script of its own."""
        if not self._replays:
            return MISS, False
        kind = key, *[argument for argument in arguments if type(argument) is int]
        known = self._calls.get(kind)
        if known:
            known[0] += 1
            if known[0] == CALLS_FOR_OWN_SCRIPT:
                return MISS, True
        for replay, _, example in self._replays:
            if (results := replay(arguments, out)) is not MISS:
                if not known:
                    keep(self._calls, kind, [1, example], _MOST_CALLS)
                return results, False
        return MISS, False

    def examples(self) -> Iterator[tuple[Any, ...]]:
        """The arguments of the calls that were served, with no data."""
        for (key, *integers), (_, example) in list(self._calls.items()):
            numbers = iter(integers)
            yield tuple(
                next(numbers) if type(one) is int else _resized(one, part)
                for one, part in zip(example, key[1:], strict=True)
            )


def _resized(argument: Any, key: Any) -> Any:
    """The key of an array ends with its shape."""
    if type(argument) is not np.ndarray or type(key) is not tuple:
        return argument
    return np.broadcast_to(np.zeros((), argument.dtype), tuple(key[-1]))
