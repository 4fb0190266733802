"""Lists, sets and dictionaries that the function makes: no proxy watches those."""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinMethodType
from typing import TYPE_CHECKING, Any

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.blame import current_frame
from tilewise.frontends.python.membrane.proxies import METHODS, Proxy
from tilewise.frontends.python.membrane.scopes import Globals
from tilewise.frontends.python.membrane.vocabulary import (
    is_named_tuple,
    is_plain_container,
    is_random,
    operators_on,
)

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane
    from tilewise.frontends.python.membrane.stepping import Stepping

UPDATES: dict[Any, tuple[str, Any]] = {
    operator.add: ("+", operator.iadd),
    operator.sub: ("-", operator.isub),
    operator.or_: ("|", operator.ior),
    operator.and_: ("&", operator.iand),
    operator.xor: ("^", operator.ixor),
}


def holds_container(inner: Any) -> bool:
    is_tuple = type(inner) is tuple
    return any(map(holds_container, inner)) if is_tuple else type(inner) in (list, set, dict)


def makes_container(function: Any, arguments: Sequence[Any]) -> bool:
    if function is operator.getitem:
        return type(arguments[1]) is slice
    return function in (operator.add, operator.mul, operator.or_) or (
        type(function) is BuiltinMethodType and function.__name__ == "copy"
    )


def may_keep_container(
    membrane: "Stepping", function: Any, arguments: Sequence[Any], named: Mapping[str, Any]
) -> bool:
    """Whether the result may hold a list or the like that the function has made."""
    operands = (*arguments, *named.values())
    if not any(map(holds_container, operands)):
        return False
    is_nested = any(
        holds_container(tuple(one.values() if type(one) is dict else one))
        for one in operands
        if type(one) in (tuple, list, dict)
    )
    is_joined = function in METHODS and any(map(membrane.is_object, operands))
    is_moved = is_joined or is_plain_container(type(getattr(function, "__self__", None)))
    return is_named_tuple(function) or (is_nested and (is_moved or is_random(function)))


def is_update(membrane: "Membrane", function: Callable[..., Any], right: Proxy) -> bool:
    """For `+=` on a list, Python first asks the other operand, just as it does for `+`."""
    frame, kinds = current_frame(Globals), (set, frozenset)
    if frame is None or function not in UPDATES:
        return False
    if function is not operator.add and not issubclass(membrane.class_of(right), kinds):
        return False
    symbol, written = UPDATES[function][0], operators_on(frame.f_code, frame.f_lineno)
    if {symbol, f"{symbol}="} <= written:
        reason = f"a line has both {symbol} and {symbol}=, on a list or a set from outside"
        membrane.give_up(reason)
        membrane.abandon(reason, UnsupportedError(f"In a kernel, {reason}. Split that line."))
    return f"{symbol}=" in written
