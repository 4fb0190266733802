"""Updates in place inside a kernel: `p -= g`, `p[...] = v` and a ufunc's `out=`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.python import aliases
from tilewise.frontends.python.aliases import is_array, storage, successor, write
from tilewise.frontends.python.forms.conversions import assignable
from tilewise.ir.dtypes import FLOATS, DType
from tilewise.ops.conversions import cast
from tilewise.ops.traced import Traced, apply, as_traced, current_updater, recordable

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

    def __init__(self, arguments: Sequence[Traced]) -> None:
        self.arguments = arguments
        self.places: list[int] = []

    view = staticmethod(aliases.view)

    def note(self, owner: Traced | None) -> None:
        self.places += [
            place for place, argument in enumerate(self.arguments) if storage(argument) is owner
        ]

    def operate(self, target: Traced, result: Traced) -> Traced:
        if target.recorder is None:
            return operated(target, result)
        return aliases.recorded_successor(target, update(target, result, "operator"))

    def store(self, target: Traced, value: Any, how: str) -> Traced:
        update(target, value, how)
        return target


@contextmanager
def watching(arguments: Sequence[Traced]) -> Iterator[Writes]:
    writes = Writes(arguments)
    token = current_updater.set(writes)
    try:
        yield writes
    finally:
        current_updater.reset(token)


def _note(owner: Traced | None) -> None:
    if writes := current_updater.get():
        writes.note(owner)


def _write(target: Traced, value: Traced) -> Traced:
    _note(write(target, value.node))
    return target


def holds(target: DType, value: DType) -> bool:
    return (target in FLOATS and value in FLOATS) or np.can_cast(value, target, "same_kind")


def _check_holds(target: Traced, value: Traced) -> None:
    if not holds(target.dtype, value.dtype):
        raise BadTypeError(
            f"A {value.dtype.name} result can't be written back to a {target.dtype.name} array. "
            "Pass an array of that kind, or convert with tw.cast and assign it: p[...] = ..."
        )


def operated(target: Traced, result: Traced) -> Traced:
    """What `target += other` gives, where `result` is their sum. An array keeps its dtype."""
    if target.weak or (result.dtype != target.dtype and not is_array(target)):
        return result
    _check_holds(target, result)
    result = cast(result, target.dtype)
    return _write(successor(target), result)


@recordable
def update(target: Traced, value: Any, how: str) -> Traced:
    """Change `target` itself, as NumPy changes an array. `how` is "operator", "out" or "item"."""
    new = as_traced(value)
    if how == "operator":
        return operated(target, new)
    if target.weak:
        raise BadTypeError("A Python number can't be written to. Pass an array in its place.")
    if new.node is target.node and target.source:  # As at the end of `p[1:] -= g`.
        return target
    if how == "out":
        _check_holds(target, new)
    # The old value stays an operand, so that whatever follows still has the target's shape.
    return _write(target, apply("where", True, assignable(new, target.dtype), target))


def with_written(returned: Any, writes: Writes) -> tuple[list[Any], Updates]:
    """The outputs of the graph of a function that has updated its arguments."""
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if isinstance(returned, str) and returned == NOTHING:
        values = []
    written = tuple(sorted(set(writes.places)))
    finals = [storage(writes.arguments[place]) for place in written]
    places = {id(value): place for value, place in zip(finals, written, strict=True)}
    # An earlier name may stand for the scalar that the argument was.
    is_final = [
        isinstance(value, Traced)
        and id(storage(value)) in places
        and value.node is storage(value).node
        for value in values
    ]
    results = [value for value, final in zip(values, is_final, strict=True) if not final]
    returned_places = tuple(
        places[id(storage(value))] if final else None
        for value, final in zip(values, is_final, strict=True)
    )
    updates = Updates(written, returned_places, len(writes.places) + len(results) > 1)
    return [*results, *finals], updates


def applied(updates: Updates, outputs: Sequence[Traced], arguments: Sequence[Traced]) -> list[Any]:
    """The reverse of `with_written`, for a graph that is called inside a kernel."""
    for place, value in zip(updates.written, outputs[-len(updates.written) :], strict=True):
        owner = aliases.owner(arguments[place])
        is_shared = sum(aliases.owner(argument) is owner for argument in arguments) > 1
        if updates.reads_after_writing and is_shared:
            raise BadValueError(
                "The inner kernel updates an array that it is given twice, or with a view of it, "
                "and would not see the other change. Pass a .copy()."
            )
        update(arguments[place], value, "out")
    new = iter(outputs)
    return [next(new) if place is None else arguments[place] for place in updates.returned]
