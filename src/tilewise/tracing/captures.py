"""What a kernel's function reads from outside itself keeps the value that it had at the first call.

The function runs again for each new set of dtypes, perhaps much later. It then gets the old values
of its variables. A number inside another object can't be put back, so a change to one is an error.
"""

import builtins
import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadValueError

_SETTINGS = (Number, np.generic, np.dtype, str, type(None))
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_ABSENT = object()


class _Path(NamedTuple):
    """A variable, then attributes (by name) and items (each in a tuple), as in `a.b["c"]`."""

    variable: str
    steps: tuple[Any, ...]
    # Whether an `is` follows.
    is_compared: bool = False

    def __str__(self) -> str:
        steps = (f".{it}" if isinstance(it, str) else f"[{it[0]!r}]" for it in self.steps)
        return self.variable + "".join(steps)

    def follow(self, value: Any) -> Any:
        """Runs none of the user's code. It stops early at a number or a function."""
        for step in self.steps:
            if isinstance(value, (*_SETTINGS, FunctionType)):
                break
            try:
                if isinstance(step, str):
                    value = getattr_static(value, step)
                else:
                    value = value[step[0]] if type(value) in (dict, list, tuple) else _ABSENT
            except (AttributeError, LookupError, TypeError):
                return _ABSENT
        return value


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


@lru_cache(maxsize=256)
def _paths(compiled: CodeType, own: tuple[str, ...]) -> set[_Path]:
    """What a function reads of its globals, its closure and the parameters in `own`."""
    code = [it for it in instructions(compiled) if it.opname != "EXTENDED_ARG"]
    # Such a variable is the function's own state, as a count of its runs is.
    assigned = {it.argval for it in code if it.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    enclosed = (*compiled.co_freevars, *own)
    paths = set()
    for start, first in enumerate(code):
        is_enclosed = (
            first.opname.startswith(("LOAD_DEREF", "LOAD_FAST")) and first.argval in enclosed
        )
        if (first.opname == "LOAD_GLOBAL" or is_enclosed) and first.argval not in assigned:
            steps: list[Any] = []
            at = start + 1
            while at + 1 < len(code):
                this, following = code[at : at + 2]
                is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
                if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    steps, at = [*steps, this.argval], at + 1
                elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript:
                    steps, at = [*steps, (this.argval,)], at + 2
                else:
                    break
            is_compared = any(it.opname == "IS_OP" for it in code[at : at + 1])
            paths.add(_Path(first.argval, tuple(steps), is_compared))
    return paths


def _is_users_code(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_installed = any(folder in file for folder in _LIBRARY_FOLDERS)
    return not (is_installed or package == "tilewise" or package in sys.stdlib_module_names)


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and _is_users_code(
        str(value.__globals__.get("__name__")), value.__code__.co_filename
    )


def _variables(function: FunctionType, names: set[str]) -> dict[str, Any]:
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            if name in names:
                found[name] = cell.cell_contents
    return found


class Read(NamedTuple):
    path: _Path
    # The values of its variable, and of the whole path.
    root: Any
    value: Any


def reachable(function: Callable[..., Any]) -> dict[FunctionType, list[Read]]:
    """A function and the user's functions that it calls, each with what it reads from outside."""
    plain = function.__func__ if isinstance(function, MethodType) else function
    own = {}
    if isinstance(function, MethodType) and isinstance(plain, FunctionType):
        own = dict(zip(plain.__code__.co_varnames, [function.__self__], strict=False))

    is_ours = str(getattr(plain, "__globals__", {}).get("__name__")).startswith("tilewise.")
    waiting = [plain] if isinstance(plain, FunctionType) and not is_ours else []
    found: dict[FunctionType, list[Read]] = {}
    while waiting:
        current = waiting.pop()
        if current in found:
            continue
        paths = _paths(current.__code__, tuple(own))
        roots, own = _variables(current, {path.variable for path in paths}) | own, {}
        pairs = ((path, roots.get(path.variable, _ABSENT)) for path in paths)
        found[current] = [Read(path, root, path.follow(root)) for path, root in pairs]
        waiting += [it.value for it in found[current] if _is_users(it.value)]
    return found


def settings_of(holder: Any) -> tuple[tuple[str, str], ...]:
    """The numbers and strings that a function reads, or a class or a module has, as of now."""
    named: list[tuple[Any, Any]] = []
    if _is_users(holder):
        named = [(it.path, it.value) for reads in reachable(holder).values() for it in reads]
    elif isinstance(holder, type | ModuleType) and _is_users_module(holder):
        spaces = map(vars, getattr(holder, "__mro__", [holder]))
        named = [it for space in spaces for it in space.items() if not it[0].startswith("__")]
    return tuple(sorted((str(name), repr(it)) for name, it in named if isinstance(it, _SETTINGS)))


def _is_users_module(holder: type | ModuleType) -> bool:
    name = holder.__module__ if isinstance(holder, type) else holder.__name__
    return _is_users_code(name, getattr(sys.modules.get(name), "__file__", None) or "")


class Captures:
    """The variables of a function, and of the user's functions that it calls, as they are now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Any = function
        found = reachable(function)
        self._variables = {
            current: _variables(current, {it.path.variable for it in reads})
            for current, reads in found.items()
        }
        self._inner = [
            it
            for reads in found.values()
            for it in reads
            if it.value is not it.root and isinstance(it.value, _SETTINGS)
        ]

    def restored(self) -> Callable[..., Any]:
        """The function itself, or if a variable has changed, a copy that sees the old values."""
        for path, root, old in self._inner:
            new = path.follow(root)
            if new is not old and repr(new) != repr(old):
                raise BadValueError(
                    f"{path} was {old!r} when the kernel was first called, and has changed since. "
                    "A kernel keeps the values that it captured, and can't get this one back for "
                    "new dtypes. Pass it in as an argument, or make the kernel anew."
                )
        if all(map(self._is_unchanged, self._variables)):
            return self._function  # type: ignore[no-any-return]
        return self.copied(lambda value: value, vars(builtins))

    def copied(self, swap: Callable[[Any], Any], built_in: dict[str, Any]) -> Callable[..., Any]:
        """A copy that sees `swap` of each old value."""
        copies = {it: _copy(it, old, built_in) for it, old in self._variables.items()}
        for function, old in self._variables.items():
            _assign(copies[function], {n: swap(_by_identity(copies, it)) for n, it in old.items()})
        if isinstance(self._function, MethodType):
            return MethodType(
                _by_identity(copies, self._function.__func__), self._function.__self__
            )
        return copies[self._function]

    def _is_unchanged(self, function: FunctionType) -> bool:
        old = self._variables[function]
        new = _variables(function, set(old))
        return all(new.get(name, _ABSENT) is value for name, value in old.items())


def _by_identity(copies: dict[FunctionType, FunctionType], value: Any) -> Any:
    return copies.get(value, value) if isinstance(value, FunctionType) else value


def _copy(function: FunctionType, names: dict[str, Any], built_in: dict[str, Any]) -> FunctionType:
    """It shares none of these variables with the original."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType() if name in names else cell for name, cell in cells)
    space = function.__globals__ | {"__builtins__": built_in}
    copy = FunctionType(function.__code__, space, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _assign(function: FunctionType, values: dict[str, Any]) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value in values.items():
        if name in cells:
            cells[name].cell_contents = value
        else:
            function.__globals__[name] = value
