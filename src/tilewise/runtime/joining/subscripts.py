"""A basic index as arithmetic on registers, with guards that keep the view inside its array."""

from typing import Any, NamedTuple

from tilewise.ir.size_operators import Operator
from tilewise.runtime.joining.assembler import Assembler, NotNativeError, Placed

_ANY = 2**62


class Integer(NamedTuple):
    """Its value in the round that was sampled, and its register."""

    value: int
    register: int
    code: Assembler

    def __neg__(self) -> "Integer":
        return Integer(-self.value, self.code.times(self.register, -1), self.code)

    def plus(self, other: "Integer") -> "Integer":
        register = self.code.operate(Operator.ADD, self.register, other.register)
        return Integer(self.value + other.value, register, self.code)

    def is_below(self, other: "Integer") -> bool:
        """A guard keeps it so."""
        is_below = self.value < other.value
        low, high = (-_ANY, -1) if is_below else (0, _ANY)
        self.code.within(low, high, self.register, other.register)
        return is_below


def _integer(code: Assembler, number: Any) -> Integer:
    if type(number) not in (int, Integer):
        raise NotNativeError("it has an index that is no integer")
    return Integer(number, code.constant(number), code) if type(number) is int else number


def _from_start(number: Any, size: Integer) -> Integer:
    """A negative index counts from the end."""
    place = _integer(size.code, number)
    return place.plus(size) if place.is_below(_integer(size.code, 0)) else place


def _bound(number: Any, default: Integer, low: Integer, high: Integer, size: Integer) -> Integer:
    if number is None:
        return default
    place = _from_start(number, size)
    return low if place.is_below(low) else high if high.is_below(place) else place


def _slice(part: slice, size: Integer) -> tuple[Integer, int]:
    """Its first place, and the register of its length."""
    code, step = size.code, 1 if part.step is None else part.step
    if type(step) is not int:
        raise NotNativeError("the step of one of its slices may change")
    low, high = _integer(code, -(step < 0)), size.plus(_integer(code, -(step < 0)))
    first, last = (low, high) if step > 0 else (high, low)
    start = _bound(part.start, first, low, high, size)
    stop = _bound(part.stop, last, low, high, size)
    span = stop.plus(-start) if step > 0 else start.plus(-stop)
    if span.is_below(_integer(code, 1)):
        return _integer(code, 0), code.constant(0)
    if code.moves(start.register) and code.moves(stop.register):  # As a window that slides.
        code.within(span.value, span.value, span.register)
        span = _integer(code, span.value)
    rounded = code.plus(span.register, abs(step) - 1)
    return start, code.operate(Operator.FLOOR_DIVIDE, rounded, code.constant(abs(step)))


def _sampled(part: Any) -> Any:
    if type(part) is slice:
        return slice(*map(_sampled, (part.start, part.stop, part.step)))
    return part.value if type(part) is Integer else part


def view(code: Assembler, base: Placed, index: tuple[Any, ...]) -> Placed:
    """The integers of the index are constants or `Integer`s. An element is a view of no rank."""
    array, address, sizes = base.sample, base.address, list[int]()
    if not any(part is ... for part in index):
        index = (*index, ...)
    axes = iter(zip(array.shape, base.sizes, array.strides, strict=True))
    for part in index:
        if part is None:
            sizes.append(code.constant(1))
        elif part is ...:
            skipped = array.ndim - sum(one is not None and one is not ... for one in index)
            sizes += [next(axes)[1] for _ in range(skipped)]
        else:
            length, register, stride = next(axes)
            size = Integer(length, register, code)
            if type(part) is slice:
                start, count = _slice(part, size)
                sizes.append(count)
            else:
                start = _from_start(part, size)
                is_inside = start.is_below(size) and not start.is_below(_integer(code, 0))
                assert is_inside
            address = code.operate(Operator.ADD, address, code.times(start.register, stride))
    return Placed(array[tuple(map(_sampled, index))], address, tuple(sizes))
