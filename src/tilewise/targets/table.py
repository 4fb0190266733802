"""Typed access to a table of a user's file, with errors that name the key."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewise._errors import BadValueError

T = TypeVar("T")

_KIND_NAMES: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table",
}


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""

    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, word.lower(), name.lower()).ratio()

    nearest = max(known, key=likeness, default="")  # the earlier one wins a tie
    return f" Did you mean {nearest}?" if likeness(nearest) >= 0.5 and nearest else ""


@dataclass(frozen=True)
class Table:
    """A parsed table, the file that it came from, and its path in that file."""

    entries: Mapping[str, Any]
    file: str
    path: str = ""

    def error(self, key: str, complaint: str) -> BadValueError:
        return BadValueError(f"{self.file}: {self.path}{key} {complaint}")

    def allow_only(self, *keys: str) -> None:
        """Refuse other keys, since a misspelt one would silently drop a fact."""
        for key in self.entries:
            if key not in keys:
                hint = did_you_mean(key, keys) or f" The keys here are {', '.join(keys)}."
                raise self.error(key, f"is not a known key.{hint}")

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.entries.get(key)
        return None if value is None else self._checked(key, value, kind)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value at `key`, which is required unless there is a default."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise self.error(key, f"is missing. Give it as {_KIND_NAMES[kind]}.")
        return default

    def positive(self, key: str) -> int | None:
        value = self.optional(key, int)
        if value is not None and value <= 0:
            raise self.error(key, f"must be positive, not {value}.")
        return value

    def several(self, key: str, kind: type[T]) -> tuple[T, ...]:
        """The list at `key`; one bare value counts as a list of one."""
        values = self.entries.get(key)
        if not isinstance(values, list):
            values = [] if values is None else [values]
        return tuple(self._checked(key, value, kind) for value in values)

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        """One of `options`, written in any letter case."""
        return self._option(key, self.get(key, str, default), options)

    def choices(self, key: str, options: Collection[str]) -> tuple[str, ...]:
        return tuple(self._option(key, word, options) for word in self.several(key, str))

    def table(self, key: str) -> Table:
        """The table at `key`, empty if there is none."""
        return Table(self.get(key, dict, {}), self.file, f"{self.path}{key}.")

    def tables(self, key: str) -> list[Table]:
        return [
            Table(entries, self.file, f"{self.path}{key}[{index}].")
            for index, entries in enumerate(self.several(key, dict))
        ]

    def _checked(self, key: str, value: Any, kind: type[T]) -> T:
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(key, f"must be {_KIND_NAMES[kind]}, not {value!r:.60}.")
        return value

    def _option(self, key: str, word: str, options: Collection[str]) -> str:
        for option in options:
            if option.lower() == word.strip().lower():
                return option
        raise self.error(key, f"must be one of {', '.join(options)}, not {word!r:.60}.")
