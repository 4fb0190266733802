"""The Python numbers of a loop, computed ahead: to count its rounds, and as a table."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.frontends.python.membrane.script import Line, Name
from tilewise.runtime.recording.loops.bodies import ALL_ROUNDS, Body, in_python

ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
# What is remembered of earlier calls takes about a megabyte at most.
_MOST_WORDS, _WORDS_IN_A_KEY = 2**17, 64
_OPERATORS = {"{0} + {1}": operator.add, "{0} * {1}": operator.mul}


def _operation(line: Line) -> tuple[Any, Sequence[Any]]:
    if line.template in _OPERATORS:
        return _OPERATORS[line.template], line.operands
    return (line.operands[0], line.operands[1:]) if line.template[:4] == "{0}(" else (None, ())


def _only_counts(body: Body) -> bool:
    """Whether, on integers, each number is linear in the round, and each guard holds up to one."""
    # For each name that changes: the variable that it is, plus a constant, if any.
    variables: dict[int, Name | None] = {id(name): name for name in body.state}
    for line in body.early:
        function, operands = _operation(line)
        moving = [one for one in operands if id(one) in variables]
        if not line.results:
            is_simple = line.template in ("{0} is {1}", "type({0}) is {1}")
            if not (is_simple or "<=" in line.template or line.template.endswith(" == {2}")):
                return False
            continue
        is_linear = function in (operator.add, operator.sub, operator.neg, *ORDERINGS)
        is_linear |= function is operator.mul and len(moving) == 1
        if not is_linear or any(type(one) not in (int, Name) for one in operands):
            return False
        is_shift = function is operator.add or (function is operator.sub and operands[0] in moving)
        shifted = variables[id(moving[0])] if is_shift and len(moving) == 1 else None
        variables[id(line.results[0])] = shifted
    return all(variables.get(id(body.ends[n])) is body.state[n] for n in body.numbers)


class Numbers:
    """Those of one body. Most calls of a kernel have the numbers of an earlier one."""

    def __init__(self, body: Body, columns: Sequence[Name] = ()) -> None:
        alone = body.numbers_alone()
        self._run, self._places, self._width = in_python(alone, columns), body.numbers, len(columns)
        self.given = list(map(body.given.index, alone.given))
        self._only_counts = _only_counts(alone)
        self._known: dict[str, tuple[int, list[tuple[int, Any]], Any]] = {}
        self._words = 0

    def after(
        self, state: Sequence[Any], given: Sequence[Any], limit: int
    ) -> tuple[int, list[tuple[int, Any]], Any]:
        """How many rounds they allow, their places and values after those, and the table's words.

        `given` has only what they need.
        """
        numbers = [limit, *given, *[state[place] for place in self._places]]
        kinds = set(map(type, numbers))
        key = repr(numbers) if kinds <= {int, float} else ""
        if (found := self._known.get(key)) is None:
            last = list(state)
            way = self._leap if self._only_counts and kinds == {int} else self._step
            count, table = way(last, given, limit)
            found = count, [(place, last[place]) for place in self._places], table
            self._words += _WORDS_IN_A_KEY + table.size
            if self._words > _MOST_WORDS:
                self._known, self._words = {}, 0
            if key:
                self._known[key] = found
        return found

    def _step(self, state: list[Any], given: Sequence[Any], limit: int) -> tuple[int, Any]:
        items: list[Any] = []
        count, width = self._run(state, given, limit, items), self._width
        table = np.empty(len(items), np.int64)
        for column, first in enumerate(items[:width]):
            words = table.view(np.float64) if type(first) is float else table
            words[column::width] = items[column::width]
        return count, table

    def _leap(self, state: list[Any], given: Sequence[Any], limit: int) -> tuple[int, Any]:
        """The same, in a time that hardly grows with the rounds."""
        first = list(state)
        count, rows = self._step(state, given, 2 if limit == ALL_ROUNDS else min(limit, 2))
        if count < 2:
            return count, rows

        def at(rounds: int) -> list[Any]:
            moved = list(first)
            for place in self._places:
                moved[place] += (state[place] - first[place]) // 2 * rounds
            return moved

        def fails(rounds: int) -> bool:
            return not self._run(at(rounds), given, 1, [])

        stop = 4
        while limit == ALL_ROUNDS and stop < 2**62 and not fails(stop):
            stop *= 4
        count = bisect_left(range(stop if limit == ALL_ROUNDS else limit), True, key=fails)
        state[:] = at(count)
        if not self._width:
            return count, rows
        start, following = rows.reshape(2, -1)
        return count, (start + np.arange(count)[:, None] * (following - start)).ravel()
