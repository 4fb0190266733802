"""The calls that a compiled graph would get wrong, and that PyTorch's guards let through."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewise.frontends.torch.running import left_to_pytorch
from tilewise.interop.torch import compat
from tilewise.interop.torch.tensors import PLAIN_TYPES

_OVERLAP = "an argument that it updates overlaps another"

_is_transformed = compat.transform_test()


def guarded(
    compiled: Callable[..., Any], module: Any, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """`compiled` has just been made of `module`, which runs in its place where it must."""
    are_updated = compat.which_are_updated()
    has_updates = any(are_updated)
    # A compiled optimizer's state is among these, which count as the first arguments.
    held = [tensor for _, tensor in module.named_parameters(remove_duplicate=False)]
    held += [tensor for _, tensor in module.named_buffers(remove_duplicate=False)]
    examples = [*held, *example_inputs]
    if len(are_updated) != len(examples):
        # Tracing has merged arguments or taken a subclass apart, so any may be the updated one.
        are_updated = [True] * len(examples)
    if has_updates and _overlap(examples, are_updated):
        return uncompiled(module, _OVERLAP)

    is_static = not any(isinstance(value, torch.SymInt) for value in example_inputs)
    is_static &= all(map(_is_strided, examples))
    # Where the sizes are fixed, tensors that lie where they did in the last call are still apart.
    last_addresses: list[int] = []

    def overlaps(tensors: list[Any]) -> bool:
        nonlocal last_addresses
        addresses = list(map(torch.Tensor.data_ptr, tensors)) if is_static else []
        if is_static and addresses == last_addresses:
            return False
        if not (found := _overlap(tensors, are_updated)):
            last_addresses = addresses
        return found

    def call(*arguments: Any) -> Any:
        if _is_transformed(arguments):
            left_to_pytorch("a graph", "it may have to carry forward-mode tangents")
        elif has_updates and overlaps([*held, *arguments]):
            left_to_pytorch("a graph", _OVERLAP)
        else:
            return compiled(*arguments)
        return module.forward(*arguments)

    return call


def guarded_backward(run: Callable[[list[Any]], Any], module: Any) -> Callable[[list[Any]], Any]:
    """Nothing has checked the gradients that a backward graph gets."""
    arguments = module.graph.find_nodes(op="placeholder")
    gradients = [place for place, node in enumerate(arguments) if compat.is_gradient(node)]

    def call(values: list[Any]) -> Any:
        if _is_transformed(values):
            left_to_pytorch("a graph", "it may have to carry forward-mode tangents")
            return module(*values)
        for place in gradients:
            if not _is_ordinary(values[place]):
                left_to_pytorch("a graph", "a gradient is not a plain dense tensor")
                return module(*values)
        return run(values)

    return call


def _is_ordinary(gradient: Any) -> bool:
    if type(gradient) not in PLAIN_TYPES:
        return not torch.is_tensor(gradient)
    return not (gradient.is_neg() or compat.is_old_batch(gradient))


def uncompiled(module: Any, reason: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        left_to_pytorch("a graph", reason)
        return module.forward(*arguments)

    return call


def _overlap(arguments: Sequence[Any], are_updated: Sequence[bool]) -> bool:
    """Whether the memory that an updated argument spans meets another's."""
    spans = sorted(
        (start, start + _extent(tensor), is_updated)
        for tensor, is_updated in zip(arguments, are_updated, strict=True)
        if _is_strided(tensor) and (start := tensor.data_ptr())
    )
    end = updated_end = 0
    for start, stop, is_updated in spans:
        if start < (end if is_updated else updated_end):
            return True
        end = max(end, stop)
        if is_updated:
            updated_end = stop
    return False


def _is_strided(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and value.layout == torch.strided and not value.is_nested


def _extent(tensor: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((size - 1) * stride for size, stride in axes)) * int(tensor.element_size())
