"""What must hold of its operands for a kernel to give what one of NumPy's functions gives.

Each test takes the function's arguments. They are proxies, so a test is itself recorded and fused.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ops.movement.gathers import out_of_bounds
from tilewise.runtime.recording.pending.operands import arrays_in, is_array

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# For fewer elements, NumPy is done before a kernel's tests are.
_LEAST_LOOKED_UP = 2048
# A table that is longer than this many times the values takes longer to test than to search.
_MOST_ENTRIES_FOR_A_VALUE = 16


def holds(
    recorder: "Recorder", name: str, arguments: Sequence[Any], named: Mapping[str, Any]
) -> bool:
    """For a function or a method. Another library's kernels check their own indices."""
    test, handles = _TESTS.get(name.lstrip(".")), arrays_in((*arguments, *named.values()))
    if test is None or not handles or any(handle.node.library for handle in handles):
        return True
    with suppress(TypeError, ValueError):  # NumPy has the right error for these.
        return recorder.test(partial(test, recorder, *arguments, **named))
    return False


def _has_weight(
    _: "Recorder", /, a: Any, axis: Any = None, weights: Any = None, *others: Any, **named: Any
) -> Any:
    if weights is None:
        return True
    return (np.sum(weights, axis if np.ndim(weights) == np.ndim(a) else None) != 0).all()


def _is_worth_searching(recorder: "Recorder", table: Any, values: Any) -> bool:
    count = np.size(values)
    is_large = (
        count >= _LEAST_LOOKED_UP // 8 and np.size(table) <= _MOST_ENTRIES_FOR_A_VALUE * count
    )
    return bool(recorder.must_fuse or is_large)


def _are_monotonic(recorder: "Recorder", /, x: Any, bins: Any, right: Any = False) -> Any:
    if not is_array(bins):
        return True
    if not _is_worth_searching(recorder, bins, x):
        return False
    return _is_sorted(bins) | _is_sorted(bins[::-1])


def _is_sorted(table: Any) -> Any:
    """In any other table, what is found depends on the way of searching. NaN sorts last."""
    if not is_array(table):
        return all(low <= high for low, high in pairwise(table))
    return ((table[:-1] <= table[1:]) | (table[1:] != table[1:])).all()


def _can_search(
    recorder: "Recorder", /, a: Any, v: Any, side: Any = "left", sorter: Any = None
) -> Any:
    if np.ndim(a) != 1 or (is_array(a) and not _is_worth_searching(recorder, a, v)):
        return False
    if sorter is None:
        return _require_order(recorder, _is_sorted(a))
    is_sound = np.shape(sorter) == np.shape(a) and is_array(sorter) and (sorter >= 0).all()
    return is_sound and _require_order(recorder, _is_sorted(np.take(a, sorter)))


def _require_order(recorder: "Recorder", is_sorted: Any) -> bool:
    if not is_sorted and recorder.is_strict:
        recorder.refuse(BadValueError("The table is not sorted, so a kernel can't search it."))
    return bool(is_sorted)


def _can_interpolate(recorder: "Recorder", /, x: Any, xp: Any, *others: Any, **named: Any) -> Any:
    return _can_search(recorder, xp, x) and (not is_array(xp) or (xp[-1:] == xp[-1:]).all())


def are_within(recorder: "Recorder", indices: Any, array: Any, axis: Any, repeats: Any) -> bool:
    """Each index takes `repeats` elements. Where NumPy may not run, this raises its error."""
    size = np.size(array, axis)
    if not recorder.must_fuse and np.size(indices) * repeats < _LEAST_LOOKED_UP:
        return False
    if is_array(indices):
        if indices._tw.node.typed.dtype.kind not in "iub":
            return False
        wide = indices.astype(np.int64, copy=False)
        if ((wide >= -size) & (wide < size)).all():
            return True
    elif all(-size <= index < size for index in np.ravel(indices).tolist()):
        return True
    if recorder.must_fuse and repeats:
        length, given = int(size), np.ravel(recorder.real(np.asarray(indices))).astype(np.int64)
        first = given[(given < -length) | (given >= length)][0]
        raise out_of_bounds(first, int(axis or 0) % max(1, np.ndim(array)), length)
    return False


def elements_beside(array: Any, axis: Any) -> Any:
    shape = np.shape(array)
    count = 1
    for place, size in enumerate(shape if axis is not None else ()):
        count = count if place == axis % len(shape) else count * size
    return count


def _can_take(
    recorder: "Recorder",
    /,
    a: Any,
    indices: Any,
    axis: Any = None,
    out: Any = None,
    mode: Any = "raise",
) -> bool:
    if axis is not None and not -np.ndim(a) <= axis < np.ndim(a):
        return False
    return mode != "raise" or are_within(recorder, indices, a, axis, elements_beside(a, axis))


def _can_take_along(recorder: "Recorder", /, arr: Any, indices: Any, axis: Any = -1) -> bool:
    has_axis = axis is None or -np.ndim(arr) <= axis < np.ndim(arr)
    return has_axis and are_within(recorder, indices, arr, axis, _LEAST_LOOKED_UP // 256)


_TESTS: dict[str, Callable[..., Any]] = {
    "average": _has_weight,
    "digitize": _are_monotonic,
    "interp": _can_interpolate,
    "searchsorted": _can_search,
    "take": _can_take,
    "take_along_axis": _can_take_along,
}
