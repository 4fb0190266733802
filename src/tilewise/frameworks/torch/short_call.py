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

from tilewise.frameworks.cuda import kinds as cuda_kinds
from tilewise.frameworks.cuda.call import call_on_device
from tilewise.frameworks.torch.tensors import (
    PLAIN_TYPES,
    TORCH_DTYPES,
    check_tensor,
    compute,
    has_memory,
    reach,
)
from tilewise.runtime.cpu.call import CpuCall
from tilewise.runtime.kernel import Kernel, prepared_calls, signature_of

# Larger results come from NumPy's allocator, which asks the system for huge pages.
_MOST_ELEMENTS = 2**16

# Compiled code reads an array's address from the first word after the object's header. A ctypes
# object keeps its address in that place too, so it can stand in for an array.
_at_address: Callable[[int], Any] = ctypes.c_char.from_address
_probe = _at_address(id(None))
_CAN_STAND_IN = ctypes.c_void_p.from_address(id(_probe) + object.__basicsize__).value == id(None)

# From the arguments, and the same with a stand-in for each tensor, to the result.
_Prepared: TypeAlias = Callable[[Sequence[Any], list[Any]], Any]


def call_if_ordinary(kernel: Kernel, arguments: Sequence[Any]) -> Any:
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
    calls = prepared_calls(kernel)
    call = calls.get(tuple(key)) or calls.remember(tuple(key), _prepare(kernel, arguments))
    return call(arguments, operands)


def _call_if_on_device(kernel: Kernel, arguments: Sequence[Any]) -> Any:
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            is_dense = value.is_cuda and value.layout is torch.strided and not value.is_nested
            if not is_dense or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return None
            if not (value.data_ptr() and has_memory(value, reach(value))):
                return None
        elif type(value) not in (int, float):
            return None
    return call_on_device(kernel, arguments, None)


def _prepare(kernel: Kernel, arguments: Sequence[Any]) -> _Prepared:
    tensors = [place for place, value in enumerate(arguments) if type(value) in PLAIN_TYPES]
    for place in tensors:
        check_tensor(arguments[place])
    signature = signature_of(kernel, arguments)
    layouts = [cuda_kinds.place(value).layout for value in arguments]

    def through_numpy(arguments: Sequence[Any], _: list[Any]) -> Any:
        results = compute(kernel, arguments)
        return results if signature.returns_tuple else results[0]

    places = [place for place in range(len(arguments)) if place not in tensors]
    call = CpuCall(signature, layouts, places, None)
    output = call.to_allocate[0]
    if not (_CAN_STAND_IN and call.only_traversal) or math.prod(output.shape) > _MOST_ELEMENTS:
        return through_numpy
    run, scalars = call.only_traversal.run, [(place, layouts[place].dtype) for place in places]
    reaches = [(place, reach(arguments[place])) for place in tensors]
    model = next((place for place in tensors if layouts[place] == output), None)
    allocate: Any = torch.empty_like
    if model is None:
        model = tensors[0]
        strides = [step // output.dtype.itemsize for step in output.strides]
        options = {"size": output.shape, "stride": strides, "dtype": TORCH_DTYPES[output.dtype]}
        allocate = partial(torch.Tensor.new_empty_strided, **options)

    def on_addresses(arguments: Sequence[Any], operands: list[Any]) -> Any:
        for place, elements in reaches:
            if not has_memory(arguments[place], elements):
                return None
        if scalars:
            signature.check_scalars(arguments)
            for place, dtype in scalars:
                operands[place] = np.array(operands[place], dtype)
        result = allocate(arguments[model])
        run((*operands, _at_address(result.data_ptr())))
        return result

    return on_addresses
