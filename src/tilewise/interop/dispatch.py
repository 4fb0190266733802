"""Calls whose arguments are not all NumPy arrays and Python scalars, each sent to its adapter.

No framework is imported here: whoever holds one's arrays has imported it already.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from tilewise._errors import UnsupportedError
from tilewise._forking import imported, importing
from tilewise.interop.aligning import call_aligned, is_labelled
from tilewise.interop.array_likes import call_on_array_likes
from tilewise.interop.cuda.kinds import is_cuda_array, place
from tilewise.interop.foreign import as_array
from tilewise.interop.labels import LABELLED_TYPES, check_labels, is_instance, is_subclass
from tilewise.interop.libraries import library_of, without_labels
from tilewise.interop.torch.compat import object_when_compiling, replace_when_compiling
from tilewise.interop.updating import call_updating
from tilewise.ir.dtypes import Array
from tilewise.ops.traced import Traced
from tilewise.runtime.arguments import as_example, frameworks
from tilewise.runtime.functions import kernel_with, op_kernel
from tilewise.runtime.graph_kernel import (
    GraphKernel,
    call_inside_kernel,
    options_of,
    traced_function_of,
)
from tilewise.runtime.kernel import Kernel
from tilewise.runtime.recording.libraries import installed

Out: TypeAlias = tuple[Any, ...] | None
Adapter: TypeAlias = Callable[[GraphKernel, Sequence[Any], Out], Any]


def install() -> None:
    frameworks.call, frameworks.call_with_options = _call, _call_with_options
    frameworks.as_array, frameworks.place, frameworks.like = as_array, place, _like
    installed.library_of, installed.without_labels = library_of, without_labels
    replace_when_compiling(GraphKernel.__call__, call_when_compiling)
    replace_when_compiling(Kernel.__call__, call_when_compiling)
    object_when_compiling(op_kernel)
    object_when_compiling(kernel_with)


def _call(kernel: GraphKernel, arguments: Sequence[Any], out: Out) -> Any:
    if out is None and len(arguments) == 1:  # Spelled out, since small calls feel it.
        return _adapter_for(arguments[0].__class__)(kernel, arguments, out)
    return _adapter_for(*map(type, (*arguments, *(out or ()))))(kernel, arguments, out)


def _call_with_options(kernel: GraphKernel, arguments: Sequence[Any], out: Out) -> Any:
    options = options_of(kernel)
    if options.labels and any(map(is_labelled, arguments)):
        return call_aligned(kernel, arguments, out)
    if options.inplace and not any(isinstance(argument, Traced) for argument in arguments):
        check_labels(arguments)
        traced_function = traced_function_of(kernel, list(map(as_example, arguments)))
        if traced_function.updates:
            return call_updating(traced_function, arguments, out)
    return _call(kernel, arguments, out)


def call_when_compiling(kernel: Any, /, *arguments: Any, **named: Any) -> Any:
    """What torch.compile traces in place of a kernel's call."""
    from tilewise.interop.torch.compiling import call_in_graph

    return call_in_graph(kernel, arguments, named)


@lru_cache(maxsize=256)
def _adapter_for(*kinds: Any) -> Adapter:
    """The adapter for the types of a call's arguments and `out`."""

    def includes(module: str, name: str) -> bool:
        return any(is_subclass(kind, module, name) for kind in kinds)

    if any(issubclass(kind, Traced) for kind in kinds):
        return call_inside_kernel
    if includes("torch.fx", "Proxy"):
        raise UnsupportedError(
            "torch.fx.symbolic_trace can't look into a kernel, since its values have no dtype. "
            "Use torch.export or torch.compile, or call the kernel from a function marked with "
            "torch.fx.wrap."
        )
    imported("numpy.ma")  # The adapters all ask about masks, and NumPy loads it on first use.
    adapter: Adapter = _call_on_device_or_host
    if includes("dask.array", "Array"):
        with importing():
            from tilewise.interop.dask_arrays import call_on_dask_arrays

        adapter = call_on_dask_arrays
    elif includes("torch", "Tensor"):
        with importing():
            from tilewise.interop.torch.calling import call_on_tensors

        adapter = call_on_tensors
    if not any(includes(*library) for library in LABELLED_TYPES):
        return adapter

    def by_position(kernel: GraphKernel, arguments: Sequence[Any], out: Out) -> Any:
        check_labels(arguments)
        return adapter(kernel, arguments, out)

    return by_position


def _call_on_device_or_host(kernel: GraphKernel, arguments: Sequence[Any], out: Out) -> Any:
    if any(map(is_cuda_array, (*arguments, *(out or ())))):
        return _device_adapter()(kernel, arguments, out)
    return call_on_array_likes(kernel, arguments, out)


@cache
def _device_adapter() -> Adapter:
    with importing():
        from tilewise.interop.cuda.call import call_on_device

    return call_on_device


def _like(result: Array, arguments: Sequence[Any]) -> Any:
    if not any(is_instance(argument, "torch", "Tensor") for argument in arguments):
        return result
    with importing():
        from tilewise.interop.torch.tensors import as_tensor

    return as_tensor(result)
