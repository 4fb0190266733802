"""`x[mask]`. Such a *part* stays fused on its way to `y[mask] = ...` or to a reduction."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.forms.refusals import INDEX_MESSAGE
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.ir.dtypes import BOOL, Shape
from tilewise.ir.layout import dense_layout
from tilewise.ir.shapes import broadcasts_to
from tilewise.runtime.recording.inference.operations import (
    ELLIPSIS,
    OPERAND,
    WHOLE,
    Operation,
    constant,
    indexing,
)
from tilewise.runtime.recording.inference.outcomes import Outcome, Role, Weight, outcome_of
from tilewise.runtime.recording.inference.typed import NUMBER_TYPES, Typed, dense_like
from tilewise.runtime.recording.pending.operands import (
    NotFusedError,
    checked,
    is_operand,
    numbers_fit,
    values_of,
)
from tilewise.runtime.recording.pending.values import FRESH, UNKNOWN_SIZE, Value, pending
from tilewise.runtime.recording.steps import updates

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "any", "all", "max", "min", "amax", "amin")
_ONE_PASS = Weight(passes=1)
_ASSIGNING_ALL = Operation(operator.setitem, (OPERAND, ELLIPSIS, OPERAND))


def gather_error() -> UnsupportedError:
    return UnsupportedError(INDEX_MESSAGE)


def _is_same_work(first: Value, second: Value, depth: int = 8) -> bool:
    """As the two masks of `y[~m] = x[~m]` are."""
    if first is second:
        return True
    if first.array is not None or second.array is not None:
        are_written_out = first.typed.kind in NUMBER_TYPES and first.name is second.name is None
        return are_written_out and constant(first.array) == constant(second.array)
    pairs = zip(first.operands, second.operands, strict=False)
    is_alike = depth > 0 and first.operation == second.operation
    return is_alike and all(_is_same_work(*pair, depth - 1) for pair in pairs)


def own_copy(value: Value, made: dict[Value, Value] | None = None) -> Value:
    """For a step that needs a part to stay pending. The function's own may yet be gathered."""
    made = {} if made is None else made
    if value.mask is not None and value not in made:
        assert value.operation
        operands = tuple(own_copy(operand, made) for operand in value.operands)
        made[value] = pending(value.operation, operands, value.typed, value.weight)
        made[value].mask = value.mask
    return made.get(value, value)


def _snapshot(mask: Value) -> Value:
    return pending(Operation(np.copy), (mask,), dense_like(mask.typed), Weight())


def takes_parts(
    recorder: "Recorder", operation: Operation, values: Sequence[Value], outcome: Outcome
) -> bool:
    """Whether a step can work on its parts without knowing how long they are."""
    mask, *others = (value.mask for value in values if value.mask)
    if not all(_is_same_work(other, mask) for other in others):
        return False
    name = operation.function.__name__
    if not outcome.weight.has_axes:
        gives_part = outcome.role is Role.NEW or values[outcome.operand].mask is not None
        return gives_part and name not in updates.PLAIN_STORES
    if name.lstrip(".") not in _REDUCTIONS or operation.template not in (None, (OPERAND,)):
        return False
    if name.endswith(("max", "min")) and not values[0].library:  # Of nothing, NumPy has none.
        is_integer = values[0].typed.dtype.kind in "iu"  # A kernel then has no value to start from.
        return not is_integer and recorder.test(recorder.arrays.proxy(_snapshot(mask)).any)
    return True


def _shape_of_part(typed: Typed, parts: Sequence[Any], arrays: Sequence[Proxy]) -> Shape:
    """All other parts of the index must be whole axes."""
    mask, place = arrays[0]._tw.node, parts.index(OPERAND) if OPERAND in parts else 0
    others = [part for part in parts if part is not OPERAND]
    rank, shape, is_at_end = len(mask.typed.shape), typed.shape, ELLIPSIS in parts[:place]
    start = len(shape) - rank if is_at_end else place
    is_plain_index = (
        all(part in (WHOLE, ELLIPSIS) for part in others)
        and others.count(ELLIPSIS) < 2
        and others.count(WHOLE) + rank <= len(shape)
        and not (is_at_end and parts[place + 1 :])
    )
    is_one_mask = len(arrays) == 1 and mask.typed.dtype == BOOL and rank and not mask.mask
    fits = shape[start : start + rank] == mask.typed.shape and UNKNOWN_SIZE not in shape
    if not (is_plain_index and is_one_mask and fits):
        raise NotFusedError(gather_error())
    return (*shape[:start], UNKNOWN_SIZE, *shape[start + rank :])


def read(recorder: "Recorder", base: Proxy, parts: Sequence[Any], arrays: Sequence[Proxy]) -> Proxy:
    whole = base._tw.node.typed
    shape = _shape_of_part(whole, parts, arrays)
    checked(outcome_of(Operation(np.copy), (whole,)))  # Refuses a dtype that kernels lack.
    values = values_of(recorder, [base, *arrays])
    recorder.has_parts = True
    typed = Typed(np.ndarray, *dense_layout(whole.dtype, shape))
    return recorder.defer(pending(indexing(parts), values, typed, _ONE_PASS), values[1])


def write(
    recorder: "Recorder", base: Proxy, parts: Sequence[Any], arrays: Sequence[Proxy], value: Any
) -> None:
    handle = base._tw
    shape = _shape_of_part(handle.node.typed, parts, arrays)
    after = shape[shape.index(UNKNOWN_SIZE) + 1 :]
    if not is_operand(value) and type(value) is not bool:
        raise NotFusedError
    updates.make_writable(recorder, handle)
    operands = [base, *arrays, value]
    old, mask, given = values_of(recorder, operands)
    fits = broadcasts_to(given.typed.shape, shape if given.mask else after)
    if not fits or (given.mask and not _is_same_work(given.mask, mask)):
        raise NotFusedError(gather_error())
    values, source = (old, mask, own_copy(given)), OPERAND
    element = given.typed._replace(shape=(), strides=())
    if not numbers_fit(
        recorder, (old, given), checked(outcome_of(_ASSIGNING_ALL, (old.typed, element)))
    ):
        source = constant(recorder.reveal(given.array, given.name))
        assigning = _ASSIGNING_ALL._replace(template=(OPERAND, ELLIPSIS, source))
        checked(outcome_of(assigning, (old.typed,)))
        operands, values = operands[:2], values[:2]  # type: ignore[assignment]
    operation = Operation(
        operator.setitem, (OPERAND, (tuple, *parts), source), (), recorder.precision
    )
    leaf = handle.node
    # In a loop's body, an array that nothing else can see is written whole, by the kernel.
    is_own = leaf.root is FRESH and recorder.script.outer is not None
    if leaf.array is not None and not (leaf.library or leaf.update or is_own):
        if given.mask is None:
            updates.store(recorder, operation, operands, handle)
            return
        # Another thread may be writing outside the mask, so the whole can't be written back.
        recorder.arrays.masks[leaf] = _snapshot(mask), len(after)
    new = pending(operation._replace(target=0), values, old.typed, _ONE_PASS)
    updates.replace(recorder, handle, new)
