"""A loop's body as one native entry: its kernels, views, stores and tests, with no Python between.

It is made from the values of one round. A view becomes an address, a new array a place in the
arena, and an array that is handed on one of a few that take turns. The numbers that change are
computed ahead, by Python, into a table with a row for each round.
"""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.codegen.cpu.driver import Opcode
from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.codegen.cpu.objects import address_of
from tilewise.frontends.python.membrane.script import Line, Name, Work
from tilewise.ir.size_operators import Operator
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.graph_kernel import GraphKernel, copier
from tilewise.runtime.joining import subscripts
from tilewise.runtime.joining.assembler import Assembler, NotNativeError, Placed
from tilewise.runtime.joining.subscripts import Integer
from tilewise.runtime.recording.inference.typed import is_dense, typed_of
from tilewise.runtime.recording.loops.bodies import Body
from tilewise.runtime.recording.loops.loop_numbers import Numbers
from tilewise.runtime.recording.pending.running import as_scalar

# One call of the entry takes some milliseconds at most, so that Python sees Ctrl-C soon.
_MOST_WORK, _MOST_ROUNDS = 2**31, 4096
# The numbers of rounds that a test of data cuts off are computed in vain.
_MOST_TESTED_ROUNDS = 256
_WORD = 8
# For the arrays that a body is given, the axes whose sizes have been seen to differ.
FreeAxes: TypeAlias = Mapping[Name, Container[int]]


class _Subscripted:
    """It stands for an array, to show what a line does to that."""

    def __getitem__(self, index: Any) -> None:
        self.index = index if type(index) is tuple else (index,)

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index]
        self.value = value


def _is_word(value: Any) -> bool:
    """Whether it is a number that native code can be given by its address."""
    if isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.itemsize <= _WORD
    return type(value) in (float, bool) or (type(value) is int and -(2**63) <= value < 2**63)


def _like(array: Any) -> Any:
    return np.ndarray(array.shape, array.dtype, None, 0, array.strides)


class _Translation:
    """The entry's own arguments are the table, the arrays that take turns, and `fixed`."""

    def __init__(
        self, body: Body, samples: Mapping[Name, Any], free_axes: FreeAxes, repeats: bool
    ) -> None:
        self._body, self._samples, self._free_axes = body, samples, free_axes
        kinds = [type(samples[name]) for name in body.state]
        self.arrays = body.arrays
        self.scalars = [n for n, kind in enumerate(kinds) if issubclass(kind, np.generic)]
        self.code = code = Assembler(np.zeros(1 + len(self.scalars), np.int64) if repeats else None)
        self._repeats, no_rows = repeats, np.zeros(0, np.int64)
        self._table = code.argument(no_rows, (0, 1)).address if repeats else code.cells
        self._places: dict[Name, Any] = {}
        # Of the body's `given`, by their place, and constants, by themselves.
        self.fixed: list[tuple[int | None, Any]] = []
        if any(line.targets for line in body.doubtful):
            raise NotNativeError("it tests its data after an update")
        late = [*body.doubtful, *body.certain]
        early = {body.state[place] for place in body.numbers}
        early.update(name for line in body.early for name in line.results)
        self.columns = list(
            dict.fromkeys(
                name
                for line in late
                for name in line.operands
                if type(name) is Name and name in early
            )
        )
        row = code.operate(
            Operator.ADD, self._table, code.times(code.round, _WORD * len(self.columns))
        )
        for column, name in enumerate(self.columns):
            if type(samples[name]) not in (int, float):
                raise NotNativeError(f"it picks a {type(samples[name]).__name__} in each round")
            self._places[name] = Placed(samples[name], code.plus(row, _WORD * column))
        for cell, place in enumerate(self.scalars, 1):
            name = body.state[place]
            self._places[name] = Placed(
                self._word(samples[name]), code.plus(code.cells, _WORD * cell)
            )
        # An array that a round makes and hands on is made in a spare one.
        ends = [body.ends[place] for place in self.arrays]
        self.models = [n for n, place in enumerate(self.arrays) if body.moves[place] is None]
        turning = [*(body.state[place] for place in self.arrays), *(ends[n] for n in self.models)]
        if not all(is_dense(typed_of(samples[name])) for name in turning[len(ends) :]):
            raise NotNativeError("it hands on a part of an array")
        variables = [code.variable(code.argument(samples[name]).address) for name in turning]
        for name, variable in zip(turning[: len(ends)], variables, strict=False):
            self._places[name] = code.placed(samples[name], variable)
        self._spares = {
            id(samples[name]): variable
            for name, variable in zip(turning[len(ends) :], variables[len(ends) :], strict=True)
        }
        self._tests: dict[Name, int] = {}
        try:
            for line in late:
                self._translate(line)
        except TilewiseError as error:
            raise NotNativeError(str(error)) from None
        if self._spares:
            raise NotNativeError("it hands on a view of an array")
        # For each that takes turns, the one whose place it has next.
        self.sources = self._sources()
        cells = {
            self._places[body.state[place]].address: self._own_scalar(body.ends[place])
            for place in self.scalars
        }
        code.assign(
            {
                one: variables[n]
                for one, n in zip(variables, self.sources, strict=True)
                if one != variables[n]
            },
            cells,
        )

    def _sources(self) -> list[int]:
        moves, count = [self._body.moves[place] for place in self.arrays], len(self.arrays)
        sources = [
            count + self.models.index(n) if move is None else self.arrays.index(move)
            for n, move in enumerate(moves)
        ]
        for last in self.models:  # A spare is what has been handed on for the last time.
            while last in sources[:count]:
                last = sources.index(last)
            sources.append(last)
        return sources

    @staticmethod
    def _word(value: Any) -> Any:
        if not _is_word(value):
            raise NotNativeError(f"it computes with a {type(value).__name__}")
        return value

    def _own_scalar(self, end: Any) -> int:
        if type(end) is not Name or end in self._body.given:
            raise NotNativeError("it hands on a number that it has not computed")
        return self._places[end].address  # type: ignore[no-any-return]

    def _placed(self, operand: Any) -> Any:
        if type(operand) is Name and operand in self._places:
            return self._places[operand]
        is_named = type(operand) is Name
        sample = self._samples[operand] if is_named else operand
        sample = sample if type(sample) is np.ndarray else self._word(sample)
        placed = self.code.argument(sample, self._free_axes.get(operand, ()) if is_named else ())
        self.fixed.append((self._body.given.index(operand), None) if is_named else (None, operand))
        if is_named:
            self._places[operand] = placed
        return placed

    def _new(self, sample: Any, sizes: Sequence[int] | None = None) -> Placed:
        own = self.code.placed(sample, self._spares.pop(id(sample), -1))
        if own.address >= 0:
            for register, size in zip(sizes or (), sample.shape, strict=False):
                self.code.pin(register, size)
            return own
        if not is_dense(typed_of(sample)) or min(sample.strides, default=0) < 0:
            raise NotNativeError("it makes an array with gaps")
        return self.code.array(sample, own.sizes if sizes is None else sizes)

    def _translate(self, line: Line) -> None:
        template, operands, names, work, _ = line
        first, places = operands[0], self._places
        samples = [self._samples[name] for name in names]
        if isinstance(kernel := getattr(first, "__self__", None), GraphKernel):
            out = [] if operands[1] is None else self._placed(operands[1])
            results = self.code.call(
                kernel,
                list(map(self._placed, operands[2:])),
                [out] if type(out) is Placed else out,
                lambda number, sizes: self._new(samples[number], sizes),
            )
            places.update(zip(names, results, strict=True))
        elif first is np.ndarray:
            self._pin(operands)
            places[names[0]] = self._new(samples[0])
        elif (first is as_scalar or first is np.asarray) and work is Work.COMPUTES:
            places[names[0]] = Placed(samples[0], self._placed(operands[1]).address)
        elif first is bool and self._samples[operands[1]].dtype == np.bool_:
            self._tests[names[0]] = self._placed(operands[1]).address
        elif template == "{0} == {1}" and type(first) is Name and first in self._tests:
            self.code.test(self._tests[first], operands[1])
        elif template.startswith("(") and work is Work.ARRANGES:
            places[names[0]] = list(map(self._placed, operands))
        elif template.startswith("{0}[") and work >= Work.ARRANGES:
            self._subscript(line)
        elif operands[-1] is np.copyto and len(operands) == 3:
            self._store(self._placed(first), operands[1])
        elif work is Work.ARRANGES and type(samples[0]) is np.ndarray:
            self._pin(operands[1:])
            base = self._placed(first)
            for register, size in zip(base.sizes, base.sample.shape, strict=True):
                self.code.pin(register, size)
            offset = address_of(samples[0]) - address_of(base.sample)
            places[names[0]] = self.code.placed(samples[0], self.code.plus(base.address, offset))
        else:
            raise NotNativeError("one of its steps runs in NumPy or in Python")

    def _integer(self, name: Name) -> Integer:
        if not self._repeats or type(self._samples[name]) is not int:
            raise NotNativeError("it has an index or a size that is no plain integer")
        placed = self._placed(name)
        return Integer(
            placed.sample,
            self.code.operate(Opcode.LOAD, placed.address, self.code.constant(0)),
            self.code,
        )

    def _pin(self, operands: Sequence[Any]) -> None:
        """Sizes must stay as they are."""
        for name in operands:
            if type(name) is Name:
                value, register, _ = self._integer(name)
                self.code.pin(register, value)

    def _subscript(self, line: Line) -> None:
        is_store, spy = " = " in line.template, _Subscripted()
        last = len(line.operands) - is_store
        given = [self._integer(one) if type(one) is Name else one for one in line.operands[1:last]]
        space = {f"v{n}": one for n, one in enumerate([spy, *given, *line.operands[last:]])}
        exec(line.template.format(*space), space)
        base = self._placed(line.operands[0])
        if type(base) is not Placed or type(base.sample) is not np.ndarray:
            raise NotNativeError("it picks from a container")
        view = subscripts.view(self.code, base, spy.index)
        if is_store:
            self._store(view, spy.value)
        elif type(sample := self._samples[line.results[0]]) is np.ndarray:
            self._places[line.results[0]] = view
        else:  # An element is a copy.
            element = self._places[line.results[0]] = self._new(self._word(sample))
            self._copy(view, element._replace(sample=np.empty((), sample.dtype)))

    def _store(self, target: Placed, value: Any) -> None:
        if type(value) is not Name and type(value) is not np.ndarray:
            constant = np.empty((), target.sample.dtype)
            constant[...] = value
            value = constant
        sample, address, sizes = self._placed(value)
        array = np.asarray(sample)
        if array.dtype != target.sample.dtype or array.ndim > target.sample.ndim:
            raise NotNativeError("it stores a value of another dtype or rank")
        self._copy(Placed(array, address, sizes), target)

    def _copy(self, source: Placed, target: Placed) -> None:
        one = self.code.constant(1)
        if target.sample.itemsize == _WORD and {*source.sizes, *target.sizes} <= {one}:
            self.code.copy_word(source.address, target.address)
        else:
            self.code.call(copier(False), [source], [target])


class NativeRounds:
    """For the layouts of one round, whose `samples` are the values of all the body's names."""

    def __init__(self, body: Body, samples: Mapping[Name, Any], free_axes: FreeAxes) -> None:
        parts = _Translation(body, samples, free_axes, True)
        self._body, self._entries = body, (parts.code.entry(),)
        self._arrays, self._scalars, self._models = parts.arrays, parts.scalars, parts.models
        self._sources, self._fixed, self._numbers = (
            parts.sources,
            parts.fixed,
            Numbers(body, parts.columns),
        )
        most = _MOST_TESTED_ROUNDS if body.doubtful else _MOST_ROUNDS
        self._limit = max(min(_MOST_WORK // max(parts.code.work, 1), most), 1)

    def __call__(self, state: list[Any], given: Sequence[Any]) -> tuple[int, bool]:
        """Returns how many rounds it has run, and whether the numbers allow no more.

        An array that the state will drop must be the loop's own, since it is written over.
        """
        attempt, total = compiled_entry().call, 0
        arrays = [state[place] for place in self._arrays]
        arrays += [_like(arrays[model]) for model in self._models]
        fixed = [constant if place is None else given[place] for place, constant in self._fixed]
        needed = [given[place] for place in self._numbers.given]
        cells = np.zeros(1 + len(self._scalars), np.int64)
        scalars = [cells[n:].view(state[place].dtype) for n, place in enumerate(self._scalars, 1)]
        for cell, place in zip(scalars, self._scalars, strict=True):
            cell[0] = state[place]
        while True:
            rows, numbers, table = self._numbers.after(state, needed, self._limit)
            cells[0] = 0
            try:
                attempt(self._entries, (rows, cells, table, *arrays, *fixed), None)
            finally:
                count = operator.index(cells[0])
                if count < rows:
                    numbers = self._numbers.after(state, needed, count)[1]
                arrays = turned(arrays, self._sources, count)
                for place, value in (*numbers, *zip(self._arrays, arrays, strict=False)):
                    state[place] = value
                for place, cell in zip(self._scalars, scalars, strict=True):
                    state[place] = cell[0]
                for place, first in self._body.shared:
                    state[place] = state[first]
            total += count
            if count < self._limit:
                return total, count == rows


def single_round(body: Body, samples: Mapping[Name, Any]) -> tuple[Entry, list[Any]]:
    """For lines that are no loop, and make nothing that lasts: an entry, and its arguments."""
    parts = _Translation(body, samples, {}, False)
    fixed = [constant if place is None else body.given[place] for place, constant in parts.fixed]
    return parts.code.entry(), fixed


def turned(items: Sequence[Any], sources: Sequence[int | None], count: int) -> list[Any]:
    """After each place has taken the item of its source, or None, that many times."""
    while count:
        if count % 2:
            items = [None if source is None else items[source] for source in sources]
        sources = [None if source is None else sources[source] for source in sources]
        count //= 2
    return list(items)
