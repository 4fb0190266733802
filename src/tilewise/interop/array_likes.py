"""Calls on lists, NumPy scalars, DLPack producers, masked arrays and other ndarray subclasses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError
from tilewise.ir.dtypes import Array
from tilewise.runtime.arguments import as_host_argument
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_of


def call_on_array_likes(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    plain = [as_host_argument(argument) for argument in arguments]
    traced_function = traced_function_of(kernel, plain)
    sources = [
        [arguments[place] for place in traced_function.shaping_inputs(output)]
        for output in range(len(traced_function.graph.outputs))
    ]
    if _masked(arguments):
        traced_function.require_elementwise("a call on masked arrays", "Pass their .filled(...).")
    if out is not None:
        results = _write(kernel, plain, sources, out)
    else:
        computed = kernel(*plain)
        results = computed if traced_function.returns_tuple else (computed,)
        # A subclass can't be told what a reduction has done to its axes.
        if not traced_function.axis_ops:
            results = tuple(map(_like_sources, results, sources))
    return results if traced_function.returns_tuple else results[0]


def _masked(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, np.ma.MaskedArray)]


def _joint_mask(sources: Sequence[Any], shape: tuple[int, ...]) -> Array:
    mask = np.zeros(shape, bool)
    for source in _masked(sources):
        mask |= np.ma.getmask(source)
    return mask


def _like_sources(result: Any, sources: Sequence[Any]) -> Any:
    """A result as the kind of thing that it was computed from."""
    if masked := _masked(sources):
        wrapped = np.ma.MaskedArray(result, _joint_mask(masked, result.shape))
        if masked[0].dtype == result.dtype and masked[0] is not np.ma.masked:
            wrapped.fill_value = masked[0].fill_value
        return wrapped
    subclassed = [
        source
        for source in sources
        if isinstance(source, np.ndarray) and type(source) is not np.ndarray
    ]
    if subclassed:
        leader = max(subclassed, key=lambda array: array.__array_priority__)
        return leader.__array_wrap__(np.asarray(result), None, False)
    return result[()] if all(map(np.isscalar, sources)) else result


def _write(
    kernel: GraphKernel,
    plain: Sequence[Any],
    sources: Sequence[Sequence[Any]],
    out: tuple[Any, ...],
) -> tuple[Any, ...]:
    for target in out:
        if not isinstance(target, np.ndarray):
            raise BadTypeError(f"out= must be an array, not a {type(target).__name__}.")
    for target, own in zip(out, sources, strict=False):
        if _masked(own) and not _masked([target]):
            raise BadTypeError("out= can't hold an argument's mask. Make it a masked array too.")
    kernel(*plain, out=tuple(map(as_host_argument, out)))
    # Every mask is read before any is written, since `out` may be an argument too.
    masks = [
        (target, _joint_mask(own, target.shape))
        for target, own in zip(out, sources, strict=True)
        if _masked([target])
    ]
    for target, mask in masks:
        target.mask = mask
    return out
