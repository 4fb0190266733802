"""Calls whose arguments are not all NumPy arrays and Python scalars, each sent to its adapter.

No framework is imported here: whoever holds one's arrays has imported it already.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tilewise.frameworks.array_likes import call_on_array_likes
from tilewise.frameworks.cuda.kinds import is_cuda_array, place
from tilewise.ir.dtypes import Array
from tilewise.ops.traced import Traced
from tilewise.runtime.arguments import frameworks
from tilewise.runtime.functions import kernel_with, op_kernel
from tilewise.runtime.kernel import Kernel, call_inside_kernel
from tilewise.runtime.torch_hints import object_when_compiling, replace_when_compiling

Adapter: TypeAlias = Callable[[Kernel, Sequence[Any], tuple[Any, ...] | None], Any]


@lru_cache(maxsize=256)
def adapter_for(*kinds: Any) -> Adapter:
    """The adapter for the types of a call's arguments and `out`."""
    if any(issubclass(kind, Traced) for kind in kinds):
        return call_inside_kernel
    if _includes(kinds, "dask.array", "Array"):
        from tilewise.frameworks.dask_arrays import call_on_dask_arrays

        return call_on_dask_arrays
    if _includes(kinds, "torch", "Tensor"):
        from tilewise.frameworks.torch.calling import call_on_tensors

        return call_on_tensors
    return _call_on_device_or_host


def call_when_compiling(kernel: Kernel, /, *arguments: Any, **named: Any) -> Any:
    """What torch.compile traces in place of a kernel's call."""
    from tilewise.frameworks.torch.compiling import call_in_graph

    return call_in_graph(kernel, arguments, named)


def _includes(kinds: Sequence[type], module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and any(issubclass(kind, base) for kind in kinds)


def _call_on_device_or_host(
    kernel: Kernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if any(map(is_cuda_array, (*arguments, *(out or ())))):
        from tilewise.frameworks.cuda.call import call_on_device

        return call_on_device(kernel, arguments, out)
    return call_on_array_likes(kernel, arguments, out)


def _call(kernel: Kernel, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Any:
    if out is None and len(arguments) == 1:  # Spelled out, since small calls feel it.
        return adapter_for(arguments[0].__class__)(kernel, arguments, out)
    return adapter_for(*map(type, (*arguments, *(out or ()))))(kernel, arguments, out)


def _like(result: Array, arguments: Sequence[Any]) -> Any:
    if not _includes(list(map(type, arguments)), "torch", "Tensor"):
        return result
    from tilewise.frameworks.torch.tensors import as_tensor

    return as_tensor(result)


def install() -> None:
    frameworks.call, frameworks.place, frameworks.like = _call, place, _like
    replace_when_compiling(Kernel.__call__, call_when_compiling)
    object_when_compiling(op_kernel)
    object_when_compiling(kernel_with)
