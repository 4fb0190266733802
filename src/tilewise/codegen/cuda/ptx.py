"""Kernels as PTX, which the driver compiles for whichever GPU it has."""

from collections.abc import Sequence

from tilewise.codegen.cuda.simt import Variant, add_kernel
from tilewise.codegen.cuda.tile_kernel import add_tile_kernel
from tilewise.codegen.cuda.tile_variant import TileVariant
from tilewise.codegen.llvm.builder import Module
from tilewise.codegen.llvm.codegen import assembly
from tilewise.codegen.llvm.machine import Machine

# The oldest GPU that CUDA 13 serves. Newer ones add no instruction that a primitive needs.
_MACHINE = Machine("nvptx64-nvidia-cuda", "sm_75")


def entry_name(number: int) -> str:
    return f"tilewise_kernel{number}"


def ptx_source(variants: Sequence[Variant | TileVariant]) -> str:
    """One PTX module, with a kernel for each variant."""
    module = Module(_MACHINE)
    for number, variant in enumerate(variants):
        if isinstance(variant, TileVariant):
            add_tile_kernel(module, entry_name(number), variant)
        else:
            add_kernel(module, entry_name(number), variant)
    return assembly(module.text(), _MACHINE)
