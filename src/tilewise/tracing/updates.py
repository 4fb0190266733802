"""Updates in place inside a kernel: `p -= g`, `p[...] = v` and a ufunc's `out=`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.ir.dtypes import FLOATS
from tilewise.ops.conversions import cast
from tilewise.ops.traced import Traced, apply, as_traced, current_updater, promote, recordable

# What a function that only updates its arguments returns. A recording can hold a string.
NOTHING = "nothing"


class Updates(NamedTuple):
    """What a graph's outputs stand for: new results first, then the arguments at `written`."""

    written: tuple[int, ...]
    # For each value that the function returns: the argument that it is, or None for a new result.
    returned: tuple[int | None, ...]
    # Whether the function may read an argument after it has written one.
    reads_after_writing: bool


class Writes:
    """One run of a kernel's function, and the places of the arguments that it writes, in order."""

    def __init__(self, arguments: Sequence[Traced], in_place: bool) -> None:
        self.arguments = arguments
        self.in_place = in_place
        self.places: list[int] = []

    def note(self, target: Traced) -> None:
        if target.recorder is None and not target.weak:
            self.places += [place for place, it in enumerate(self.arguments) if it is target]

    def operate(self, target: Traced, result: Traced) -> Traced:
        if self.in_place:
            return update(target, result, "operator")
        self.note(target)
        return result

    def store(self, target: Traced, value: Any, how: str) -> Traced:
        if target.recorder and not self.in_place and any(it is target for it in self.arguments):
            raise UnsupportedError(
                "A kernel that assigns to an argument without inplace=True is pickled only for "
                "the dtypes that it has been called with. Add the option, or call it first."
            )
        return update(target, value, how)


@contextmanager
def watching(arguments: Sequence[Traced], in_place: bool) -> Iterator[Writes]:
    writes = Writes(arguments, in_place)
    token = current_updater.set(writes)
    try:
        yield writes
    finally:
        current_updater.reset(token)


@recordable
def update(target: Traced, value: Any, how: str) -> Traced:
    """Change `target` itself, as NumPy changes an array. `how` is "operator", "out" or "item"."""
    new = as_traced(value)
    if target.weak:
        if how == "operator":
            return new
        raise BadTypeError("A Python number can't be written to. Pass an array in its place.")
    both_float = new.dtype in FLOATS and target.dtype in FLOATS
    if how != "item" and not (both_float or np.can_cast(new.dtype, target.dtype, "same_kind")):
        raise BadTypeError(
            f"A {new.dtype.name} result can't be written back to a {target.dtype.name} array. "
            "Pass an array of that kind, or convert with tw.cast and assign it: p[...] = ..."
        )
    if new.weak and new.dtype not in FLOATS:
        new = Traced(promote(new, target.dtype))  # Refuses an integer that doesn't fit.
    # The old value stays an operand, so that whatever follows still has the target's shape.
    target.node = apply("where", True, cast(new, target.dtype), target).node
    if writes := current_updater.get():
        writes.note(target)
    return target


def with_written(returned: Any, writes: Writes) -> tuple[list[Any], Updates]:
    """The outputs of the graph of a function that has updated its arguments."""
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if isinstance(returned, str) and returned == NOTHING:
        values = []
    written = tuple(sorted(set(writes.places)))
    places = {id(writes.arguments[place]): place for place in written}
    results = [value for value in values if id(value) not in places]
    updates = Updates(
        written, tuple(places.get(id(it)) for it in values), len(writes.places) + len(results) > 1
    )
    return [*results, *(writes.arguments[place] for place in written)], updates
