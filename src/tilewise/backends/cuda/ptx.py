"""Kernels as PTX, which the driver compiles for whichever GPU it has."""

from collections.abc import Sequence

from tilewise._errors import UnsupportedError
from tilewise.backends.cuda.nest_kernel import add_nest_kernel
from tilewise.backends.cuda.nest_variant import NestVariant
from tilewise.backends.cuda.simt import Variant, add_kernel
from tilewise.backends.llvm.builder import Module
from tilewise.backends.llvm.codegen import assembly
from tilewise.backends.llvm.machine import Machine
from tilewise.ir.graph import Graph
from tilewise.ir.primitives import Primitive

# The oldest GPU that CUDA 13 serves. Newer ones add no instruction that a primitive needs.
_MACHINE = Machine("nvptx64-nvidia-cuda", "sm_75")


def entry_name(number: int) -> str:
    return f"tilewise_kernel{number}"


def ptx_source(variants: Sequence[Variant | NestVariant]) -> str:
    """One PTX module, with a kernel for each variant."""
    module = Module(_MACHINE)
    for number, variant in enumerate(variants):
        if isinstance(variant, NestVariant):
            for loop in variant.loops:
                _refuse_libm(loop.graph)
            add_nest_kernel(module, entry_name(number), variant)
            continue
        for graph in (*(table.function for table in variant.tables), variant.graph):
            _refuse_libm(graph)
        add_kernel(module, entry_name(number), variant)
    return assembly(module.text(), _MACHINE)


def _refuse_libm(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == Primitive.LIBM:
            raise UnsupportedError(
                f"The kernel needs the C library's float64 {node.attribute}, which a GPU lacks. "
                "Cast the operand to float32, or run the kernel on the CPU."
            )
    for callee in {node.attribute for node in graph.nodes if isinstance(node.attribute, Graph)}:
        _refuse_libm(callee)
