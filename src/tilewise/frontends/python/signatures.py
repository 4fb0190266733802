"""What a function's parameters say about the calls of its kernel."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from tilewise.frontends.python.wrapper import Wrapper


def declared_parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        own = inspect.signature(function, follow_wrapped=False).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in own):
            # A decorator that hands everything on takes what the function under it takes.
            inner = inspect.signature(function).parameters
            added = [one for one in own if one.kind is one.KEYWORD_ONLY and one.name not in inner]
            return [*inner.values(), *(() if isinstance(function, Wrapper) else added)]
    except (ValueError, TypeError):
        return [Parameter("arguments", Parameter.VAR_POSITIONAL)]
    return list(own)


def is_op(function: Callable[..., Any]) -> bool:
    """Whether it is one of Tilewise's own functions or a ufunc, perhaps with some arguments."""
    if isinstance(function, partial):
        return is_op(function.func)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package == "tilewise" or isinstance(function, np.ufunc)


def owns_out(function: Callable[..., Any]) -> bool:
    """Whether `out=` is passed on to the function. That of an op or a ufunc is the kernel's."""
    if isinstance(function, Wrapper):
        return function._owns_out
    if not takes_keyword(function, "out"):
        return False
    if any(one.name == "out" for one in declared_parameters(function)):
        return True
    # A decorator's `**` is taken to hand it on.
    return hasattr(function, "__wrapped__") and owns_out(function.__wrapped__)


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = [] if is_op(function) else declared_parameters(function)
    return any(one.name == name or one.kind is one.VAR_KEYWORD for one in parameters)
