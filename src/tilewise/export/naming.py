"""What the user calls a kernel's arguments and results."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewise.export.c_names import function_name
from tilewise.ir.dtypes import Array
from tilewise.runtime.host_kernel import HostKernel


class Naming(NamedTuple):
    # Arguments of one name are views of one array, and share a C parameter.
    arguments: Sequence[str]
    outputs: Sequence[str]
    # The arguments whose contents go into an exported object, by name.
    constants: Mapping[str, Array] = {}


def kernel_name(kernel: HostKernel, chosen: str | None = None) -> str:
    return function_name(getattr(kernel, "__name__", "kernel"), chosen)


def python_naming(kernel: HostKernel, arguments: Sequence[Any]) -> Naming:
    """The function's own parameter names, where it has them."""
    function = kernel._function
    spelled = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
    names = [*spelled, *(f"input {place}" for place in range(len(spelled), len(arguments)))]
    count = len(kernel._signature_for(arguments).graph.outputs)
    outputs = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
    return Naming(names[: len(arguments)], outputs)
