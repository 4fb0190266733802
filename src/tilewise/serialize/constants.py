"""Text by which a saved kernel knows the constants of a call again, and its own function.

The text is only ever compared. Nothing is imported or rebuilt from it.
"""

import inspect
import json
import sys
import zlib
from collections.abc import Callable, Sequence
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from tilewise.frontends.python.constants import Key, Specialization

UNNAMED_CONSTANTS = (
    "Each of its calls had a constant that another process would not know again, such as a lambda "
    "or an open file. Pass a function that has a name, or a string that picks it."
)


class _UnnamedError(Exception):
    pass


def _described(item: Any) -> Any:
    if isinstance(item, tuple):
        return list(map(_described, item))
    if isinstance(item, frozenset):
        return sorted(map(_described, item), key=str)
    if isinstance(item, np.generic):
        return repr(item.item())
    is_dtype = isinstance(item, np.dtype) or type(item).__name__ == "dtype"  # PyTorch's too.
    if is_dtype or item is ... or isinstance(item, str | bytes | int | float | Enum | None):
        return repr(item)
    name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
    # Two closures may share a name.
    if not isinstance(name, str) or ("<" in name and not isinstance(item, type)):
        raise _UnnamedError
    return f"{getattr(item, '__module__', '')}:{name}"


def key_text(keywords: Sequence[str], key: Key) -> str | None:
    """The key as text, or None if one of its constants has no name."""
    try:
        return json.dumps(_described((tuple(keywords), key)), separators=(",", ":"))
    except _UnnamedError:
        return None


def encode_specialization(specialization: Specialization) -> list[Any]:
    parts = list(specialization.parts.items())
    named = [
        [name, encode_specialization(part)] for name, part in parts if type(name) in (int, str)
    ]
    return [
        specialization.value,
        specialization.rank,
        specialization.shape,
        specialization.attributes,
        named,
    ]


def decode_specialization(saved: list[Any]) -> Specialization:
    specialization = Specialization()
    specialization.value, specialization.rank, specialization.shape, attributes, parts = saved
    specialization.attributes, specialization.parts = (
        tuple(attributes),
        {name: decode_specialization(part) for name, part in parts},
    )
    return specialization


def _fingerprint(code: CodeType) -> int:
    """A hash of the code, without its frozensets, whose text varies between processes."""
    constants = [
        _fingerprint(constant) if isinstance(constant, CodeType) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, frozenset)
    ]
    return zlib.crc32(repr((code.co_code, code.co_names, constants)).encode())


def home_of(function: Callable[..., Any]) -> list[Any] | None:
    """Where a process that has imported the function's module finds it."""
    plain = inspect.unwrap(function)
    if not isinstance(plain, FunctionType) or str(plain.__module__).startswith("tilewise"):
        return None
    home = [plain.__module__, plain.__qualname__, _fingerprint(plain.__code__)]
    return home if function_at(home) is function else None


def function_at(home: Sequence[Any]) -> Callable[..., Any] | None:
    """The function that `home_of` described, if it is imported and its code is still the same."""
    module, name, fingerprint = home
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not None and not isinstance(found, FunctionType):
        found = getattr(found, "__wrapped__", None)  # It has been decorated as a kernel.
    code = getattr(inspect.unwrap(found), "__code__", None) if found else None
    return found if code and _fingerprint(code) == fingerprint else None
