"""Sizes as symbols, so that one schedule serves a whole class of layouts.

A `Size` stands in for an `int` wherever shapes, strides and addresses go, and annotations say `int`
for both. It is a polynomial in a call's parameters. Its *hint* is its value in the call at hand.
A comparison answers by the hints, and leaves a *guard* that a later call must pass to get the same
answer. Anything that needs a plain `int` gets the hint, and a guard for that very value.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewise.ir.size_operators import (
    EVALUATE,
    UNBOUNDED,
    Interval,
    Operation,
    Operator,
    interval_of,
    product_interval,
)

# The numbers of the atoms that are multiplied, in order.
_Monomial: TypeAlias = tuple[int, ...]
_Terms: TypeAlias = tuple[tuple[_Monomial, int], ...]

_Answer = TypeVar("_Answer")


# When a symbol gets its value: with the arguments, once memory is allocated, or for each tile.
# Each loop within a tile has the next level. Only the first level can be guarded.
GIVEN, ALLOCATED, TILE = range(3)


class Guard(NamedTuple):
    """It holds if `low <= first - second <= high` is as `is_within` says."""

    first: int
    second: int
    low: Any
    high: Any
    is_within: bool = True


class _Atom:
    """A symbol, or an operation that no polynomial expresses."""

    __slots__ = ("hint", "interval", "level", "source")

    def __init__(self, source: str | Operation, hint: int, level: int, interval: Interval) -> None:
        self.source, self.hint, self.level, self.interval = source, hint, level, interval


def _remembered(method: Callable[["Size", Any], _Answer]) -> Callable[["Size", Any], _Answer]:
    """The passes ask the same few questions for each loop of a long program."""

    def answer(size: "Size", other: Any) -> _Answer:
        key = (method, other.terms) if type(other) is Size else (method, other)
        found: _Answer | None = size._answers.get(key)
        if found is None:
            found = size._answers[key] = method(size, other)
        return found

    return answer


class Size:
    """Equal polynomials are one object, and a constant one is a plain `int`."""

    __slots__ = ("_answers", "_core", "hint", "level", "symbols", "terms")
    __array_ufunc__ = None

    def __init__(self, symbols: "Symbols", terms: _Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self._answers: dict[object, Any] = {}
        self._core: tuple[Size, int, int] | None = None
        atoms, total, level = symbols.atoms, 0, GIVEN
        for monomial, factor in terms:
            for number in monomial:
                factor *= atoms[number].hint
                level = max(level, atoms[number].level)
            total += factor
        self.hint, self.level = total, level

    @_remembered
    def __add__(self, other: Any) -> Any:
        return self._plus(other, 1)

    @_remembered
    def __sub__(self, other: Any) -> Any:
        return self._plus(other, -1)

    @_remembered
    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def _plus(self, other: Any, sign: int) -> Any:
        if type(other) is not Size and not other:
            return self
        total = dict(self.terms)
        for monomial, factor in _terms_of(other):
            total[monomial] = total.get(monomial, 0) + sign * factor
        return self.symbols.polynomial(total)

    @_remembered
    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        total: dict[_Monomial, int] = {}
        for theirs, their_factor in _terms_of(other):
            for ours, factor in self.terms:
                monomial = tuple(sorted(ours + theirs)) if theirs else ours
                total[monomial] = total.get(monomial, 0) + factor * their_factor
        return self.symbols.polynomial(total)

    __radd__, __rmul__ = __add__, __mul__

    @_remembered
    def __floordiv__(self, other: Any) -> Any:
        return self.symbols.quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.symbols.quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __rlshift__(self, other: int) -> Any:
        return other * operate(Operator.POWER_OF_TWO, self, 0)

    def bit_length(self) -> Any:
        return operate(Operator.BIT_LENGTH, self, 0)

    @_remembered
    def __lt__(self, other: Any) -> bool:
        return self.symbols.is_negative(self - other)

    @_remembered
    def __gt__(self, other: Any) -> bool:
        return self.symbols.is_negative(other - self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        is_comparable = other.symbols is self.symbols if type(other) is Size else type(other) is int
        return is_comparable and self._equals(other)

    @_remembered
    def _equals(self, other: Any) -> bool:
        return self.symbols.is_zero(self - other)

    def __bool__(self) -> bool:
        return not self._equals(0)

    def __hash__(self) -> int:
        # Never an `int`'s hash, so that no node with symbols is interned as one without.
        return hash((self.hint, id(self.symbols)))

    def __index__(self) -> int:
        self.symbols.restrict(self, self.hint, self.hint)
        return self.hint

    def __repr__(self) -> str:
        """Error messages speak of the call at hand."""
        return repr(self.hint)

    @property
    def core(self) -> "tuple[Size, int, int]":
        """The simplest polynomial that this is a multiple of, the multiple, and what is added."""
        if self._core is None:
            total = dict(self.terms)
            constant = total.pop((), 0)
            scale = math.gcd(*total.values()) * (1 if self.terms[-1][1] > 0 else -1)
            core = self.symbols.polynomial({key: factor // scale for key, factor in total.items()})
            self._core = core, scale, constant
        return self._core

    def operation(self) -> Operation | None:
        """The last step in computing it, or None for a symbol. What varies most comes last."""
        symbols = self.symbols
        numbers = {number for monomial, _ in self.terms for number in monomial}
        latest = max(numbers, key=lambda number: (symbols.atoms[number].level, number))
        if self.terms == (((latest,), 1),):
            source = symbols.atoms[latest].source
            return None if isinstance(source, str) else source
        if rest := {monomial: factor for monomial, factor in self.terms if latest not in monomial}:
            others = symbols.polynomial(rest)
            return Operation(Operator.ADD, self - others, others)
        atom = symbols.polynomial({(latest,): 1})
        return Operation(Operator.MULTIPLY, atom, _exact_quotient(self, (latest,), 1))


def _terms_of(number: Any) -> _Terms:
    terms: _Terms = number.terms if type(number) is Size else (((), operator.index(number)),)
    return terms


def _exact_quotient(size: Size, divisor: _Monomial, by: int) -> Any:
    """Of those terms that this term divides."""
    total = {}
    for monomial, factor in size.terms:
        if factor % by == 0 and all(monomial.count(n) >= divisor.count(n) for n in divisor):
            rest = list(monomial)
            for number in divisor:
                rest.remove(number)
            total[tuple(rest)] = factor // by
    return size.symbols.polynomial(total)


class Symbols:
    """The symbols of one program, and the guards that its making has left.

    If it `is_loose`, the program can't be made again for other sizes: see `guessing`.
    """

    def __init__(self, is_loose: bool = False) -> None:
        self.is_loose, self._is_guessing = is_loose, False
        self.atoms: list[_Atom] = []
        self._sizes: dict[_Terms, Size] = {}
        self._operations: dict[tuple[Operator, _Terms, _Terms], Size] = {}
        self._intervals: dict[_Terms, Interval] = {}
        self._excluded: dict[tuple[_Terms, int], None] = {}
        self._is_closed = False

    def symbol(self, name: str, hint: int = 0, level: int = GIVEN) -> Any:
        return self._atom(_Atom(name, hint, level, UNBOUNDED if level == GIVEN else (0, math.inf)))

    def _atom(self, atom: _Atom) -> Any:
        self.atoms.append(atom)
        return self.polynomial({(len(self.atoms) - 1,): 1})

    def polynomial(self, total: dict[_Monomial, int]) -> Any:
        terms = tuple(sorted([term for term in total.items() if term[1]]))
        if not terms or not terms[-1][0]:
            return total.get((), 0)
        if (size := self._sizes.get(terms)) is None:
            size = self._sizes[terms] = Size(self, terms)
        return size

    def operate(self, kind: Operator, first: Any, second: Any) -> Any:
        key = kind, _terms_of(first), _terms_of(second)
        if key not in self._operations:
            value = EVALUATE[kind](hint(first), hint(second))
            level = max(level_of(first), level_of(second))
            interval = interval_of(kind, self.interval(first), self.interval(second))
            atom = _Atom(Operation(kind, first, second), value, level, interval)
            self._operations[key] = self._atom(atom)
        return self._operations[key]

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        if not divisor:
            raise ZeroDivisionError("integer division or modulo by zero")
        if divisor < 0:
            dividend, divisor = -dividend, -divisor
        whole = 0
        if type(dividend) is Size and len(terms := _terms_of(divisor)) == 1:
            whole = _exact_quotient(dividend, *terms[0])
            dividend -= whole * divisor
        if type(dividend) is not Size and not dividend:
            return whole
        return whole + (
            1 if dividend is divisor else operate(Operator.FLOOR_DIVIDE, dividend, divisor)
        )

    def interval(self, number: Any) -> Interval:
        """What the guards so far prove about it."""
        if type(number) is not Size:
            return number, number
        core, scale, constant = number.core
        low = high = 0
        for monomial, factor in core.terms:
            least, most = self.atoms[monomial[0]].interval
            for other in monomial[1:]:
                least, most = product_interval((least, most), self.atoms[other].interval)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        least, most = self._intervals.get(core.terms, UNBOUNDED)
        ends = scale * max(low, least) + constant, scale * min(high, most) + constant
        return ends if scale > 0 else ends[::-1]

    def is_negative(self, number: Any) -> bool:
        low, high = self.interval(number)
        if low < 0 <= high:
            self.restrict(number, *((-math.inf, -1) if number.hint < 0 else (0, math.inf)))
        return hint(number) < 0

    def is_zero(self, number: Any) -> bool:
        """What varies within a call counts as not zero."""
        if type(number) is not Size or number.level != GIVEN:
            return type(number) is not Size and not number
        core, scale, constant = number.core
        if not number.hint:
            self.restrict(number, 0, 0)
        elif constant % scale == 0 and (core.terms, -constant // scale) not in self._excluded:
            low, high = self.interval(number)
            if low <= 0 <= high:
                assert not self._is_closed
                self._excluded[core.terms, -constant // scale] = None
        return not number.hint

    def restrict(self, size: Size, low: Any, high: Any) -> None:
        known_low, known_high = self.interval(size)
        if (low <= known_low and known_high <= high) or (self._is_guessing and low != high):
            return
        assert size.level == GIVEN and not self._is_closed
        core, scale, constant = size.core
        low, high = (low - constant, high - constant)
        if scale < 0:
            low, high, scale = -high, -low, -scale
        least, most = self._intervals.get(core.terms, UNBOUNDED)
        least = least if low == -math.inf else max(least, -(-low // scale))
        most = most if high == math.inf else min(most, high // scale)
        self._intervals[core.terms] = least, most
        if len(core.terms) == 1 and len(core.terms[0][0]) == 1:
            atom = self.atoms[core.terms[0][0][0]]
            atom.interval = max(atom.interval[0], least), min(atom.interval[1], most)

    def guards(self, is_last: bool = True) -> Iterator[Guard]:
        """After the last time, a question that these don't answer is a fault."""
        self._is_closed = is_last and not self.is_loose
        for terms, interval in list(self._intervals.items()):
            yield Guard(*self._sides(terms), *interval)
        for terms, value in list(self._excluded):
            low, high = self.interval(self._sizes[terms])
            if low <= value <= high:
                yield Guard(*self._sides(terms), value, value, False)

    def _sides(self, terms: _Terms) -> tuple[int, int]:
        first = self.polynomial({monomial: factor for monomial, factor in terms if factor > 0})
        return first, first - self._sizes[terms]


@contextmanager
def guessing(symbols: Symbols | None) -> Iterator[None]:
    """For a choice that only affects speed, or rounding within its bound.

    Loose symbols then guard nothing but what they find equal.
    """
    if symbols is None or not symbols.is_loose:
        yield
        return
    symbols._is_guessing = True
    try:
        yield
    finally:
        symbols._is_guessing = False
        for size in symbols._sizes.values():
            size._answers.clear()


def is_long(size: int) -> bool:
    """Whether it is over 1. What is right for a long axis is right for any, if only slower."""
    return (isinstance(size, Size) and size.symbols.is_loose and size.hint > 1) or size > 1


def symbols_of(sizes: Iterable[Any]) -> Symbols | None:
    return next((size.symbols for size in sizes if isinstance(size, Size)), None)


def operate(kind: Operator, first: Any, second: Any) -> Any:
    for number in (first, second):
        if type(number) is Size:
            return number.symbols.operate(kind, first, second)
    return EVALUATE[kind](first, second)


def hint(number: int) -> int:
    """With no guard, so only for choices that are right at any size."""
    return number.hint if isinstance(number, Size) else number


def level_of(number: int) -> int:
    return number.level if isinstance(number, Size) else GIVEN
