"""From the arguments of a call inside the membrane to an operation and its operands."""

import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.crossing import IMMUTABLE, MOST_ITEMS
from tilewise.frontends.python.membrane.proxies import Handle, Proxy, proxy_of
from tilewise.frontends.python.membrane.script import Name
from tilewise.ir.symbols import Size
from tilewise.runtime.recording.inference.operations import (
    NEGATED_SIZE,
    OPERAND,
    SIZE,
    Operation,
    constant,
)
from tilewise.runtime.recording.libraries import LONGEST_RULER
from tilewise.runtime.recording.pending.operands import (
    NotFusedError,
    is_array,
    is_operand,
    number_in,
)
from tilewise.runtime.recording.pending.values import ArrayHandle
from tilewise.runtime.recording.steps.uses import size_arguments

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


class Lifting(Enum):
    """Which Python numbers are operands. The others are part of the operation."""

    ALL = auto()
    # Integers are axes, counts and the like.
    FLOATS = auto()
    NONE = auto()


class Encoder:
    def __init__(self, recorder: "Recorder", lifting: Lifting, lifts_sizes: bool = True) -> None:
        self._recorder, self._lifting, self._lifts_sizes = recorder, lifting, lifts_sizes
        self.operands: list[Any] = []
        # How many of those are indices or lengths that vary.
        self.size_count = 0
        # The numbers that have become part of the operation, each with its name.
        self._constants: list[tuple[Any, Name | None]] = []

    def guard_constants(self) -> None:
        """Once the operation is sure to be used. A step in NumPy takes any value of them."""
        for value, name in self._constants:
            self._recorder.reveal(value, name)

    def operation(
        self, function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Operation:
        template = self.template(function, arguments, named)
        return Operation(function, template, tuple(named), self._recorder.precision)

    def template(
        self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any], first: int = 0
    ) -> tuple[Any, ...]:
        sizes = size_arguments(function) if self._lifts_sizes else ()
        given: list[tuple[Any, Any]] = [*enumerate(arguments), *named.items()][first:]
        # An axis is never an operand, not even of a ufunc such as `np.vecdot`.
        return tuple(
            [
                self.sizes(one) if place in sizes else self.part(one, place == "axis")
                for place, one in given
            ]
        )

    def sizes(self, inner: Any, is_item: bool = False) -> Any:
        """As `part`, for an argument whose integers are all indices or lengths."""
        inner = self._recorder.books.as_integer(inner)
        kind = type(inner)
        if kind is slice:
            bounds = [self.sizes(self._index(bound), True) for bound in (inner.start, inner.stop)]
            return slice, *bounds, self.part(self._integer(inner.step), True)
        if kind in (tuple, list) and len(inner) <= MOST_ITEMS:
            return kind, *[self.sizes(item, True) for item in inner]
        if kind is Proxy and type(value := number_in(inner)) is int and abs(value) < LONGEST_RULER:
            size = self._recorder.sizes.of_index(value, inner._tw.name)
            if isinstance(size, Size) and -LONGEST_RULER < size < LONGEST_RULER:
                node = self._recorder.sizes.value(abs(size))
                handle = Handle(self._recorder, node.array, node.name)
                handle.node = node
                self.operands.append(proxy_of(handle))
                self.size_count += 1
                return NEGATED_SIZE if size < 0 else SIZE
        return self.part(inner, is_item)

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
        handle = inner._tw
        if type(handle) is ArrayHandle:
            integer = self._integer(inner) if self._lifting is Lifting.NONE else inner
            return self._operand(inner) if integer is inner else constant(integer)
        value, kind = handle.value, type(handle.value)
        if kind in (int, float, complex):
            if self._lifts(value) and not (is_item and kind is int):
                return self._operand(inner)
            self._constants.append((value, handle.name))
            return constant(value)
        if kind is list and len(value) <= MOST_ITEMS:
            return self.part(list(inner), is_item)
        if (
            kind is type
            or issubclass(kind, np.dtype)
            or value is np._NoValue
            or kind is np._CopyMode
        ):
            return constant(value)
        raise NotFusedError

    def _lifts(self, number: Any) -> bool:
        if type(number) is int:
            return self._lifting is Lifting.ALL and is_operand(number)
        return type(number) is float and self._lifting is not Lifting.NONE

    @staticmethod
    def _index(inner: Any) -> Any:
        """One of NumPy's integers, where an index or a count is wanted."""
        is_integer = is_array(inner) and issubclass(inner._tw.node.typed.kind, np.integer)
        return operator.index(inner) if is_integer else inner

    def _integer(self, inner: Any) -> Any:
        if type(inner) is Proxy and type(number_in(inner)) is int:
            return self._recorder.reveal(inner._tw.value, inner._tw.name)
        return self._index(inner)

    def _operand(self, inner: Any) -> Any:
        self.operands.append(inner)
        return OPERAND
