"""A call's arguments, split into values for the compiled code and constants of the trace.

The constants make a *key*, a tuple with an entry for each argument. `tracing.bindings` turns a key
back into arguments. Tuples, dictionaries and objects are taken apart as far as the function looks
into them, so that the numbers and arrays in them stay run-time values.
"""

import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto
from numbers import Number
from types import MethodType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ops.traced import Traced

# An entry of a key: None for a plain value, or a tuple that starts with one of these.
SHAPED = "shaped"  # (shape, whether it is a sequence), where the function reads ranks or sizes
SEQUENCE = "sequence"  # (), a tuple or list that stands for an array
CONSTANT = "constant"  # (type, value, what tells -0.0 from 0.0)
SAME = "same"  # (an `Identity`), for a constant that can't be hashed
ITEMS = "items"  # (type, key)
DICTIONARY = "dictionary"  # (names, key)
OBJECT = "object"  # (type, names of attributes, key)
METHOD = "method"  # (function, the entry of its object)
OWN_METHOD = "own method"  # (function), an attribute that is bound to the same object
MISSING = "missing"  # (), an attribute that the object lacks

Key: TypeAlias = tuple[Any, ...]

# Each item becomes an argument of the compiled code. A longer sequence stays an array.
MOST_ITEMS = 256

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
_ARRAY_PROTOCOLS = (
    *("__array__", "__array_interface__", "__array_struct__", "__array_ufunc__"),
    *("__cuda_array_interface__", "__dlpack__", "__torch_function__"),
)
_ABSENT = object()


class Kind(Enum):
    ARRAY = auto()
    NUMBER = auto()
    SEQUENCE = auto()
    DICTIONARY = auto()
    OBJECT = auto()
    METHOD = auto()
    CONSTANT = auto()


# Small calls feel the time that it takes to look up a member of an Enum.
_NUMBER, _OBJECT, _CONSTANT = Kind.NUMBER, Kind.OBJECT, Kind.CONSTANT


class TracedSequence(Traced):
    """A tuple or a list as an array. What only a sequence can do takes it apart."""

    __slots__ = ()

    def _take_apart(self, *_: object) -> Any:
        self.need_value(
            f"A kernel can index, unpack or loop over a tuple or list of at most {MOST_ITEMS} "
            "items. Pass a longer one as a NumPy array."
        )

    __getitem__ = __len__ = __iter__ = _take_apart

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return self._take_apart()  # It may be a named tuple.


class Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Demand:
    """What the function has needed so far of one argument, or of a part of one."""

    def __init__(self) -> None:
        # A number's value, or a sequence's items.
        self.value = False
        self.rank = self.shape = False
        # The names that it has read of an object.
        self.attributes: tuple[str, ...] = ()
        self.parts: dict[Any, Demand] = {}

    def part(self, name: Hashable) -> "Demand":
        return self.parts.get(name) or self.parts.setdefault(name, Demand())


# By type. `_ARRAY_TYPES` never need splitting unless the function has asked for it.
_KINDS: dict[type, Kind] = {}
_ARRAY_TYPES: set[type] = set()
# Classes that are made in a loop must not fill those.
_MOST_TYPES = 1024


def kind_of(value: Any) -> Kind:
    kind = _KINDS.get(type(value))
    if kind is None:
        if len(_KINDS) >= _MOST_TYPES:
            _KINDS.clear()
            _ARRAY_TYPES.clear()
        kind = _KINDS[type(value)] = _classify(value)
        if kind in (Kind.ARRAY, Kind.NUMBER):
            _ARRAY_TYPES.add(type(value))
    return kind


def are_arrays(arguments: tuple[Any, ...]) -> bool:
    """Or numbers."""
    if _ARRAY_TYPES.issuperset(map(type, arguments)):
        return True
    return all(kind_of(it) in (Kind.ARRAY, Kind.NUMBER) for it in arguments)


def declare_object(instance: object) -> None:
    """What has a kernel as a method is an object, though it has no state yet or can be indexed."""
    kind = type(instance)
    if _KINDS.get(kind) is not _OBJECT and _is_plain(kind):
        kind_of(instance)
        _KINDS[kind] = _OBJECT
        _ARRAY_TYPES.discard(kind)


def _is_plain(kind: type) -> bool:
    """Whether all that an instance holds is in its attributes."""
    return kind.__new__ is object.__new__ or issubclass(kind, SimpleNamespace)  # type: ignore[comparison-overlap]


def _classify(value: Any) -> Kind:
    kind = type(value)
    if issubclass(kind, StandIn):
        return Kind.OBJECT
    if issubclass(kind, str | bytes | type | np.dtype | np.ufunc):
        return Kind.CONSTANT
    if issubclass(kind, int | float) or kind in NUMPY_SCALARS:
        return Kind.NUMBER
    if issubclass(kind, tuple | list | TracedSequence):
        return Kind.SEQUENCE
    if issubclass(kind, Number) or any(_has(value, name) for name in _ARRAY_PROTOCOLS):
        return Kind.ARRAY
    if _has(value, "shape") and _has(value, "dtype"):  # Enough for a plan.
        return Kind.ARRAY
    if issubclass(kind, Mapping):
        return Kind.DICTIONARY
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):  # NumPy reads it as an array.
        return Kind.ARRAY
    if kind is MethodType:
        return Kind.METHOD
    # One without state may be a sentinel, which the function tests with `is`.
    has_state = getattr(value, "__dict__", None) or getattr(kind, "__slots__", None)
    is_ours = kind.__module__.startswith("tilewise.")
    return Kind.OBJECT if _is_plain(kind) and has_state and not is_ours else Kind.CONSTANT


def _has(value: Any, name: str) -> bool:
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


class StandIn:
    """An object as the function sees it: see `tracing.bindings`."""

    __slots__ = ()


def split(named: Iterable[tuple[Any, Any]], whole: Demand, values: list[Any]) -> Key:
    """The key of some (name, argument) pairs. Their run-time values are added to `values`."""
    key: list[Any] = []
    parts = whole.parts
    for name, argument in named:
        demand = parts.get(name) or whole.part(name)
        if type(argument) in _ARRAY_TYPES and not (demand.value or demand.rank):
            values.append(argument)
            key.append(None)
        else:
            key.append(_entry(argument, demand, values))
    return tuple(key)


def _entry(argument: Any, demand: Demand, values: list[Any]) -> Any:
    kind = _KINDS.get(type(argument)) or kind_of(argument)
    if kind is _NUMBER and demand.value:
        number = argument if argument == argument else math.nan
        return CONSTANT, type(argument), number, number == 0 and math.copysign(1, number)
    if kind is _CONSTANT:
        return _constant(argument)
    if kind is _OBJECT:
        return _object(argument, demand, values)
    if kind is Kind.DICTIONARY:
        return DICTIONARY, tuple(argument), split(argument.items(), demand, values)
    if kind is Kind.METHOD:
        return METHOD, argument.__func__, split([(0, argument.__self__)], demand, values)
    if kind is Kind.SEQUENCE and demand.value and len(argument) <= MOST_ITEMS:
        return ITEMS, type(argument), split(enumerate(argument), demand, values)
    values.append(argument)
    if demand.rank:
        return SHAPED, _shape(argument, demand.shape), kind is Kind.SEQUENCE
    return (SEQUENCE,) if kind is Kind.SEQUENCE else None


def _constant(value: Any) -> Any:
    if type(value) is set:
        return CONSTANT, set, frozenset(value), False
    if type(value) is slice:
        return ITEMS, slice, tuple(map(_constant, (value.start, value.stop, value.step)))
    try:
        hash(value)
    except TypeError:
        return SAME, Identity(value)
    return CONSTANT, type(value), value, False


def _object(argument: Any, demand: Demand, values: list[Any]) -> Any:
    names = demand.attributes
    key: list[Any] = []
    for name in names:
        value = getattr(argument, name, _ABSENT)
        if type(value) is MethodType and value.__self__ is argument:
            key.append((OWN_METHOD, value.__func__))
        elif value is _ABSENT:
            key.append((MISSING,))
        else:
            key += split([(name, value)], demand, values)
    return OBJECT, argument.__class__, names, tuple(key)


def _shape(value: Any, is_exact: bool) -> tuple[int | None, ...]:
    if not is_exact:
        return (None,) * (value.ndim if hasattr(value, "ndim") else np.ndim(value))
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    if any(isinstance(size, float) for size in shape):
        raise BadValueError(
            f"The kernel needs the sizes of an array of the shape {shape}, which Dask does not "
            "know yet. Call .compute_chunk_sizes() first."
        )
    return tuple(map(operator.index, shape))
