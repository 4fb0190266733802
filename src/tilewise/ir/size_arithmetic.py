"""Arithmetic on sizes that leaves no guard, and the steps by which a program computes a size."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from tilewise.ir.size_operators import Operation, Operator
from tilewise.ir.size_text import spelled
from tilewise.ir.symbols import Size, level_of, operate


def are_same(first: int, second: int) -> bool:
    """Whether they are equal in every call and every tile. Unlike `==`, this leaves no guard."""
    difference = first - second
    return not isinstance(difference, Size) and difference == 0


def _sign_of(difference: Any) -> int:
    """1 if it is known not to be negative, -1 if not positive, and else 0."""
    known = difference.symbols.interval(difference) if type(difference) is Size else None
    low, high = known or (difference, difference)
    return 1 if low >= 0 else -(high <= 0)


def minimum(first: int, second: int) -> int:
    """Unlike `min`, it leaves no guard."""
    sign = _sign_of(first - second)
    return (second if sign > 0 else first) if sign else operate(Operator.MINIMUM, first, second)


def maximum(first: int, second: int) -> int:
    sign = _sign_of(first - second)
    return (first if sign > 0 else second) if sign else operate(Operator.MAXIMUM, first, second)


def running_sum(total: int, more: int) -> int:
    """Kept as one atom, so that a long sum takes linear time."""
    if isinstance(total, Size) and len(total.terms) > 2:
        return operate(Operator.ADD, total, more)
    return total + more


def ceiling(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def substituted(number: int, variable: int, value: int) -> int:
    """With a value for the variable of a loop."""
    if number is variable or level_of(number) < level_of(variable):
        return value if number is variable else number
    operation = number.operation() if isinstance(number, Size) else None
    if operation is None:
        return number
    kind, first, second = operation
    first, second = (substituted(operand, variable, value) for operand in (first, second))
    simplifying: dict[Operator, Callable[[int, int], int]] = {
        Operator.ADD: operator.add,
        Operator.MULTIPLY: operator.mul,
        Operator.FLOOR_DIVIDE: operator.floordiv,
        Operator.MINIMUM: minimum,
        Operator.MAXIMUM: maximum,
    }
    return simplifying[kind](first, second)


def steps_to(root: Any, is_known: Callable[[Size], bool]) -> Iterator[tuple[Any, Operation]]:
    """How to compute a number, operands first. The caller makes each known before the next."""
    waiting = [root]
    while waiting:
        size = waiting[-1]
        if type(size) is not Size or is_known(size):
            waiting.pop()
            continue
        operation = size.operation()
        assert operation, f"{spelled(size, {})} has no value here"
        unknown = [part for part in operation[1:] if type(part) is Size and not is_known(part)]
        if unknown:
            waiting += unknown
        else:
            yield waiting.pop(), operation
