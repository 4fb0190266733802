"""Sizes as symbols in a recorded run, so that its script serves other sizes too.

A size is a constant until it has been seen to vary. From then on it is a `Size`, and the recorder
computes with that as with a number: each comparison leaves a guard, and each use as a plain `int`
a guard for that very value. So the script holds wherever a recording would make the same choices.
"""

import math
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import count, permutations
from typing import Any

from tilewise.frontends.python.membrane.script import (
    DTYPE_GUARD,
    LAYOUT_GUARD,
    Line,
    Name,
    Script,
    Work,
    blanks,
)
from tilewise.ir.dtypes import BOOL, Shape
from tilewise.ir.layout import dense_layout, memory_order
from tilewise.ir.size_arithmetic import steps_to
from tilewise.ir.size_operators import EVALUATE, Operator
from tilewise.ir.symbols import Guard, Size, Symbols, hint
from tilewise.runtime.recording.inference.typed import (
    SMALLEST_SYMBOL,
    Typed,
    fixed,
    has_symbols,
    hinted,
    is_dense,
)
from tilewise.runtime.recording.pending.values import Value

# Of the arrays and the indices in one run. Later ones stay constants.
_MOST_PLACES = 512
_TEMPLATES = {
    Operator.ADD: "{0} + {1}",
    Operator.MULTIPLY: "{0} * {1}",
    # A divisor below 1 fails a guard, or raises an error, which is a miss too.
    Operator.FLOOR_DIVIDE: "{0} // {1}",
}


class SizeHistory:
    """Which numbers have varied between runs. A place is the nth array, or the nth index, of a run.

    Runs that take different paths may mix places up. That costs time, and changes no result.
    """

    def __init__(self) -> None:
        # The numbers as they first were, with None for each that has varied since.
        self._seen: dict[Hashable, tuple[int | None, ...]] = {}

    def varying(self, place: Hashable, numbers: tuple[int, ...]) -> list[bool]:
        key = place, len(numbers)
        pairs = zip(self._seen.get(key, numbers), numbers, strict=True)
        self._seen[key] = seen = tuple([old if old == new else None for old, new in pairs])
        return [number is None for number in seen]


class Sizes:
    """The symbols of one run. With no history, it has none."""

    def __init__(self, script: Script, history: SizeHistory | None) -> None:
        self._script, self._history, self._symbols = script, history, Symbols()
        self._arrays, self._indices = count(), count()
        # By identity, since to compare sizes would leave guards. `_symbols` keeps them alive.
        self._names: dict[int, Name] = {}
        self._by_name: dict[Name, Size] = {}
        self._given: list[Size] = []
        self._values: dict[int, Value] = {}
        # What each size's name holds in this run.
        self.hints: dict[Name, int] = {}
        # The atoms that had a value only within the body of a loop.
        self._retired: set[int] = set()
        # The sizes of the arrays that the latest step in NumPy was given.
        self._latest: list[Any] = []

    @property
    def are_general(self) -> bool:
        """Whether the script is to serve other sizes than those at hand."""
        return bool(self._given)

    def _varying(self, number: int, kind: Hashable, numbers: tuple[int, ...]) -> list[bool]:
        if self._history is None or number >= _MOST_PLACES or not self._script.is_open:
            return [False] * len(numbers)
        return self._history.varying((number, kind), numbers)

    def _symbol(self, name: Name, value: int) -> Any:
        symbol = self._symbols.symbol(f"n{len(self._given)}", value)
        self._given.append(symbol)
        name.is_general = True
        self._names[id(symbol)], self._by_name[name] = name, symbol
        self.hints[name] = value
        return symbol

    # Numbers and arrays coming in.

    def of_index(self, value: int, name: Name | None) -> int:
        """An integer of the function's, used as an index or a length. It is guarded if constant."""
        if name is None or name.is_late or not self._script.is_open:
            return value
        [varies] = self._varying(next(self._indices), int, (value,))
        varies |= name.moves and self._script.outer is not None
        if name in self._by_name:
            return self._by_name[name]  # type: ignore[return-value]
        varies |= name.is_general and self._history is not None
        return self._symbol(name, value) if varies else value

    def settle(self, value: int, name: Name | None) -> None:
        """Make an integer such as an axis a constant, unless it or a size has been seen to vary."""
        is_open = self._script.is_open and not self._given
        if is_open and name and not name.is_constant and self.of_index(value, name) is value:
            self._script.guard("{0} == {1}", name, value)
            name.is_constant = True

    def of_array(
        self, array: Any, typed: Typed, name: Name | None, strides: str, unit: int = 1
    ) -> Typed:
        """The type of an array, with a symbol for each size that varies. If any, it is guarded.

        `strides` is a template that reads its strides, which count `unit` bytes.
        """
        if name is None or not self._script.is_open:
            return typed
        gaps = () if is_dense(typed) else typed.strides
        varying = self._varying(next(self._arrays), typed.dtype, typed.shape + gaps)
        rank = len(typed.shape)
        is_symbol = [*map(_is_symbol, varying, typed.shape)]
        if name.is_sure or 0 in typed.shape or not any(is_symbol + varying[rank:]):
            return typed
        if name.is_late:
            return self._explained(array, typed, name, is_symbol, strides, unit)
        self._script.guard(DTYPE_GUARD, name, type(array), array.dtype)
        names = self._script.steps(rank, "{0}.shape", name, work=Work.NONE)
        shape = tuple(map(self._read, names, typed.shape, is_symbol))
        names = self._script.steps(rank, strides, name, work=Work.NONE)
        return typed._replace(shape=shape, strides=self._strides(typed, shape, names, unit))

    def _read(self, name: Name, value: int, is_symbol: bool) -> int:
        if not is_symbol:
            self._script.guard("{0} == {1}", name, value)
            return value
        symbol = self._symbol(name, value)
        self._symbols.restrict(symbol, SMALLEST_SYMBOL, math.inf)
        return symbol  # type: ignore[no-any-return]

    def _strides(self, typed: Typed, shape: Shape, names: Sequence[Name], unit: int) -> Shape:
        """An axis that goes on where the one further in has ended needs no symbol of its own."""
        strides, onward = list(typed.strides), None
        long_axes = [axis for axis, size in enumerate(typed.shape) if size > 1]
        for axis in sorted(long_axes, key=lambda axis: abs(typed.strides[axis])):
            step, name = typed.strides[axis], names[axis]
            if onward is not None and hint(onward) != abs(step):
                strides[axis] = self._symbol(name, step // unit) * unit
            else:
                strides[axis] = step if onward is None else onward * (1 if step > 0 else -1)
                self._script.guard("{0} == {1}", name, self.operand(strides[axis] // unit))
            onward = abs(strides[axis]) * shape[axis] if step else None
        return tuple(strides)

    def _explained(
        self,
        array: Any,
        typed: Typed,
        name: Name,
        is_symbol: Sequence[bool],
        strides: str,
        unit: int,
    ) -> Typed:
        """For what NumPy has computed. Its sizes are guessed from the known ones, and guarded.

        Every symbol is then known before any work is done, and before any write.
        """
        shape: tuple[Any, ...] = tuple(
            next((guess for guess in self._guesses() if hint(guess) == size), None)
            if varies
            else size
            for size, varies in zip(typed.shape, is_symbol, strict=True)
        )
        if not any(size is None for size in shape):
            order = memory_order(typed.shape, [typed.strides])
            general = Typed(typed.kind, *dense_layout(typed.dtype, shape, order))
            # An axis that `None` has added has no stride.
            pairs = zip(general.strides, typed.strides, strict=True)
            general = general._replace(strides=tuple(new if old else 0 for new, old in pairs))
            if hinted(general) == typed and any(is_symbol):
                steps = self.operand(tuple(step // unit for step in general.strides))
                template = f"{LAYOUT_GUARD} and {strides} == {{4}}"
                self._script.guard(
                    template, name, type(array), array.dtype, self.operand(shape), steps
                )
                return general
        self.fix()  # Or each other size would do the work, only to miss here.
        return typed

    def _guesses(self) -> Iterator[Any]:
        """The lengths of products, sorts, transforms and convolutions."""
        own = [size for size in self._latest if type(size) is Size]
        yield from (*own, *self._by_name.values())
        for size in own:
            yield from (size // 2 + 1, size - 1, size + 1, 2 * size - 2)
        for first, second in permutations(self._latest[:8], 2):
            yield from (first * second, first + second - 1, first - second + 1)

    def work_on(self, arrays: Sequence[Typed], is_certain: bool) -> Work:
        """Of a step in NumPy. If it `is_certain`, the layouts of its arrays decide how it ends."""
        self._latest = [size for typed in arrays for size in typed.shape]
        general = list(filter(has_symbols, arrays))
        if not is_certain or (general and not self._script.has_written):
            return Work.READS
        for typed in general:  # It might fail at other sizes, when it is too late for a miss.
            fixed(typed)
        return Work.COMPUTES

    # Writing the script.

    def operand(self, number: Any) -> Any:
        """What stands for a size, or for a tuple of sizes, in a line of the script."""
        script, names = self._script, self._names
        if type(number) is tuple and Size in map(type, number):
            parts = map(self.operand, number)
            return script.step(f"({blanks(len(number))})", *parts)
        if type(number) is not Size:
            return number
        if not script.is_open:  # It may open again: see `Assumptions`.
            return script.step("")
        for size, (kind, *operands) in steps_to(number, lambda size: id(size) in names):
            given = [names[id(one)] if type(one) is Size else one for one in operands]
            if kind in _TEMPLATES:
                names[id(size)] = script.step(_TEMPLATES[kind], *given)
            else:
                names[id(size)] = script.step("{0}({1}, {2})", EVALUATE[kind], *given)
            self.hints[names[id(size)]] = size.hint
        return names[id(number)]

    def name(self, size: Size) -> Name:
        """For a size that the function gets. If that comes back as an index, it is known again."""
        name: Name = self.operand(size)
        self._by_name.setdefault(name, size)
        return name

    def value(self, size: Size) -> Value:
        """As an operand. Equal sizes are one value, so that views by them are known to be equal."""
        if id(size) not in self._values:
            typed = Typed(Size, BOOL, (size,), (0,))  # type: ignore[arg-type]
            self._values[id(size)] = Value(typed, size.hint, self.operand(size))
        return self._values[id(size)]

    def hold(self, template: str, *operands: Any) -> None:
        """Guard something that follows from the sizes. After a write, only fixing them can."""
        if self._script.has_written and any(type(one) is Name and one.is_late for one in operands):
            self.fix()
        else:
            self._script.guard_placement(template, *operands)

    def fix(self) -> None:
        """The script is to hold only for the sizes at hand."""
        self._history = None
        for symbol in self._given:
            self._symbols.restrict(symbol, symbol.hint, symbol.hint)

    def as_they_are(self, names: Iterable[Name]) -> list[Line]:
        """Guards that the symbols among these have the values that they have now."""
        given = {self._names[id(symbol)]: symbol.hint for symbol in self._given}
        return [Line("{0} == {1}", (name, given[name])) for name in names if name in given]

    def write_guards(self, is_last: bool = True) -> None:
        """At the end of the run or a round. They are early lines, as all that they depend on."""
        if self._script.is_open and self._given:
            for guard in list(self._symbols.guards(is_last)):
                if not any(map(self._is_retired, guard[:2])):
                    self._write(guard)

    # Loops.

    @property
    def atom_count(self) -> int:
        return len(self._symbols.atoms)

    def retire(self, first_atom: int, moving: Container[Name]) -> None:
        """The symbols with these names, and all that follows from them, have gone into a body."""
        gone = [symbol for symbol in self._given if self._names[id(symbol)] in moving]
        self._retired.update(symbol.terms[0][0][0] for symbol in gone)
        self._given = [symbol for symbol in self._given if not self._is_retired(symbol)]
        for number, atom in enumerate(self._symbols.atoms[first_atom:], first_atom):
            if not isinstance(atom.source, str) and any(map(self._is_retired, atom.source[1:])):
                self._retired.add(number)

    def _is_retired(self, size: Any) -> bool:
        terms = size.terms if type(size) is Size else ()
        return any(not self._retired.isdisjoint(monomial) for monomial, _ in terms)

    def _write(self, guard: Guard) -> None:
        first, second, low, high, is_within = guard
        value = "{0} - {1}" if isinstance(second, Size) else "{0}"
        if low == high:
            template = f"{value} {'==' if is_within else '!='} {{2}}"
        else:
            template = "{2} <= " * (low > -math.inf) + value + " <= {3}" * (high < math.inf)
        self._script.guard(template, self.operand(first), self.operand(second), low, high)


def _is_symbol(varies: bool, size: int) -> bool:
    return varies and size >= SMALLEST_SYMBOL
