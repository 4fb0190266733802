"""The short way for the commonest call: plain tensors that need no gradient, and Python scalars.

On few elements, making NumPy views of tensors takes longer than PyTorch's whole call. So the native
entry reads the tensors themselves.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewise.codegen.cpu.objects import dlpack_viewer
from tilewise.interop.cuda.call import call_on_device
from tilewise.interop.torch import compat
from tilewise.interop.torch.entries import maker_of, sample_of, schedule_on_tensors, sizes_of
from tilewise.interop.torch.tensors import (
    PLAIN_TYPES,
    TORCH_DTYPES,
    check_tensor,
    has_memory,
    reach,
)
from tilewise.ir.dtypes import Shape
from tilewise.ir.loops import Buffer, Space
from tilewise.runtime.cpu.call import Call, Entry, link
from tilewise.runtime.graph_kernel import GraphKernel, call_cache, traced_function_of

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
        kind: Any = type(value)
        if kind in PLAIN_TYPES:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return None
            if not value.is_cpu:
                return None if out is not None else _call_if_on_device(kernel, arguments)
            try:
                key.append((kind, value.dtype, len(value.stride())))
                if not (value.data_ptr() and dlpack_viewer(kind)):
                    return None
            except RuntimeError:
                return None  # Sparse, nested or the like.
        elif place < len(arguments) and (kind is float or (kind is int and abs(value) < 2**63)):
            key.append(kind)
        else:
            return None
    if (
        not call_cache(kernel).entries(tuple(key))
        and traced_function_of(kernel, arguments).steps_between
    ):
        return None
    prepare = partial(_prepare, kernel, arguments, out)
    return call_cache(kernel).call(tuple(key), tuple(arguments), out, prepare)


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


def _prepare(kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Entry:
    values = (*arguments, *(out or ()))
    tensors = [place for place, value in enumerate(values) if type(value) in PLAIN_TYPES]
    for place in tensors:
        check_tensor(values[place])
    traced_function = traced_function_of(kernel, arguments)
    traced_function.check_scalars(arguments)
    program = schedule_on_tensors(traced_function, values)
    results = program.buffers_in(Space.RESULT) if out is None else []
    makers = [(maker_of(new), 2 * n, TORCH_DTYPES[new.dtype]) for n, new in enumerate(results)]
    returns_tuple, is_narrowed = traced_function.returns_tuple, bool(traced_function.narrowed)

    def begin(values: tuple[Any, ...], out: Any, shapes: tuple[Shape, ...]) -> Any:
        """It tests all that a tensor's layout doesn't tell."""
        if is_narrowed:
            traced_function.check_scalars(values)
        if out is not None:
            targets = out if returns_tuple else (out,)
            values += targets
        if is_tracing() or has_modes() or is_transformed(values):
            return None
        for place, elements in zip(tensors, shapes[-1]):  # noqa: B905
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
        if returns_tuple:
            return tuple([make(shapes[n], shapes[n + 1], dtype) for make, n, dtype in makers])
        [(make, _, dtype)] = makers
        return make(shapes[0], shapes[1], dtype)

    reaches = tuple(_reach(program.buffers[place]) for place in tensors)
    shapes = [*(sizes for result in results for sizes in sizes_of(result)), reaches]
    call = Call(arguments, out, returns_tuple, list(map(sample_of, results)))
    return link(program, call, shapes, begin)


def _reach(buffer: Buffer) -> int:
    axes = zip(*sizes_of(buffer), strict=True)
    return 0 if 0 in buffer.shape else 1 + sum((size - 1) * step for size, step in axes)
