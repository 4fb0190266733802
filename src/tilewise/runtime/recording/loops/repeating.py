"""The bodies of a loop, compiled: each runs round after round, until one of its guards fails."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from tilewise.frontends.python.membrane.script import Name
from tilewise.ir.lazy import lazy
from tilewise.runtime.joining.assembler import NotNativeError
from tilewise.runtime.recording.loops.bodies import ALL_ROUNDS, Body, in_python
from tilewise.runtime.recording.loops.loop_numbers import Numbers
from tilewise.runtime.recording.loops.native_rounds import NativeRounds, turned

# For one body. Each new set of layouts takes a native entry, and some milliseconds to make that.
_MOST_ENTRIES, _MOST_TRANSLATIONS = 4, 16
# An entry that ends sooner than this has not paid for its start.
_FEW_ROUNDS = 8


class Rounds:
    """One body. It runs as a script for `patience` rounds, and then natively if it can."""

    def __init__(self, body: Body, patience: int) -> None:
        self.body, self._patience, self._script = body, patience, in_python(body, body.noted)
        self.native_rounds = 0
        self._first_shapes: dict[Name, tuple[int, ...]] = {}
        self._entries: list[NativeRounds] = []
        self._translations = 0 if body.noted else _MOST_TRANSLATIONS
        self.obstacle = "it appends to a list" if body.noted else None
        self._names = [*body.state, *body.given, *(n for line in body.lines for n in line.results)]
        # After this many rounds, the state has dropped all the first arrays that it ever will.
        first = list(range(len(body.state)))
        last = set(turned(first, body.moves, len(first)))
        arrays = set(body.arrays)
        self._warm_up = next(
            n for n in range(len(first) + 1) if set(turned(first, body.moves, n)) & arrays <= last
        )

    @property
    def is_native(self) -> bool:
        return bool(self._entries)

    @lazy
    def _sampling(self) -> Callable[..., int]:
        return in_python(self.body, self._names)

    def __call__(self, state: list[Any], given: Sequence[Any], items: list[Any]) -> int:
        """Changes the state, adds what is noted to the items, and returns the number of rounds."""
        if not (self._entries or self._translations):
            return self._script(state, given, ALL_ROUNDS, items)
        total = self._run(state, given)
        # After so short a run, the next may well be over before an entry has paid for its start.
        self._patience = max(self._patience, _FEW_ROUNDS * (total < _FEW_ROUNDS))
        return total

    def _run(self, state: list[Any], given: Sequence[Any]) -> int:
        first = max(self._warm_up, self._patience)
        total = first and self._script(state, given, first)
        self._patience -= min(total, self._patience)
        if total < first:
            return total
        # Slices that grow have classes of their own while they are short, which get no entries.
        has_waited = not self._entries
        while True:
            count, has_ended = self._natively(state, given)
            total += count
            if has_ended:
                return total
            if count >= _FEW_ROUNDS or not has_waited:
                limit, has_waited = (1, False) if count >= _FEW_ROUNDS else (_FEW_ROUNDS, True)
                total += (count := self._script(state, given, limit))
                if count < limit:
                    return total
                continue
            if not self._translations:
                return total + self._script(state, given, ALL_ROUNDS)
            samples: list[Any] = []
            if not self._sampling(state, given, 1, samples):
                return total
            total, has_waited = total + 1, False
            self._translate(dict(zip(self._names, samples, strict=True)))

    def _natively(self, state: list[Any], given: Sequence[Any]) -> tuple[int, bool]:
        """How many rounds the entries have run, and whether the numbers allow no more."""
        total, has_ended = 0, False
        for native in self._entries:
            count, has_ended = native(state, given)
            total += count
            if has_ended or count >= _FEW_ROUNDS:
                break
        self.native_rounds += total
        return total, has_ended

    def _translate(self, samples: dict[Name, Any]) -> None:
        self._translations = max(self._translations - 1, 0)
        free_axes = {}
        for name in self.body.given:
            shape = samples[name].shape if type(samples[name]) is np.ndarray else ()
            first = self._first_shapes.setdefault(name, shape)
            free_axes[name] = [axis for axis, size in enumerate(shape) if size != first[axis]]
        try:
            native = NativeRounds(self.body, samples, free_axes)
        except NotNativeError as error:
            self._translations, self.obstacle = 0, str(error)
        else:
            self._entries = [native, *self._entries[: _MOST_ENTRIES - 1]]


class _Counting:
    """One body, less its arrays."""

    def __init__(self, body: Body) -> None:
        self.body, self._numbers = body.numbers_alone(), Numbers(body)

    def __call__(self, state: list[Any], given: Sequence[Any], items: list[Any]) -> int:
        count, numbers, _ = self._numbers.after(state, given, ALL_ROUNDS)
        for place, number in numbers:
            state[place] = number
        return count


class Repetition:
    """An array's *origin* is the place that it had in the first state, or None if it is new."""

    def __init__(self, rounds: Sequence[Rounds | _Counting]) -> None:
        self._rounds, bodies = rounds, [one.body for one in rounds]
        self._size = len(bodies[0].state)
        self.given = [name for body in bodies for name in body.given]
        ends = pairwise(accumulate((len(body.given) for body in bodies), initial=0))
        self._turns = list(zip(rounds, starmap(slice, ends), strict=True))
        # Whether no array is handed on twice.
        self._is_simple = all(move is None for body in bodies for move in body.moves)
        self.work = max(body.work for body in bodies)

    @property
    def native_rounds(self) -> int:
        return sum(one.native_rounds for one in self._rounds if isinstance(one, Rounds))

    def counting(self) -> "Repetition | None":
        """The same on the numbers alone, so that a script can test how it ends before it writes."""
        if not all(one.body.is_counted for one in self._rounds):
            return None
        return Repetition([_Counting(one.body) for one in self._rounds])

    def __call__(self, *operands: Any) -> list[Any]:
        """From the state and what is given, to the last state, items, origins and count."""
        state: list[Any] = list(operands[: self._size])
        origins: list[int | None] = list(range(self._size))
        items: list[Any] = []
        count = self.run(state, origins, operands[self._size :], items)
        return [*state, items, origins, count]

    def run(
        self, state: list[Any], origins: list[int | None], given: Sequence[Any], items: list[Any]
    ) -> int:
        """Changes all but what is given. Returns the number of rounds."""
        total = idle = turn = 0
        first, first_origins = [*state], [*origins]
        try:
            while idle < len(self._turns):
                rounds, part = self._turns[turn]
                if count := rounds(state, given[part], items):
                    origins[:] = turned(
                        origins, rounds.body.moves, min(count, 1) if self._is_simple else count
                    )
                total, idle = total + count, 1 if count else idle + 1
                turn = (turn + 1) % len(self._turns)
        except BaseException:  # The count is lost, and the arrays must tell for themselves.
            known = dict(zip(map(id, first), first_origins, strict=True))
            origins[:] = [known.get(id(array)) for array in state]
            raise
        return total
