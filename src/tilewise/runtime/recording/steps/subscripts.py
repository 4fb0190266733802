"""`x[index]`, and `x[index] = value`."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.script import Work
from tilewise.ir.symbols import Size
from tilewise.runtime.recording.inference.operations import (
    ELLIPSIS,
    OPERAND,
    WHOLE,
    Operation,
    constant,
    decoded,
    indexing,
)
from tilewise.runtime.recording.inference.typed import Typed, typed_of
from tilewise.runtime.recording.pending.operands import NotFusedError, is_array, number_in
from tilewise.runtime.recording.pending.values import ArrayHandle, Value, number_value
from tilewise.runtime.recording.steps import fusing, gathers, masks, updates
from tilewise.runtime.recording.steps.encoding import Encoder, Lifting
from tilewise.runtime.recording.steps.views import viewed

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_BASIC = (int, type(None), type(...))


def _encoded(recorder: "Recorder", index: Any) -> tuple[list[Any], list[Proxy], list[Proxy]]:
    """The template of each part of an index, the arrays in it, and the sizes."""
    encoder = Encoder(recorder, Lifting.NONE)
    parts = [encoder.sizes(part) for part in (index if type(index) is tuple else (index,))]
    for part in parts:
        is_basic = part is OPERAND or part[0] in (slice, Size)
        if not (is_basic or (part[0] is object and part[1] in _BASIC)):
            raise NotFusedError(masks.gather_error())
    encoder.guard_constants()
    arrays = list(filter(is_array, encoder.operands))
    return parts, arrays, [] if arrays else encoder.operands


def _picks_element(parts: Sequence[Any], typed: Typed) -> bool:
    are_integers = all(part[0] is Size or part[1] is int for part in parts)
    return are_integers and len(parts) == len(typed.shape)


def read(recorder: "Recorder", base: Proxy, index: Any) -> Any:
    if gathers.is_gather(index):
        return gathers.read(recorder, base, index)
    parts, arrays, sizes = _encoded(recorder, index)
    if arrays:
        return masks.read(recorder, base, parts, arrays)
    recorder.arrays.rebase_if_cheaper(base._tw)
    node = base._tw.node
    if _picks_element(parts, node.typed):
        if node.library:  # Only NumPy has scalars.
            parts.append(ELLIPSIS)
        elif node.array is not None:
            return _element(recorder, base._tw, indexing(parts), sizes)
    return viewed(recorder, base, indexing(parts), sizes)


def _element(
    recorder: "Recorder", handle: ArrayHandle, operation: Operation, operands: Sequence[Proxy]
) -> Proxy:
    leaf, sizes = recorder.arrays.settled(handle), list(map(number_value, operands))
    index = decoded(operation.template[1], (size.typed.shape[0] for size in sizes))  # type: ignore[index]
    if not all(-size <= place < size for place, size in zip(index, leaf.typed.shape, strict=True)):
        raise NotFusedError
    scalar = operation.run([value.array for value in (leaf, *sizes)])
    if not isinstance(scalar, np.generic) or isinstance(scalar, np.flexible):
        raise NotFusedError
    line = operation.line([value.operand for value in (leaf, *sizes)])
    name = recorder.script.step(*line, work=Work.COMPUTES)
    return recorder.arrays.proxy(Value(typed_of(scalar), scalar, name, None, leaf.is_data))


def write(recorder: "Recorder", base: Proxy, index: Any, value: Any) -> None:
    parts, arrays, sizes = _encoded(recorder, index)
    if base._tw.node.typed.kind is not np.ndarray:
        raise NotFusedError
    if base._tw.node.mask:
        recorder.outside.gather([base._tw])
    if arrays:
        masks.write(recorder, base, parts, arrays, value)
        return
    typed, target = base._tw.node.typed, base
    given = value._tw.node.typed.shape if is_array(value) else None
    if _picks_element(parts, typed):
        if number_in(value) is None and given != ():
            raise NotFusedError
        parts.append(ELLIPSIS)
    wholes, ellipses = parts.count(WHOLE), parts.count(ELLIPSIS)
    if wholes + ellipses < len(parts) or ellipses > 1 or wholes > len(typed.shape):
        target = viewed(recorder, base, indexing(parts), sizes, is_target=True)
    if given is not None:
        if _is_same_array(recorder, target._tw, value._tw):  # As at the end of `x[1:] += y`.
            handle = target._tw
            is_writable = all(view.is_writable for view in handle.views)
            if not (is_writable and (handle.node.array is None or handle.node.library)):
                updates.make_writable(recorder, handle)  # For its error, if it is read-only.
            return
        extra = len(given) - len(target._tw.node.typed.shape)
        if extra > 0 and all(size == 1 for size in given[:extra]):
            value = viewed(recorder, value, indexing([*[constant(0)] * extra, ELLIPSIS]))
    fusing.apply(recorder, operator.setitem, (target, ..., value), {}, Lifting.ALL)


def _is_same_array(recorder: "Recorder", first: ArrayHandle, second: ArrayHandle) -> bool:
    if first.owner is not None and second.owner is None:
        recorder.arrays.rebase(first)
    if first.owner is None:
        return second.owner is None and first.node is second.node
    return first.owner is second.owner and first.views == second.views
