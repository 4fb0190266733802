"""Running a kernel on a GPU for NumPy arrays, as the command line does: copy there, and back."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewise.ir.dtypes import Array, as_dtype
from tilewise.runtime.cuda.arrays import layout_of
from tilewise.runtime.cuda.driver import LEGACY_STREAM, open_device
from tilewise.runtime.cuda.grid import Placed, plan_grid
from tilewise.runtime.host_kernel import HostKernel


def run_on_gpu(kernel: HostKernel, arguments: Sequence[Array]) -> tuple[Array, ...]:
    """Every result, computed on the first visible GPU. It needs neither PyTorch nor CuPy."""
    device = open_device(0)
    signature = kernel._signature_for(arguments)
    inputs = [np.asarray(array, as_dtype(array.dtype), order="C") for array in arguments]
    placed = [Placed(layout_of(array)) for array in inputs]
    shapes = signature.output_shapes([array.shape for array in inputs])
    results = list(map(np.empty, shapes, (node.dtype for node in signature.graph.outputs)))
    out = [Placed(layout_of(array)) for array in results]

    with device.current(), ExitStack() as cleanup:

        def allocate(array: Array) -> Any:
            memory = device.call("cuMemAlloc", max(array.nbytes, 1))
            cleanup.callback(device.call, "cuMemFree", memory)
            return memory

        sources, targets = list(map(allocate, inputs)), list(map(allocate, results))
        for array, memory in zip(inputs, sources, strict=True):
            device.call("cuMemcpyHtoD", memory, array.ctypes.data, array.nbytes)
        for part in signature.parts(shapes):
            grid = plan_grid(part, placed, out)
            operands = [*(sources[it] for it in part.inputs), *(targets[it] for it in part.outputs)]
            addresses = np.array(list(map(int, operands)), "<u8").tobytes()
            if grid.blocks:
                function = device.function(grid.variant)
                device.launch(function, grid.blocks, LEGACY_STREAM, addresses + grid.index_words)
        # A copy from the device waits for the kernels, and reports their errors.
        for array, memory in zip(results, targets, strict=True):
            device.call("cuMemcpyDtoH", array.ctypes.data, memory, array.nbytes)
    return tuple(results)
