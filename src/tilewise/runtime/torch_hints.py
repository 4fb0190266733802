"""What torch.compile must know about our code, said without importing PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_when_compiling(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: run it once, and don't trace into it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
