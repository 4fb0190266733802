"""`Kernel.source`: the code that a call with these arguments would run, as text."""

from collections.abc import Sequence
from typing import Any

from tilewise.backends.cpu.bundle import add_loop
from tilewise.backends.cuda.ptx import ptx_source
from tilewise.backends.llvm.builder import Module
from tilewise.backends.llvm.codegen import assembly
from tilewise.backends.llvm.machine import CORTEX_A53, host
from tilewise.export.files import pypto_file
from tilewise.export.naming import kernel_name, python_naming
from tilewise.runtime.arguments import is_python_scalar
from tilewise.runtime.cpu.launch import Launch
from tilewise.runtime.cuda.arrays import is_cuda_array, layout_of
from tilewise.runtime.cuda.call import placed
from tilewise.runtime.cuda.grid import Placed, plan_grid
from tilewise.runtime.host_kernel import HostKernel
from tilewise.targets.target import Target


def kernel_source(kernel: HostKernel, arguments: Sequence[Any], target: Target) -> str:
    if target.kind == "npu":
        name = kernel_name(kernel)
        return pypto_file(kernel, arguments, target, name, python_naming(kernel, arguments)).source

    layouts = list(map(layout_of, arguments))
    signature = kernel._signature_for(arguments)
    parts = signature.parts(signature.output_shapes([layout.shape for layout in layouts]))
    if target.kind == "gpu":
        # A host array stands for a fresh, and so aligned, array on the device.
        operands = [
            placed(value) if is_python_scalar(value) or is_cuda_array(value) else Placed(layout)
            for value, layout in zip(arguments, layouts, strict=True)
        ]
        return ptx_source([plan_grid(part, operands, None).variant for part in parts])

    module = Module(CORTEX_A53 if target.name == "aarch64" else host())
    mains = (Launch(it.graph, [layouts[place] for place in it.inputs], it.shape) for it in parts)
    for main in mains:
        for launch in main.in_order():
            add_loop(module, launch.graph, launch.traversal.modes)
    return assembly(module.text(), module.machine)
