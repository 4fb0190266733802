"""Attributes that are computed on first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class lazy(Generic[_Result]):
    """`functools.cached_property` without its lock.

    In Python 3.11 all instances share that lock, so a child that is forked while another thread
    compiles would wait for it for ever.
    """

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        result: _Result = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return result
