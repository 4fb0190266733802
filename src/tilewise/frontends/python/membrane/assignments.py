"""Assignments to the attributes and items of objects outside the membrane, and deletions."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.membrane.attributes import class_attribute
from tilewise.frontends.python.membrane.vocabulary import Effect, package_of

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane


def store(
    membrane: "Membrane", function: Callable[..., Any], kind: type, operands: tuple[Any, ...]
) -> Any:
    holder, key, *value = operands
    if function in (setattr, delattr):
        descriptor = class_attribute(kind, key)
        is_plain = type(class_attribute(kind, "__setattr__")) is type(object.__setattr__) and (
            type(descriptor) is MemberDescriptorType or not hasattr(descriptor, "__set__")
        )
        is_there = is_plain and key in getattr(holder._tw.value, "__dict__", ())
        if package_of(class_attribute(kind, "__setattr__")) == "torch":
            is_there = hasattr(holder._tw.value, key)
        read: Callable[[], Any] = partial(membrane.attribute, holder, key)
    else:
        is_plain = kind in (list, dict, defaultdict, deque) and membrane.is_data(key)
        real, at = holder._tw.value, membrane.real(key) if is_plain else None
        is_there = kind in (dict, list) and type(at) in (int, str)
        is_there = is_there and (at in real if kind is dict else at in range(-len(real), len(real)))
        read = partial(membrane.operate, operator.getitem, (holder, key))
    # The last step of `holder.array += ...` changes nothing.
    is_array = bool(value) and not membrane.is_no_array(value[0])
    if is_there and is_array and read() is value[0]:
        return None
    spelled = f"an assignment to a {kind.__name__}"
    effect = Effect.STORES if is_plain else Effect.UNKNOWN
    return membrane.perform(function, None, operands, {}, effect, spelled)
