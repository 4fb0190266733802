"""Updates in place. A pending array gets a new value, and a leaf a write that waits."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.membrane.script import WRITABLE_GUARD
from tilewise.ir.layout import Layout
from tilewise.runtime.recording.inference.operations import (
    ELLIPSIS,
    OPERAND,
    Assignment,
    Operation,
    constant,
    converted,
)
from tilewise.runtime.recording.inference.outcomes import Outcome, Weight
from tilewise.runtime.recording.pending.operands import NotFusedError, values_of
from tilewise.runtime.recording.pending.segments import bytes_of
from tilewise.runtime.recording.pending.values import ArrayHandle, Value, pending

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# Past these, real memory is cheaper than a graph.
_MOST_PARTIAL_WRITES, _LEAST_SHARE, _SMALL_BYTES = 8, 32, 2**14
# Autograd gains by a graph for longer.
_MOST_LIBRARY_WRITES = 32
# A call tests each array that it writes against all its others for overlap.
_MOST_WRITTEN = 8
# They only move values, so NumPy does them as well as a kernel would.
PLAIN_STORES = ("setitem", ".fill", "copyto", "putmask")
_ASSIGNING = Weight(passes=1, has_axes=True)


def _is_dear(owner: ArrayHandle, view: ArrayHandle) -> bool:
    """Whether a write through the view had better go to real memory."""
    if library := owner.node.library:
        return library.updates_in_place and owner.partial_writes >= _MOST_LIBRARY_WRITES
    if owner.partial_writes >= _MOST_PARTIAL_WRITES:
        return True
    whole = bytes_of(owner.node)
    return bytes_of(view.node) * _LEAST_SHARE < whole and whole > _SMALL_BYTES


def make_writable(recorder: "Recorder", handle: ArrayHandle) -> bool:
    """Returns whether anything has been settled for that."""
    arrays, has_changed = recorder.arrays, False
    if handle.owner is not None:
        owner = handle.owner._tw
        can_trace = all(view.is_writable for view in handle.views)
        if not can_trace or _is_dear(owner, handle):
            arrays.settle([owner])
        arrays.rebase(handle)
        has_changed = handle.owner is None
        if not (can_trace or has_changed):
            raise NotFusedError
    node = handle.node
    if node.array is None or node.library:
        return has_changed
    if node.typed.kind is not np.ndarray or not node.array.flags.writeable:
        raise NotFusedError
    if Layout(*node.typed[1:]).repeats_elements:
        raise NotFusedError
    # A view that was writable in this run is so whenever its base is.
    base = node.root if type(node.root) is Value else node
    if not (base.name and base.name.is_late):
        recorder.script.require(WRITABLE_GUARD, base.operand)
    if node in arrays.masks:
        arrays.commit()
        return True
    return has_changed


def update(
    recorder: "Recorder",
    operation: Operation,
    operands: Sequence[Any],
    values: tuple[Value, ...],
    outcome: Outcome,
) -> None:
    """Of an operand that has been made writable."""
    handle, name = operands[outcome.operand]._tw, operation.function.__name__
    node, others = handle.node, values[: outcome.operand] + values[outcome.operand + 1 :]
    if node.array is not None and not (node.library or node.update):
        # To write all of it back would touch elements that the function leaves alone.
        is_partial = "where" in operation.keywords or (name in PLAIN_STORES and len(others) > 1)
        if name in PLAIN_STORES and (is_partial or all(v.array is not None for v in others)):
            store(recorder, operation, operands, handle)
            return
        if is_partial:
            raise NotFusedError
    given = [(value.typed.kind, value.typed.shape) for value in others]
    if node.array is not None and name == "setitem" and given == [(np.ndarray, node.typed.shape)]:
        # The old contents are then no input of the kernel.
        cast = Operation(converted, (OPERAND, constant(node.typed.dtype)))
        new = pending(cast, others, node.typed, Weight())
    else:
        new = pending(
            operation._replace(target=outcome.operand), values, node.typed, outcome.weight
        )
        new.mask = node.mask
    replace(recorder, handle, new)


def replace(recorder: "Recorder", handle: ArrayHandle, new: Value) -> None:
    """From now on, the array holds this."""
    arrays = recorder.arrays
    if handle.owner is not None:
        assignment = Operation(Assignment(tuple(view.operation for view in handle.views)), target=0)
        sizes = [size for view in handle.views for size in view.sizes]
        handle = handle.owner._tw
        handle.partial_writes += 1
        old = arrays.current(handle)
        new = pending(assignment, (old, new, *sizes), old.typed, _ASSIGNING)
    leaf = handle.node
    if leaf.array is None:
        handle.node = new
    elif new.library and not leaf.library:
        raise NotFusedError(UnsupportedError("A NumPy array can't take another library's values."))
    else:
        new.library = new.library or leaf.library
        if leaf.update is None:
            arrays.written.append(leaf)
        leaf.update, leaf.is_data = new, leaf.is_data or new.is_data
    if len(arrays.written) >= _MOST_WRITTEN:
        arrays.commit()
    recorder.count_step(new)


def store(
    recorder: "Recorder", operation: Operation, operands: Sequence[Any], target: ArrayHandle
) -> None:
    """At once, and by NumPy."""
    recorder.arrays.settle_all()
    values = values_of(recorder, operands)
    taking, taken_from = target.node.source or (None, ())
    is_whole = operation.function is operator.setitem and operation.template[1] == ELLIPSIS  # type: ignore[index]
    if is_whole and taking and taking.function is operator.getitem:
        # A replay then need not make the view.
        operation = operation._replace(template=(*taking.template, operation.template[2]))  # type: ignore[index, misc]
        values = (*taken_from, *values[1:])
    recorder.arrays.store(target.node, operation, *values)
