"""A call's arguments, split into values for the compiled code and constants of the trace.

The constants make a *key*, a tuple with an entry for each argument. `bindings.py` turns a key
back into arguments. Tuples, dictionaries and objects are taken apart as far as the function looks
into them, so that the numbers and arrays in them stay run-time values.
"""

import copy
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Set
from enum import Enum, auto
from functools import partial
from numbers import Number
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.python.aliases import is_array
from tilewise.ops.traced import Traced

# An entry of a key: None for a plain value, or a tuple that starts with one of these.
SHAPED = "shaped"  # (shape, one of the three below), where the function reads ranks or sizes
ARRAY, SCALAR = "array", "scalar"
SEQUENCE = "sequence"  # (), a tuple or list that stands for an array
CONSTANT = "constant"  # (type, value, what else tells it from an equal one, such as its sign)
ITEMS = "items"  # (type, key)
DICTIONARY = "dictionary"  # (names, key)
OBJECT = "object"  # (type, names of attributes, key)
METHOD = "method"  # (function, the entry of its object)
PARTIAL = "partial"  # (None, the entries of its function, its arguments and its keywords)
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
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Py_TPFLAGS
_PLAIN_BASES = (object, SimpleNamespace)
_PLAIN_CONSTANTS = (str, bytes, Enum, np.dtype, np.ufunc, set, slice, type(None), type(...))


class Kind(Enum):
    ARRAY = auto()
    NUMBER = auto()
    SEQUENCE = auto()
    DICTIONARY = auto()
    OBJECT = auto()
    METHOD = auto()
    PARTIAL = auto()
    CONSTANT = auto()
    # A function, a class or a module.
    HOLDER = auto()


# Small calls feel the time that it takes to look up a member of an Enum.
_NUMBER, _OBJECT, _CONSTANT = Kind.NUMBER, Kind.OBJECT, Kind.CONSTANT


class TracedSequence(Traced):
    """A tuple or a list as an array. What only a sequence can do takes it apart."""

    __slots__ = ()

    def _take_apart(self, *_: object) -> Any:
        self.guard_value(
            f"A kernel can index, unpack or loop over a tuple or list of at most {MOST_ITEMS} "
            "items. Pass a longer one as a NumPy array."
        )

    __getitem__ = __len__ = __iter__ = _take_apart
    is_pythons = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return self._take_apart()  # It may be a named tuple.


class Specialization:
    """What the traces so far have depended on in one argument, or in a part of one."""

    def __init__(self) -> None:
        # A number's value, or a sequence's items.
        self.value = False
        self.rank = self.shape = False
        # The names that it has read of an object.
        self.attributes: tuple[str, ...] = ()
        self.parts: dict[Any, Specialization] = {}

    def part(self, name: Hashable) -> "Specialization":
        return self.parts.get(name) or self.parts.setdefault(name, Specialization())

    def copy(self) -> "Specialization":
        made = copy.copy(self)
        made.parts = {name: part.copy() for name, part in list(self.parts.items())}
        return made


# By type. `_ARRAY_TYPES` never need splitting unless the function has asked for it.
_KINDS: dict[type, Kind] = {}
_ARRAY_TYPES: set[type] = set()
_WITH_KERNELS: "WeakSet[type]" = WeakSet()
# Classes that are made in a loop must not fill those.
_MOST_TYPES = 1024


def kind_of(value: Any) -> Kind:
    own = type(value)
    kind = _KINDS.get(own)
    if kind is None:
        if len(_KINDS) >= _MOST_TYPES:
            _KINDS.clear()
            _ARRAY_TYPES.clear()
        kind = _KINDS[own] = _classify(own)
        if kind in (Kind.ARRAY, Kind.NUMBER):
            _ARRAY_TYPES.add(own)
    if kind is not _OBJECT or own in _WITH_KERNELS or issubclass(own, StandIn):
        return kind
    # Instances of one class differ in what they hold.
    state = getattr(value, "__dict__", None)
    if state:
        return Kind.ARRAY if _look_like_arrays(state.keys()) else kind
    names = (name for base in own.__mro__ for name in vars(base))
    # One without any state may be a sentinel, which the function tests with `is`.
    hashing: object = own.__hash__
    is_bare = hashing is object.__hash__ and all(name.startswith("__") for name in names)
    return _CONSTANT if is_bare else kind


def are_arrays(arguments: tuple[Any, ...]) -> bool:
    """Whether every argument is an array or a number."""
    if _ARRAY_TYPES.issuperset(map(type, arguments)):
        return True
    return all(kind_of(argument) in (Kind.ARRAY, Kind.NUMBER) for argument in arguments)


def declare_object(instance: object) -> None:
    """Treat the instance's class as an object's, since it has a kernel as a method.

    That holds even if the instance has no state yet, or can be indexed.
    """
    own = type(instance)
    if own not in _WITH_KERNELS and _is_plain(own):
        _WITH_KERNELS.add(own)
        _KINDS.pop(own, None)
        _ARRAY_TYPES.discard(own)


def is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_plain(own: type) -> bool:
    """Whether all that an instance holds is in its attributes, since its classes are Python's."""
    return all(
        is_written_in_python(base) and not isinstance(vars(base).get("__new__"), BuiltinMethodType)
        for base in own.__mro__
        if base not in _PLAIN_BASES
    )


def _look_like_arrays(names: Set[str]) -> bool:
    """Whether these attributes are an array's. A shape and a dtype are enough for a plan."""
    return not names.isdisjoint(_ARRAY_PROTOCOLS) or ("shape" in names and "dtype" in names)


def _classify(own: type) -> Kind:
    if issubclass(own, StandIn) or own in _WITH_KERNELS:
        return Kind.OBJECT
    if issubclass(own, type | FunctionType | ModuleType):
        return Kind.HOLDER
    if issubclass(own, _PLAIN_CONSTANTS):
        return Kind.CONSTANT
    if issubclass(own, int | float) or own in NUMPY_SCALARS:
        return Kind.NUMBER
    if issubclass(own, tuple | list | TracedSequence):
        return Kind.SEQUENCE
    names = set(dir(own))
    if issubclass(own, Number) or _look_like_arrays(names):
        return Kind.ARRAY
    if issubclass(own, Mapping):
        return Kind.DICTIONARY
    if names >= {"__len__", "__getitem__"}:  # NumPy reads it as an array.
        return Kind.ARRAY
    if own is MethodType or own is partial:
        return Kind.METHOD if own is MethodType else Kind.PARTIAL
    is_ours = own.__module__.startswith("tilewise.")
    return Kind.OBJECT if _is_plain(own) and not is_ours else Kind.CONSTANT


class StandIn:
    """An object as the function sees it: see `frontends.python.bindings`."""

    __slots__ = ()


def split(named: Iterable[tuple[Any, Any]], whole: Specialization, values: list[Any]) -> Key:
    """The key of some (name, argument) pairs. Their run-time values are added to `values`."""
    key: list[Any] = []
    parts = whole.parts
    for name, argument in named:
        specialization = parts.get(name) or whole.part(name)
        if type(argument) in _ARRAY_TYPES and not (specialization.value or specialization.rank):
            values.append(argument)
            key.append(None)
        else:
            key.append(_entry(argument, specialization, values))
    return tuple(key)


def _entry(argument: Any, specialization: Specialization, values: list[Any]) -> Any:
    kind = kind_of(argument)
    if (
        kind is Kind.ARRAY
        and specialization.value
        and isinstance(argument, Traced)
        and not is_array(argument)
    ):
        argument.guard_value()  # One kernel calls another, and only the outer one has the number.
    if kind is _NUMBER and specialization.value:
        number = argument if argument == argument else math.nan
        return CONSTANT, type(argument), number, number == 0 and math.copysign(1, number)
    if kind is _CONSTANT:
        return _constant(argument)
    if kind is _OBJECT:
        return _object(argument, specialization, values)
    if kind is Kind.HOLDER:
        return CONSTANT, type(argument), argument, ()
    if kind is Kind.DICTIONARY:
        return DICTIONARY, tuple(argument), _split_parts(argument.items(), specialization, values)
    if kind is Kind.METHOD:
        return METHOD, argument.__func__, split([(0, argument.__self__)], specialization, values)
    if kind is Kind.PARTIAL:
        parts = (argument.func, dict(enumerate(argument.args)), argument.keywords)
        return PARTIAL, None, split(enumerate(parts), specialization, values)
    if kind is Kind.SEQUENCE and _is_taken_apart(argument, specialization):
        return ITEMS, type(argument), _split_parts(enumerate(argument), specialization, values)
    values.append(argument)
    if specialization.rank:
        is_scalar = kind is _NUMBER or (isinstance(argument, Traced) and not is_array(argument))
        sort = SEQUENCE if kind is Kind.SEQUENCE else SCALAR if is_scalar else ARRAY
        return SHAPED, _shape(argument, specialization.shape), sort
    return (SEQUENCE,) if kind is Kind.SEQUENCE else None


def _is_taken_apart(sequence: Any, specialization: Specialization) -> bool:
    if specialization.value:
        return len(sequence) <= MOST_ITEMS
    # These make no array, though the function may not look into them.
    is_short = not isinstance(sequence, Traced) and len(sequence) <= MOST_ITEMS
    return is_short and not {str, type(None)}.isdisjoint(map(type, sequence))


def _split_parts(named: Iterable[tuple[Any, Any]], whole: Specialization, values: list[Any]) -> Key:
    """As `split`, for the parts of a container or an object.

    A flag among them is a constant from the start, since no stand-in can see `flag is True`.
    """
    pairs = list(named)
    for name, part in pairs:
        if type(part) is bool:
            whole.part(name).value = True
    return split(pairs, whole, values)


def _constant(value: Any) -> Any:
    if type(value) is set:
        return CONSTANT, set, frozenset(value), False
    if type(value) is slice:
        return ITEMS, slice, tuple(map(_constant, (value.start, value.stop, value.step)))
    if type(value) is not str and value is not None:
        _check_is_fixed(value.__self__ if type(value) is BuiltinMethodType else value)
    return CONSTANT, type(value), value, False


def _check_is_fixed(value: Any) -> None:
    """Refuse a constant that may change. By Python's rule, what hashes by its value does not."""
    own: Any = type(value)
    is_stateless = callable(value) or isinstance(value, (*_PLAIN_CONSTANTS, ModuleType))
    # PyTorch's dtypes hash by identity.
    is_fixed = is_stateless or _is_plain(own) or own.__name__ == "dtype"
    if own.__hash__ is None or (own.__hash__ is object.__hash__ and not is_fixed):
        raise BadTypeError(
            f"A graph can't hold a {own.__name__}, whose state it can't see. Use it outside, and "
            "pass in the numbers or arrays."
        )


def _object(argument: Any, specialization: Specialization, values: list[Any]) -> Any:
    names = specialization.attributes
    key: list[Any] = []
    for name in names:
        value = getattr(argument, name, _ABSENT)
        if type(value) is MethodType and value.__self__ is argument:
            key.append((OWN_METHOD, value.__func__))
        elif value is _ABSENT:
            key.append((MISSING,))
        else:
            key += _split_parts([(name, value)], specialization, values)
    return OBJECT, argument.__class__, names, tuple(key)


def _shape(value: Any, is_exact: bool) -> tuple[int | None, ...]:
    if hasattr(value, "__dlpack__") and not hasattr(value, "shape"):
        value = np.from_dlpack(value)
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    if not is_exact:
        return (None,) * len(shape)
    if any(isinstance(size, float) for size in shape):
        raise BadValueError(
            f"The kernel needs the sizes of an array of the shape {shape}, which Dask does not "
            "know yet. Call .compute_chunk_sizes() first."
        )
    return tuple(map(operator.index, shape))
