"""Views, reshapes, concats and lookups on Dask arrays, by Dask's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.lib.stride_tricks import sliding_window_view

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import IndexMap, Span, broadcast, indexing_axes, whole
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.along.rows import Rows
from tilewise.ops.movement.gathers import CHECKED, TRUSTED
from tilewise.ops.movement.views import view_of
from tilewise.ops.reductions.scans import SCANS


def _slice(span: Span) -> slice:
    stop = span.last + (1 if span.step > 0 else -1)
    return slice(span.start, stop if stop >= 0 else None, span.step)


def placed(array: Any, axes: IndexMap, shape: Shape) -> Any:
    """What a loop of this shape reads, with size 1 along the axes that repeat it."""
    walked = indexing_axes(axes)
    own = np.shape(array)
    if broadcasts_to(own, shape) and axes == broadcast(whole(shape), own):
        return array
    array = array[
        tuple(_slice(affine.span(shape)) if affine.steps else affine.start for affine in axes)
    ]
    array = array.transpose([walked.index(axis) for axis in sorted(walked)])
    return array[tuple(slice(None) if axis in walked else None for axis in range(len(shape)))]


def _view(rows: Rows, shape: Shape, array: Any) -> Any:
    if 0 in np.shape(array):  # Nothing can be read. The margin of a padding still has a shape.
        return da.zeros(shape, dtype=array.dtype)
    if rows.arguments[0] == "sliding_window_view":
        return sliding_window_view(array, *rows.arguments[1:])
    axes = view_of(rows).source
    walked = indexing_axes(axes)
    if len(set(walked)) < len(walked):
        raise UnsupportedError(
            f"A kernel can't take np.{rows.arguments[0]} of a Dask array. Call Dask's own outside, "
            "and pass the result in."
        )
    return da.broadcast_to(placed(array, axes, shape), shape)


def _assignment(rows: Rows, shape: Shape, base: Any, value: Any) -> Any:
    own, axes = view_of(rows)
    if not math.prod(own):
        return base
    ranges, walked = [affine.span(own) for affine in axes], indexing_axes(axes)
    value = value.transpose([*walked, *(axis for axis in range(len(own)) if axis not in walked)])
    value = value.reshape(tuple(span.length for span in ranges))
    result = base.copy()
    result[tuple(_slice(span.ascending()) for span in ranges)] = value[
        tuple(slice(None, None, 1 if span.step > 0 else -1) for span in ranges)
    ]
    return result


def _reshape(rows: Rows, shape: Shape, array: Any, *_: Any) -> Any:
    try:
        return array.reshape(shape)
    except NotImplementedError:  # Dask merges axes or splits them, but not both at once.
        return array.ravel().reshape(shape)


def _refusal(rows: Rows, *_: Any) -> Any:
    raise UnsupportedError(
        "On Dask arrays, a kernel has no cumsum, cumprod or accumulate, and it gathers only from "
        "a table with one axis. Call Dask's own outside, and pass the result in."
    )


def _by_blocks(function: Callable[..., Any], dtype: Any, table: Any, values: Any) -> Any:
    """Each block of the values gets the whole table."""
    axes = tuple(range(1, values.ndim + 1))
    options = {"concatenate": True, "meta": np.empty((0,) * values.ndim, dtype)}
    return da.blockwise(function, axes, table, (0,), values, axes, **options)


def _gather(take: Callable[..., Any], rows: Rows, shape: Shape, table: Any, *indices: Any) -> Any:
    if table.ndim != 1 or len(indices) != 1:
        _refusal(rows)
    return _by_blocks(take, table.dtype, table, indices[0])


def _clamped(table: Any, indices: Any) -> Any:
    return np.take(table, np.where(indices < 0, indices + len(table), indices), mode="clip")


def _search(rows: Rows, shape: Shape, table: Any, values: Any, *_: Any) -> Any:
    return _by_blocks(partial(np.searchsorted, side=rows.arguments[1]), np.int64, table, values)


# Their operands differ in dtype.
LOOKUPS: dict[str, Callable[..., Any]] = {
    CHECKED: partial(_gather, np.take),
    TRUSTED: partial(_gather, _clamped),
    "searchsorted": _search,
}
# (one use of an op, its result's shape, *its arrays)
ON_DASK: dict[str, Callable[..., Any]] = {
    "view": _view,
    "assignment": _assignment,
    "reshape": _reshape,
    "reshape:like": _reshape,
    "concatenate": lambda rows, shape, *arrays: da.concatenate(arrays, rows.axes[0]),
    **LOOKUPS,
    **dict.fromkeys(SCANS, _refusal),
}
