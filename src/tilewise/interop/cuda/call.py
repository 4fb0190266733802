"""A kernel's call on CUDA arrays, prepared once for each class of layouts."""

import struct
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.cuda.kinds import HOST, KINDS, ArrayKind, is_cuda_array, place
from tilewise.ir.dtypes import FLOAT64, as_dtype
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.arguments import is_python_scalar
from tilewise.runtime.cuda.call import GpuCall
from tilewise.runtime.cuda.driver import open_device
from tilewise.runtime.graph_kernel import GraphKernel, call_cache, kernel_of, traced_function_of
from tilewise.runtime.indices import call_in_steps
from tilewise.schedule.pipeline import GPU, Operands, schedule

_float_bytes, _word_of = struct.Struct("<d").pack, struct.Struct("<q").unpack


def call_on_device(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """Queue the kernel on its arrays' current stream. Only a check of indices waits for the GPU."""
    values = arguments if out is None else (*arguments, *out)
    # Every call pays for this loop. A scalar's bits stand in for its address.
    key: list[Hashable] = ["cuda", len(arguments)]
    numbers: list[int] = []
    for value in values:
        kind = KINDS[type(value)]
        if kind is not None:
            device, address, dtype, shape, strides = kind.locate(value)
            if device != HOST:
                key.append((kind, device, dtype, len(shape)))
                numbers += address, *shape, *strides
                continue
        if is_python_scalar(value):
            key.append(operand := scalar_operand(value))
            is_float = operand.dtype is FLOAT64
            numbers += (
                _word_of(_float_bytes(value)) if is_float else (value - (value >> 63 > 0) * 2**64,)
            )
        else:
            scalar = _as_host_scalar(value)
            key.append(scalar.dtype.name)
            numbers += _word_of(scalar.tobytes().ljust(8, b"\0"))

    calls = call_cache(kernel)
    for call in calls.entries(tuple(key)):
        if (results := call.run(values, numbers)) is not None:
            return results
    traced_function = traced_function_of(kernel, arguments)
    if traced_function.steps_between:
        return call_in_steps(_run_graph, traced_function, arguments, out)
    call = _DeviceCall(traced_function, values, len(arguments))
    calls.add(tuple(key), call)
    return call.run(values, numbers)


def _run_graph(traced_function: TracedFunction, arguments: Sequence[Any], out: Any) -> Any:
    return call_on_device(kernel_of(traced_function), arguments, out)


def _as_host_scalar(value: Any) -> np.ndarray[Any, Any]:
    """As in PyTorch, a host array of no dimensions may stand beside CUDA arrays."""
    if is_cuda_array(value):
        name = type(value).__name__
        raise BadTypeError(
            f"Tilewise knows no stream or allocator for a CUDA array of type {name}. Wrap it, "
            "with no copy, in cupy.asarray or torch.as_tensor."
        )
    if getattr(value, "ndim", None) != 0 or np.ma.isMaskedArray(value):
        raise BadValueError(
            "The call mixes CUDA arrays with an array on the host, and Tilewise copies nothing "
            "by itself. Move them all to one side, with .cuda() or cupy.asarray, or with .cpu() "
            "or .get()."
        )
    return np.array(value.item(), as_dtype(value.dtype))


def _common_home(arrays: Sequence[Any]) -> tuple[ArrayKind, int]:
    """The arrays' library and one device. A call on tensors has refused any other kind."""
    homes = [(kind, kind.locate(array)[0]) for array in arrays if (kind := KINDS[type(array)])]
    if len(devices := sorted({device for _, device in homes})) > 1:
        raise BadValueError(
            f"The arrays are on different GPUs ({', '.join(f'cuda:{n}' for n in devices)}). "
            "Move them to one."
        )
    return homes[0]


class _DeviceCall:
    """`values` are the arguments, and then the arrays of `out` if it was given."""

    def __init__(
        self, traced_function: TracedFunction, values: Sequence[Any], argument_count: int
    ) -> None:
        self._traced_function, self._argument_count = traced_function, argument_count
        on_device = [number for number, value in enumerate(values) if is_cuda_array(value)]
        self._model = on_device[0]
        self._kind, self._ordinal = _common_home([values[number] for number in on_device])
        if any(number not in on_device for number in range(argument_count, len(values))):
            raise BadValueError("out= is on the host. Pass an array on the arguments' GPU.")
        placed = list(map(place, values))
        addresses = [one.address if n in on_device else None for n, one in enumerate(placed)]
        operands = Operands([one.layout for one in placed], addresses)
        units = [self._kind.stride_unit(layout.dtype) for layout in operands.layouts]
        program = schedule(traced_function, operands, GPU)
        self._call = GpuCall(program, open_device(self._ordinal), operands.by_value, units)

    def run(self, values: Sequence[Any], numbers: Sequence[int]) -> Any:
        """None for a call of another class."""
        traced_function, kind = self._traced_function, self._kind
        if traced_function.narrowed:
            traced_function.check_scalars(values)
        allocate = partial(kind.allocate, values[self._model])
        results = self._call.queue(numbers, allocate, kind.stream(self._ordinal))
        if results is None:
            return None
        results = results or tuple(values[self._argument_count :])
        return results if traced_function.returns_tuple else results[0]
