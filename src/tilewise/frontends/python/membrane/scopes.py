"""Copies of functions whose globals and closures lie inside a membrane, and the way back."""

import builtins
import sys
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.blame import current_frame
from tilewise.frontends.python.membrane.script import (
    ABSENT_GUARD,
    CELL,
    CODE_GUARD,
    DEFAULTS_GUARD,
    ITEM,
)
from tilewise.frontends.python.membrane.vocabulary import callees_of

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane

_EMPTY = object()
_BUILT_IN = vars(builtins)
_WARNINGS_GIVEN = "__warningregistry__"
_IN_LOOPS = ("range", "reversed", "enumerate", "zip", "float")
_NOT_ASSIGNED = ("__builtins__", "__name__", "super", _WARNINGS_GIVEN)


class Globals(dict[str, Any]):
    """It holds only what the function has assigned. Python asks `__missing__` for the rest."""

    __slots__ = ("membrane", "real", "shared")
    membrane: "Membrane"
    real: dict[str, Any]
    # The scope that this one only adds a name to.
    shared: "Globals | None"

    def __missing__(self, name: str) -> Any:
        if self.shared is not None:
            return self.shared[name]
        membrane, real = self.membrane, self.real
        if name in real:
            return membrane.capture(real[name], membrane.script.step(ITEM, real, name))
        membrane.script.require(ABSENT_GUARD, name, real)
        # Python's own `int` would need the very value of a size, but `type(n) is int` needs that.
        frame = current_frame(Globals) if name == "int" else None
        if frame and frame.f_lasti in callees_of(frame.f_code):
            return membrane.to_integer
        stand_in = membrane.in_loop(_BUILT_IN[name]) if name in _IN_LOOPS else None
        return stand_in or membrane.wrap(_BUILT_IN[name], None)


def _import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    if type(scope) is not Globals:
        return builtins.__import__(name, scope, None, names, level)
    module, membrane = builtins.__import__(name, scope.real, None, names, level), scope.membrane
    return membrane.wrap(module, membrane.script.step(ITEM, sys.modules, module.__name__))


_INNER_BUILT_INS = {"__import__": _import}


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def fill(cell: CellType, value: Any) -> None:
    if value is not _EMPTY:
        cell.cell_contents = value
    elif contents(cell) is not _EMPTY:
        del cell.cell_contents


class _Link:
    """A variable that has a cell on each side, and what each held when they last agreed."""

    __slots__ = ("inner", "inner_value", "real", "real_value")

    def __init__(self, real: CellType, inner: CellType) -> None:
        self.real, self.inner = real, inner
        self.real_value = self.inner_value = _EMPTY


class Scopes:
    def __init__(self, membrane: "Membrane") -> None:
        self._membrane = membrane
        self._globals: dict[int, Globals] = {}
        # By the identity of either cell, or of either function.
        self._links: dict[int, _Link] = {}
        self._twins: dict[int, tuple[FunctionType, FunctionType]] = {}

    def inner(self, function: FunctionType) -> FunctionType:
        if id(function) in self._twins:
            return self._twins[id(function)][1]
        membrane, script = self._membrane, self._membrane.script
        script.require(CODE_GUARD, function, function.__code__)
        links = [self._link(cell, None) for cell in function.__closure__ or ()]
        closure = tuple(link.inner for link in links)
        copy = FunctionType(
            function.__code__, self._scope(function.__globals__), None, None, closure
        )
        self._twins[id(function)] = self._twins[id(copy)] = function, copy
        if defaults := function.__defaults__:
            script.require(DEFAULTS_GUARD, function, defaults)
            copy.__defaults__ = tuple(membrane.capture(value, None) for value in defaults)
        if named := function.__kwdefaults__:
            copy.__kwdefaults__ = {
                key: membrane.capture(value, script.step("{0}.__kwdefaults__[{1}]", function, key))
                for key, value in named.items()
            }
        for link in links:
            self._pull(link)
        return copy

    def with_super(self, copy: FunctionType, stand_in: Any) -> FunctionType:
        """One more copy. The real `super` would look for its object in the frame."""
        scope = _new_scope(self._membrane, self._twins[id(copy)][0].__globals__)
        scope["super"], scope.shared = stand_in, self._scope(scope.real)
        self._globals[id(scope)] = scope
        made = FunctionType(copy.__code__, scope, None, copy.__defaults__, copy.__closure__)
        made.__kwdefaults__ = copy.__kwdefaults__
        return made

    def outer(self, function: FunctionType) -> FunctionType:
        """A function that was made inside, as it would have been made outside."""
        scope = function.__globals__
        if type(scope) is not Globals:
            return function
        if id(function) in self._twins:
            return self._twins[id(function)][0]
        links = [self._link(None, cell) for cell in function.__closure__ or ()]
        closure = tuple(link.real for link in links)
        real = FunctionType(function.__code__, scope.real, function.__name__, None, closure)
        self._twins[id(function)] = self._twins[id(real)] = real, function
        escape = self._membrane.escape
        real.__defaults__ = escape(function.__defaults__)
        real.__kwdefaults__ = escape(function.__kwdefaults__ and dict(function.__kwdefaults__))
        real.__qualname__, real.__doc__ = function.__qualname__, function.__doc__
        vars(real).update(escape(dict(vars(function))))
        for link in links:
            self._push(link)
        return real

    def has_stores(self) -> bool:
        for scope in self._globals.values():
            if len(scope) > 2 and _assigned(scope):
                return True
        return any(contents(link.inner) is not link.inner_value for link in self._links.values())

    def push(self) -> None:
        """Make the function's assignments in the real variables."""
        for scope in list(self._globals.values()):
            for name in _assigned(scope):
                scope.real[name] = self._membrane.escape(scope.pop(name))
        for link in list(self._links.values()):
            self._push(link)

    def pull(self) -> None:
        """Code outside has run, and may have assigned variables of closures."""
        for link in list(self._links.values()):
            self._pull(link)

    def share_warnings(self) -> None:
        """So that a warning that is shown once for each line is not shown at each call."""
        for scope in self._globals.values():
            scope[_WARNINGS_GIVEN] = scope.real.setdefault(_WARNINGS_GIVEN, {})

    def clear(self) -> None:
        self._globals.clear()
        self._links.clear()
        self._twins.clear()

    def _scope(self, real: dict[str, Any]) -> Globals:
        scope = self._globals.get(id(real))
        if scope is None:
            scope = self._globals[id(real)] = _new_scope(self._membrane, real)
        return scope

    def _link(self, real: CellType | None, inner: CellType | None) -> _Link:
        link = self._links.get(id(inner if real is None else real))
        if link is None:
            link = _Link(
                CellType() if real is None else real, CellType() if inner is None else inner
            )
            self._links[id(link.real)] = self._links[id(link.inner)] = link
        return link

    def _push(self, link: _Link) -> None:
        value = contents(link.inner)
        if value is not link.inner_value:
            link.inner_value = value
            link.real_value = value if value is _EMPTY else self._membrane.escape(value)
            fill(link.real, link.real_value)

    def _pull(self, link: _Link) -> None:
        value, membrane = contents(link.real), self._membrane
        if value is not link.real_value:
            link.real_value = value
            if value is not _EMPTY:
                value = membrane.capture(value, membrane.script.step(CELL, link.real))
            link.inner_value = value
            fill(link.inner, value)


def _new_scope(membrane: "Membrane", real: dict[str, Any]) -> Globals:
    # Python drops the warnings of a module whose name is None.
    scope = Globals(__builtins__=_INNER_BUILT_INS, __name__=real.get("__name__", "<string>"))
    scope.membrane, scope.real, scope.shared = membrane, real, None
    return scope


def _assigned(scope: Globals) -> list[str]:
    return [name for name in scope if name not in _NOT_ASSIGNED]
