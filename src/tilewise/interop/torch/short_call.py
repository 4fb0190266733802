"""The short way for the commonest call: plain tensors that need no gradient, and Python scalars.

On few elements, making NumPy views of tensors takes longer than PyTorch's whole call. So the native
entry reads the tensors themselves.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch

from tilewise.codegen.cpu.objects import dlpack_viewer
from tilewise.frontends.python.traced_function import TracedFunction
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
from tilewise.ir.loops import Buffer, Space
from tilewise.runtime.cpu.call import Begin, Call, Entry, link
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
    reaches = tuple(_reach(program.buffers[place]) for place in tensors)
    shapes = [*(sizes for result in results for sizes in sizes_of(result)), reaches]
    begin = _begin(traced_function, values, tensors, results)
    call = Call(arguments, out, traced_function.returns_tuple, list(map(sample_of, results)))
    return link(program, call, shapes, begin)


def _begin(
    traced_function: TracedFunction,
    values: Sequence[Any],
    tensors: Sequence[int],
    results: Sequence[Buffer],
) -> Begin:
    """It tests all that a tensor's layout doesn't tell, and makes the results if there is no `out`.

    It is written out for these very places, since loops would take as long as the tests.
    """
    scope = {
        "check_scalars": traced_function.check_scalars,
        "is_tracing": is_tracing,
        "has_modes": has_modes,
        "is_transformed": is_transformed,
        "torch": torch,
    }
    lines = ["check_scalars(values)"] if traced_function.narrowed else []
    if not results:
        lines += [
            f"targets = out{'' if traced_function.returns_tuple else ','}",
            "values += targets",
        ]
    lines.append("if is_tracing() or has_modes() or is_transformed(values): return None")
    for number, place in enumerate(tensors):
        lines += [
            f"tensor, elements = values[{place}], shapes[-1][{number}]",
            "if (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_neg(): return None",
            f"end = (tensor.storage_offset() + elements) * {values[place].itemsize}",
            "if elements and end > tensor.untyped_storage().nbytes(): return None",
        ]
    for number, result in enumerate(results):
        scope |= {f"make{number}": maker_of(result), f"dtype{number}": TORCH_DTYPES[result.dtype]}
    new = [f"make{n}(shapes[{2 * n}], shapes[{2 * n + 1}], dtype{n})" for n in range(len(results))]
    if results:
        lines.append(f"return {', '.join(new)}{',' if traced_function.returns_tuple else ''}")
    else:
        lines += [
            "for tensor in targets:",
            "    if tensor.is_inference() and not torch.is_inference_mode_enabled(): return None",
            "torch.autograd.graph.increment_version(targets)",
            "return out",
        ]
    exec("\n    ".join(["def begin(values, out, shapes):", *lines]), scope)
    return cast(Begin, scope["begin"])


def _reach(buffer: Buffer) -> int:
    axes = zip(*sizes_of(buffer), strict=True)
    return 0 if 0 in buffer.shape else 1 + sum((size - 1) * step for size, step in axes)
