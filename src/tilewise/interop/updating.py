"""Calls of a graph that updates its arguments, on any kind of array that can be written to."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.python.traced_function import TracedFunction, restrict
from tilewise.interop.cuda.kinds import KINDS
from tilewise.ir.layout import ghost
from tilewise.runtime.graph_kernel import kernel_of


def call_updating(
    traced_function: TracedFunction, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """One pass for any new results, while the arguments are as they were, and one that updates."""
    assert traced_function.updates
    written, returned, reads_after_writing = traced_function.updates
    # As in NumPy, an update makes a new scalar and leaves the caller's alone.
    values = [np.array(one) if isinstance(one, np.generic) else one for one in arguments]
    for place in written:
        if not isinstance(values[place], np.ndarray) and KINDS[type(values[place])] is None:
            raise BadTypeError(
                f"The kernel updates argument {place + 1} in place, which can't be done to the "
                f"type {type(values[place]).__name__}. Pass a NumPy array, a tensor or a CuPy "
                "array."
            )
    if reads_after_writing:
        _refuse_shared_memory(values, written)

    def run(outputs: range, targets: tuple[Any, ...] | None) -> Any:
        restricted, inputs = restrict(traced_function, tuple(outputs))
        return kernel_of(restricted)(*(values[place] for place in inputs), out=targets)

    count = returned.count(None)
    if out is not None and not count:
        raise BadValueError("out= is given, but the kernel only updates its arguments. Drop it.")
    results = iter(run(range(count), out) if count else ())
    try:
        run(range(count, count + len(written)), tuple(values[place] for place in written))
    except (BadTypeError, BadValueError) as error:
        reason = "An argument that is updated in place must meet the rules of out="
        raise type(error)(f"{reason}: {error}") from None
    given = tuple(next(results) if place is None else values[place] for place in returned)
    return given if traced_function.returns_tuple else given[0] if given else None


def _refuse_shared_memory(values: Sequence[Any], written: Sequence[int]) -> None:
    views = {place: array for place, array in enumerate(values) if isinstance(array, np.ndarray)}
    for place, value in enumerate(values):
        if kind := KINDS[type(value)]:
            views[place] = ghost(kind.layout(value), kind.locate(value)[1])
    for first, second in itertools.combinations(sorted(views), 2):
        is_written = first in written or second in written
        if is_written and np.shares_memory(views[first], views[second]):
            raise BadValueError(
                f"Arguments {first + 1} and {second + 1} share memory, and the kernel goes on "
                "after it updates one of them, but would not see the other change. Pass a copy."
            )
