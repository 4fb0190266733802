"""Kernels as PyTorch operators, for whatever records a graph: torch.compile, export, jit.trace.

An operator takes the kernel as saved text, so a recorded graph is complete and can be cached by
its content. Python scalars travel as tensors, so that a new value needs no new graph.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.torch.compat import constant_when_compiling
from tilewise.interop.torch.derivatives import input_gradients
from tilewise.interop.torch.tensors import TORCH_DTYPES, compute_into
from tilewise.ir.dtypes import as_dtype
from tilewise.ops.promotion import Operand
from tilewise.runtime.graph_kernel import (
    GraphKernel,
    kernel_by_token,
    restored_kernel,
    token_of,
    traced_function_at,
)
from tilewise.serialize.writer import save_traced_function


def run_operator(kernel: GraphKernel, arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(torch.ops.tilewise.run(*_operator_arguments(kernel, arguments)))


def run_operator_into(kernel: GraphKernel, arguments: Sequence[Any], out: Sequence[Any]) -> None:
    torch.ops.tilewise.run_into(*_operator_arguments(kernel, arguments), list(out))


def returns_tuple(kernel: GraphKernel, arguments: Sequence[Any]) -> bool:
    return _describe(token_of(kernel), *argument_types(arguments))[1]


def _operator_arguments(
    kernel: GraphKernel, arguments: Sequence[Any]
) -> tuple[str, list[Any], list[int]]:
    dtypes, scalars = argument_types(arguments)
    tensors = list(arguments)
    for place in scalars:
        tensors[place] = torch.ones((), dtype=dtypes[place], device="cpu") * arguments[place]
    return _describe(token_of(kernel), dtypes, scalars)[0], tensors, list(scalars)


def argument_types(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Each argument's dtype, and the places of the Python scalars."""
    scalars = [
        place for place, argument in enumerate(arguments) if not isinstance(argument, torch.Tensor)
    ]
    return tuple(_dtype(argument) for argument in arguments), tuple(scalars)


def _dtype(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype
    if isinstance(value, bool):
        return torch.bool
    return torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64


def traced_function_with(
    kernel: GraphKernel, dtypes: Sequence[Any], scalars: Sequence[int]
) -> TracedFunction:
    operands = (
        Operand(as_dtype(dtype), weak=place in scalars) for place, dtype in enumerate(dtypes)
    )
    return traced_function_at(kernel, tuple(operands))


@constant_when_compiling
def _describe(token: str, dtypes: tuple[Any, ...], scalars: tuple[int, ...]) -> tuple[str, bool]:
    traced_function = traced_function_with(kernel_by_token(token), dtypes, scalars)
    return save_traced_function(traced_function), traced_function.returns_tuple


def _saved_traced_function(
    text: str, tensors: Sequence[Any], scalars: Sequence[int]
) -> TracedFunction:
    return traced_function_with(
        restored_kernel(text), [tensor.dtype for tensor in tensors], scalars
    )


def _run_into(
    text: str, tensors: Sequence[Any], scalars: Sequence[int], out: Sequence[Any]
) -> None:
    arguments = [
        tensor.item() if place in scalars else tensor for place, tensor in enumerate(tensors)
    ]
    compute_into(restored_kernel(text), arguments, out)


def _empty_results(text: str, tensors: Sequence[Any], scalars: Sequence[int]) -> list[Any]:
    """The compiler and the real call both allocate here, so they agree on the strides."""
    traced_function = _saved_traced_function(text, tensors, scalars)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    results = []
    shapes = [tensor.shape for tensor in tensors]
    shapes = traced_function.result_shapes(shapes, lambda some: torch.broadcast_shapes(*some))
    for output, (node, shape) in enumerate(zip(traced_function.graph.outputs, shapes, strict=True)):
        sources = [tensors[place] for place in traced_function.shaping_inputs(output)]
        options = {"dtype": TORCH_DTYPES[node.dtype], "device": device}
        like = next((source for source in sources if source.shape == shape), None)
        results.append(
            torch.empty(shape, **options) if like is None else torch.empty_like(like, **options)
        )
    return results


def _run(text: str, tensors: Sequence[Any], scalars: Sequence[int]) -> list[Any]:
    results = _empty_results(text, tensors, scalars)
    _run_into(text, tensors, scalars, results)
    return results


def _save_for_backward(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.text, tensors, ctx.scalars = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, output_gradients: Sequence[Any]) -> tuple[Any, ...]:
    tensors, scalars = ctx.saved_tensors, ctx.scalars
    traced_function = _saved_traced_function(ctx.text, tensors, scalars)

    def run(kernel: GraphKernel, arguments: Sequence[Any]) -> Any:
        stand_ins = [tensors[place] for place in scalars]
        places = [
            place
            for place, argument in enumerate(arguments)
            if any(argument is s for s in stand_ins)
        ]
        text, _ = _describe(
            token_of(kernel), tuple(argument.dtype for argument in arguments), tuple(places)
        )
        return torch.ops.tilewise.run(text, list(arguments), places)

    needed = ctx.needs_input_grad[1]
    gradients = input_gradients(run, traced_function, tensors, output_gradients, needed)
    # PyTorch takes an empty list for a list of tensors, and wants the same back.
    return None, gradients, None if scalars else []


_ARGUMENTS = "str kernel, Tensor[] arguments, int[] scalars"
_operator = torch.library.custom_op(
    "tilewise::run", _run, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]"
)
_operator.register_fake(_empty_results)
_operator.register_autograd(_backward, setup_context=_save_for_backward)
torch.library.custom_op(
    "tilewise::run_into",
    _run_into,
    mutates_args=["out"],
    schema=f"({_ARGUMENTS}, Tensor(a!)[] out) -> ()",
)
