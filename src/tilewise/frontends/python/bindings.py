"""From a key of `frontends.python.constants` and traced values, back to a function's arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import MethodType, WrapperDescriptorType
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python import constants
from tilewise.frontends.python.aliases import is_same_array
from tilewise.frontends.python.constants import Key, Specialization, StandIn, TracedSequence
from tilewise.ops.guards import KnownShape, Run
from tilewise.ops.traced import Traced

_MISSING = object()


class Leaf(NamedTuple):
    """One run-time value of a call."""

    # The place of the argument that it is in, and then the names of the parts that lead to it.
    path: tuple[Any, ...]
    specialization: Specialization
    # SEQUENCE, or once ranks are known, SCALAR or ARRAY.
    sort: str | None
    shape: KnownShape | None

    @property
    def is_sequence(self) -> bool:
        return self.sort == constants.SEQUENCE


class Literal(NamedTuple):
    """An argument that is compiled in."""

    name: str
    text: str
    # How many run-time values come before it.
    place: int


def _literal_text(value: Any) -> str | None:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (tuple, list):
        items = list(map(_literal_text, value))
        ends = "()" if type(value) is tuple else "[]"
        return (
            None if None in items else "".join([ends[0], *(f"{item}," for item in items), ends[1]])
        )
    is_plain = value is None or type(value) in (bool, int, str)
    return ascii(value) if is_plain or (type(value) is float and math.isfinite(value)) else None


class Binding:
    """A way to call a function with some constants. The last arguments go by `keywords`."""

    def __init__(
        self, keywords: tuple[str, ...], key: Key, specialization: Specialization | None = None
    ) -> None:
        self.keywords, self.key, self._specialization = (
            keywords,
            key,
            specialization or Specialization(),
        )
        self.leaves = list(_leaves(range(len(key)), key, self._specialization, ()))
        # The specialization goes on growing, and would then give the same call another key.
        self.first_specialization = self._specialization.copy()

    @property
    def has_constants(self) -> bool:
        """Whether the call has constants. If not, the arguments' layouts imply the key."""
        return any(
            entry and entry[0] not in (constants.SEQUENCE, constants.SHAPED) for entry in self.key
        )

    @property
    def shapes(self) -> list[KnownShape] | None:
        shapes = [leaf.shape for leaf in self.leaves if leaf.shape is not None]
        return shapes if len(shapes) == len(self.leaves) else None

    def leaf_names(self, names: Sequence[str]) -> list[str]:
        """A name for each run-time value, given the names of the arguments."""
        return ["_".join(map(str, (names[leaf.path[0]], *leaf.path[1:]))) for leaf in self.leaves]

    def literals(self, names: Sequence[str], arguments: Sequence[Any]) -> list[Literal]:
        """The arguments that are wholly constant, and that Python can write."""
        places, found = [leaf.path[0] for leaf in self.leaves], []
        for place, (name, argument) in enumerate(zip(names, arguments, strict=True)):
            if place not in places and (text := _literal_text(argument)):
                found.append(Literal(name, text, sum(other < place for other in places)))
        return found

    def arguments(
        self, values: Sequence[Traced], run: Run
    ) -> tuple[list[Any], dict[str, Any], Callable[[], None]]:
        """The positional arguments, the named ones, and a check for changes that would be lost."""
        builder, count = _Builder(values, run), len(self.key) - len(self.keywords)
        built = builder.parts(range(len(self.key)), self.key, self._specialization)
        return built[:count], dict(zip(self.keywords, built[count:], strict=True)), builder.check


def _leaves(names: Any, key: Key, whole: Specialization, path: tuple[Any, ...]) -> Iterator[Leaf]:
    for name, entry in zip(names, key, strict=True):
        specialization, own = whole.part(name), (*path, name)
        match entry:
            case None | (constants.SEQUENCE,):
                yield Leaf(own, specialization, entry and entry[0], None)
            case (constants.SHAPED, shape, sort):
                yield Leaf(own, specialization, sort, shape)
            case (constants.ITEMS | constants.METHOD | constants.PARTIAL, _, parts):
                yield from _leaves(range(len(parts)), parts, specialization, own)
            case (constants.DICTIONARY, inner, parts) | (constants.OBJECT, _, inner, parts):
                yield from _leaves(inner, parts, specialization, own)


class _Builder:
    def __init__(self, values: Sequence[Traced], run: Run) -> None:
        self._values, self._run = iter(values), run
        self._containers: list[tuple[Any, list[Any]]] = []

    def parts(self, names: Any, key: Key, whole: Specialization) -> list[Any]:
        return [
            self._build(entry, whole.part(name)) for name, entry in zip(names, key, strict=True)
        ]

    def _build(self, entry: Any, specialization: Specialization) -> Any:
        match entry:
            case None | (constants.SHAPED, _, constants.ARRAY):
                return next(self._values)
            case (constants.SHAPED, _, constants.SCALAR):
                value = next(self._values)
                self._run.scalars |= set() if value.recorder else {value.node}
                return value
            case (constants.SEQUENCE,) | (constants.SHAPED, _, constants.SEQUENCE):
                value = next(self._values)
                if value.recorder:
                    return value
                self._run.numbers.add(value.node)
                # The same object, whose updates are watched.
                vars(object)["__class__"].__set__(value, TracedSequence)
                return value
            case (constants.CONSTANT, kind, value, _):
                return (
                    kind(value)
                    if kind is set or (value is math.nan and kind is not float)
                    else value
                )
            case (constants.ITEMS, kind, key):
                items = self.parts(range(len(key)), key, specialization)
                if kind is slice or hasattr(kind, "_fields"):
                    return kind(*items)
                return self._watched(items) if issubclass(kind, list) else tuple(items)
            case (constants.DICTIONARY, names, key):
                return self._watched(
                    dict(zip(names, self.parts(names, key, specialization), strict=True))
                )
            case (constants.METHOD, function, key):
                return MethodType(function, *self.parts([0], key, specialization))
            case (constants.PARTIAL, _, key):
                function, given, named = self.parts(range(len(key)), key, specialization)
                return partial(function, *given.values(), **named)
            case (constants.OBJECT, kind, names, key):
                attributes: dict[str, Any] = {}
                stand_in = _Object(kind, attributes, specialization, self._run)
                for name, own in zip(names, key, strict=True):
                    if own and own[0] == constants.OWN_METHOD:
                        attributes[name] = MethodType(own[1], stand_in)
                    else:
                        attributes[name] = self._build(own, specialization.part(name))
                return stand_in
        return _MISSING

    def _watched(self, container: Any) -> Any:
        self._containers.append((container, _contents(container)))
        return container

    def check(self) -> None:
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or not all(map(is_same_array, before, now)):
                raise UnsupportedError(
                    f"The kernel changes a {type(container).__name__} that it is given, which a "
                    "graph can't do. Return the new values, or change a copy."
                )


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class _Object(StandIn):
    """An object's stand-in, with the attributes that the function is known to read.

    Reading any other asks for a new trace.
    """

    __slots__ = ("state",)

    def __init__(
        self, kind: type, attributes: dict[str, Any], specialization: Specialization, run: Run
    ) -> None:
        object.__setattr__(self, "state", (kind, attributes, specialization, run))

    def __getattribute__(self, name: str) -> Any:
        kind, attributes, specialization, run = object.__getattribute__(self, "state")
        if name == "__class__":
            return kind
        if name.startswith("__array") or attributes.get(name) is _MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if name not in attributes:
            if name not in specialization.attributes:
                specialization.attributes += (name,)
            run.fail(f"A kernel can't read .{name} of a {kind.__name__} before its first call.", [])
        return attributes[name]

    def __setattr__(self, name: str, value: Any) -> None:
        kind, attributes, *_ = object.__getattribute__(self, "state")
        if not is_same_array(attributes.get(name, _MISSING), value):
            raise UnsupportedError(
                f"The kernel assigns .{name} of a {kind.__name__}, which a graph can't do. Return "
                f"the value and assign it outside, or write into an array: .{name}[...] = value."
            )

    def __repr__(self) -> str:
        return f"<traced {self.__class__.__name__} object>"


def _special_method(name: str, stand_in: _Object, /, *arguments: Any, **named: Any) -> Any:
    kind = stand_in.__class__
    method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if method is not None and not isinstance(method, WrapperDescriptorType):
        return getattr(stand_in, name)(*arguments, **named)
    if name == "__bool__":
        return not hasattr(kind, "__len__") or len(stand_in) > 0
    raise BadTypeError(
        f"Inside a kernel, a {kind.__name__} offers its attributes and the methods that it has in "
        f"Python, and {name} is none of them. Pass what the function needs of it as an argument."
    )


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda *arguments, **named: _special_method(name, *arguments, **named)


# Python looks these up on the type, and never asks `__getattribute__`.
for _name in ("bool", "call", "contains", "eq", "float", "getitem", "hash", "index", "iter", "len"):
    setattr(_Object, f"__{_name}__", _forwarding(f"__{_name}__"))
