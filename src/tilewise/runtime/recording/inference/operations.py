"""An operation: one call of NumPy's or ours, less its operands. It runs on arrays or traces."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tilewise.frontends.python.membrane.vocabulary import package_of, traceable
from tilewise.ir.dtypes import DType
from tilewise.ir.symbols import Size
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, at_precision_of, fresh

# In a template, where the next operand goes. Any other part is a tuple that starts with its type.
OPERAND = None
# Where the next operand goes if it is an index or a length that varies. That is never negative.
SIZE, NEGATED_SIZE = (Size, 1), (Size, -1)


def constant(value: Any) -> tuple[Any, ...]:
    """Part of a template. Equal numbers may differ in their types, and zeros in their signs."""
    if isinstance(value, float | np.floating):
        return float, type(value), float(value).hex()
    return object, type(value), value


_DISPLAYS: dict[type, str] = {tuple: "({})", list: "[{}]", slice: "slice({})"}
ELLIPSIS, WHOLE = constant(...), (slice, *[constant(None)] * 3)


def decoded(part: Any, operands: Iterator[Any]) -> Any:
    if part is OPERAND:
        return next(operands)
    kind = part[0]
    if kind is Size:
        return next(operands) if part == SIZE else -next(operands)
    if kind is object or kind is float:
        return part[2] if kind is object else part[1](float.fromhex(part[2]))
    items = [decoded(item, operands) for item in part[1:]]
    return slice(*items) if kind is slice else kind(items)


class Operation(NamedTuple):
    function: Callable[..., Any]
    # The arguments and then the keywords' values. None: just the operands.
    template: tuple[Any, ...] | None = None
    keywords: tuple[str, ...] = ()
    precision: Precision | None = None
    # Which of several results is meant.
    pick: int | None = None
    # The operand that it writes to. It then gives a copy of that, with the change.
    target: int | None = None

    @property
    def has_text(self) -> bool:
        return any(part and part[:2] == (object, str) for part in self.template or ())

    @property
    def operand_count(self) -> int:
        """Of an operation that has a template."""
        return sum(map(_count_operands, self.template or ()))

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if self.template is None:
            return function(*operands)
        rest = iter(operands)
        given = [decoded(part, rest) for part in self.template]
        count = len(given) - len(self.keywords)
        return function(*given[:count], **dict(zip(self.keywords, given[count:], strict=True)))

    def run(self, operands: Sequence[Any]) -> Any:
        """On real arrays."""
        if self.target is None:
            result = self.call(self.function, operands)
            return result if self.pick is None else result[self.pick]
        copy = np.copy(operands[self.target])
        self.call(self.function, _replaced(operands, self.target, copy))
        return copy

    def bound(self) -> Callable[..., Any]:
        """As `run`, with the operands as its arguments, and with all else worked out ahead."""
        function, template = self.function, self.template
        if self.target is not None or self.pick is not None:
            return lambda *operands: self.run(operands)
        if template is None or (not self.keywords and all(part is OPERAND for part in template)):
            return function
        count = len(template) - len(self.keywords)
        if not count or template[0] is not OPERAND or self.operand_count > 1:
            return lambda *operands: self.run(operands)
        rest = [decoded(part, iter(())) for part in template[1:]]
        arguments, named = (
            rest[: count - 1],
            dict(zip(self.keywords, rest[count - 1 :], strict=True)),
        )
        return lambda operand: function(operand, *arguments, **named)

    def line(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """As `run`, for a script: a template and its operands. It has no `target`."""
        rest, given = iter(operands), list[Any]()

        def blank(operand: Any) -> str:
            given.append(operand)
            return f"{{{len(given) - 1}}}"

        def text(part: Any) -> str:
            if not _count_operands(part):
                return blank(decoded(part, rest))
            if part is OPERAND or part[0] is Size:
                return ("-" if part == NEGATED_SIZE else "") + blank(next(rest))
            items = "".join(f"{text(item)}, " for item in part[1:])
            return _DISPLAYS[part[0]].format(items)

        texts = list(map(text, self.template or [OPERAND] * len(operands)))
        if self.function is operator.getitem:
            return "{}[{}]".format(*texts), *given
        if self.function is operator.setitem:
            return "{}[{}] = {}".format(*texts), *given
        count = len(texts) - len(self.keywords)
        named = zip(self.keywords, texts[count:], strict=True)
        texts[count:] = [f"**{{{{{blank(keyword)}: {value}}}}}" for keyword, value in named]
        call = f"{blank(self.function)}({', '.join(texts)})"
        return call if self.pick is None else f"{call}[{self.pick}]", *given

    def trace(self, operands: Sequence[Traced]) -> Any:
        with at_precision_of(self.precision):
            if self.target is None:
                result = self.call(traceable(self.function), operands)
                return result if self.pick is None else result[self.pick]
            copy = fresh(operands[self.target])
            result = self.call(self.function, _replaced(operands, self.target, copy))
            return result if isinstance(result, Traced) else copy


def _count_operands(part: Any) -> int:
    if part is OPERAND or part[0] is Size:
        return 1
    return 0 if part[0] in (object, float) else sum(map(_count_operands, part[1:]))


def is_our_op(function: Any) -> bool:
    return package_of(function) == "tilewise" and function.__module__ != __name__


def _replaced(operands: Sequence[Any], place: int, value: Any) -> list[Any]:
    return [*operands[:place], value, *operands[place + 1 :]]


@cache
def method(name: str) -> Callable[..., Any]:
    def call(array: Any, /, *arguments: Any, **named: Any) -> Any:
        return getattr(array, name)(*arguments, **named)

    call.__name__ = f".{name}"
    return call


@cache
def attribute(name: str) -> Callable[[Any], Any]:
    def read(array: Any) -> Any:
        return getattr(array, name)

    read.__name__ = f".{name}"
    return read


@dataclass(frozen=True)
class Assignment:
    """(an array, a value, the views' sizes): writes the value to what these views show."""

    views: tuple[Operation, ...]

    def __call__(self, array: Any, value: Any, *sizes: Any) -> None:
        rest = iter(sizes)
        for view in self.views:
            operands = [array, *islice(rest, view.operand_count - 1)]
            array = view.trace(operands) if isinstance(array, Traced) else view.run(operands)
        array[...] = value


def converted(value: Any, dtype: DType) -> Any:
    """What an array of that dtype holds once all of it has been assigned the value."""
    return value.astype(dtype)


def indexing(parts: Sequence[Any]) -> Operation:
    return Operation(operator.getitem, (OPERAND, (tuple, *parts)))
