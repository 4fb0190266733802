"""Which operators and conversions run none of the user's code, and change nothing."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.membrane.attributes import class_attribute
from tilewise.frontends.python.membrane.proxies import IN_PLACE, METHODS, Proxy
from tilewise.frontends.python.membrane.stepping import SHALLOW
from tilewise.frontends.python.membrane.vocabulary import is_plain_container

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane


def is_foreign_dtype(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("torch", "dtype")


def is_pure(
    membrane: "Membrane", function: Callable[..., Any], kind: type, operands: Sequence[Any]
) -> bool:
    first = operands[0]
    if function is next or (function in IN_PLACE and is_plain_container(kind)):
        return False
    if kind is defaultdict and function is operator.getitem:
        return bool(membrane.convert(operator.contains, tuple(operands)))
    if function in SHALLOW and is_plain_container(kind):
        return all(map(membrane.is_data, operands[1:]))
    if (
        function is operator.getitem
        and type(first) is Proxy
        and kind.__module__.startswith("numpy.lib")
    ):
        return all(map(membrane.is_data, operands[1:]))  # As `np.s_` and `np.r_`.
    if function in (operator.eq, operator.ne, hash, bool):
        names = ("__bool__", "__len__") if function is bool else ("__eq__", "__ne__", "__hash__")
        return all(membrane.is_data(one) or _inherits(membrane, one, names) for one in operands)
    if function in IN_PLACE.values():  # Without such a method, there is only an error.
        both = METHODS[function], f"__r{METHODS[function][2:]}"
        return all(membrane.is_data(one) or _inherits(membrane, one, both) for one in operands)
    return all(map(membrane.is_data, operands))


def _inherits(membrane: "Membrane", inner: Any, names: Sequence[str]) -> bool:
    """Whether it has no such method of its own."""
    kind = membrane.class_of(inner) if type(inner) is Proxy else type(inner)
    return is_foreign_dtype(kind) or all(
        class_attribute(kind, name) is class_attribute(object, name) for name in names
    )
