"""Python's own functions that would tell a proxy from its value. ABSENT: call the real one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.membrane.attributes import ABSENT, class_attribute
from tilewise.frontends.python.membrane.instances import PLAIN_METACLASSES, is_inside
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.vocabulary import NUMBERS, Effect

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane


def _classes(membrane: "Membrane", inner: Any) -> Any:
    if type(inner) is tuple:
        return tuple(_classes(membrane, item) for item in inner)
    if type(inner) is Proxy:  # A union, which is a new object each time.
        membrane.script.guard("{0} == {1}", inner._tw.name, inner._tw.value)
    return membrane.real(inner)


def _are_plain(classes: Any) -> bool:
    """Whether an instance's class alone decides if it is one of them."""
    if type(classes) is tuple:
        return all(map(_are_plain, classes))
    return type(classes) in PLAIN_METACLASSES


def _isinstance(membrane: "Membrane", value: Any = None, classes: Any = ABSENT) -> Any:
    if classes is ABSENT:
        return ABSENT
    if type(value) is not Proxy:
        return isinstance(value, _classes(membrane, classes))
    if membrane.is_array(value) or membrane.class_of(value) in NUMBERS:
        return issubclass(membrane.class_of(value), _classes(membrane, classes))
    if is_inside(value) and _are_plain(real := _classes(membrane, classes)):
        return issubclass(membrane.class_of(value), real)
    return membrane.perform(isinstance, None, (value, classes), {}, Effect.PURE)


def _issubclass(membrane: "Membrane", *given: Any) -> Any:
    return issubclass(*_classes(membrane, given))


def _type(membrane: "Membrane", *given: Any) -> Any:
    if len(given) != 1:
        return ABSENT
    [value] = given
    return membrane.wrap(membrane.class_of(value) if type(value) is Proxy else type(value), None)


def _getattr(membrane: "Membrane", value: Any, name: Any, *default: Any) -> Any:
    if type(value) is not Proxy:
        return getattr(value, name, *default)
    try:
        return value._tw.membrane.attribute(value, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(membrane: "Membrane", value: Any, name: Any) -> Any:
    if type(value) is Proxy and membrane.is_array(value):
        return hasattr(membrane.class_of(value), name)
    return _getattr(membrane, value, name, ABSENT) is not ABSENT


def _callable(membrane: "Membrane", value: Any) -> Any:
    if type(value) is not Proxy:
        return callable(value)
    return class_attribute(membrane.class_of(value), "__call__") is not ABSENT


def _len(membrane: "Membrane", value: Any) -> Any:
    return membrane.length(value)


BUILT_INS: dict[int, Callable[..., Any]] = {
    id(isinstance): _isinstance,
    id(issubclass): _issubclass,
    id(type): _type,
    id(getattr): _getattr,
    id(hasattr): _hasattr,
    id(callable): _callable,
    id(len): _len,
}
