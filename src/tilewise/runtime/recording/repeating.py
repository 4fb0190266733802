"""The bodies of a loop, compiled: each runs round after round, until one of its guards fails."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewise.frontends.python.membrane.script import Line, Name, Source, Work, without_unused
from tilewise.ir.lazy import lazy
from tilewise.runtime.cpu.rounds import NotNativeError
from tilewise.runtime.recording.native_rounds import NativeRounds, turned
from tilewise.runtime.recording.segments import keep

_ALL_ROUNDS = -1
# For one body. Each new set of layouts takes a native entry, and some milliseconds to make that.
_MOST_ENTRIES, _MOST_TRANSLATIONS, _MOST_TABLES = 4, 16, 32
# An entry that ends sooner than this, while the loop goes on, does not fit.
_FEWEST_NATIVE_ROUNDS = 4


# In a body, the list of what the round has written over so far.
SAVED = Name()


def _save(saved: list[Any], target: Any) -> None:
    saved.append((target, target.copy()))


def _restore(saved: list[Any]) -> None:
    for target, contents in reversed(saved):
        target[...] = contents


def with_saves(line: Line) -> list[Line]:
    """For a line after which the round may still miss. Its writes must then be undone."""
    saves = (("{0}({1}, {2})", (_save, SAVED, target)) for target in line.targets)
    return [*(Line(*save, (Name(True),), Work.COMPUTES) for save in saves), line]


class Body(NamedTuple):
    # What changes from round to round, and what stands for each at the end of one.
    state: tuple[Name, ...]
    ends: tuple[Any, ...]
    # For each array that is just handed on, its place in the state before.
    moves: tuple[int | None, ...]
    # The places of Python's numbers, and the first place of each array.
    numbers: tuple[int, ...]
    arrays: tuple[int, ...]
    # Each further place of an array, with its first.
    shared: tuple[tuple[int, int], ...]
    given: tuple[Name, ...]
    # What each round appends to lists.
    noted: tuple[Any, ...]
    # Lines on numbers alone, those up to the last that may miss, and the rest.
    early: list[Line]
    doubtful: list[Line]
    certain: list[Line]
    work: Work

    @property
    def lines(self) -> list[Line]:
        return [*self.early, *self.doubtful, *self.certain]

    @property
    def is_counted(self) -> bool:
        """Whether the numbers alone decide how often it runs."""
        ends = (self.ends[place] for place in self.numbers)
        return not (self.doubtful or any(type(end) is Name and end.is_late for end in ends))

    def numbers_alone(self) -> "Body":
        """One that touches no array."""
        pairs = enumerate(zip(self.state, self.ends, strict=True))
        ends = tuple(end if place in self.numbers else name for place, (name, end) in pairs)
        used = {id(one) for line in self.early for one in line.operands}.union(map(id, ends))
        given = tuple(name for name in self.given if id(name) in used)
        return self._replace(ends=ends, given=given, noted=(), doubtful=[], certain=[])


def _in_python(body: Body, noted: Sequence[Any] = ()) -> Callable[..., int]:
    """A function of (the state, what is given, the most rounds), which changes the first.

    It returns the number of rounds. With `noted`, it takes a list too, and adds those in each.
    """
    kept = (*body.ends, *noted)
    needed = set(map(id, kept))
    certain = without_unused(body.certain, needed)
    guarded = without_unused([*body.early, *body.doubtful], needed)
    source = Source([*guarded, *certain], (*body.state, *body.given, *kept))
    state, ends, given = (source.listed(part) for part in (body.state, body.ends, body.given))
    saved, has_saves = source.text(SAVED), any(line.targets for line in body.doubtful)
    return source.function(  # type: ignore[no-any-return]
        "def script(state, given, limit, items=None):",
        f" [{state}], [{given}], count, {saved} = state, given, 0, []",
        " try:",
        "  while count != limit:",
        "   try:",
        "    pass",
        *source.statements(range(len(guarded)), "    ", "break"),
        "   except Exception:",
        "    break",
        *source.statements(range(len(guarded), len(guarded) + len(certain)), "   ", ""),
        *[f"   {saved}.clear()"] * has_saves,
        *[f"   items += {source.listed(noted)}"] * bool(noted),
        f"   {state} count = {ends} count + 1",
        " finally:",
        f"  state[:] = [{state}]",
        *[f" {source.text(_restore)}({saved})"] * has_saves,
        " return count",
    )


def _key(operands: Sequence[Any]) -> str | None:
    """Equal only for the very same numbers. None if one is anything else."""
    is_plain = all(one is None or type(one) in (int, float) for one in operands)
    return repr(operands) if is_plain else None


class _Tables:
    """The numbers of the next rounds. Most calls of a kernel have those of an earlier one."""

    def __init__(self, body: Body, columns: Sequence[Name]) -> None:
        numbers = body.numbers_alone()
        self._run, self._places = _in_python(numbers, columns), body.numbers
        self._given = list(map(body.given.index, numbers.given))
        self._width = len(columns)
        self._known: dict[str, Any] = {}

    def __call__(self, state: list[Any], given: Sequence[Any], limit: int) -> tuple[Any, int, Any]:
        """The table as words, how many rows it has, and the numbers after those, by place."""
        given = [given[place] for place in self._given]
        key = _key([limit, *given, *[state[place] for place in self._places]])
        if (found := self._known.get(key or "")) is None:
            state, items = list(state), list[Any]()
            count = self._run(state, given, limit, items)
            table = np.empty(len(items), np.int64)
            for column, first in enumerate(items[: self._width]):
                words = table.view(type(first)) if type(first) is float else table
                words[column :: self._width] = items[column :: self._width]
            found = table, count, [(place, state[place]) for place in self._places]
            if key:
                keep(self._known, key, found, _MOST_TABLES)
        return found


class Rounds:
    """One body. It runs as a script for `patience` rounds, and then natively if it can."""

    def __init__(self, body: Body, patience: int | None) -> None:
        self.body, self._patience, self._script = body, patience or 0, _in_python(body, body.noted)
        self._entries: list[NativeRounds] = []
        self._translations = 0 if patience is None or body.noted else _MOST_TRANSLATIONS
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
        return _in_python(self.body, self._names)

    def __call__(self, state: list[Any], given: Sequence[Any], items: list[Any]) -> int:
        """Changes the state, adds what is noted to the items, and returns the number of rounds."""
        if not (self._entries or self._translations):
            return self._script(state, given, _ALL_ROUNDS, items)
        first = max(self._warm_up, self._patience)
        total = first and self._script(state, given, first)
        self._patience -= min(total, self._patience)
        if total < first:
            return total
        while True:
            before = total
            for native in self._entries:
                count, has_ended = native(state, given)
                total += count
                if has_ended:
                    return total
            fits = total - before >= _FEWEST_NATIVE_ROUNDS
            if not (fits or self._translations):
                return total + self._script(state, given, _ALL_ROUNDS)
            samples: list[Any] = []
            if not self._sampling(state, given, 1, samples):
                return total
            total += 1
            if not fits:
                self._translate(dict(zip(self._names, samples, strict=True)))

    def _translate(self, samples: dict[Name, Any]) -> None:
        self._translations = max(self._translations - 1, 0)
        try:
            native = NativeRounds(self.body, samples, partial(_Tables, self.body))
        except NotNativeError as error:
            self._translations, self.obstacle = 0, str(error)
        else:
            self._entries = [native, *self._entries[: _MOST_ENTRIES - 1]]


class Repetition:
    """An array's *origin* is the place that it had in the first state, or None if it is new."""

    def __init__(self, rounds: Sequence[Rounds]) -> None:
        self._rounds, bodies = rounds, [one.body for one in rounds]
        self._size = len(bodies[0].state)
        self.given = [name for body in bodies for name in body.given]
        self.work = max(body.work for body in bodies)
        self._latest: tuple[str | None, Any] = None, None

    def counting(self) -> "Repetition | None":
        """The same on the numbers alone, so that a script can test how it ends before it writes."""
        if not all(one.body.is_counted for one in self._rounds):
            return None
        return Repetition([Rounds(one.body.numbers_alone(), None) for one in self._rounds])

    def __call__(self, *operands: Any) -> list[Any]:
        """From the state and what is given, to the last state, items, origins and count."""
        state: list[Any] = list(operands[: self._size])
        origins: list[int | None] = list(range(self._size))
        items: list[Any] = []
        count = self.run(state, origins, operands[self._size :], items)
        return [*state, items, origins, count]

    def count(self, *operands: Any) -> list[Any]:
        """The same, remembered for plain numbers, as most calls have those of the last."""
        key, latest = _key(operands), self._latest
        if key is None:
            return self(*operands)
        if key != latest[0]:
            self._latest = latest = key, self(*operands)
        return latest[1]  # type: ignore[no-any-return]

    def run(
        self, state: list[Any], origins: list[int | None], given: Sequence[Any], items: list[Any]
    ) -> int:
        """Changes all but what is given. Returns the number of rounds."""
        total = idle = turn = first = 0
        known = {
            id(array): origin
            for array, origin in zip(state, origins, strict=True)
            if origin is not None
        }
        try:
            while idle < len(self._rounds):
                rounds = self._rounds[turn]
                count = rounds(state, given[first : first + len(rounds.body.given)], items)
                origins[:] = turned(origins, rounds.body.moves, count)
                total, idle = total + count, 1 if count else idle + 1
                turn = (turn + 1) % len(self._rounds)
                first = first + len(rounds.body.given) if turn else 0
        except BaseException:  # The count is lost, and the arrays must tell for themselves.
            origins[:] = [known.get(id(array)) for array in state]
            raise
        return total
