"""The values that a step's operands stand for, and the error that sends the step to NumPy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.runtime.recording.inference.outcomes import Outcome
from tilewise.runtime.recording.inference.typed import NUMBER_TYPES
from tilewise.runtime.recording.pending.values import ArrayHandle, Value, number_value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

LEAST_INTEGER, GREATEST_INTEGER = -(2**63), 2**63 - 1
RANGE_GUARD = "{1} <= {0} <= {2}"


class NotFusedError(Exception):
    """NumPy must do this step. Nothing that the function can see has changed yet."""

    def __init__(self, cause: TilewiseError | None = None) -> None:
        # What a strict kernel says.
        self.cause = cause


def checked(outcome: Outcome | TilewiseError) -> Outcome:
    if isinstance(outcome, TilewiseError):
        raise NotFusedError(outcome)
    return outcome


def is_array(inner: Any) -> bool:
    return type(inner) is Proxy and type(inner._tw) is ArrayHandle


def number_in(inner: Any) -> Any:
    """Its value if it is a real Python number, or stands for one. Otherwise None."""
    if type(inner) is Proxy and type(inner._tw) is not ArrayHandle:
        inner = inner._tw.value
    return inner if type(inner) in NUMBER_TYPES else None


def is_operand(inner: Any) -> bool:
    """Whether a kernel can take it as an input."""
    number = number_in(inner)
    if type(number) is int:
        return LEAST_INTEGER <= number <= GREATEST_INTEGER
    return type(number) is float or is_array(inner)


def arrays_in(items: Any, depth: int = 8) -> list[ArrayHandle]:
    found = []
    for inner in items:
        kind = type(inner)
        if kind is Proxy:
            if type(inner._tw) is ArrayHandle:
                found.append(inner._tw)
        elif kind in (tuple, list, dict) and depth:
            found += arrays_in(inner.values() if kind is dict else inner, depth - 1)
        elif kind is slice:
            found += arrays_in((inner.start, inner.stop, inner.step), 0)
    return found


def values_of(recorder: "Recorder", operands: Sequence[Any]) -> tuple[Value, ...]:
    arrays = recorder.arrays
    arrays.before_reading(operands)
    return tuple(
        [
            arrays.current(inner._tw) if is_array(inner) else number_value(inner)
            for inner in operands
        ]
    )


def numbers_fit(recorder: "Recorder", values: Sequence[Value], outcome: Outcome) -> bool:
    """NumPy raises an error for a number that an integer dtype can't hold."""
    for value in values:
        kind = value.typed.kind
        if kind is float and any(typed.dtype.kind in "iu" for typed in outcome.results):
            return False
        if kind is int:
            low, high = LEAST_INTEGER, GREATEST_INTEGER
            for typed in (*outcome.results, *[other.typed for other in values]):
                if typed.dtype.kind in "iu" and typed.kind is not int:
                    limits = np.iinfo(typed.dtype)
                    low, high = max(low, limits.min), min(high, limits.max)
            if not low <= value.array <= high:
                return False
            recorder.script.guard(RANGE_GUARD, value.name, low, high)
    return True
