"""The bodies of a loop, compiled: each runs round after round, until one of its guards fails."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewise.frontends.python.membrane.script import Line, Name, Source, Work, without_unused

# (the state, which it changes, what the body is given) to the number of rounds that it has run.
Rounds: TypeAlias = Callable[[list[Any], Sequence[Any]], int]


class Body(NamedTuple):
    # What changes from round to round, and what stands for each at the end of one.
    state: tuple[Name, ...]
    ends: tuple[Any, ...]
    # For each array that is just handed on, its place in the state before.
    moves: tuple[int | None, ...]
    given: tuple[Name, ...]
    # Lines on numbers alone, those up to the last that may miss, and the rest.
    early: list[Line]
    doubtful: list[Line]
    certain: list[Line]
    work: Work

    @property
    def lines(self) -> list[Line]:
        return [*self.early, *self.doubtful, *self.certain]

    def numbers_alone(self) -> "Body | None":
        """One that runs as many rounds, and touches no array. None if the data has a say."""
        pairs = list(zip(self.state, self.ends, strict=True))
        is_late = any(type(end) is Name and end.is_late for name, end in pairs if name.moves)
        if self.doubtful or is_late:
            return None
        ends = tuple(end if name.moves else name for name, end in pairs)
        used = {id(one) for line in self.early for one in line.operands}.union(map(id, ends))
        given = tuple(name for name in self.given if id(name) in used)
        return self._replace(ends=ends, given=given, certain=[])


def in_python(body: Body) -> Rounds:
    needed = set(map(id, body.ends))
    certain = without_unused(body.certain, needed)
    guarded = without_unused([*body.early, *body.doubtful], needed)
    source = Source([*guarded, *certain], (*body.state, *body.ends, *body.given))
    state, ends, given = (source.listed(part) for part in (body.state, body.ends, body.given))
    return source.function(  # type: ignore[no-any-return]
        "def script(state, given):",
        f" [{state}], [{given}], count = state, given, 0",
        " try:",
        "  while True:",
        "   try:",
        "    pass",
        *source.statements(range(len(guarded)), "    ", "return count"),
        "   except Exception:",
        "    return count",
        *source.statements(range(len(guarded), len(guarded) + len(certain)), "   ", ""),
        f"   {state} count = {ends} count + 1",
        " finally:",
        f"  state[:] = [{state}]",
    )


class Repetition:
    """An array's *origin* is the place that it had in the first state, or None if it is new."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self._bodies, self._size = bodies, len(bodies[0].state)
        self._rounds = list(map(in_python, bodies))
        self.is_native = False
        self.given = [name for body in bodies for name in body.given]
        self.work = max(body.work for body in bodies)
        self._latest: tuple[str, Any] = "", None

    def counting(self) -> "Repetition | None":
        """The same on the numbers alone, so that a script can test how it ends before it writes."""
        bodies = [numbers for body in self._bodies if (numbers := body.numbers_alone())]
        return Repetition(bodies) if len(bodies) == len(self._bodies) else None

    def __call__(self, *operands: Any) -> list[Any]:
        """From the state and what is given, to the origins and the last state."""
        state: list[Any] = list(operands[: self._size])
        origins: list[int | None] = list(range(self._size))
        self.run(state, origins, operands[self._size :])
        return [origins, *state]

    def count(self, *operands: Any) -> list[Any]:
        """The same, remembered for plain numbers, as most calls have those of the last."""
        if not all(one is None or type(one) in (int, float) for one in operands):
            return self(*operands)
        key, latest = repr(operands), self._latest
        if key != latest[0]:
            self._latest = latest = key, self(*operands)
        return latest[1]  # type: ignore[no-any-return]

    def run(self, state: list[Any], origins: list[int | None], given: Sequence[Any]) -> int:
        """Changes the first two. Returns the number of rounds."""
        total, idle, turn, first = 0, 0, 0, 0
        arrays = list(state), list(origins)
        try:
            while idle < len(self._bodies):
                body = self._bodies[turn]
                count = self._rounds[turn](state, given[first : first + len(body.given)])
                _move(origins, body.moves, count)
                total, idle = total + count, 1 if count else idle + 1
                turn = (turn + 1) % len(self._bodies)
                first = first + len(body.given) if turn else 0
        except BaseException:  # The count is lost, and the arrays must tell for themselves.
            known = {id(array): origin for array, origin in zip(*arrays, strict=True)}
            origins[:] = [known.get(id(array)) for array in state]
            raise
        return total


def _move(origins: list[int | None], moves: Sequence[int | None], count: int) -> None:
    """The origins soon go round in a cycle."""
    seen: list[list[int | None]] = []
    now = list(origins)
    while len(seen) < count and now not in seen:
        seen.append(now)
        now = [None if move is None else now[move] for move in moves]
    if len(seen) < count:
        first = seen.index(now)
        now = seen[first + (count - first) % (len(seen) - first)]
    origins[:] = now
