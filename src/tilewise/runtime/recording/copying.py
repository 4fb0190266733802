"""Copies of arguments: for `inplace=False`, and with no data for remembering a call."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.runtime.recording.libraries import installed
from tilewise.tracing.constants import Kind, kind_of
from tilewise.tracing.membrane.vocabulary import is_named_tuple

_DEEPEST = 6


def _mapped(value: Any, change: Callable[[Any], Any], made: dict[int, Any], depth: int) -> Any:
    """With each array changed, in containers and in objects' attributes too."""
    kind, sort = type(value), kind_of(value)
    if id(value) in made:
        return made[id(value)]
    inner = partial(_mapped, change=change, made=made, depth=depth - 1)
    new = value
    if sort is Kind.ARRAY:
        new = change(value)
    elif not depth:
        return value
    elif kind is tuple or is_named_tuple(kind):
        new = tuple.__new__(kind, map(inner, value))
    elif kind is list:
        made[id(value)] = new = []
        new.extend(map(inner, value))
    elif kind in (dict, OrderedDict, defaultdict):
        made[id(value)] = new = value.copy()
        new.update({key: inner(item) for key, item in value.items()})
    elif sort is Kind.OBJECT and _is_record(kind):
        made[id(value)] = new = kind() if kind is SimpleNamespace else object.__new__(kind)
        vars(new).update({name: inner(item) for name, item in vars(value).items()})
    made[id(value)] = new
    return new


def _is_record(kind: Any) -> bool:
    """Whether its attributes are all that it has, and a copy can be dropped with no harm."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = kind is SimpleNamespace or kind.__new__ is object.__new__
    return is_plain and bool(kind.__dictoffset__) and not (has_slots or hasattr(kind, "__del__"))


def _copy(array: Any) -> Any:
    if library := installed.library_of(type(array)):
        return library.copy(array)
    return array.copy("K") if isinstance(array, np.ndarray) else copy.copy(array)


def copied(value: Any) -> Any:
    return _mapped(value, _copy, {}, _DEEPEST)


def _example(array: Any) -> Any:
    library = installed.library_of(type(array))
    if not (library or isinstance(array, np.ndarray)):
        return array
    try:
        dtype = library.typed(array).dtype if library else array.dtype
        return np.broadcast_to(np.zeros((), dtype), tuple(array.shape))
    except (TilewiseError, TypeError, AttributeError):  # No graph takes such an array.
        return None


def without_data(value: Any) -> Any:
    return _mapped(value, _example, {}, _DEEPEST)
