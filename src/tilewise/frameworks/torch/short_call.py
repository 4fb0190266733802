"""The short way for the commonest call: plain tensors that need no gradient, and Python scalars.

On few elements, making NumPy views of tensors takes longer than PyTorch's whole call. So such a
call is prepared once for its layouts, and then handed bare addresses.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from tilewise.frameworks.torch.tensors import PLAIN_TYPES, TORCH_DTYPES, check_tensor, compute
from tilewise.runtime.cpu.launch import Launch
from tilewise.runtime.cuda.arrays import layout_of
from tilewise.runtime.cuda.call import call_on_device
from tilewise.runtime.host_kernel import HostKernel

# Larger results come from NumPy's allocator, which asks the system for huge pages.
_MOST_ELEMENTS = 2**16

# Compiled code reads an array's address from the first word after the object's header. A ctypes
# object keeps its address in that place too, so it can stand in for an array.
_at_address: Callable[[int], Any] = ctypes.c_char.from_address
_probe = _at_address(id(None))
_CAN_STAND_IN = ctypes.c_void_p.from_address(id(_probe) + object.__basicsize__).value == id(None)

# From the arguments, and the same with a stand-in for each tensor, to the result.
_Prepared: TypeAlias = Callable[[Sequence[Any], list[Any]], Any]


def call_if_ordinary(kernel: HostKernel, arguments: Sequence[Any]) -> Any:
    """The result, or None if the call must take the long way."""
    key: list[Any] = []
    operands = []
    for value in arguments:
        kind = type(value)
        if kind in PLAIN_TYPES:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return None
            if not value.is_cpu:
                return _call_if_on_device(kernel, arguments)
            try:
                key.append((value.dtype, value.shape, value.stride()))
                address = value.data_ptr()
            except RuntimeError:
                return None  # Sparse, nested or the like.
            if not address:
                return None
            operands.append(_at_address(address))
        elif kind is float or (kind is int and -(2**63) <= value < 2**63):
            key.append(kind)
            operands.append(value)
        else:
            return None
    call = kernel._calls.get(tuple(key)) or kernel._remember(key, _prepare(kernel, arguments))
    return call(arguments, operands)


def _call_if_on_device(kernel: HostKernel, arguments: Sequence[Any]) -> Any:
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            is_dense = value.is_cuda and value.layout is torch.strided and not value.is_nested
            if not is_dense or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return None
        elif type(value) not in (int, float):
            return None
    return call_on_device(kernel, arguments, None)


def _prepare(kernel: HostKernel, arguments: Sequence[Any]) -> _Prepared:
    tensors = [place for place, value in enumerate(arguments) if type(value) in PLAIN_TYPES]
    for place in tensors:
        check_tensor(arguments[place])
    signature = kernel._signature_for(arguments)
    layouts = [layout_of(value) for value in arguments]
    [part, *_] = signature.parts(signature.output_shapes([layout.shape for layout in layouts]))

    def through_numpy(arguments: Sequence[Any], _: list[Any]) -> Any:
        results = compute(kernel, arguments)
        return results if signature.returns_tuple else results[0]

    is_simple = not signature.returns_tuple and len(part.inputs) == len(arguments)
    if not (_CAN_STAND_IN and is_simple and 0 < math.prod(part.shape) <= _MOST_ELEMENTS):
        return through_numpy

    launch = Launch(part.graph, layouts, part.shape)
    if not launch.is_one_traversal:
        return through_numpy
    launch.compile()
    run, [output] = launch.traversal.run, launch.outputs
    scalars = [(place, it.dtype) for place, it in enumerate(layouts) if place not in tensors]
    model = next((place for place in tensors if layouts[place] == output), None)
    allocate: Any = torch.empty_like
    if model is None:
        model = tensors[0]
        strides = [step // output.dtype.itemsize for step in output.strides]
        options = {"size": output.shape, "stride": strides, "dtype": TORCH_DTYPES[output.dtype]}
        allocate = partial(torch.Tensor.new_empty_strided, **options)

    def on_addresses(arguments: Sequence[Any], operands: list[Any]) -> Any:
        if scalars:
            signature.check_scalars(arguments)
            for place, dtype in scalars:
                operands[place] = np.array(operands[place], dtype)
        result = allocate(arguments[model])
        run((*operands, _at_address(result.data_ptr())))
        return result

    return on_addresses
