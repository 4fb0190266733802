"""The variables of a running function, as a flat list of the proxies and numbers in them."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from tilewise.frontends.python.membrane.control_flow import Site, control_flow_of
from tilewise.frontends.python.membrane.crossing import IMMUTABLE
from tilewise.frontends.python.membrane.instances import is_inside
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.scopes import contents, fill
from tilewise.frontends.python.membrane.vocabulary import NUMBERS, TRANSPARENT

_MOST_PARTS = 1024
_NO_CHANGES: Mapping[int, Any] = {}


class OpaqueError(Exception):
    """A variable holds something whose state can't be seen, such as an iterator."""


def _read(frame: FrameType) -> dict[str, Any]:
    held = frame.f_locals
    variables = dict(held)
    if sys.version_info < (3, 13):  # The frame keeps that copy, which would keep its values alive.
        held.clear()
    return variables


def _write(frame: FrameType, variables: Mapping[str, Any]) -> None:
    held = frame.f_locals
    held.update(variables)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        held.clear()


def _holds_arrays(value: Any, is_array: Callable[[Any], bool]) -> bool:
    """And nothing else, since to drop another object early might close a file or free a lock."""
    return all(map(is_array, value)) if type(value) in (tuple, list) else is_array(value)


def drop_dead(frame: FrameType, is_array: Callable[[Any], bool]) -> list[Proxy]:
    """Empty the variables that are never read again, so that their arrays need not be stored.

    From Python 3.14 on, a frame keeps what its variables held. Returns the proxies left to it.
    """
    live = control_flow_of(frame.f_code).live.get(frame.f_lasti)
    if live is None:
        return []
    dead = {
        key: one
        for key, one in _read(frame).items()
        if key not in live and _holds_arrays(one, is_array)
    }
    _write(frame, dict.fromkeys(dead))
    if sys.version_info < (3, 14):
        return []
    # This one has the references of a proxy that was in one variable, and is nowhere else.
    kept = [object()]
    held = [*dead.values(), kept[0]]
    dead.clear()
    *counts, fewest = map(sys.getrefcount, held)
    pairs = zip(held, counts, strict=False)
    return [one for one, count in pairs if type(one) is Proxy and count == fewest]


class Variables:
    """Two states with equal `structure` differ only in their `leaves`.

    `others` has what else belongs to the state, such as the operands of a test.
    """

    def __init__(self, frame: FrameType, site: Site, others: list[Any]) -> None:
        self._frame, self._site, self._others = frame, site, others
        self.assign(_NO_CHANGES)

    def assign(self, changes: Mapping[int, Any]) -> None:
        """Put other values in the places of some leaves."""
        self.leaves: list[Any] = []
        self.structure: list[Any] = []
        # Whatever can be changed in place, by its identity.
        self.containers: dict[int, Any] = {}
        self._changes, self._parts = changes, count()
        variables = {
            key: value for key, value in _read(self._frame).items() if key in self._site.live
        }
        # What the loop only appends to is no part of its state.
        appended = sorted(self._site.appended.intersection(variables))
        self.lists = {key: variables.pop(key) for key in appended if type(variables[key]) is list}
        self.structure += map(_Same, self.lists.values())
        self.structure.append(tuple(variables))
        variables = {key: self._visit(value) for key, value in variables.items()}
        self._others[:] = map(self._visit, self._others)
        self._changes = _NO_CHANGES
        if len(set(map(id, self.lists.values())).difference(self.containers)) < len(self.lists):
            raise OpaqueError("it appends to a list that it may read too")
        if changes:
            _write(self._frame, variables)

    def _visit(self, value: Any) -> Any:
        kind = type(value)
        if next(self._parts) > _MOST_PARTS:
            raise OpaqueError("its variables hold too many values")
        if kind in NUMBERS or (kind is Proxy and not is_inside(value)):
            self.structure.append(Proxy)
            self.leaves.append(self._changes.get(len(self.leaves), value))
            return self.leaves[-1]
        if kind in IMMUTABLE or id(value) in TRANSPARENT:
            self.structure.append((kind, value))
        elif kind is tuple:
            self.structure.append((kind, len(value)))
            items = tuple(map(self._visit, value))
            return value if list(map(id, items)) == list(map(id, value)) else items
        elif kind is slice:
            self.structure.append(kind)
            return slice(*map(self._visit, (value.start, value.stop, value.step)))
        elif id(value) in self.containers:
            self.structure.append(list(self.containers).index(id(value)))
        else:
            self.containers[id(value)] = value
            self._visit_contents(value)
        return value

    def _visit_contents(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self.structure.append((kind, len(value)))
            value[:] = map(self._visit, value)
        elif kind is dict and IMMUTABLE.issuperset(map(type, value)):
            self.structure.append((kind, *value))
            value.update({key: self._visit(item) for key, item in value.items()})
        elif kind is CellType:
            self.structure.append(id(value))
            if value != CellType():
                fill(value, self._visit(contents(value)))
        elif kind is Proxy:
            self.structure.append(value._tw.kind)
            value._tw.visit(self._visit)
        elif kind in _FIXED_PARTS:  # It can't be given other parts, so it must stay the same one.
            self.structure.append(_Same(value))
            self._visit(_FIXED_PARTS[kind](value))
        else:
            raise OpaqueError(f"one of its variables holds a {kind.__name__}")

    def summary(self) -> "Summary":
        leaves = [weakref.ref(one) if type(one) is Proxy else one for one in self.leaves]
        return Summary(self.structure, leaves)


class _Same:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other._value is self._value


_FIXED_PARTS: dict[type, Callable[[Any], Any]] = {
    FunctionType: lambda made: (
        made.__closure__,
        made.__defaults__,
        made.__kwdefaults__,
        vars(made),
    ),
    MethodType: lambda method: (method.__func__, method.__self__),
    partial: lambda made: (made.func, made.args, made.keywords),
}


class Summary:
    """A state as it once was. It keeps no array alive."""

    def __init__(self, structure: list[Any], leaves: list[Any]) -> None:
        self._structure, self._leaves = structure, leaves

    def changes(self, now: Variables) -> set[int] | None:
        """The places of the leaves that differ. None if more than those differs."""
        if now.structure != self._structure:
            return None
        pairs = enumerate(zip(self._leaves, now.leaves, strict=True))
        return {place for place, (old, new) in pairs if not _is_same(old, new)}


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is weakref.ref:
        return old() is new
    return type(old) is type(new) and repr(old) == repr(new)
