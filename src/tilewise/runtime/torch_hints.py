"""What torch.compile must know about our code, said without importing PyTorch.

It traces into every Python function that a model calls, but can't follow NumPy's dtypes or LLVM.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_results = SimpleNamespace()


def replace_when_compiling(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    vars(function)["_torchdynamo_inline"] = stand_in


def constant_when_compiling(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: it runs once, and must return plain data."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def object_when_compiling(function: _Function) -> _Function:
    """The same for a function that returns any object. Ordinary calls pay nothing for it."""

    @constant_when_compiling
    def store(*arguments: Any, **options: Any) -> str:
        result = function(*arguments, **options)
        name = f"at_{id(result)}"
        setattr(_results, name, result)
        return name

    def look_up(*arguments: Any, **options: Any) -> Any:
        return getattr(_results, store(*arguments, **options))

    replace_when_compiling(function, look_up)
    return function
