"""Running a kernel on the memory of tensors. Nothing here knows of autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.cuda.call import call_on_device
from tilewise.interop.cuda.kinds import is_cuda_array
from tilewise.interop.torch import compat
from tilewise.ir.dtypes import BFLOAT16, DTYPES, INT4, INT16, Array, as_dtype
from tilewise.ops.promotion import Operand
from tilewise.runtime.arguments import as_host_argument, is_python_scalar, operand_of
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_at

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES if dtype != INT4}
_OPERANDS = {theirs: Operand(ours) for ours, theirs in TORCH_DTYPES.items()}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def traced_function_for(kernel: GraphKernel, values: Sequence[Any]) -> TracedFunction:
    """As `traced_function_of`, which takes several microseconds to read a tensor's dtype."""
    operands = (
        _OPERANDS[value.dtype] if isinstance(value, torch.Tensor) else operand_of(value)
        for value in values
    )
    return traced_function_at(kernel, tuple(operands))


def check_tensor(tensor: Any) -> None:
    if tensor.is_nested:
        raise BadTypeError("Tilewise takes dense tensors, not nested ones. Pass .values().")
    if tensor.layout != torch.strided:
        raise BadTypeError(
            f"Tilewise takes dense tensors, not sparse or packed ones ({tensor.layout}). "
            "Call .to_dense() first."
        )
    if tensor.dtype not in _OPERANDS:
        raise BadTypeError(
            f"Tilewise does not handle {tensor.dtype} tensors. Convert to a real float of 16 to "
            "64 bits, an integer or bool."
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise UnsupportedError(
            f"Tilewise can't compute on a {tensor.device.type} tensor. It needs data on the CPU "
            "or on a CUDA device."
        )


def reach(tensor: Any) -> int:
    """How many elements of its storage a tensor spans, from its first."""
    if not tensor.numel():
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def has_memory(tensor: Any, elements: int) -> bool:
    """PyTorch lets a storage shrink under the tensors that use it."""
    needed = (tensor.storage_offset() + elements) * tensor.itemsize
    return not elements or needed <= tensor.untyped_storage().nbytes()


def as_tensor_argument(value: Any) -> Any:
    """A tensor or a Python scalar. Other data is copied: autograd could not see it change."""
    if isinstance(value, torch.Tensor):
        check_tensor(value)
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise BadTypeError("A tensor can't hold the mask of a masked array. Pass its .filled().")
    if is_python_scalar(value):
        return value
    if is_cuda_array(value):
        raise BadTypeError(
            f"The call mixes PyTorch tensors with a CUDA array of type {type(value).__name__}, "
            "whose stream and device may differ. Convert it, with no copy, by torch.from_dlpack."
        )
    array = as_host_argument(value)
    return as_tensor(array.astype(as_dtype(array.dtype)))


def as_tensor(array: Array) -> Any:
    array = np.asarray(array)  # A reduction may give a scalar.
    if array.dtype is BFLOAT16:
        return torch.from_numpy(array.view(INT16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_array(tensor: Any) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def _as_plain(value: Any) -> Any:
    """What the CPU's or the GPU's runtime takes for an argument."""
    if not isinstance(value, torch.Tensor):
        return as_host_argument(value)
    if compat.is_old_batch(value):
        raise UnsupportedError(
            "Tilewise does not take the batches of vectorize=True or is_grads_batched=True. Use "
            "torch.func.jacrev or torch.func.vmap."
        )
    tensor = value.clone() if compat.is_zero_tensor(value) else value
    if not has_memory(tensor, reach(tensor)):
        raise BadValueError(
            f"A tensor of the shape {tuple(tensor.shape)} has a storage too small for its "
            "elements, as after resize_(0) or sharding. Restore its storage first."
        )
    tensor = tensor.resolve_neg()
    return tensor if tensor.is_cuda else _as_array(tensor.detach())


def compute(kernel: GraphKernel, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The results, as a tuple of new tensors."""
    plain = [_as_plain(argument) for argument in arguments]
    if _any_on_device(plain):
        results = call_on_device(kernel, plain, None)
        return results if isinstance(results, tuple) else (results,)
    results = kernel(*plain)
    return tuple(map(as_tensor, results if isinstance(results, tuple) else (results,)))


def compute_into(kernel: GraphKernel, arguments: Sequence[Any], out: Sequence[Any]) -> None:
    if any(isinstance(target, torch.Tensor) and target.is_neg() for target in out):
        raise BadValueError("out= is a negated view of another tensor. Pass a plain tensor.")
    plain = [_as_plain(argument) for argument in arguments]
    targets = tuple(map(_as_plain, out))
    if _any_on_device([*plain, *targets]):
        call_on_device(kernel, plain, targets)
    else:
        kernel(*plain, out=targets)


def _any_on_device(plain: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) for value in plain)
