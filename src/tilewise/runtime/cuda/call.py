"""A kernel's call on CUDA arrays, prepared once per set of layouts."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.backends.cuda.indexing import VECTOR_BYTES
from tilewise.ir.dtypes import BOOL, FLOAT64, INT64, UINT64, as_dtype
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.arguments import is_python_scalar, operand_of
from tilewise.runtime.cuda.arrays import HOST, KINDS, ArrayKind, is_cuda_array, layout_of
from tilewise.runtime.cuda.driver import open_device
from tilewise.runtime.cuda.grid import Placed, plan_grid
from tilewise.runtime.cuda.overlap import Overlaps
from tilewise.runtime.host_kernel import HostKernel
from tilewise.runtime.signature import Signature
from tilewise.schedule.layout import Layout, check_distinct_elements

_MOST_PREPARED_CALLS = 4096
_ADDRESS_FORMAT = "Q"
_PYTHON_SCALAR_FORMATS = {FLOAT64: "d", INT64: "q", UINT64: "Q", BOOL: "?7x"}
_BITS_FORMAT = "8s"

_prepared: dict[Hashable, "_DeviceCall"] = {}


def call_on_device(
    kernel: HostKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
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
        call = _DeviceCall(kernel._signature_for(arguments), values, len(arguments))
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


def placed(value: Any) -> Placed:
    """A CUDA array where it lies, or a host scalar."""
    kind = KINDS[type(value)]
    if kind is None or not is_cuda_array(value):
        return Placed(layout_of(value), None)
    _, address, _ = kind.locate(value)
    return Placed(kind.layout(value), address % VECTOR_BYTES)


def _common_home(arrays: Sequence[Any]) -> tuple[ArrayKind, int]:
    """The one library and device of the arrays."""
    homes = [(kind, kind.locate(it)[0]) for it in arrays if (kind := KINDS[type(it)])]
    if len(libraries := sorted({kind.name for kind, _ in homes})) > 1:
        raise BadTypeError(
            f"The call mixes {' and '.join(libraries)} arrays, and each library has a current "
            "stream of its own. Convert them to one kind, with no copy, by its from_dlpack."
        )
    if len(devices := sorted({device for _, device in homes})) > 1:
        raise BadValueError(
            f"The arrays are on different GPUs ({', '.join(f'cuda:{n}' for n in devices)}). "
            "Move them to one."
        )
    return homes[0]


def _word_format(value: Any) -> str:
    if is_python_scalar(value):
        return _PYTHON_SCALAR_FORMATS[operand_of(value).dtype]
    return _ADDRESS_FORMAT if is_cuda_array(value) else _BITS_FORMAT


class _DeviceCall:
    """`values` are the arguments, and then the arrays of `out` if it was given."""

    def __init__(self, signature: Signature, values: Sequence[Any], argument_count: int) -> None:
        self._signature = signature
        self._argument_count = argument_count
        on_device = [place for place, value in enumerate(values) if is_cuda_array(value)]
        self._model = on_device[0]
        self.kind, self._ordinal = _common_home([values[place] for place in on_device])

        operands = list(map(placed, values))
        arguments, out = operands[:argument_count], operands[argument_count:]
        shapes = signature.output_shapes([it.layout.shape for it in arguments])
        if out:
            if any(it.misalignment is None for it in out):
                raise BadValueError("out= is on the host. Pass an array on the arguments' GPU.")
            given = [(as_dtype(it.layout.dtype), it.layout.shape) for it in out]
            shapes = signature.check_out(shapes, given)
            check_distinct_elements([it.layout for it in out])
        parts = signature.parts(shapes)
        self.overlaps = Overlaps(arguments, out, is_one_launch=len(parts) == 1)

        self._device = open_device(self._ordinal)
        formats = [*map(_word_format, values), *[_ADDRESS_FORMAT] * len(shapes)]
        layouts: dict[int, Layout] = {}
        self._launches = []
        for part in parts:
            grid = plan_grid(part, arguments, out)
            layouts.update(zip(part.outputs, grid.outputs, strict=True))
            places = [*part.inputs, *(argument_count + output for output in part.outputs)]
            pack = struct.Struct("<" + "".join(formats[place] for place in places)).pack
            if grid.blocks:
                function = self._device.function(grid.variant)
                self._launches.append((function, grid.blocks, pack, places, grid.index_words))
        missing = () if out else sorted(layouts)
        self._allocators = [self.kind.allocator(layouts[output]) for output in missing]

    def run(self, values: Sequence[Any], words: list[Any]) -> Any:
        if self._signature.narrowed:
            self._signature.check_scalars(values)
        results = list(values[self._argument_count :])
        for allocate in self._allocators:
            array, address = allocate(values[self._model])
            results.append(array)
            words.append(address)
        stream = self.kind.stream(self._ordinal)
        for function, blocks, pack, places, index_words in self._launches:
            parameters = pack(*map(words.__getitem__, places)) + index_words
            self._device.launch(function, blocks, stream, parameters)
        return tuple(results) if self._signature.returns_tuple else results[0]
