"""How values cross a membrane.

Code inside holds only immutable values, containers and functions of its own making, and proxies.
Code outside never gets a proxy. So nothing that the function reads or changes goes unseen.
"""

import weakref
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.proxies import Handle, Proxy, proxy_of
from tilewise.frontends.python.membrane.scopes import Scopes
from tilewise.frontends.python.membrane.script import Name, Script, Work, blanks
from tilewise.frontends.python.membrane.vocabulary import (
    NUMBERS,
    TRANSPARENT,
    VIEWS_OF_DICTIONARIES,
    is_named_tuple,
    words,
)
from tilewise.frontends.python.wrapper import Wrapper

# A longer tuple gets one proxy, and not one for each item.
MOST_ITEMS = 256

SINGLETONS = (type(None), bool, type(...), type(NotImplemented))
_TEXTS = (str, bytes, range, np.str_)
IMMUTABLE = frozenset((*SINGLETONS, *_TEXTS, *NUMBERS))
# Past this many items, shared containers are no longer gone through at each side effect.
_MOST_SHARED = 1024
# What such a value does is told by which one it is, and not by its type.
_INDIVIDUALS = (FunctionType, ModuleType, type, np.ufunc, np.dtype, Enum, Wrapper, type(np.sum))
_DISPLAYS: dict[type, str] = {tuple: "({})", list: "[{}]", set: "{{{{*({})}}}}"}
_IN_ANY_CLASS = words("__module__ __doc__ __weakref__ __firstlineno__ __static_attributes__")
_FROZEN = (*IMMUTABLE, np.number, np.bool_)


class Abandoned(BaseException):
    """Ends a run. It is no `Exception`, and raised again if the function catches it anyway."""

    def __init__(self, reason: str, error: TilewiseError | None = None) -> None:
        self.reason, self.error = reason, error


def is_individual(value: Any) -> bool:
    if type(value) is BuiltinMethodType:
        return value.__self__ is None or type(value.__self__) is ModuleType
    return issubclass(type(value), _INDIVIDUALS)


def _has_own_code(kind: type, *names: str) -> bool:
    """Whether a user's class defines any of these, or with none given, any method at all."""
    bases = (base for base in kind.__mro__ if base.__module__ not in ("builtins", "enum"))
    members = [pair for base in bases for pair in vars(base).items()]
    return any(
        name in names if names else hasattr(member, "__get__") and type(member) is not kind
        for name, member in members
        if not _is_inherited(member)
    )


def _adds_nothing(kind: type) -> bool:
    """Whether a class has no members but those of built-in ones, so no state to go unseen."""
    bases = (base for base in kind.__mro__ if base.__module__ != "builtins")
    return all(_IN_ANY_CLASS.issuperset(vars(base)) for base in bases)


def _is_inherited(member: Any) -> bool:
    """Python copies some of `Enum`'s and `str`'s own methods into each subclass."""
    function = getattr(member, "__func__", member)
    is_built_in = type(function).__name__.endswith(("descriptor", "builtin_function_or_method"))
    return is_built_in or getattr(function, "__module__", None) == "enum"


class Crossing:
    """One run of a function. A subclass says what arrays become inside."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.scopes = Scopes(self)  # type: ignore[arg-type]
        # False once the run has ended, or has failed.
        self.is_active = True
        self.failure: Abandoned | None = None
        # Until something has changed outside, the run can be dropped for a plain call.
        self.has_effects = False
        self.tests_identity = self.formats = False
        # By the identity of the real value, so that `is` means inside what it does outside.
        self._proxies: dict[int, weakref.ref[Proxy]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._names: dict[int, Name] = {}
        self._individuals: dict[int, Proxy] = {}
        self._kept: list[Proxy] = []
        self._constants: dict[int, Any] = {}
        # The function's own containers that code outside may hold too.
        self._escaped: dict[int, Any] = {}
        self._shares_much = False

    def wrap_object(self, value: Any, name: Name | None) -> Any:
        """The inner form of a value that may be an array."""
        self.script.guard("type({0}) is {1}", name, type(value))
        return self.remember(value, proxy_of(Handle(self, value, name)), name)  # type: ignore[arg-type]

    def lose_track(self, reason: str) -> None:
        """Code inside may now hold real arrays."""
        self.script.close(reason)

    def capture(self, value: Any, name: Name | None) -> Any:
        """As `wrap`, for a global, a variable of a closure or a default."""
        return self.wrap(value, name)

    def abandon(self, reason: str, error: TilewiseError | None = None) -> NoReturn:
        self.failure = self.failure or Abandoned(reason, error)
        self.is_active = False
        raise self.failure

    def give_up(self, reason: str) -> None:
        """Have the plain function called, or if it is too late for that, stop deferring."""
        if not self.has_effects:
            self.abandon(reason)
        self.lose_track(reason)

    def wrap(self, value: Any, name: Name | None) -> Any:
        """The inner form of a real value. With no name, it is the same at each call."""
        kind, script = type(value), self.script
        if self.failure and not self.has_effects:
            raise self.failure  # Or a `finally` would get real objects, and later run again.
        if (kind is Proxy and value._tw.membrane is self) or id(value) in self._escaped:
            return value
        if (individual := self._individuals.get(id(value))) is not None:
            script.guard("{0} is {1}", name, value)
            return individual
        if kind in SINGLETONS or id(value) in TRANSPARENT:
            script.guard("{0} is {1}", name, value)
            return value
        if kind in _TEXTS:
            script.guard("type({0}) is {1} and {0} == {2}", name, kind, value)
            return value
        if not self.is_active or (kind in NUMBERS and name is None and not self.tests_identity):
            return value
        reference = self._proxies.get(id(value))
        known = reference and reference()
        if known is not None or id(value) in self._copies:
            earlier = self._names.get(id(value), value)
            if earlier is not name:
                script.guard("{0} is {1}", value if name is None else name, earlier)
            return self._copies[id(value)][1] if known is None else known
        if kind is tuple and len(value) <= MOST_ITEMS:
            script.guard("type({0}) is tuple and len({0}) == {1}", name, len(value))
            items = [
                self.wrap(item, name and script.step("{0}[{1}]", name, place))
                for place, item in enumerate(value)
            ]
            self._copies[id(value)] = value, (inner := tuple(items))
            if name:
                self._names[id(value)] = name
            return inner
        if self.formats and is_named_tuple(kind) and IMMUTABLE.issuperset(map(type, value)):
            script.close("it may format a named tuple with %")
            return value
        if kind is slice:
            script.guard("type({0}) is slice", name)
            return slice(
                *(
                    self.wrap(getattr(value, part), name and script.step(f"{{0}}.{part}", name))
                    for part in ("start", "stop", "step")
                )
            )
        if issubclass(kind, BaseException) or (kind is type and issubclass(value, BaseException)):
            # Python's `raise` and `except` take no proxy.
            if kind is not type or not _adds_nothing(value):
                script.close("it uses an exception that is not built in")
            elif value.__module__ != "builtins":
                script.require("{0}({1})", _adds_nothing, value)
            if kind is type and _has_own_code(value, "__init__", "__new__"):
                self.give_up(f"it uses {value.__name__}, which has code of its own")
            script.guard("{0} is {1}", name, value)
            return value
        if is_individual(value):
            if issubclass(kind, str) and not _has_own_code(kind):
                script.guard("{0} is {1}", name, value)
                return value
            script.guard("{0} is {1}", name, value)
            proxy = self._individuals[id(value)] = proxy_of(Handle(self, value, None))  # type: ignore[arg-type]
            return proxy
        return self.wrap_object(value, name)

    def wrap_result(self, value: Any, name: Name | None) -> Any:
        """As `wrap`, but which object a computed number is means nothing."""
        if type(value) in NUMBERS and name and self.is_active:
            self.script.guard("type({0}) is {1}", name, type(value))
            return proxy_of(Handle(self, value, name))  # type: ignore[arg-type]
        return self.wrap(value, name)

    def remember(self, value: Any, proxy: Proxy, name: Name | None) -> Proxy:
        self._proxies[id(value)] = weakref.ref(proxy)
        if not self.script.is_open:
            return proxy
        if name:
            self._names[id(value)] = name
            if self.tests_identity:
                self._kept.append(proxy)
        else:
            self._names.pop(id(value), None)
            self._constants[id(value)] = value
        return proxy

    def remembered(self) -> list[Proxy]:
        """The proxies that a read from outside may give again."""
        proxies = [reference() for reference in self._proxies.values()]
        return [proxy for proxy in proxies if proxy is not None]

    def named_values(self) -> dict[Name, Any]:
        """The tuples that have been read from outside."""
        return {
            self._names[key]: pair[0] for key, pair in self._copies.items() if key in self._names
        }

    def copies(self) -> set[int]:
        return set(self._copies)

    def keep_copies(self, kept: set[int]) -> None:
        """Tuples that have been read since `copies` gave these are read anew."""
        for key in self._copies.keys() - kept:
            del self._copies[key]

    def guard_identities(self) -> None:
        """What were two objects in this run must not be one in a replay."""
        if not self.tests_identity:
            return
        # A bound method is a new object at each read, under one name.
        names: list[Any] = [
            name for name in dict.fromkeys(self._names.values()) if not name.is_late
        ]
        names += [value for key, value in self._constants.items() if key not in self._names]
        if len(names) > 1:
            ids = "".join(f"id({{{place}}}), " for place in range(1, len(names) + 1))
            self.script.guard(f"len({{{{{ids}}}}}) == {{0}}", len(names), *names)

    def reveal(self, value: Any, name: Name | None) -> Any:
        """A number or a text that the function gets as it is, so that its path may depend on it."""
        if name and name.is_late and type(value) is not bool:
            self.script.close("it needs a number that comes from the elements of an array")
        if type(value) in (float, complex):  # Zeros differ in their signs, and NaN equals nothing.
            self.script.guard("{0} is {1} or repr({0}) == {2}", name, value, repr(value))
        else:
            self.script.guard("{0} == {1}", name, value)
        return value

    def real(self, inner: Any) -> Any:
        """For code outside that neither keeps nor changes its operands."""
        kind = type(inner)
        if kind is Proxy:
            return inner._tw.value
        if kind in (tuple, list, set, frozenset):
            copy = kind(map(self.real, inner))
        elif kind is dict:
            copy = {self.real(key): self.real(value) for key, value in inner.items()}
        elif kind is slice:
            return slice(*map(self.real, (inner.start, inner.stop, inner.step)))
        else:
            return inner if kind in IMMUTABLE else self.escape(inner)
        if kind in (list, set, dict):
            self._copies[id(copy)] = copy, inner
        return copy

    def forget_copies(self, copies: list[Any]) -> None:
        for copy in copies:
            if type(copy) in (list, set, dict) and id(copy) in self._copies:
                del self._copies[id(copy)]
                self.forget_copies([*copy.values()] if type(copy) is dict else [*copy])

    def name_of(self, inner: Any, made: dict[int, Any] | None = None) -> Any:
        """The operand of a line of the script that gives the real form of a value."""
        kind, script = type(inner), self.script
        if kind is Proxy:
            return inner._tw.name or inner._tw.value
        if kind in IMMUTABLE or id(inner) in TRANSPARENT or not script.is_open:
            return inner
        made = {} if made is None else made
        if id(inner) in made:
            if made[id(inner)] is None:
                script.close("it makes a list that holds itself")
            return made[id(inner)]
        made[id(inner)] = None
        if kind in (tuple, list, set):
            parts = list(inner)
            template = _DISPLAYS[kind].format(blanks(len(parts)))
        elif kind is dict:
            parts = [part for pair in inner.items() for part in pair]
            pairs = "".join(f"{{{at}}}: {{{at + 1}}}, " for at in range(0, len(parts), 2))
            template = f"{{{{{pairs}}}}}"
        elif kind is slice:
            parts, template = [inner.start, inner.stop, inner.step], "slice({0}, {1}, {2})"
        else:
            if not isinstance(inner, np.number | np.bool_ | frozenset):
                script.close(f"it hands on a {kind.__name__} of its own making")
            return inner
        operands = [self.name_of(part, made) for part in parts]
        made[id(inner)] = script.step(template, *operands, work=Work.ARRANGES)
        return made[id(inner)]

    def escape(self, inner: Any, seen: set[int] | None = None) -> Any:
        """For code outside that may keep a value. A container stays itself, with real items."""
        kind = type(inner)
        if kind is Proxy:
            return inner._tw.value
        if kind in IMMUTABLE or id(inner) in TRANSPARENT:
            return inner
        seen = set() if seen is None else seen
        escape = partial(self.escape, seen=seen)
        if kind in (tuple, frozenset):
            return kind(map(escape, inner))
        if kind is slice:
            return slice(*map(escape, (inner.start, inner.stop, inner.step)))
        if kind is FunctionType:
            return self.scopes.outer(inner)
        if kind is MethodType and type(inner.__func__) is Proxy:
            return MethodType(escape(inner.__func__), escape(inner.__self__))
        if kind is partial:
            return partial(escape(inner.func), *escape(inner.args), **escape({**inner.keywords}))
        if kind in VIEWS_OF_DICTIONARIES:
            self.give_up("it hands on a view of a dictionary of its own making")
            return list(map(escape, inner))
        if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
            self.give_up("it hands on an iterator of its own making")
            return map(self.escape, inner)
        if id(inner) not in seen and not (self._shares_much and id(inner) in self._escaped):
            seen.add(id(inner))
            self._escape_contents(inner, escape)
        return inner

    def _escape_contents(self, inner: Any, escape: Any) -> None:
        kind = type(inner)
        if kind in (list, set, dict):
            self._escaped[id(inner)] = inner
            items = [*inner.items()] if kind is dict else [*inner]
            real = list(map(escape, items))
            if kind is list:
                inner[:] = real
            else:
                inner.clear()
                inner.update(real)
        elif kind is BuiltinMethodType:
            escape(inner.__self__)
        elif issubclass(kind, BaseException):
            inner.args = escape(inner.args)
            vars(inner).update({key: escape(value) for key, value in vars(inner).items()})
            escape(inner.__cause__)
            escape(inner.__context__)

    def synchronize(self, is_last: bool = True) -> None:
        """Before code outside runs, it must see all that the function has stored."""
        self._shares_much &= not is_last
        if self.scopes.has_stores():
            self.note_effect("it assigns a global or a variable of a closure")
            self.scopes.push()
        seen: set[int] = set()
        for container in [] if self._shares_much else list(self._escaped.values()):
            self.escape(container, seen)

    def resynchronize(self) -> None:
        """After code outside has run."""
        self.scopes.pull()
        if not self._shares_much:
            self._shares_much = sum(len(one) + 1 for one in self._escaped.values()) > _MOST_SHARED
        for container in self._escaped.values():
            items = container.values() if type(container) is dict else container
            if self._shares_much or not all(issubclass(type(item), _FROZEN) for item in items):
                self.lose_track("it shares a container of its own with other code")
                return

    def note_effect(self, reason: str) -> None:
        self.has_effects = True
        self.script.close(reason)

    def close(self) -> None:
        """A proxy that is still held, as by a traceback, now just forwards."""
        self.is_active = False
        self.scopes.clear()
        for table in (self._proxies, self._copies, self._names, self._kept, self._escaped):
            table.clear()
        self._individuals.clear()
        self._constants.clear()
