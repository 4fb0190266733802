"""The operations on sizes that a program can compute, and the range of each one's result."""

import math
import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

Interval: TypeAlias = tuple[Any, Any]
UNBOUNDED: Interval = (-math.inf, math.inf)


class Operator(IntEnum):
    """None of these can fail, since a guard may meet sizes that a later guard refuses."""

    ADD = 0
    MULTIPLY = 1
    # A divisor below 1 counts as 1.
    FLOOR_DIVIDE = 2
    MINIMUM = 3
    MAXIMUM = 4
    # These two ignore their second operand.
    BIT_LENGTH = 5
    POWER_OF_TWO = 6


EVALUATE: dict[Operator, Callable[[Any, Any], Any]] = {
    Operator.ADD: operator.add,
    Operator.MULTIPLY: operator.mul,
    Operator.FLOOR_DIVIDE: lambda a, b: a // max(b, 1),
    Operator.MINIMUM: min,
    Operator.MAXIMUM: max,
    Operator.BIT_LENGTH: lambda a, _: a.bit_length(),
    # A GPU's divisions need powers past 2**63 on the way. The CPU's driver never does.
    Operator.POWER_OF_TWO: lambda a, _: 1 << (a & 127),
}


class Operation(NamedTuple):
    operator: Operator
    first: Any
    second: Any


def product_interval(first: Interval, second: Interval) -> Interval:
    if first[0] < 0 or second[0] < 0:
        return UNBOUNDED
    return first[0] * second[0], first[1] and second[1] and first[1] * second[1]


def interval_of(kind: Operator, first: Interval, second: Interval) -> Interval:
    if kind in (Operator.ADD, Operator.MINIMUM, Operator.MAXIMUM):
        return EVALUATE[kind](first[0], second[0]), EVALUATE[kind](first[1], second[1])
    if kind is not Operator.FLOOR_DIVIDE:
        return int(kind is Operator.POWER_OF_TWO), math.inf
    if first[0] < 0:
        return UNBOUNDED
    low = 0 if second[1] == math.inf else first[0] // second[1]
    return low, math.inf if first[1] == math.inf else first[1] // max(second[0], 1)
