"""What a kernel remembers of the calls that it has had."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tilewise.codegen.cpu.shortcut import compiled_shortcut
from tilewise.runtime.cpu.shortcuts import Shortcut

_Call = TypeVar("_Call")

_MOST_PREPARED_CALLS = 256
# Each one that doesn't fit a call costs it some ten nanoseconds.
_MOST_SHORTCUTS = 8


class PreparedCalls(dict[Hashable, Any]):
    """A kernel's calls, each made ready for one set of layouts."""

    def __init__(self) -> None:
        # Those of the latest small calls, and the function that tries them.
        self.shortcuts: tuple[Shortcut, ...] = ()
        self.attempt: Callable[..., Any] = _no_shortcut

    def remember(self, key: Hashable, call: _Call) -> _Call:
        if len(self) >= _MOST_PREPARED_CALLS:
            self.clear()
        self[key] = call
        return call

    def promote(self, shortcut: Shortcut) -> None:
        self.attempt = compiled_shortcut()
        others = [it for it in self.shortcuts if it is not shortcut]
        self.shortcuts = (shortcut, *others[: _MOST_SHORTCUTS - 1])


def _no_shortcut(shortcuts: object, arguments: object, out: object) -> None:
    return None
