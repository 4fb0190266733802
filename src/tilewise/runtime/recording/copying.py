"""Copies of arguments: for `inplace=False`, and with no data for remembering a call."""

import copy
from collections import UserDict, UserList, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.constants import Kind, kind_of
from tilewise.frontends.python.membrane.vocabulary import is_named_tuple
from tilewise.runtime.recording.libraries import installed

_DEEPEST = 6


def _mapped(value: Any, change: Callable[[Any], Any], made: dict[int, Any], depth: int) -> Any:
    """With each array changed, in containers and in objects' attributes too."""
    kind, sort = type(value), kind_of(value)
    if id(value) in made:
        return made[id(value)]
    inner = partial(_mapped, change=change, made=made, depth=depth - 1)
    new = value
    is_list = issubclass(kind, list | deque | UserList)
    if sort is Kind.ARRAY and not is_list:
        new = change(value)
    elif not depth:
        return value
    elif kind is tuple or is_named_tuple(kind):
        new = tuple.__new__(kind, map(inner, value))
    elif is_list:
        made[id(value)] = new = copy.copy(value)
        new.clear()
        new.extend(map(inner, value))
    elif issubclass(kind, dict | UserDict):
        made[id(value)] = new = copy.copy(value)
        for key, item in value.items():
            new[key] = inner(item)
    elif _is_record(kind, sort):
        made[id(value)] = new = kind() if kind is SimpleNamespace else object.__new__(kind)
        if kind.__dictoffset__:
            vars(new).update({name: inner(item) for name, item in vars(value).items()})
        for slot in _slots(kind):
            with suppress(AttributeError):  # It is empty.
                slot.__set__(new, inner(slot.__get__(value)))
    made[id(value)] = new
    return new


def _is_record(kind: Any, sort: Kind) -> bool:
    """Whether its attributes are all that it has, and a copy can be dropped with no harm."""
    is_plain = kind is SimpleNamespace or kind.__new__ is object.__new__
    is_object = sort is Kind.OBJECT or is_dataclass(kind)
    return is_plain and is_object and not hasattr(kind, "__del__")


def _slots(kind: type) -> list[Any]:
    members = (
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
    )
    return [member for member in members if type(member) is MemberDescriptorType]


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
