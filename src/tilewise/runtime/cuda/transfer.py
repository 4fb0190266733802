"""Running a kernel on a GPU for NumPy arrays, as the command line does: copy there, and back."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewise.ir.dtypes import Array, as_dtype
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.cuda.call import GpuCall
from tilewise.runtime.cuda.driver import LEGACY_STREAM, open_device
from tilewise.runtime.cuda.grid import GPU_BUDGET
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_of
from tilewise.schedule.stages import Schedule


def run_on_gpu(kernel: GraphKernel, arguments: Sequence[Array]) -> tuple[Array, ...]:
    """Every result, computed on the first visible GPU. It needs neither PyTorch nor CuPy."""
    device = open_device(0)
    arrays = [np.asarray(array, as_dtype(array.dtype), order="C") for array in arguments]
    layouts = list(map(host_layout, arrays))
    schedule = Schedule(traced_function_of(kernel, arrays), layouts, None, GPU_BUDGET)
    arrays += [np.ndarray(it.shape, it.dtype, None, 0, it.strides) for it in schedule.to_allocate]

    with device.current(), ExitStack() as cleanup:

        def allocate(array: Array) -> Any:
            memory = device.call("cuMemAlloc", max(array.nbytes, 1))
            cleanup.callback(device.call, "cuMemFree", memory)
            return memory

        memories = list(map(allocate, arrays))
        for array, memory in zip(arrays[: len(arguments)], memories, strict=False):
            device.call("cuMemcpyHtoD", memory, array.ctypes.data, array.nbytes)
        GpuCall(schedule, device, (), {}).queue(list(map(int, memories)), LEGACY_STREAM)
        # A copy from the device waits for the kernels, and reports their errors.
        for number in schedule.results:
            array = arrays[number]
            device.call("cuMemcpyDtoH", array.ctypes.data, memories[number], array.nbytes)
    return tuple(arrays[number] for number in schedule.results)
