"""Views, reshapes and concats on Dask arrays, by Dask's own."""

import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.array.lib.stride_tricks import sliding_window_view

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import IndexMap, Span, broadcast, indexing_axes, whole
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.along.rows import Rows
from tilewise.ops.movement.views import view_of


def _slice(span: Span) -> slice:
    stop = span.last + (1 if span.step > 0 else -1)
    return slice(span.start, stop if stop >= 0 else None, span.step)


def placed(array: Any, axes: IndexMap, shape: Shape) -> Any:
    """What a loop of this shape reads, with size 1 along the axes that repeat it."""
    walked = indexing_axes(axes)
    own = np.shape(array)
    if broadcasts_to(own, shape) and axes == broadcast(whole(shape), own):
        return array
    array = array[tuple(_slice(it.span(shape)) if it.steps else it.start for it in axes)]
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
    result[tuple(_slice(it.ascending()) for it in ranges)] = value[
        tuple(slice(None, None, 1 if it.step > 0 else -1) for it in ranges)
    ]
    return result


def _reshape(rows: Rows, shape: Shape, array: Any, *_: Any) -> Any:
    try:
        return array.reshape(shape)
    except NotImplementedError:  # Dask merges axes or splits them, but not both at once.
        return array.ravel().reshape(shape)


# (one use of an op, its result's shape, *its arrays)
ON_DASK: dict[str, Callable[..., Any]] = {
    "view": _view,
    "assignment": _assignment,
    "reshape": _reshape,
    "reshape:like": _reshape,
    "concatenate": lambda rows, shape, *arrays: da.concatenate(arrays, rows.axes[0]),
}
