"""From the arguments of a call inside the membrane to an operation and its operands."""

import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.crossing import IMMUTABLE, MOST_ITEMS
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.runtime.recording.operands import NotFusedError, is_array, is_operand, number_in
from tilewise.runtime.recording.operations import OPERAND, Operation, constant
from tilewise.runtime.recording.values import ArrayHandle

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


class Lifting(Enum):
    """Which Python numbers are operands. The others are part of the operation."""

    ALL = auto()
    # Integers are axes, counts and the like.
    FLOATS = auto()
    NONE = auto()


class Encoder:
    def __init__(self, recorder: "Recorder", lifting: Lifting) -> None:
        self._recorder, self._lifting = recorder, lifting
        self.operands: list[Any] = []

    def operation(
        self, function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Operation:
        template = tuple([self.part(inner) for inner in (*arguments, *named.values())])
        return Operation(function, template, tuple(named), self._recorder.precision)

    def part(self, inner: Any, is_item: bool = False) -> Any:
        kind = type(inner)
        if kind is Proxy:
            return self._proxy(inner, is_item)
        if kind in (int, float) and not is_item and self._lifts(inner):
            return self._operand(inner)
        if kind is slice:
            bounds = (inner.start, inner.stop, inner.step)
            return (slice, *[self.part(self._integer(bound), True) for bound in bounds])
        if kind in (tuple, list) and len(inner) <= MOST_ITEMS:
            return (kind, *[self.part(item, True) for item in inner])
        if kind in IMMUTABLE or kind is type or issubclass(kind, np.number | np.bool_):
            return constant(inner)
        raise NotFusedError

    def _proxy(self, inner: Proxy, is_item: bool) -> Any:
        handle, recorder = inner._tw, self._recorder
        if type(handle) is ArrayHandle:
            integer = self._integer(inner) if self._lifting is Lifting.NONE else inner
            return self._operand(inner) if integer is inner else constant(integer)
        value, kind = handle.value, type(handle.value)
        if kind in (int, float, complex):
            if self._lifts(value) and not (is_item and kind is int):
                return self._operand(inner)
            return constant(recorder.reveal(value, handle.name))
        if kind is list and len(value) <= MOST_ITEMS:
            return self.part(list(inner), is_item)
        if kind is type or issubclass(kind, np.dtype) or value is np._NoValue:
            return constant(value)
        raise NotFusedError

    def _lifts(self, number: Any) -> bool:
        if type(number) is int:
            return self._lifting is Lifting.ALL and is_operand(number)
        return type(number) is float and self._lifting is not Lifting.NONE

    def _integer(self, inner: Any) -> Any:
        """One of NumPy's integers, where an index or a count is wanted."""
        if is_array(inner) and issubclass(inner._tw.node.typed.kind, np.integer):
            return operator.index(inner)
        if type(inner) is Proxy and type(number_in(inner)) is int:
            return self._recorder.reveal(inner._tw.value, inner._tw.name)
        return inner

    def _operand(self, inner: Any) -> Any:
        self.operands.append(inner)
        return OPERAND
