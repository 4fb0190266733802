"""The short way for the commonest call: plain tensors that need no gradient, and Python scalars.

On few elements, making NumPy views of tensors takes longer than PyTorch's whole call. So such a
call gets a shortcut, whose machine code reads the tensors through DLPack.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewise.interop.cuda import kinds as cuda_kinds
from tilewise.interop.cuda.call import call_on_device
from tilewise.interop.torch import compat
from tilewise.interop.torch.tensors import (
    PLAIN_TYPES,
    TORCH_DTYPES,
    check_tensor,
    has_memory,
    reach,
)
from tilewise.ir.layout import Layout
from tilewise.runtime.cpu.call import CpuCall
from tilewise.runtime.cpu.shortcuts import Begin, Shortcut, make_shortcut
from tilewise.runtime.graph_kernel import GraphKernel, prepared_calls, traced_function_of

# Larger results come from NumPy's allocator, which asks the system for huge pages.
_MOST_ELEMENTS = 2**16

is_tracing, has_modes = compat.watchers()
is_transformed = compat.transform_test()


def call_if_ordinary(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """The result, or None if the call must take the long way."""
    values = (*arguments, *(out or ()))
    if is_tracing() or has_modes() or is_transformed(values):
        return None
    key: list[Any] = [out is None, len(arguments)]
    for place, value in enumerate(values):
        kind = type(value)
        if kind in PLAIN_TYPES:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return None
            if not value.is_cpu:
                return None if out is not None else _call_if_on_device(kernel, arguments)
            try:
                key.append((kind, value.dtype, value.shape, value.stride()))
                if not value.data_ptr():
                    return None
            except RuntimeError:
                return None  # Sparse, nested or the like.
        elif place < len(arguments) and (kind is float or (kind is int and abs(value) < 2**63)):
            key.append(kind)
        else:
            return None
    calls, arguments = prepared_calls(kernel), tuple(arguments)
    found = calls.get(tuple(key))
    if found is None:
        found = calls.remember(tuple(key), _prepare(kernel, arguments, out))
    shortcut, returns_tuple = found
    if shortcut is None:
        return None
    calls.promote(shortcut)
    return calls.attempt((shortcut,), arguments, out if returns_tuple or out is None else out[0])


def _call_if_on_device(kernel: GraphKernel, arguments: Sequence[Any]) -> Any:
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            is_dense = value.is_cuda and value.layout is torch.strided and not value.is_nested
            if not is_dense or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return None
            if not (value.data_ptr() and has_memory(value, reach(value))):
                return None
        elif type(value) not in (int, float):
            return None
    return call_on_device(kernel, arguments, None)


def _prepare(
    kernel: GraphKernel, arguments: tuple[Any, ...], out: tuple[Any, ...] | None
) -> tuple[Shortcut | None, bool]:
    """The shortcut, if there can be one, and whether the kernel returns a tuple."""
    values = (*arguments, *(out or ()))
    tensors = [place for place, value in enumerate(values) if type(value) in PLAIN_TYPES]
    for place in tensors:
        check_tensor(values[place])
    traced_function = traced_function_of(kernel, arguments)
    traced_function.check_scalars(arguments)
    layouts = [cuda_kinds.place(value).layout for value in values]
    if any(math.prod(it.shape) > _MOST_ELEMENTS for it in layouts):
        return None, traced_function.returns_tuple
    count = len(arguments)
    scalars = [place for place in range(count) if place not in tensors]
    call = CpuCall(
        traced_function, layouts[:count], scalars, None if out is None else layouts[count:]
    )
    makers = list(map(_maker, call.to_allocate))
    reaches = [(place, reach(values[place])) for place in tensors]
    begin = _begin(reaches, makers, traced_function.returns_tuple)
    given = out if traced_function.returns_tuple or out is None else out[0]
    return make_shortcut(call, arguments, given, begin), traced_function.returns_tuple


def _maker(result: Layout) -> Callable[[], Any]:
    strides = tuple(step // result.dtype.itemsize for step in result.strides)
    return compat.allocator(result.shape, strides, TORCH_DTYPES[result.dtype])


def _begin(
    reaches: Sequence[tuple[int, int]], makers: Sequence[Callable[[], Any]], returns_tuple: bool
) -> Begin:
    """It tests all that a tensor's layout doesn't tell."""

    def begin(values: tuple[Any, ...], out: Any) -> Any:
        if out is not None:
            targets = out if returns_tuple else (out,)
            values += targets
        if is_tracing() or has_modes() or is_transformed(values):
            return None
        for place, elements in reaches:
            tensor = values[place]
            if tensor.requires_grad and torch.is_grad_enabled():
                return None
            if tensor.is_neg() or not has_memory(tensor, elements):
                return None
        if out is not None:
            for tensor in targets:
                if tensor.is_inference() and not torch.is_inference_mode_enabled():
                    return None
            torch.autograd.graph.increment_version(targets)
            return out
        return tuple([make() for make in makers]) if returns_tuple else makers[0]()

    return begin
