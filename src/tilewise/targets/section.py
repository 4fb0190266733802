"""Typed access to a section of a user's TOML or JSON file, with errors that name the key."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from tilewise._errors import BadValueError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
R = TypeVar("R", bound="DataclassInstance")

_KIND_NAMES: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table",
}
_KINDS = {kind.__name__: kind for kind in _KIND_NAMES}


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""

    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, word.lower(), name.lower()).ratio()

    nearest = max(known, key=likeness, default="")  # the earlier one wins a tie
    return f" Did you mean {nearest}?" if likeness(nearest) >= 0.5 and nearest else ""


@dataclass(frozen=True)
class Section:
    """A parsed table, the file that it came from, and its path in that file."""

    entries: Mapping[str, Any]
    file: str
    path: str = ""
    # Keys that came from another file, and were checked there.
    inherited: Collection[str] = ()

    def error(self, key: str, complaint: str) -> BadValueError:
        return BadValueError(f"{self.file}: {self.path}{key} {complaint}")

    def allow_only(self, *keys: str) -> None:
        """Refuse other keys, since a misspelt one would silently drop a fact."""
        for key in self.entries:
            if key not in keys and key not in self.inherited:
                hint = did_you_mean(key, keys) or f" The keys here are {', '.join(keys)}."
                raise self.error(key, f"is not a known key.{hint}")

    def into(self, record: R, *other_keys: str, **values: Any) -> R:
        """A copy of a dataclass with the fields that the section names, and then `values`.

        The keys are `other_keys` and the fields that have a default, unless keyword-only.
        """
        keys = [
            field for field in fields(record) if field.default is not MISSING and not field.kw_only
        ]
        self.allow_only(*other_keys, *(field.name for field in keys))
        for field in keys:
            if field.name in self.entries and field.name not in values:
                kind = _KINDS[str(field.type).removesuffix(" | None")]
                values[field.name] = (
                    self.positive(field.name) if kind is int else self.get(field.name, kind)
                )
        return replace(record, **values)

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

    def listed(self, key: str) -> list[Any]:
        """The list at `key`; one bare value counts as a list of one."""
        values = self.entries.get(key)
        return values if isinstance(values, list) else [] if values is None else [values]

    def several(self, key: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(self._checked(key, value, kind) for value in self.listed(key))

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        """One of `options`, written in any letter case."""
        return self._option(key, self.get(key, str, default), options)

    def choices(self, key: str, options: Collection[str]) -> tuple[str, ...]:
        return tuple(self._option(key, word, options) for word in self.several(key, str))

    def section(self, key: str) -> Section:
        """The table at `key`, empty if there is none."""
        return self._nested(key, self.entries.get(key), key)

    def sections(self, key: str) -> list[Section]:
        listed = enumerate(self.listed(key))
        return [self._nested(key, entries, f"{key}[{index}]") for index, entries in listed]

    def _nested(self, key: str, entries: Any, name: str) -> Section:
        if isinstance(entries, Section):
            return entries
        checked = {} if entries is None and name == key else self._checked(key, entries, dict)
        return Section(checked, self.file, f"{self.path}{name}.")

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
