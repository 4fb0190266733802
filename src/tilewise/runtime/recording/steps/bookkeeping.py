"""Tiny arrays that the function makes of its own numbers, as libraries do of shapes and axes.

They hold no data, so NumPy computes on them at once, and a path that depends on them is no test of
data. What follows from constants leaves no line in the script, and the rest leaves early ones.
Once other steps may read or write such an array, it is *released*, and is like any other.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.crossing import IMMUTABLE
from tilewise.frontends.python.membrane.proxies import IN_PLACE, Handle, Proxy, proxy_of
from tilewise.frontends.python.membrane.script import ARRAY_GUARD, Name, Work, blanks
from tilewise.frontends.python.membrane.vocabulary import Effect, effect_of, words
from tilewise.runtime.recording.float_errors import ignoring_float_errors, raises_float_errors
from tilewise.runtime.recording.inference.operations import method
from tilewise.runtime.recording.inference.typed import typed_of, whole_of
from tilewise.runtime.recording.pending.operands import arrays_in, is_array
from tilewise.runtime.recording.pending.values import FRESH, Value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

NOT_KEPT: Any = object()
_MOST_ELEMENTS = 64
_FROM_NUMBERS = (np.array, np.asarray, np.asanyarray, np.atleast_1d, np.prod)
_LIKE = (np.empty_like, np.zeros_like, np.ones_like, np.full_like)
_FROM_SIZES = (np.zeros, np.ones, np.arange)
# A kernel would give the same bits, and none of them makes a large array of a small one.
_EXACT = words("""
    getitem setitem add sub mul truediv neg abs lt le gt ge eq ne and_ or_ xor invert iadd isub imul
    itruediv iand ior ixor array asarray asanyarray atleast_1d astype copy reshape ravel squeeze
    expand_dims broadcast_arrays all any array_equal isfinite isnan round absolute max min sort
    unique delete insert item bool int float index
    """)
_EXACT_ON_INTEGERS = words("floordiv mod sum prod cumsum argsort")
_CONVERSIONS = (bool, int, float, operator.index)


class _Memory:
    """Of an array and its views. With no name, it holds the same at each call."""

    def __init__(self, array: Any, name: Name | None) -> None:
        self.array, self.name, self.is_released = array, name, False
        # Whether a size that varies has been written to it.
        self.is_general = False


def _called(function: Callable[..., Any], given: tuple[Any, Any]) -> Any:
    return function(*given[0], **given[1])


# As in a kernel, there are no floating-point warnings.
_silently = ignoring_float_errors(_called)


def _leaves(inner: Any, depth: int = 4) -> Iterator[Any]:
    if type(inner) is slice:
        yield from (inner.start, inner.stop, inner.step)
    elif type(inner) in (tuple, list) and len(inner) <= _MOST_ELEMENTS and depth:
        for item in inner:
            yield from _leaves(item, depth - 1)
    else:
        yield inner


def _rebuilt(inner: Any, convert: Callable[[Any], Any]) -> Any:
    if type(inner) is slice:
        return slice(*map(convert, (inner.start, inner.stop, inner.step)))
    if type(inner) in (tuple, list):
        return type(inner)(_rebuilt(item, convert) for item in inner)
    return convert(inner)


def _real(inner: Any) -> Any:
    if type(inner) is not Proxy:
        return inner
    return inner._tw.node.array if is_array(inner) else inner._tw.value


def _is_tiny(result: Any) -> bool:
    if type(result) in (tuple, list):
        return all(type(item) is np.ndarray and _is_tiny(item) for item in result)
    if type(result) is not np.ndarray and not isinstance(result, np.generic):
        return result is None or type(result) in (bool, int, float)
    if result.dtype.char not in "?bBhHiIlLqQfd" or result.size > _MOST_ELEMENTS:
        return False
    whole = whole_of(result)
    is_broadcast = any(
        n > 1 and not step for n, step in zip(result.shape, result.strides, strict=True)
    )
    return not (is_broadcast and result.size) and (
        type(result) is not np.ndarray or whole.flags.forc
    )


def _are_integers(values: Sequence[Any]) -> bool:
    numbers = (one for one in values if isinstance(one, float | np.ndarray | np.generic))
    return all(np.result_type(one).kind in "biu" for one in numbers)


def _is_numpys_work(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Whether a call is what its name says, and writes to nothing but the target of an operator."""
    name, arrays = function.__name__, list(map(is_array, arguments))
    if any(function is one for one in _CONVERSIONS):
        return True
    if getattr(function, "__module__", None) == "_operator":
        # A product with a list may repeat it.
        has_sequence = any(type(one) in (list, tuple, str) for one in arguments)
        return arrays[0] if name.endswith("item") else not has_sequence
    if name.startswith("."):
        return not any(arrays[1:])
    return getattr(np, name, None) is function and effect_of(function, arrays, named) is Effect.PURE


class Bookkeeping:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._script = recorder, recorder.script
        # A scalar has no memory, and is never released.
        self.kept: dict[Value, _Memory | None] = {}

    def holds(self, inner: Any) -> bool:
        if not is_array(inner) or inner._tw.node not in self.kept:
            return False
        memory = self.kept[inner._tw.node]
        return memory is None or not memory.is_released

    def has_any(self, operands: Sequence[Any]) -> bool:
        return bool(self.kept) and any(handle.node in self.kept for handle in arrays_in(operands))

    def is_flag(self, inner: Any) -> bool:
        return self.holds(inner) and inner._tw.node.typed[1:3] == (np.dtype(bool), ())

    def as_exponent(self, base: Any, inner: Any) -> Any:
        """A constant as a Python number, which is compiled in, if the dtype stays the same."""
        if not (is_array(base) and self.holds(inner)) or self._varies(inner):
            return inner
        typed, exponent = base._tw.node.typed, inner._tw.node.array
        is_same = typed.dtype == exponent.dtype and typed.dtype.kind == "f"
        return exponent.item() if is_same and typed.shape and not exponent.ndim else inner

    def as_integer(self, inner: Any) -> Any:
        """One of NumPy's integers as Python's, if it is kept here. Anything else as it is."""
        if not (self.holds(inner) and issubclass(inner._tw.node.typed.kind, np.integer)):
            return inner
        node = inner._tw.node
        if node.name is None:
            return int(node.array)
        name = self._script.step("int({0})", node.name)
        return proxy_of(Handle(self._recorder, int(node.array), name))

    def attempt(self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """The result of a call or an operator. NOT_KEPT: its operands are ready for other ways."""
        if not self.kept and not any(function is one for one in (*_FROM_NUMBERS, *_FROM_SIZES)):
            return NOT_KEPT
        given = [*arguments, *named.values()]
        result = NOT_KEPT
        if self._recorder.can_keep_books and not raises_float_errors():
            leaves = list(_leaves(given, 5))
            if all(map(self._is_known, leaves)) and self._allows(
                function, arguments, named, leaves
            ):
                result = self._compute(function, arguments, named, leaves)
        if result is NOT_KEPT:
            # These need their model in the script, but never read it.
            is_model = any(function is one for one in _LIKE) and self.holds(
                next(iter(arguments), None)
            )
            if is_model:
                self._name(given.pop(0)._tw.node)
            for handle in arrays_in(given):
                self.release(handle.node)
        return result

    def attempt_method(self, name: str, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        # That of an array sorts in place.
        return self.attempt(None if name == "sort" else method(name), arguments, named)

    def release(self, value: Value) -> None:
        if memory := self.kept.get(value):
            self._name(value)
            memory.is_released = True
            del self.kept[value]

    def _is_known(self, inner: Any) -> bool:
        if type(inner) is not Proxy:
            return type(inner) in IMMUTABLE or type(inner) is type
        if is_array(inner):
            return self.holds(inner)
        kind = self._recorder.class_of(inner)
        if kind in (int, float):
            return not (inner._tw.name and inner._tw.name.is_late)
        return (kind is type or issubclass(kind, np.dtype | Enum)) and inner._tw.name is None

    def _allows(
        self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any], leaves: list[Any]
    ) -> bool:
        values = list(map(_real, leaves))
        if any(type(value) is range for value in values) or named.keys() & {"shape", "out"}:
            return False
        if any(function is one for one in _FROM_SIZES):
            counts = [max(abs(value), 1) for value in values if type(value) is int]
            is_written_out = all(type(one) in (int, type) for one in leaves)
            is_integer = function is np.arange or int in values
            return is_written_out and is_integer and math.prod(counts) <= _MOST_ELEMENTS
        if not (any(map(is_array, leaves)) or any(function is one for one in _FROM_NUMBERS)):
            return False
        name = str(getattr(function, "__name__", "")).lstrip(".")
        is_exact = name in _EXACT or (name in _EXACT_ON_INTEGERS and _are_integers(values))
        return is_exact and _is_numpys_work(function, arguments, named)

    def _compute(
        self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any], leaves: list[Any]
    ) -> Any:
        for inner in leaves:
            if type(inner) is Proxy and not is_array(inner) and type(inner._tw.value) is int:
                self._recorder.sizes.settle(inner._tw.value, inner._tw.name)
        varies = any(map(self._varies, leaves))
        writes = function is operator.setitem or function in IN_PLACE
        # A line needs the arrays as they are before any write.
        operands = self._operands(arguments, named) if varies and self._script.is_open else ()
        given = _rebuilt(tuple(arguments), _real), {k: _rebuilt(v, _real) for k, v in named.items()}
        try:
            result = _silently(function, given)
        except Exception:
            return NOT_KEPT
        if not (writes or _is_tiny(result)):
            return NOT_KEPT
        name = None
        if varies:
            template = "{0}({1}, ({2}, {3}))"
            name = self._script.step(template, _silently, function, *operands, work=Work.MAKES)
            for target in self._memories(arguments[: int(writes)]):
                target.is_general |= name.is_general
            name.is_general |= any(memory.is_general for memory in self._memories(leaves))
        if function in _CONVERSIONS:
            return self._recorder.reveal(result, name)
        return self._inner(result, name, list(filter(is_array, leaves)))

    def _memories(self, leaves: Sequence[Any]) -> Iterator[_Memory]:
        return filter(None, (self.kept[one._tw.node] for one in leaves if is_array(one)))

    def _varies(self, inner: Any) -> bool:
        if type(inner) is not Proxy:
            return False
        if not is_array(inner):
            return bool(inner._tw.name and not inner._tw.name.is_constant)
        memory = self.kept[inner._tw.node]
        return (memory or inner._tw.node).name is not None

    def _operands(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Any]:
        def named_leaf(inner: Any) -> Any:
            if not is_array(inner):
                return inner
            # The proxy of an array would release it when asked for its name.
            node = inner._tw.node
            return proxy_of(Handle(self._recorder, node.array, self._name(node)))

        name_of = self._recorder.name_of
        options = {key: _rebuilt(value, named_leaf) for key, value in named.items()}
        return name_of(_rebuilt(tuple(arguments), named_leaf)), name_of(options) if named else {}

    def _name(self, value: Value) -> Name | None:
        """From here on, each replay makes the array anew."""
        script, memory, array = self._script, self.kept[value], value.array
        if memory is None or value.name:
            return value.name
        whole = memory.array
        memory.name = memory.name or script.step("{0}.copy('K')", whole.copy("K"), work=Work.MAKES)
        value.name = memory.name
        if array is not whole:
            offset = array.ctypes.data - whole.ctypes.data if array.size else 0
            layout = array.shape, array.dtype, memory.name, offset, array.strides
            value.name = script.step(f"{{0}}({blanks(5, 1)})", np.ndarray, *layout, work=Work.MAKES)
        return value.name

    def _inner(self, result: Any, name: Name | None, arrays: Sequence[Proxy]) -> Any:
        script = self._script
        if type(result) in (tuple, list):
            names = [name and script.step("{0}[{1}]", name, n) for n in range(len(result))]
            return type(result)(
                self._inner(*pair, arrays) for pair in zip(result, names, strict=True)
            )
        if not isinstance(result, np.ndarray | np.generic):
            return self._recorder.wrap_result(result, name)
        value = Value(typed_of(result), result, name)
        if type(result) is not np.ndarray:
            script.guard("type({0}) is {1}", name, type(result))
            self.kept[value] = None
            return self._recorder.arrays.proxy(value)
        if (same := next((one for one in arrays if _real(one) is result), None)) is not None:
            return same
        script.guard(ARRAY_GUARD, name, np.ndarray, *value.typed[1:])
        shared = next(
            (one for one in self._memories(arrays) if one.array is whole_of(result)), None
        )
        self.kept[value], value.root = shared or _Memory(whole_of(result), name), FRESH
        return self._recorder.arrays.proxy(value)
