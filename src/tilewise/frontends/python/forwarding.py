"""A kernel as a real Python function. The membrane follows this module's code as a user's."""

import functools
from collections.abc import Callable
from typing import Any


def as_function(kernel: Any) -> Callable[..., Any]:
    @functools.wraps(kernel, updated=())
    def forward(*arguments: Any, **named: Any) -> Any:
        return kernel(*arguments, **named)

    vars(forward).update({name: getattr(kernel, name) for name in dir(kernel) if name[0] != "_"})
    return forward
