"""What `inspect` says about a function. Decorators ask at each call, and it takes long."""

import inspect
from types import FunctionType
from typing import Any

QUESTIONS = (inspect.signature, inspect.getfullargspec)
_MOST_WRAPPERS = 16


def fingerprint(function: Any) -> list[Any] | None:
    """All the objects that the answers follow from. None if that is not known."""
    parts: list[Any] = []
    for _ in range(_MOST_WRAPPERS):
        if type(function) is not FunctionType:
            return None
        parts += function.__code__, function.__defaults__
        for table in (vars(function), function.__kwdefaults__ or {}, function.__annotations__):
            parts += len(table), *table, *table.values()
        if "__wrapped__" not in vars(function):
            return parts
        function = vars(function)["__wrapped__"]
    return None


def is_unchanged(function: Any, earlier: list[Any]) -> bool:
    return list(map(id, fingerprint(function) or ())) == list(map(id, earlier))
