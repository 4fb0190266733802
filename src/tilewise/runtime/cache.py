"""The call cache: what a kernel has made ready for each class of layouts that it has met."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.runtime.cpu.call import Entry

MOST_ENTRIES = 256
# Each one that doesn't fit a call costs it some ten nanoseconds.
_MOST_RECENT = 8


class CallCache:
    """A key has the types, dtypes and ranks of a call. Its entries have guards for the rest."""

    def __init__(self) -> None:
        # The CPU's latest entries, which `attempt` tries with no Python at all.
        self.recent: tuple[Entry, ...] = ()
        self.attempt: Callable[..., Any] = _no_entry
        self._entries: dict[Hashable, tuple[Any, ...]] = {}
        self._oldest_first: deque[Hashable] = deque()

    def entries(self, key: Hashable) -> tuple[Any, ...]:
        """The newest first."""
        return self._entries.get(key, ())

    def every_entry(self) -> list[Any]:
        return [entry for entries in list(self._entries.values()) for entry in entries]

    def add(self, key: Hashable, entry: Any) -> None:
        self._entries[key] = (entry, *self.entries(key))
        self._oldest_first.append(key)
        if len(self._oldest_first) > MOST_ENTRIES:
            oldest = self._oldest_first.popleft()
            if others := self._entries.pop(oldest, ())[:-1]:
                self._entries[oldest] = others

    def promote(self, entry: Entry) -> None:
        self.attempt = compiled_entry().call
        others = [other for other in self.recent if other is not entry]
        self.recent = (entry, *others[: _MOST_RECENT - 1])

    def call(
        self,
        key: Hashable,
        arguments: tuple[Any, ...],
        out: tuple[Any, ...] | None,
        prepare: Callable[[], Entry],
        promotes: bool = True,
    ) -> Any:
        """On the CPU, by a new entry if none fits. None if even that one declines the call."""
        attempt, known = compiled_entry().call, self.entries(key)
        for entry in (*known, None):
            is_new, entry = entry is None, entry or prepare()
            results = attempt(
                (entry,), arguments, out if entry.returns_tuple or not out else out[0]
            )
            if results is not None:
                if is_new:
                    self.add(key, entry)
                if promotes:
                    self.promote(entry)
                break
        return results


def _no_entry(entries: object, arguments: object, out: object) -> None:
    return None
