"""One round of a Python loop, recorded so that its lines can stand for every later round.

The variables that change are given new names at the start of the round. If the round leaves them
as it found them, but for their values, its lines are a *body*: while the body's guards hold, Python
would take the same steps again. Otherwise the lines join the script as any others do.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.instances import is_inside
from tilewise.frontends.python.membrane.proxies import Handle, Proxy, proxy_of
from tilewise.frontends.python.membrane.script import (
    ARGUMENTS,
    DTYPE_GUARD,
    WRITABLE_GUARD,
    Line,
    Name,
    Script,
    Work,
    blanks,
    compiled,
    without_unused,
)
from tilewise.frontends.python.membrane.variables import Variables
from tilewise.frontends.python.membrane.vocabulary import NUMBERS
from tilewise.runtime.recording.inference.typed import fixed
from tilewise.runtime.recording.loops.bodies import SAVED, Body, with_saves
from tilewise.runtime.recording.pending.operands import is_array
from tilewise.runtime.recording.pending.values import FRESH, Value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_MOST_ITEMS_IN_A_SCRIPT = 10_000
_HAS_ALIAS = "an array that it hands on shares memory with another"


class NotRepeatedError(Exception):
    """Its text says why, as the end of a sentence about the loop."""


def real_of(inner: Any) -> Any:
    """Of a number, or of a settled array."""
    if type(inner) is not Proxy:
        return inner
    return inner._tw.node.array if is_array(inner) else inner._tw.value


def operand_of(inner: Any) -> Any:
    """What stands for such a value in a line."""
    if type(inner) is not Proxy:
        return inner
    return inner._tw.node.operand if is_array(inner) else inner._tw.name or inner._tw.value


def is_late(inner: Any) -> bool:
    """Whether it follows from the elements of an array."""
    return is_array(inner) or (type(name := operand_of(inner)) is Name and name.is_late)


def has_memory(inner: Any) -> bool:
    return is_array(inner) and inner._tw.node.typed.kind is np.ndarray


def _renamed(recorder: "Recorder", model: Any, real: Any, name: Name) -> Proxy:
    """The proxy of a value that has the model's type."""
    if not is_array(model):
        return proxy_of(Handle(recorder, real, name))
    value = Value(model._tw.node.typed, real, name, None, model._tw.node.is_data)
    value.root = FRESH
    return recorder.arrays.proxy(value)


def _names_in(lines: Iterable[Line]) -> Iterator[Name]:
    return (one for line in lines for one in line.operands if type(one) is Name)


def _sharing(leaves: Sequence[Any]) -> list[int]:
    """For each, the first place of the same array."""
    first: dict[int, int] = {}
    return [
        first.setdefault(id(leaf._tw.node), place) if has_memory(leaf) else place
        for place, leaf in enumerate(leaves)
    ]


def _settle(recorder: "Recorder") -> None:
    recorder.arrays.settle_all()
    recorder.arrays.rebase_all()


def _check_carried(inner: Any) -> None:
    if not is_array(inner):
        kind = inner._tw.kind if is_inside(inner) else type(real_of(inner))
        if kind not in NUMBERS:
            raise NotRepeatedError(f"each round has another {kind.__name__}")
    elif inner._tw.owner is not None or inner._tw.refusal or inner._tw.node.array is None:
        raise NotRepeatedError("it hands a view on from round to round")
    elif has_memory(inner) and not real_of(inner).flags.writeable:
        raise NotRepeatedError("it hands a read-only array on from round to round")


class Round:
    """`places` are those of the leaves that change."""

    def __init__(self, recorder: "Recorder", variables: Variables, places: Sequence[int]) -> None:
        self._recorder, self.places = recorder, places
        for value in list(recorder.books.kept):
            recorder.books.release(value)
        _settle(recorder)
        self.originals = [variables.leaves[place] for place in places]
        for inner in self.originals:
            _check_carried(inner)
        self._sharing = _sharing(self.originals)
        self._arrays = list(
            dict.fromkeys(one._tw.node for one in self.originals if has_memory(one))
        )
        self._check_apart()
        self._known, self._values = _reachable(recorder, variables.leaves)

        # No guard is written for what a kernel has made, and none is needed for these arrays.
        self._names = [Name(is_array(one), True, is_array(one)) for one in self.originals]
        self._carried: list[Proxy] = []
        for inner, name, first in zip(self.originals, self._names, self._sharing, strict=True):
            name.moves = not is_array(inner)
            if first < len(self._carried):
                self._carried.append(self._carried[first])
                continue
            self._carried.append(_renamed(recorder, inner, real_of(inner), name))
            if has_memory(inner):
                self._carried[-1]._tw.node.root = inner._tw.node.root or inner._tw.node
        variables.assign(dict(zip(places, self._carried, strict=True)))
        self._start, self._containers = variables.summary(), list(variables.containers.values())
        self._lengths = {name: len(items) for name, items in variables.lists.items()}
        self._copies, self._atoms = recorder.copies(), recorder.sizes.atom_count
        self._saved, self._uses = recorder.ledger.saved, recorder.uses
        self._array_steps = recorder.ledger.array_steps
        recorder.script.nest()

    @property
    def _outside(self) -> list[Value]:
        """The caller's arrays among those that change places."""
        return [value.root or value for value in self._arrays if value.root is not FRESH]

    def _check_apart(self) -> None:
        for place, value in enumerate(self._arrays):
            if any(self._recorder.arrays.overlap(value, other) for other in self._arrays[:place]):
                raise NotRepeatedError(_HAS_ALIAS)
        for root in self._outside:
            self._recorder.script.require(WRITABLE_GUARD, root.operand)

    def drop(self) -> None:
        """The round's lines are to run once, as any others."""
        self._join(self._recorder.script.unnest())

    def _join(self, inner: Script) -> None:
        script = self._recorder.script
        for original, name in zip(self.originals, self._names, strict=True):
            work = Work.ARRANGES if is_array(original) else Work.NONE
            script.append(Line("{0}", (operand_of(original),), (name,), work))
        for line in (*inner.early, *inner.late):
            script.append(line)
        script.has_assumptions = False
        if inner.obstacle:
            script.close(inner.obstacle)

    def finish(self, variables: Variables) -> tuple[Body, tuple[Any, ...]]:
        """The body, and the real values of what it is given. An error drops the round."""
        recorder = self._recorder
        try:
            _settle(recorder)
            ends, moves = self._ends(variables)
            self._find_items(variables)
        except BaseException:
            self.drop()
            raise
        recorder.sizes.write_guards(is_last=False)
        inner = recorder.script.unnest()
        try:
            if inner.obstacle:
                raise NotRepeatedError(inner.obstacle)
            hoisted, body = self._split(inner, tuple(map(operand_of, ends)), moves)
            values = self._given(hoisted, body)
            guards = self._check_aliases(hoisted, body, values, ends)
        except BaseException:
            self._join(inner)
            raise
        for line in (*hoisted, *guards):
            recorder.script.append(line)
        moving = {*self._names, *(name for line in body.lines for name in line.results)}
        recorder.sizes.retire(self._atoms, moving)
        recorder.keep_copies(self._copies)
        if self._outside and body.work is Work.UPDATES:
            recorder.before_change("it updates an array")
            body = body._replace(work=Work.WRITES)
        self.saved, self.uses = recorder.ledger.saved - self._saved, recorder.uses - self._uses
        has_no_arrays = not any(map(has_memory, ends))
        self.is_scalar = has_no_arrays and recorder.ledger.array_steps == self._array_steps
        return body, tuple(values[name] for name in body.given)

    def last_state(
        self,
        ends: Sequence[Any],
        reals: Sequence[Any],
        origins: Sequence[int | None],
        names: Sequence[Name],
    ) -> dict[int, Proxy]:
        """The proxies for the changing places, once the loop has run. `ends` are this round's."""
        recorder, state = self._recorder, list[Proxy]()
        for original in filter(has_memory, self.originals):
            recorder.remember(real_of(original), original, original._tw.node.name)
        for end, real, origin, name, first in zip(
            ends, reals, origins, names, self._sharing, strict=True
        ):
            if first < len(state):
                state.append(state[first])
            elif origin is not None and has_memory(end):
                state.append(self.originals[origin])
                state[-1]._tw.node.is_data |= end._tw.node.is_data
            else:
                state.append(_renamed(recorder, end, real, name))
        return dict(zip(self.places, state, strict=True))

    def _find_items(self, variables: Variables) -> None:
        """What the round has appended to lists: numbers, new arrays, and tuples of those."""
        self._added = {
            name: items[self._lengths[name] :] for name, items in variables.lists.items()
        }
        added = (one for items in self._added.values() for one in items)
        self.items = [part for one in added for part in (one if type(one) is tuple else [one])]
        for item in self.items:
            _check_carried(item)
            if has_memory(item) and (item._tw.node.root is not FRESH or self._outside):
                raise NotRepeatedError("it appends an array from outside to a list")
            if is_array(item):
                item._tw.node.typed = fixed(item._tw.node.typed)

    def extend_lists(self, variables: Variables, reals: Sequence[Any], name: Name) -> None:
        """The lists get the items of all rounds, which `name` stands for."""
        if not reals:
            return
        recorder = self._recorder
        if len(reals) > _MOST_ITEMS_IN_A_SCRIPT:
            recorder.script.close(
                f"it appends more than {_MOST_ITEMS_IN_A_SCRIPT:,} items to lists"
            )
        names = recorder.script.steps(len(reals), "{0}", name, work=Work.COMPUTES)
        items = map(partial(_renamed, recorder), cycle(self.items), reals, names)
        for key, length in self._lengths.items():
            del variables.lists[key][length:]
        for _ in range(len(reals) // len(self.items)):
            for key, added in self._added.items():
                variables.lists[key] += [
                    tuple(islice(items, len(one))) if type(one) is tuple else next(items)
                    for one in added
                ]

    def _ends(self, variables: Variables) -> tuple[list[Any], tuple[int | None, ...]]:
        """What the next round gets, and for each array of that, the place that it comes from."""
        changes, now = self._start.changes(variables), variables.containers
        earlier = set(map(id, self._containers))
        if changes is None or any(
            old is not new and (id(old) in now or id(new) in earlier)
            for old, new in zip(self._containers, now.values(), strict=True)
        ):
            raise NotRepeatedError("a container or a constant of its own changes in each round")
        if not changes.issubset(self.places) or not self._recorder.can_repeat:
            raise NotRepeatedError("its rounds differ")
        ends = [variables.leaves[place] for place in self.places]
        for start, end in zip(self._carried, ends, strict=True):
            _check_carried(end)
            if type(real_of(start)) is not type(real_of(end)) or (
                is_array(end) and end._tw.node.typed != start._tw.node.typed
            ):
                raise NotRepeatedError("the type or the shape of a variable changes")
        if _sharing(ends) != self._sharing:
            raise NotRepeatedError("its variables share other arrays in each round")
        places = {id(self._carried[place]._tw.node): place for place in self._sharing}
        return ends, tuple(
            places.get(id(end._tw.node)) if has_memory(end) else None for end in ends
        )

    def _split(
        self, script: Script, ends: tuple[Any, ...], moves: tuple[int | None, ...]
    ) -> tuple[list[Line], Body]:
        """The lines that give the same in each round, and a body of the others."""
        moving, hoisted = set(self._names), []
        # The tuple of a kernel's `out` belongs to that call.
        outs = {
            id(line.operands[1]) for line in script.late if line.targets and len(line.results) > 1
        }
        noted = tuple(map(operand_of, self.items))
        parts: list[list[Line]] = []
        for lines in (script.early, script.late[: script.doubtful], script.late[script.doubtful :]):
            parts.append([])
            for line in lines:
                is_steady = line.work in (Work.NONE, Work.MEASURES, Work.ARRANGES)
                is_steady &= outs.isdisjoint(map(id, line.results))
                if is_steady and moving.isdisjoint(_names_in([line])):
                    hoisted.append(line)
                else:
                    parts[-1].append(line)
                    moving.update(line.results)
        early, doubtful, certain = parts
        # Views of the arguments can wait until the guards have held.
        on_numbers = without_unused(early, set())
        kept = set(map(id, on_numbers))
        early, doubtful = on_numbers, [line for line in early if id(line) not in kept] + doubtful
        while doubtful and not doubtful[-1].may_miss:
            certain.insert(0, doubtful.pop())
        if any(line.work >= Work.UPDATES and not line.targets for line in doubtful[:-1]):
            raise NotRepeatedError("it may have to stop after a random draw or an inner loop")
        doubtful = [step for line in doubtful for step in with_saves(line)]
        used = (
            *_names_in((*early, *doubtful, *certain)),
            *(one for one in (*ends, *noted) if type(one) is Name),
        )
        given = tuple(
            name for name in dict.fromkeys(used) if name not in moving and name is not SAVED
        )
        work = min(
            max([Work.COMPUTES, *(line.work for line in (*doubtful, *certain))]), Work.WRITES
        )
        places = [*enumerate(zip(self.originals, self._sharing, strict=True))]
        return hoisted, Body(
            tuple(self._names),
            ends,
            moves,
            tuple(place for place, (inner, _) in places if not is_array(inner)),
            tuple(
                place for place, (inner, first) in places if has_memory(inner) and first == place
            ),
            tuple((place, first) for place, (_, first) in places if first != place),
            given,
            noted,
            early,
            doubtful,
            certain,
            work,
        )

    def _given(self, hoisted: Sequence[Line], body: Body) -> dict[Name, Any]:
        """The values that do not change, which the script has too."""
        made = [name for line in hoisted for name in line.results]
        needed = set(_names_in(hoisted)).union(body.given).difference(made)
        if not needed.issubset(self._known):
            raise NotRepeatedError("it uses a value that none of its variables holds")
        known = {name: self._known[name] for name in needed}
        lines = [
            line._replace(
                operands=tuple(
                    known.get(one, one) if type(one) is Name else one for one in line.operands
                )
            )
            for line in hoisted
            if line.results
        ]
        values = compiled((), lines, Line(f"({blanks(len(made))})", tuple(made)))((), None)
        return known | dict(zip(made, values, strict=True))

    def _check_aliases(
        self, hoisted: Sequence[Line], body: Body, values: dict[Name, Any], ends: Sequence[Any]
    ) -> list[Line]:
        """What the round has found about overlaps must hold wherever an array goes next.

        Returns the guards for that.
        """
        error, used, lines = NotRepeatedError(_HAS_ALIAS), set(body.given), body.lines
        for line in reversed(hoisted):
            if not used.isdisjoint(line.results):
                used.update(_names_in([line]))
                lines.append(line)
        named = [name for name in values if name in used and isinstance(values[name], np.ndarray)]
        unnamed = [one for line in lines for one in line.operands if isinstance(one, np.ndarray)]
        pairs = zip(ends, body.moves, strict=True)
        new = {end._tw.node for end, move in pairs if has_memory(end) and move is None}
        taken = [*map(values.get, named), *unnamed]
        for value in (*self._arrays, *new):
            is_foreign = value in new and value.root is not FRESH
            if is_foreign or any(np.may_share_memory(value.array, other) for other in taken):
                raise error
            taken.append(value.array)
        if not self._outside:
            return []
        known = [self._values[name] for name in named if name in self._values]
        if any(line.template.startswith(DTYPE_GUARD) for line in body.early) or any(
            self._recorder.arrays.overlap(root, value) for root in self._outside for value in known
        ):
            raise error
        # A replay may find other arrays in globals and attributes.
        loaded = [name for name in named if name not in self._values and not name.is_late]
        return [
            Line("not {0}({1}, {2})", (np.may_share_memory, root.operand, other))
            for root in self._outside
            for other in (*loaded, *unnamed)
        ]


def _reachable(
    recorder: "Recorder", leaves: Sequence[Any]
) -> tuple[dict[Name, Any], dict[Name, Value]]:
    """The real value of each name that the next round may use, and the arrays among those."""
    known, waiting = recorder.named_values() | recorder.sizes.hints, list[Any]()
    known[ARGUMENTS] = None  # The line of a size names it only to show that the size may vary.
    for inner in (*leaves, *recorder.remembered()):
        if is_array(inner):
            waiting.append(inner._tw.node)
        elif type(inner) is Proxy and type(inner._tw) is Handle and inner._tw.name:
            known[inner._tw.name] = inner._tw.value
    values: dict[Name, Value] = {}
    while waiting:
        value = waiting.pop()
        if type(value) is Value and value.name and value.name not in values:
            values[value.name], known[value.name] = value, value.array
            waiting += [value.root, *(value.source[1] if value.source else ())]
    return known, values
