"""Entries for plain tensors on the CPU, whose layouts the native entry reads through DLPack."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.cuda.kinds import KINDS
from tilewise.interop.torch import compat
from tilewise.interop.torch.tensors import PLAIN_TYPES, TORCH_DTYPES, as_tensor
from tilewise.ir.dtypes import Shape
from tilewise.ir.loops import Buffer, Program
from tilewise.runtime.arguments import host_layout
from tilewise.schedule.pipeline import CPU, Operands, schedule

# From here on, results come from NumPy's allocator, which asks the system for huge pages.
_LEAST_HUGE_BYTES = 2**22

# (a shape, strides in elements, PyTorch's dtype) to a new tensor.
Maker: TypeAlias = Callable[[Shape, Shape, Any], Any]

new_tensor: Maker = compat.allocator()


def schedule_on_tensors(
    traced_function: TracedFunction, values: Sequence[Any], shared: Container[int] | None = None
) -> Program:
    """`values` are the arguments, and then the tensors of `out` if that is given.

    `shared` numbers those that may overlap. None stands for all.
    """
    layouts, addresses = [], []
    for place, value in enumerate(values):
        kind = KINDS[type(value)] if type(value) in PLAIN_TYPES else None
        layouts.append(kind.layout(value) if kind else host_layout(value))
        addresses.append(value.data_ptr() if kind and (shared is None or place in shared) else None)
    return schedule(traced_function, Operands(layouts, addresses), CPU)


def sizes_of(result: Buffer) -> tuple[Shape, Shape]:
    """Its shape, and its strides in elements."""
    return result.shape, tuple(step // result.dtype.itemsize for step in result.layout.strides)


def sample_of(result: Buffer) -> Any:
    """A tensor of its rank and dtype."""
    ones = (1,) * len(result.shape)
    return new_tensor(ones, ones, TORCH_DTYPES[result.dtype])


def maker_of(result: Buffer) -> Maker:
    if result.byte_count < _LEAST_HUGE_BYTES:
        return new_tensor
    dtype = result.dtype
    return lambda shape, strides, _: as_tensor(
        np.ndarray(shape, dtype, None, 0, [step * dtype.itemsize for step in strides])
    )
