"""Objects that the function makes of Python classes. They stay inside until other code needs one.

Until then, to assign an attribute is no side effect, and the arrays in them may be pending.
"""

import operator
import weakref
from abc import ABC, ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MemberDescriptorType, MethodType
from typing import TYPE_CHECKING, Any, Generic

from tilewise.frontends.python.constants import is_written_in_python
from tilewise.frontends.python.membrane.attributes import ABSENT, class_attribute
from tilewise.frontends.python.membrane.containers import holds_container
from tilewise.frontends.python.membrane.proxies import (
    CONVERSIONS,
    METHODS,
    Handle,
    Proxy,
    proxy_of,
    set_handle,
)
from tilewise.frontends.python.membrane.script import Name, Work
from tilewise.frontends.python.membrane.vocabulary import (
    Effect,
    can_enter,
    is_followed_module,
    is_named_tuple,
)
from tilewise.frontends.python.wrapper import Inlined

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane

PLAIN_METACLASSES = (type, ABCMeta)
# Their instances hold nothing but attributes, and a tuple's items.
_ROOTS: tuple[Any, ...] = (object, tuple, ABC, Generic)
_LOOKUP_GUARD = "{0}({1}, {2}) is {3}"
_FIELD = type(vars(Inlined)["function"])
_ALLOCATORS = (object.__new__, tuple.__new__)


def _is_plain_class(kind: Any) -> bool:
    if type(kind) not in PLAIN_METACLASSES or kind in _ROOTS:
        return False
    return (
        all(
            base in _ROOTS or (is_written_in_python(base) and type(base) in PLAIN_METACLASSES)
            for base in kind.__mro__
        )
        and class_attribute(kind, "__getattribute__")
        in (object.__getattribute__, tuple.__getattribute__)
        and class_attribute(kind, "__del__") is ABSENT
        and not getattr(kind, "__abstractmethods__", None)
    )


def can_construct(membrane: "Membrane", kind: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether all the code that makes an instance can run inside."""
    if not _is_plain_class(kind):
        return False
    # To make a real one is no side effect. It stays inside only to keep its arrays pending.
    arrays = (one for one in arguments if type(one) is Proxy and membrane.is_array(one))
    if is_named_tuple(kind) and (next(arrays, None) is None or holds_container(arguments)):
        return False
    new, initialize = kind.__new__, class_attribute(kind, "__init__")
    if new is object.__new__ and initialize is object.__init__:
        return not arguments and is_followed_module(kind.__module__)
    return all(
        can_enter(one) or one in (object.__new__, object.__init__) for one in (new, initialize)
    )


def construct(membrane: "Membrane", kind: Any, arguments: Any, named: dict[str, Any]) -> Any:
    new, initialize = kind.__new__, kind.__init__
    membrane.script.require("{0}.__new__ is {1} and {0}.__init__ is {2}", kind, new, initialize)
    if new is object.__new__:
        made = _inside(membrane, kind, None)
    else:
        made = membrane.call_function(new, None, (membrane.wrap(kind, None), *arguments), named)
    if type(made) is not Proxy or not issubclass(own := membrane.class_of(made), kind):
        return made
    method = class_attribute(own, "__init__")
    if method is object.__init__:
        return made
    if membrane.call_function(method, None, (made, *arguments), named) is not None:
        raise TypeError("__init__() should return None")
    return made


def allocate(membrane: "Membrane", function: Any, arguments: Sequence[Any]) -> Any:
    """For `object.__new__` and `tuple.__new__`. ABSENT for any other call."""
    if not any(function is one for one in _ALLOCATORS) or not arguments:
        return ABSENT
    first, *rest = arguments
    kind: Any = first._tw.value if membrane.is_object(first) else None
    is_tuple = function is tuple.__new__
    if not _is_plain_class(kind) or issubclass(kind, tuple) != is_tuple or len(rest) > is_tuple:
        return ABSENT
    return _inside(membrane, kind, tuple(*rest) if is_tuple else None)


def _inside(membrane: "Membrane", kind: type, items: tuple[Any, ...] | None) -> Proxy:
    instance = Instance(membrane, kind, items)
    proxy = proxy_of(instance)
    instance.proxy = weakref.ref(proxy)
    return proxy


def _empty(kind: Any, items: tuple[Any, ...] | None) -> Any:
    return object.__new__(kind) if items is None else tuple.__new__(kind, items)


def _filled(empty: Any, attributes: Mapping[str, Any], slots: Mapping[str, Any]) -> Any:
    if attributes:
        vars(empty).update(attributes)
    for name, value in slots.items():
        object.__setattr__(empty, name, value)
    return empty


def is_inside(inner: Any) -> bool:
    return type(inner) is Proxy and type(inner._tw) is Instance


class Instance:
    """The handle of such an object, which is its membrane too.

    Whoever reads its `value` makes the object real, and the proxy then gets an ordinary handle.
    """

    node = owner = None
    proxy: "weakref.ref[Proxy]"

    def __init__(self, membrane: "Membrane", kind: type, items: tuple[Any, ...] | None) -> None:
        self._outer, self.kind, self._items = membrane, kind, items
        self._attributes: dict[str, Any] = {}
        self._slots: dict[str, Any] = {}
        self._has_shown_attributes = self._is_building = False
        self._handle: Handle | None = None

    @property
    def membrane(self) -> "Instance":
        return self

    @property
    def value(self) -> Any:
        return self._built().value

    @property
    def name(self) -> Name | None:
        return self._built().name

    def _built(self) -> Handle:
        outer = self._outer
        if self._is_building:
            outer.script.close("it makes an object that holds itself")
        elif self._handle is not None:
            return self._handle
        self._is_building = True
        values = (self._items, *self._attributes.values(), *self._slots.values())
        if outer.is_active:
            outer.prepare(None, values, Effect.PURE, False)
        items = outer.escape(self._items)
        if self._handle is not None:
            return self._handle
        handle = self._handle = Handle(outer, _empty(self.kind, items), outer.script.step("None"))
        parts = dict(self._attributes), dict(self._slots)
        _filled(handle.value, *({k: outer.escape(v) for k, v in one.items()} for one in parts))
        is_shown = self._has_shown_attributes and outer.is_in_function
        if is_shown:
            object.__setattr__(handle.value, "__dict__", outer.escape(self._attributes))
        if is_shown or holds_container(values):
            outer.lose_track("it shares a container of its own with other code")
        names = map(outer.name_of, (self._items, *parts))
        handle.name = outer.script.step(
            "{0}({1}({2}, {3}), {4}, {5})", _filled, _empty, self.kind, *names, work=Work.ARRANGES
        )
        self._is_building = False
        if (proxy := self.proxy()) is not None:
            set_handle(proxy, handle)
            outer.remember(handle.value, proxy, handle.name)
        return handle

    def __getattr__(self, use: str) -> Any:
        """Any other use is that of a real object."""
        self._built()
        return getattr(self._outer, use)

    def visit(self, change: Callable[[Any], Any]) -> None:
        """Each of its parts is replaced by what the function gives for it."""
        self._items, self._attributes, self._slots = map(
            change, (self._items, self._attributes, self._slots)
        )

    def _found(self, name: str) -> Any:
        found = class_attribute(self.kind, name)
        self._outer.uses += 1
        self._outer.script.require(_LOOKUP_GUARD, class_attribute, self.kind, name, found)
        return found

    def _bound(self, proxy: Proxy, found: Any) -> Any:
        """A member of the class as the object shows it, or ABSENT if that takes code outside."""
        outer = self._outer
        if can_enter(found):
            return MethodType(outer.wrap(found, None), proxy)
        if type(found) is property and can_enter(found.fget):
            return outer.call_function(found.fget, None, (proxy,), {})
        if type(found) is _FIELD and self._items is not None:
            return found.__get__(self._items)
        if type(found) is classmethod and can_enter(found.__func__):
            return MethodType(outer.wrap(found.__func__, None), outer.wrap(self.kind, None))
        if type(found) is staticmethod:
            return outer.wrap(found.__func__, None)
        if found is ABSENT or hasattr(found, "__get__"):
            return ABSENT
        return outer.capture(found, None)

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if name == "__class__":
            return self._outer.wrap(self.kind, None)
        found = self._found(name)
        if name == "__dict__" and found is not ABSENT:
            self._has_shown_attributes = True
            return self._attributes
        if type(found) is MemberDescriptorType and name in self._slots:
            return self._slots[name]
        if name in self._attributes and not hasattr(found, "__set__"):
            return self._attributes[name]
        is_unset = found is ABSENT or type(found) is MemberDescriptorType
        if is_unset and self._found("__getattr__") is ABSENT:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        if (bound := self._bound(proxy, found)) is not ABSENT:
            return bound
        return self.__getattr__("attribute")(proxy, name)

    def inherited(self, proxy: Proxy, after: type, name: str) -> Any:
        """What `super(after, proxy)` has by that name, or ABSENT."""
        bases = self.kind.__mro__
        for base in bases[bases.index(after) + 1 :]:
            if name in vars(base):
                found = vars(base)[name]
                self._outer.script.require(_LOOKUP_GUARD, class_attribute, base, name, found)
                return _nothing if found is object.__init__ else self._bound(proxy, found)
            self._outer.script.require("{0} not in {1}.__dict__", name, base)
        return ABSENT

    def _assign(self, proxy: Proxy, name: str, value: Any) -> bool:
        """Returns whether it could be done inside."""
        if can_enter(custom := self._found("__setattr__")):
            self._outer.call_function(custom, None, (proxy, name, value), {})
            return True
        found = self._found(name)
        if custom is not object.__setattr__ or type(name) is not str:
            return False
        if type(found) is property and can_enter(found.fset):
            self._outer.call_function(found.fset, None, (proxy, value), {})
        elif type(found) is MemberDescriptorType:
            self._slots[name] = value
        elif hasattr(found, "__set__") or class_attribute(self.kind, "__dict__") is ABSENT:
            return False
        else:
            self._attributes[name] = value
        return True

    def _special(self, name: str, operands: Sequence[Any], named: dict[str, Any]) -> Any:
        """The result of a special method, or ABSENT if that takes code outside."""
        found = self._found(name)
        if can_enter(found):
            return self._outer.call_function(found, None, tuple(operands), named)
        if self._items is not None and name in ("__getitem__", "__len__", "__iter__"):
            is_tuples = found is vars(tuple)[name]
            return found(self._items, *operands[1:]) if is_tuples else ABSENT
        return ABSENT

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if operands[0] is self.proxy():
            if function is setattr and self._assign(*operands):
                return None
            if function in (operator.getitem, operator.setitem):
                result = self._special(METHODS[function], operands, {})
                if result is not ABSENT:
                    return result
        return self.__getattr__("operate")(function, operands)

    def convert(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if (
            function is len
            and (size := self._special(CONVERSIONS[len], operands, {})) is not ABSENT
        ):
            return operator.index(size)
        return self.__getattr__("convert")(function, operands)

    def iterate(self, proxy: Proxy, backward: bool = False) -> Iterator[Any]:
        items = ABSENT if backward else self._special("__iter__", (proxy,), {})
        return self.__getattr__("iterate")(proxy, backward) if items is ABSENT else items  # type: ignore[no-any-return]

    def call(self, proxy: Proxy, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        result = self._special("__call__", (proxy, *arguments), named)
        return self.__getattr__("call")(proxy, arguments, named) if result is ABSENT else result


def _nothing() -> None:
    """Stands for `object.__init__`."""


class Super:
    """`super()` of an object that is inside. `real` gives that of the real object."""

    def __init__(self, after: type, proxy: Proxy, real: Callable[[], Any]) -> None:
        self._state = after, proxy, real

    def __getattribute__(self, name: str) -> Any:
        after, proxy, real = object.__getattribute__(self, "_state")
        found = proxy._tw.inherited(proxy, after, name) if is_inside(proxy) else ABSENT
        return getattr(real(), name) if found is ABSENT else found
