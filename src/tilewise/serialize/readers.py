"""A reader for each released format of a saved kernel. Every release must read all earlier ones.

A reader brings its format's fields up to the next format, and hands them to that one's reader. A
field that a later format added is absent from the earlier ones, which means its default.
"""

import json
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.tracer import Options, Tracer
from tilewise.serialize.saved_function import SavedFunction


def _read_format_1(saved: dict[str, Any]) -> Tracer:
    """Format 1 has these fields, beside the name and the precision:

    - "parameters": the names by which the positional arguments may be given too;
    - "graphs": the graph for each set of argument types that the kernel has been called with;
    - "recordings": for each way to call it, what its function does at any dtype.

    A recording may list its steps that were "in_place", and "home" may name the function.
    """
    return _read_format_2(saved)


def _read_format_2(saved: dict[str, Any]) -> Tracer:
    """Format 2 adds "inplace", "labels", "method", further steps and a graph's "updates".

    It has nodes for the ops along axes, whose attribute is a list. Its "variants" are graphs and
    recordings for calls with constants. Each has under "demand" the specialization that splits
    such a call, and the "key" that must then come out.
    """
    for variant in saved.get("variants", ()):
        key = _without_settings(json.loads(variant["key"]))
        variant["key"] = json.dumps(key, separators=(",", ":"))
    return _read_format_3(saved)


def _without_settings(entry: Any) -> Any:
    """Drops the numbers that a key of format 2 listed for each function, class or module."""
    match entry:
        case ["'constant'", kind, name, list()]:
            return ["'constant'", kind, name, []]
    return list(map(_without_settings, entry)) if isinstance(entry, list) else entry


def _read_format_3(saved: dict[str, Any]) -> Tracer:
    """Format 3 adds "captured": the arrays that the function reads from outside.

    Each call gets them as its last keywords. With "owns_out", `out` is a parameter like any other.
    "numpys_method" names a method that would mean something else on a tensor. Recordings no longer
    have "in_place", and a key no longer has the settings of its functions, classes and modules.
    """
    options = Options(**{name: saved[name] for name in Options._fields if name in saved})
    return Tracer(SavedFunction(saved), options)


_READERS = {1: _read_format_1, 2: _read_format_2, 3: _read_format_3}
NEWEST_FORMAT = max(_READERS)


def restore(text: str) -> Tracer:
    saved = json.loads(text)
    if saved["format"] > NEWEST_FORMAT:
        raise UnsupportedError(
            f"This kernel was saved in format {saved['format']} by a newer Tilewise; this one "
            f"reads up to format {NEWEST_FORMAT}. Upgrade Tilewise."
        )
    return _READERS[saved["format"]](saved)
