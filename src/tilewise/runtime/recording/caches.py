"""Dictionaries as caches of a limited size."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any


def keep(cache: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    """The oldest entry makes room."""
    if len(cache) >= most and key not in cache:
        with suppress(RuntimeError):  # Another thread has changed the cache meanwhile.
            cache.pop(next(iter(cache)), None)
    cache[key] = value
