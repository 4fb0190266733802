"""A script: what one run of a function read and computed, as straight-line Python.

Its *guards* test all that the run's path depended on. While they hold, running the script is the
same as running the function. Values enter the text only as names, so users' text stays data.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from types import BuiltinFunctionType, CodeType
from typing import Any, NamedTuple

from tilewise.frontends.python.wrapper import MISS

# Python takes some 20 microseconds to compile each.
_MOST_LINES = 5000


# The lines that the quicker forms of a replay know again.
ITEM, CELL, ABSENT_GUARD = "{0}[{1}]", "{0}.cell_contents", "{0} not in {1}"
CODE_GUARD, DEFAULTS_GUARD = "{0}.__code__ is {1}", "{0}.__defaults__ is {1}"
WRITABLE_GUARD = "{0}.flags.writeable"
DTYPE_GUARD = "type({0}) is {1} and {0}.dtype == {2}"
LAYOUT_GUARD = DTYPE_GUARD + " and {0}.shape == {3}"
ARRAY_GUARD = LAYOUT_GUARD + " and {0}.strides == {4}"


class Name:
    """A variable of a script."""

    __slots__ = ("is_constant", "is_general", "is_late", "is_sure", "moves", "varies")

    def __init__(self, is_late: bool = False, varies: bool = True, is_sure: bool = False) -> None:
        # Whether it depends on the elements of an array, or on the arguments at all.
        self.is_late, self.varies = is_late, varies
        # Whether its type and layout need no guard.
        self.is_sure = is_sure
        # Whether it is a size that other guards have fixed, or follows from such alone.
        self.is_constant = False
        # Whether it is a size that has been seen to vary, or follows from one.
        self.is_general = False
        # Whether it follows from a number that changes in each round of a loop.
        self.moves = False


ARGUMENTS, OUT = Name(), Name()


class Work(IntEnum):
    """What a step does with the elements of arrays."""

    NONE = auto()
    # Nothing: it tests where they lie.
    MEASURES = auto()
    # Nothing, but its result is a new object that may be changed.
    MAKES = auto()
    # Nothing, and it can't fail: it makes a view, or puts its operands in a container.
    ARRANGES = auto()
    # It reads them, and may raise an error or give a result of any type.
    READS = auto()
    # It reads them, and its operands' layouts decide how that ends.
    COMPUTES = auto()
    # It changes an array that the run has made.
    UPDATES = auto()
    # It changes something for good. The second kind may raise an error before it does.
    WRITES = auto()
    WRITES_OR_FAILS = auto()


class Line(NamedTuple):
    # With {0}, {1} and so on for the operands, each a `Name` or else a constant.
    template: str
    operands: tuple[Any, ...]
    # A guard has none.
    results: tuple[Name, ...] = ()
    work: Work = Work.NONE
    # The arrays that it writes to, if those are all that it changes.
    targets: tuple[Any, ...] = ()

    @property
    def may_miss(self) -> bool:
        return self.work not in (Work.ARRANGES, Work.COMPUTES, Work.UPDATES, Work.WRITES)


def blanks(count: int, first: int = 0) -> str:
    """Part of a template: that many operands, each with a comma after it."""
    return "".join(f"{{{place}}}, " for place in range(first, first + count))


def _is_constant(operand: Any) -> bool:
    if type(operand) is BuiltinFunctionType:
        return operand.__module__ in ("_operator", "math")
    return operand.is_constant if type(operand) is Name else type(operand) in (int, float)


class Script:
    """Early lines run first, whatever their place, since no write to an array can change them."""

    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open
        self.early: list[Line] = []
        self.late: list[Line] = []
        # How many of the late lines may end in a miss. None of those follows a write.
        self.doubtful = 0
        self.has_written = False
        # Whether guards of data are still to come, which no write may precede.
        self.has_assumptions = False
        # Why the function must run at each call.
        self.obstacle: str | None = None
        self._known: dict[Hashable, tuple[Name, ...]] = {}
        # While a round of a loop is written, the script around it.
        self.outer: Script | None = None

    def nest(self) -> None:
        """Until `unnest`, lines go to a new script, which is open even if this one is not."""
        outer = copy.copy(self)
        vars(self).update(vars(Script(True)), outer=outer)

    def unnest(self) -> "Script":
        assert self.outer
        inner = copy.copy(self)
        vars(self).update(vars(self.outer))
        return inner

    def close(self, obstacle: str) -> None:
        self.is_open, self.obstacle = False, self.obstacle or obstacle

    def step(self, template: str, *operands: Any, work: Work = Work.NONE) -> Name:
        return self._add(template, operands, 1, work)[0] if self.is_open else Name()

    def steps(self, count: int, template: str, *operands: Any, work: Work) -> Sequence[Name]:
        """One step whose result is a sequence of that length."""
        if not self.is_open:
            return [Name() for _ in range(count)]
        return self._add(f"*{template}", operands, count, work)

    def note_targets(self, targets: Iterable[Any]) -> None:
        """Of the latest step."""
        if self.is_open and (targets := tuple(targets)):
            self.late[-1] = self.late[-1]._replace(targets=targets)

    def guard(self, template: str, *operands: Any) -> None:
        if self.is_open and Name in map(type, operands):
            self._add(template, operands, 0, Work.NONE)

    def require(self, template: str, *operands: Any) -> None:
        """A guard on constants whose state may change."""
        if self.is_open:
            self._add(template, operands, 0, Work.NONE)

    def guard_placement(self, template: str, *operands: Any) -> None:
        """A guard on where arrays lie, which is no test of their elements."""
        if self.is_open:
            self._add(template, operands, 0, Work.MEASURES)

    def guard_layout(self, array: Any, kind: type, dtype: Any, shape: Any) -> None:
        self.require(LAYOUT_GUARD, array, kind, dtype, shape)

    def _add(
        self, template: str, operands: tuple[Any, ...], count: int, work: Work
    ) -> tuple[Name, ...]:
        key = (template, *map(id, operands))
        if work is Work.NONE and key in self._known:
            return self._known[key]
        names = [operand for operand in operands if type(operand) is Name]
        if not count and template.startswith("type(") and names and names[0].is_sure:
            return ()
        results = tuple([Name(False, False, work >= Work.COMPUTES) for _ in range(count)])
        self._known[key] = results
        self.append(Line(template, operands, results, work))
        for result in results if names and results and not results[0].is_late else ():
            result.is_constant = all(map(_is_constant, operands))
            result.is_general = any(name.is_general for name in names)
        return results

    def append(self, line: Line) -> None:
        """Its results get what follows from its operands."""
        if not self.is_open:
            return
        is_late, varies, moves = line.work >= Work.READS, False, False
        for name in (*line.operands, *line.results):
            if type(name) is Name:
                is_late, varies = is_late or name.is_late, varies or name.varies
                moves = moves or name.moves
        for name in line.results:
            name.is_late, name.varies, name.moves = is_late, varies or is_late, moves
        if line.work >= Work.WRITES and self.has_assumptions:
            self.close("it updates an array before its tests of data are done")
        if is_late and line.may_miss:
            self.doubtful = len(self.late) + 1
            if self.has_written:
                self.close(
                    "it goes on in NumPy, or tests a value, after an update or a random draw"
                )
        # A loop's body undoes its writes if it misses.
        self.has_written |= line.work >= Work.WRITES and not self.outer
        (self.late if is_late else self.early).append(line)
        if len(self.early) + len(self.late) > _MOST_LINES:
            self.close(f"it takes more than {_MOST_LINES:,} steps")


def without_unused(lines: Sequence[Line], needed: set[int]) -> list[Line]:
    """`needed` has the identities of the names that later lines use, and gets those of these."""
    kept = []
    for line in reversed(lines):
        if line.work is not Work.ARRANGES or not needed.isdisjoint(map(id, line.results)):
            kept.append(line)
            needed.update(map(id, line.operands))
    return kept[::-1]


class Source:
    """The text of a function that runs these lines. The names in `kept` outlive their last use."""

    def __init__(self, lines: Sequence[Line], kept: Iterable[Any]) -> None:
        self._lines = lines
        self._namespace: dict[str, Any] = {"MISS": MISS}
        self._texts = {id(ARGUMENTS): "arguments", id(OUT): "out"}
        self._last_use = {id(op): place for place, line in enumerate(lines) for op in line.operands}
        self._last_use.update(dict.fromkeys(map(id, kept), len(lines)))

    def text(self, operand: Any) -> str:
        texts = self._texts
        if id(operand) not in texts:
            texts[id(operand)] = f"v{len(texts)}"
            if type(operand) is not Name:
                self._namespace[texts[id(operand)]] = operand
        return texts[id(operand)]

    def listed(self, operands: Iterable[Any]) -> str:
        return "".join(f"{self.text(operand)}, " for operand in operands)

    def statements(self, places: range, indent: str, miss: str) -> Iterator[str]:
        text, last_use = self.text, self._last_use
        for place in places:
            template, operands, results, work, _ = self._lines[place]
            expression = template.removeprefix("*").format(*map(text, operands))
            if not results:
                yield f"{indent}if not ({expression}): {miss}"
            elif work >= Work.COMPUTES and not any(id(name) in last_use for name in results):
                yield indent + expression
            else:
                names = ", ".join(map(text, results)) + ("," if template.startswith("*") else "")
                yield f"{indent}{names} = {expression}"
            # A large array must not outlive its last use.
            for name in dict.fromkeys(op for op in operands if type(op) is Name and op.is_late):
                if last_use[id(name)] == place:
                    yield f"{indent}del {text(name)}"

    def function(self, *rows: str) -> Any:
        """The rows define `script`."""
        exec(_code("\n".join(rows)), self._namespace)
        # Python specializes code for one set of globals, so each script needs a copy of its own.
        script: Any = self._namespace.pop("script")
        script.__code__ = script.__code__.replace()
        return script


def compiled(
    guarded: Iterable[Line], certain: Iterable[Line], result: Line
) -> Callable[[tuple[Any, ...], Any], Any]:
    """A function of (arguments, out). An error in the guarded lines is a miss."""
    needed = set(map(id, result.operands))
    certain = without_unused(list(certain), needed)
    guarded = without_unused(list(guarded), needed)
    source = Source([*guarded, *certain], result.operands)
    return source.function(  # type: ignore[no-any-return]
        "def script(arguments, out):",
        " try:",
        "  pass",
        *source.statements(range(len(guarded)), "  ", "return MISS"),
        " except Exception:",
        "  return MISS",
        *source.statements(range(len(guarded), len(guarded) + len(certain)), " ", ""),
        f" return {result.template.format(*map(source.text, result.operands))}",
    )


@lru_cache(maxsize=256)
def _code(source: str) -> CodeType:
    """Calls that differ only in their sizes have the same text."""
    return compile(source, "<tilewise script>", "exec")
