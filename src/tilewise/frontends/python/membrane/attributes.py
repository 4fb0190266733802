"""How Python would find an attribute, told without running any of its class's code."""

from enum import Enum
from inspect import Parameter, Signature
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from tilewise.frontends.python.wrapper import Inlined, Wrapper

ABSENT: Any = object()
# Reading an attribute through one of these runs no code of the user's.
_PLAIN_DESCRIPTORS = (
    *(FunctionType, classmethod, staticmethod, MemberDescriptorType, GetSetDescriptorType, Wrapper),
    *map(type, (list.append, list.__len__, vars(dict)["fromkeys"], vars(Inlined)["function"])),
)


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def is_plain_attribute(value: Any, name: str, found: Any) -> bool:
    """Whether reading it runs no code that could have an effect. `found` is the class's own."""
    kind = type(value)
    if kind in (ModuleType, Signature, Parameter):
        return True
    if kind.__module__.startswith("numpy") or issubclass(kind, Enum):
        return not issubclass(kind, np.ndarray | np.flatiter)
    if type(class_attribute(kind, "__getattribute__")) is FunctionType:
        return False
    if name in getattr(value, "__dict__", ()) and not hasattr(found, "__set__"):
        return True
    if found is not ABSENT:
        return not hasattr(found, "__get__") or issubclass(type(found), _PLAIN_DESCRIPTORS)
    # That of a PyTorch module only looks up its parameters.
    fallback = class_attribute(kind, "__getattr__")
    home = getattr(fallback, "__module__", None)
    return fallback is ABSENT or home in ("torch.nn.modules.module", "enum")
