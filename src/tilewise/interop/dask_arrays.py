"""Calls on Dask arrays: lazy, and one task for each block."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.python.traced_function import TracedFunction, group_by_shape, restrict
from tilewise.interop.dask_reductions import reduce_lazily
from tilewise.runtime.arguments import as_host_argument, is_python_scalar
from tilewise.runtime.cpu.threads import one_thread
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of, traced_function_of

# Stands for a size that Dask does not know yet, since NaN is not equal to itself.
_UNKNOWN = -1


def call_on_dask_arrays(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if out is not None:
        raise UnsupportedError(
            "out= can't be used with Dask arrays, whose result is lazy. Use dask.array.store."
        )
    values = [_as_dask_argument(argument) for argument in arguments]
    traced_function = traced_function_of(kernel, values)
    traced_function.check_scalars(values)
    if traced_function.axis_ops:
        if any(np.ma.isMaskedArray(getattr(value, "_meta", None)) for value in values):
            traced_function.require_elementwise("a call on masked arrays", "Pass them filled.")
        reduced = reduce_lazily(traced_function, values, _map_blocks)
        return tuple(reduced) if traced_function.returns_tuple else reduced[0]
    results: dict[int, Any] = {}
    for _, outputs in group_by_shape(enumerate(_output_shapes(traced_function, values))):
        restricted, inputs = restrict(traced_function, outputs)
        computed = _map_blocks(kernel_of(restricted), [values[place] for place in inputs])
        results.update(zip(outputs, computed, strict=True))
    ordered = tuple(results[output] for output in range(len(results)))
    return ordered if traced_function.returns_tuple else ordered[0]


def _as_dask_argument(value: Any) -> Any:
    if isinstance(value, da.Array):
        return value
    plain = value if isinstance(value, np.ma.MaskedArray) else as_host_argument(value)
    return plain if is_python_scalar(plain) else da.from_array(plain, asarray=False)


def _output_shapes(traced_function: TracedFunction, values: Sequence[Any]) -> list[tuple[int, ...]]:
    shapes = [getattr(value, "shape", ()) for value in values]
    known = [tuple(_UNKNOWN if math.isnan(size) else size for size in shape) for shape in shapes]
    try:
        return traced_function.result_shapes(known)
    except BadValueError:
        if not any(_UNKNOWN in shape for shape in known):
            raise
        raise BadValueError(
            f"Shapes {', '.join(map(str, shapes))} can't be matched while Dask does not know "
            "their sizes. Call .compute_chunk_sizes() first."
        ) from None


def _map_blocks(
    kernel: GraphKernel, values: Sequence[Any], reduced: int | None = None
) -> list[Any]:
    """The kernel may leave one axis, counted from the right, with size 1 in each block."""
    arrays = [value for value in values if isinstance(value, da.Array)]
    # Empty arrays tell each result's kind and dtype, and bring out errors before any task runs.
    metas = kernel(*(value._meta if isinstance(value, da.Array) else value for value in values))
    if not arrays:
        return [da.from_array(np.asarray(result)) for result in metas]

    def axes(rank: int) -> tuple[int, ...]:
        return tuple(reversed(range(rank)))

    indexed: list[Any] = []
    for value in values:
        indexed += [value, axes(value.ndim) if isinstance(value, da.Array) else None]
    rank = max(array.ndim for array in arrays)
    task = partial(_run_block, kernel)
    blocks = da.blockwise(
        task,
        axes(rank),
        *indexed,
        meta=metas[0],
        token="tilewise",
        adjust_chunks=None if reduced is None else {-1 - reduced: 1},
    )
    if len(metas) == 1:
        return [blocks]
    return [
        blocks.map_blocks(operator.getitem, place, meta=meta) for place, meta in enumerate(metas)
    ]


def _run_block(kernel: GraphKernel, *blocks: Any) -> Any:
    # Dask runs one task on each core already.
    with one_thread():
        results = kernel(*blocks)
    return results if len(results) > 1 else results[0]
