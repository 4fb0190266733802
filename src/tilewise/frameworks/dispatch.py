"""Calls whose arguments are not all NumPy arrays and Python scalars, each sent to its adapter.

No framework is imported here: whoever holds one's arrays has imported it already.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tilewise._errors import BadTypeError
from tilewise.frameworks.array_likes import call_on_array_likes
from tilewise.ops.traced import Traced, as_traced, inline, recorder_of
from tilewise.runtime.cuda.arrays import is_cuda_array
from tilewise.runtime.host_kernel import HostKernel

Adapter: TypeAlias = Callable[[HostKernel, Sequence[Any], tuple[Any, ...] | None], Any]


@lru_cache(maxsize=256)
def adapter_for(*kinds: Any) -> Adapter:
    """The adapter for the types of a call's arguments and `out`."""
    if any(issubclass(kind, Traced) for kind in kinds):
        return _call_inside_kernel
    if _includes(kinds, "dask.array", "Array"):
        from tilewise.frameworks.dask_arrays import call_on_dask_arrays

        return call_on_dask_arrays
    if _includes(kinds, "torch", "Tensor"):
        from tilewise.frameworks.torch.calling import call_on_tensors

        return call_on_tensors
    return _call_on_device_or_host


def call_when_compiling(kernel: HostKernel, /, *arguments: Any, **named: Any) -> Any:
    """What torch.compile traces in place of a kernel's call."""
    from tilewise.frameworks.torch.compiling import call_in_graph

    return call_in_graph(kernel, arguments, named)


def _includes(kinds: Sequence[type], module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and any(issubclass(kind, base) for kind in kinds)


def _call_on_device_or_host(
    kernel: HostKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if any(map(is_cuda_array, (*arguments, *(out or ())))):
        from tilewise.runtime.cuda.call import call_on_device

        return call_on_device(kernel, arguments, out)
    return call_on_array_likes(kernel, arguments, out)


def _call_inside_kernel(
    kernel: HostKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if out is not None:
        raise BadTypeError("out= can't be used inside a kernel. Return the value instead.")
    if recorder := recorder_of(arguments):
        return recorder.call(kernel._call_function, arguments, kernel._precision)
    values = [as_traced(argument) for argument in arguments]
    signature = kernel._signature_for(values)
    results = inline(signature.graph, values, kernel._precision)
    return tuple(results) if signature.returns_tuple else results[0]
