"""Users' tensor names as identifiers in the source files that we write."""

import re
from collections.abc import Container, Iterable

_LONGEST = 48


def safe_identifiers(names: Iterable[str], reserved: Container[str] = ()) -> list[str]:
    """For each name a distinct identifier of ASCII letters, digits and single underscores."""
    chosen: dict[str, None] = {}
    last_suffix: dict[str, int] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST].strip("_") or "tensor"
        if stem[0].isdigit():
            stem = f"tensor_{stem}"
        identifier = stem
        while identifier in chosen or identifier in reserved:
            last_suffix[stem] = last_suffix.get(stem, 0) + 1
            identifier = f"{stem}_{last_suffix[stem]}"
        chosen[identifier] = None
    return list(chosen)
