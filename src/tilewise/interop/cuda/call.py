"""A kernel's call on CUDA arrays, prepared once per set of layouts."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.codegen.cuda.indexing import VECTOR_BYTES
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.cuda.kinds import HOST, KINDS, ArrayKind, is_cuda_array, place
from tilewise.ir.dtypes import BOOL, FLOAT64, INT64, UINT64, as_dtype
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.arguments import is_python_scalar, operand_of
from tilewise.runtime.cuda.call import GpuCall
from tilewise.runtime.cuda.driver import open_device
from tilewise.runtime.cuda.grid import GPU_BUDGET
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_of
from tilewise.schedule.overlap import Overlaps
from tilewise.schedule.stages import Schedule

_MOST_PREPARED_CALLS = 4096
_PYTHON_SCALAR_FORMATS = {FLOAT64: "d", INT64: "q", UINT64: "Q", BOOL: "?7x"}

_prepared: dict[Hashable, "_DeviceCall"] = {}


def call_on_device(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """Queue the kernel on the current stream of its arrays' device. It never waits for the GPU."""
    values = arguments if out is None else (*arguments, *out)
    # Every call pays for this loop. A word is what the parameter block holds for an operand.
    key: list[Hashable] = [kernel, len(arguments)]
    words: list[Any] = []
    for value in values:
        kind = KINDS[type(value)]
        if kind is not None:
            device, address, layout = kind.locate(value)
            if device != HOST:
                key.append((kind, device, layout, address % VECTOR_BYTES))
                words.append(address)
                continue
        if is_python_scalar(value):
            key.append(scalar_operand(value))
            words.append(value)
        else:
            scalar = _as_host_scalar(value)
            key.append(scalar.dtype.name)
            words.append(scalar.tobytes())

    call = _prepared.get(tuple(key))
    if call is None:
        call = _DeviceCall(traced_function_of(kernel, arguments), values, len(arguments))
        if len(_prepared) >= _MOST_PREPARED_CALLS:
            _prepared.clear()
        _prepared[tuple(key)] = call
    if out is not None and (endangered := call.overlaps.endangered_inputs(words)):
        copies = [call.kind.copy(it) if n in endangered else it for n, it in enumerate(arguments)]
        return call_on_device(kernel, copies, out)
    return call.run(values, words)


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
    homes = [(kind, kind.locate(it)[0]) for it in arrays if (kind := KINDS[type(it)])]
    if len(devices := sorted({device for _, device in homes})) > 1:
        raise BadValueError(
            f"The arrays are on different GPUs ({', '.join(f'cuda:{n}' for n in devices)}). "
            "Move them to one."
        )
    return homes[0]


def _value_format(scalar: Any) -> str:
    return _PYTHON_SCALAR_FORMATS[operand_of(scalar).dtype] if is_python_scalar(scalar) else "8s"


class _DeviceCall:
    """`values` are the arguments, and then the arrays of `out` if it was given."""

    def __init__(
        self, traced_function: TracedFunction, values: Sequence[Any], argument_count: int
    ) -> None:
        self._traced_function = traced_function
        on_device = [number for number, value in enumerate(values) if is_cuda_array(value)]
        self._model = on_device[0]
        self.kind, self._ordinal = _common_home([values[number] for number in on_device])

        formats = {n: _value_format(it) for n, it in enumerate(values) if n not in on_device}
        if any(number >= argument_count for number in formats):
            raise BadValueError("out= is on the host. Pass an array on the arguments' GPU.")
        placed = list(map(place, values))
        layouts = [it.layout for it in placed]
        arguments, out = layouts[:argument_count], layouts[argument_count:]
        schedule = Schedule(traced_function, arguments, out or None, GPU_BUDGET)
        self.overlaps = Overlaps(schedule, list(formats), out)
        misalignments = [None if n in formats else it.misalignment for n, it in enumerate(placed)]
        self._call = GpuCall(schedule, open_device(self._ordinal), misalignments, formats)
        self._allocators = list(map(self.kind.allocator, schedule.to_allocate))
        self._results = slice(schedule.results.start, schedule.results.stop)

    def run(self, values: Sequence[Any], words: list[Any]) -> Any:
        if self._traced_function.narrowed:
            self._traced_function.check_scalars(values)
        # A temporary array may go while its work is queued: both libraries reuse memory by stream.
        arrays = list(values)
        for allocate in self._allocators:
            array, address = allocate(values[self._model])
            arrays.append(array)
            words.append(address)
        self._call.queue(words, self.kind.stream(self._ordinal))
        results = arrays[self._results]
        return tuple(results) if self._traced_function.returns_tuple else results[0]
