"""Running a kernel on a GPU for NumPy arrays, as the command line does: copy there, and back."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewise.ir.dtypes import Array, DType, Shape, as_dtype
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.cuda.call import GpuCall
from tilewise.runtime.cuda.driver import LEGACY_STREAM, open_device
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_of
from tilewise.schedule.pipeline import GPU, Operands, schedule


def run_on_gpu(kernel: GraphKernel, arguments: Sequence[Array]) -> tuple[Array, ...]:
    """Every result, computed on the first visible GPU. It needs neither PyTorch nor CuPy."""
    device = open_device(0)
    arrays = [np.asarray(array, as_dtype(array.dtype), order="C") for array in arguments]
    layouts = list(map(host_layout, arrays))
    with device.current(), ExitStack() as cleanup:

        def reserve(array: Array) -> int:
            memory = device.call("cuMemAlloc", max(array.nbytes, 1))
            cleanup.callback(device.call, "cuMemFree", memory)
            return int(memory)

        def allocate(dtype: DType, shape: Shape, strides: Shape) -> tuple[Any, int]:
            array = np.ndarray(shape, dtype, None, 0, [step * dtype.itemsize for step in strides])
            address = reserve(array)
            return (array, address), address

        addresses, numbers = list(map(reserve, arrays)), list[int]()
        for array, address in zip(arrays, addresses, strict=True):
            device.call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
            numbers += address, *array.shape, *array.strides
        program = schedule(traced_function_of(kernel, arrays), Operands(layouts, addresses), GPU)
        results = GpuCall(program, device, (), [1] * len(arrays)).queue(
            numbers, allocate, LEGACY_STREAM
        )
        assert results is not None
        # A copy from the device waits for the kernels, and reports their errors.
        for array, address in results:
            device.call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return tuple(array for array, _ in results)
