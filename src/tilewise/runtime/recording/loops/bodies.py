"""The body of a loop: the lines of one round, and those lines as a loop in Python."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewise.frontends.python.membrane.script import Line, Name, Source, Work, without_unused

# As the most rounds to run.
ALL_ROUNDS = -1
# In a body, the list of what the round has written over so far.
SAVED = Name()
_SYMBOLS = {
    id(getattr(operator, name)): symbol
    for name, symbol in zip(("add", "sub", "mul", "lt", "gt"), "+-*<>", strict=True)
}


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


def _spelled(line: Line) -> Line:
    """An operator takes a fraction of the time of a call."""
    symbol = line.template == "{0}({1}, {2}, )" and _SYMBOLS.get(id(line.operands[0]))
    return line._replace(template=f"{{1}} {symbol} {{2}}") if symbol else line


def in_python(body: Body, noted: Sequence[Any] = ()) -> Callable[..., int]:
    """A function of (the state, what is given, the most rounds), which changes the first.

    It returns the number of rounds. With `noted`, it takes a list too, and adds those in each.
    """
    kept = (*body.ends, *noted)
    needed = set(map(id, kept))
    certain = without_unused(body.certain, needed)
    guarded = [*map(_spelled, without_unused([*body.early, *body.doubtful], needed))]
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
        f"   {state}count = {ends}count + 1",
        " finally:",
        f"  state[:] = [{state}]",
        *[f" {source.text(_restore)}({saved})"] * has_saves,
        " return count",
    )
