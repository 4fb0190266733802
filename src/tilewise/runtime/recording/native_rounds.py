"""A loop's body as one native entry: its kernels, views, stores and tests, with no Python between.

It is made from the values of one round. A view becomes an address, a new array a place in the
arena, and an array that is handed on one of a few that take turns. The numbers that change are
computed ahead, by Python, into a table with a row for each round.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.codegen.cpu.driver import Opcode
from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.codegen.cpu.objects import address_of
from tilewise.frontends.python.membrane.script import Line, Name, Work
from tilewise.ir.symbols import Operator
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.cpu.rounds import Assembler, NotNativeError, Placed
from tilewise.runtime.graph_kernel import GraphKernel, copier
from tilewise.runtime.recording.bodies import Body
from tilewise.runtime.recording.loop_numbers import Numbers
from tilewise.runtime.recording.running import as_scalar
from tilewise.runtime.recording.typed import is_dense, typed_of

# One call of the entry takes some milliseconds at most, so that Python sees Ctrl-C soon.
_MOST_WORK, _MOST_ROUNDS = 2**31, 4096
# The numbers of rounds that a test of data cuts off are computed in vain.
_MOST_TESTED_ROUNDS = 256
_WORD = 8


class _Index(NamedTuple):
    """An integer in a subscript: its value in the sample, and its register."""

    value: int
    register: int
    code: Assembler

    def __neg__(self) -> "_Index":
        return _Index(-self.value, self.code.times(self.register, -1), self.code)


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

    def __init__(self, body: Body, samples: Mapping[Name, Any], repeats: bool) -> None:
        self._body, self._samples = body, samples
        kinds = [type(samples[name]) for name in body.state]
        self.arrays = body.arrays
        self.scalars = [n for n, kind in enumerate(kinds) if issubclass(kind, np.generic)]
        self.code = code = Assembler(np.zeros(1 + len(self.scalars), np.int64) if repeats else None)
        self._repeats, no_rows = repeats, np.zeros(0, np.int64)
        self._table = code.argument(no_rows, is_pinned=False).address if repeats else code.cells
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
            self._places[name] = Placed(samples[name], variable)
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
        placed = self.code.argument(sample if type(sample) is np.ndarray else self._word(sample))
        self.fixed.append((self._body.given.index(operand), None) if is_named else (None, operand))
        if is_named:
            self._places[operand] = placed
        return placed

    def _new(self, sample: Any) -> Placed:
        if id(sample) in self._spares:
            return Placed(sample, self._spares.pop(id(sample)))
        if not is_dense(typed_of(sample)) or min(sample.strides, default=0) < 0:
            raise NotNativeError("it makes an array with gaps")
        return Placed(sample, self.code.temporary(max(sample.nbytes, _WORD)))

    def _translate(self, line: Line) -> None:
        template, operands, names, work, _ = line
        first, places = operands[0], self._places
        samples = [self._samples[name] for name in names]
        if isinstance(kernel := getattr(first, "__self__", None), GraphKernel):
            out = None if operands[1] is None else self._placed(operands[1])
            results = list(map(self._new, samples)) if out is None else out
            results = [results] if type(results) is Placed else results
            self.code.call(kernel, list(map(self._placed, operands[2:])), results, out is None)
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
            offset = address_of(samples[0]) - address_of(base.sample)
            places[names[0]] = Placed(samples[0], self.code.plus(base.address, offset))
        else:
            raise NotNativeError("one of its steps runs in NumPy or in Python")

    def _integer(self, name: Name) -> _Index:
        if not self._repeats:
            raise NotNativeError("it has an index that may change")
        placed = self._placed(name)
        return _Index(
            placed.sample,
            self.code.operate(Opcode.LOAD, placed.address, self.code.constant(0)),
            self.code,
        )

    def _pin(self, operands: Sequence[Any]) -> None:
        """Sizes must stay as they are."""
        for name in operands:
            if type(name) is Name and type(self._samples[name]) is not int:
                raise NotNativeError("it has a shape that may change")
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
        view = self._view(base, spy.index)
        if is_store:
            self._store(view, spy.value)
        elif type(sample := self._samples[line.results[0]]) is np.ndarray:
            self._places[line.results[0]] = view
        else:  # An element is a copy.
            element = self._places[line.results[0]] = self._new(self._word(sample))
            self._copy(view, element._replace(sample=np.empty((), sample.dtype)))

    def _view(self, base: Placed, index: tuple[Any, ...]) -> Placed:
        """An index may move as long as it keeps its sign, and the view its shape."""
        code, array, address = self.code, base.sample, base.address
        real, axis, offset = list[Any](), 0, 0
        for part in index:
            bounds = (part.start, part.stop, part.step) if type(part) is slice else (part,)
            values = [one.value if type(one) is _Index else one for one in bounds]
            if not all(one is None or one is ... or type(one) is int for one in values):
                raise NotNativeError("it has an index that is no integer")
            real.append(slice(*values) if type(part) is slice else values[0])
            moving = [one for one in bounds if type(one) is _Index]
            if len(bounds) == 3 and (len(moving) != 2 or type(bounds[2]) is _Index):
                for value, register, _ in moving:
                    code.pin(register, value)
            elif moving:
                size, stride = array.shape[axis], array.strides[axis]
                for place, (value, register, _) in enumerate(moving):
                    low, high = (-size, -1) if value < 0 else (0, size - 1 + place)
                    code.within(low, high, register)
                    if not low <= value <= high:
                        raise NotNativeError("it has a slice that is cut short")
                length = moving[-1].value - moving[0].value
                if len(moving) == 2:
                    code.within(length, length, moving[1].register, moving[0].register)
                address = code.operate(
                    Operator.ADD, address, code.times(moving[0].register, stride)
                )
                offset -= moving[0].value * stride
            taken = sum(one is not None and one is not ... for one in index)
            axis += array.ndim - taken if part is ... else part is not None
        view = array[(*real, ...)] if ... not in real else array[tuple(real)]
        offset += address_of(view) - address_of(array)
        return Placed(view, code.plus(address, offset))

    def _store(self, target: Placed, value: Any) -> None:
        if type(value) is not Name and type(value) is not np.ndarray:
            constant = np.empty((), target.sample.dtype)
            constant[...] = value
            value = constant
        sample, address = self._placed(value)
        if (
            array := np.asarray(sample)
        ).dtype != target.sample.dtype or array.ndim > target.sample.ndim:
            raise NotNativeError("it stores a value of another dtype or rank")
        self._copy(Placed(np.broadcast_to(array, target.sample.shape), address), target)

    def _copy(self, source: Placed, target: Placed) -> None:
        if target.sample.nbytes == target.sample.itemsize == _WORD:
            self.code.copy_word(source.address, target.address)
        else:
            self.code.call(copier(False), [source], [target], False)


class NativeRounds:
    """For the layouts of one round, whose `samples` are the values of all the body's names."""

    def __init__(self, body: Body, samples: Mapping[Name, Any]) -> None:
        parts = _Translation(body, samples, True)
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
    parts = _Translation(body, samples, False)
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
