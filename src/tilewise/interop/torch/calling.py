"""A call on tensors: straight to their memory, or through autograd and PyTorch's other layers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.torch import compat
from tilewise.interop.torch.derivatives import (
    differentiable_inputs,
    input_gradients,
    output_tangents,
)
from tilewise.interop.torch.operators import returns_tuple, run_operator, run_operator_into
from tilewise.interop.torch.short_call import (
    call_if_ordinary,
    has_modes,
    is_tracing,
    is_transformed,
)
from tilewise.interop.torch.tensors import (
    PLAIN_TYPES,
    as_tensor_argument,
    check_tensor,
    compute,
    compute_into,
    traced_function_for,
)
from tilewise.passes.batch import batch
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of
from tilewise.runtime.kernel import Kernel


class InPlaceError(UnsupportedError, RuntimeError):
    """PyTorch's own functions raise RuntimeError for the same uses of out=."""


def call_on_tensors(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    results = call_if_ordinary(kernel, arguments, out)
    return call_through_torch(kernel, arguments, out) if results is None else results


def call_through_torch(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    values = [as_tensor_argument(argument) for argument in arguments]
    if out is None:
        results = _run(kernel, values)
    else:
        _write(kernel, values, out)
        results = out
    if is_dynamo_compiling():
        return results if returns_tuple(kernel, values) else results[0]
    return results if traced_function_for(kernel, values).returns_tuple else results[0]


def _tensors(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_recorded(tensors: Sequence[Any]) -> Any:
    """Whether a compiler or a mode watches every operator, or a subclass of Tensor may."""
    is_watched = is_dynamo_compiling() or is_tracing() or has_modes()
    return is_watched or any(type(tensor) not in PLAIN_TYPES for tensor in tensors)


def _needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _run(kernel: GraphKernel, values: Sequence[Any]) -> Any:
    tensors = _tensors(values)
    if is_transformed(tensors):
        return _TransformedCall.apply(kernel, *values)
    if _is_recorded(tensors):
        return run_operator(kernel, values)
    if _needs_gradient(tensors):
        return _Call.apply(kernel, *values)
    return compute(kernel, values)


def _write(kernel: GraphKernel, values: Sequence[Any], out: Sequence[Any]) -> None:
    for target in out:
        if isinstance(target, torch.Tensor):
            check_tensor(target)
        elif not isinstance(target, np.ndarray):
            raise BadTypeError(f"out= must be a tensor, not a {type(target).__name__}.")
    tensors = _tensors([*values, *out])
    if _needs_gradient(tensors) or is_transformed(tensors):
        raise InPlaceError(
            "out= does not support automatic differentiation, but a tensor here requires grad or "
            "is under a transform. Use the returned result, or call under torch.no_grad()."
        )
    if _is_recorded(tensors):
        run_operator_into(kernel, values, out)
        return
    targets = _tensors(out)
    if not torch.is_inference_mode_enabled() and any(target.is_inference() for target in targets):
        raise InPlaceError(
            "out= is an inference tensor, which can't change outside inference mode. Pass a clone."
        )
    compute_into(kernel, values, out)
    # So that a backward pass that needs the old values fails, and does not use the new ones.
    torch.autograd.graph.increment_version(targets)


def _save(ctx: Any, kernel: GraphKernel, values: Sequence[Any]) -> None:
    ctx.traced_function = traced_function_for(kernel, values)
    ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.save_for_backward(*_tensors(values))
    ctx.set_materialize_grads(False)


def _saved_values(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if scalar is None else scalar for scalar in ctx.scalars]


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, kernel: GraphKernel, *values: Any) -> Any:
        results = compute(kernel, values)
        _save(ctx, kernel, values)
        needed = [place for place, flag in enumerate(ctx.needs_input_grad[1:]) if flag]
        ctx.mark_non_differentiable(
            *(
                result
                for output, result in enumerate(results)
                if not differentiable_inputs(ctx.traced_function, output, needed)
            )
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        needed = ctx.needs_input_grad[1:]
        return None, *input_gradients(
            _run, ctx.traced_function, _saved_values(ctx), gradients, needed
        )


class _TransformedCall(_Call):
    """The form that torch.func needs. It costs more to call, so plain autograd does without it."""

    @staticmethod
    def forward(kernel: GraphKernel, *values: Any) -> Any:  # type: ignore[override]
        return (run_operator if _is_recorded(_tensors(values)) else compute)(kernel, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        kernel, *values = inputs
        _save(ctx, kernel, values)
        ctx.save_for_forward(*_tensors(values), *output)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        results = ctx.saved_tensors[-len(ctx.traced_function.graph.outputs) :]
        # PyTorch turns forward mode off here, which would make the derivative of this derivative
        # zero. It is turned on again for the outer levels, on values without this level's tangent.
        switch = compat.forward_mode_switch()
        if switch is None:
            raise UnsupportedError(
                f"Forward-mode autograd through a kernel doesn't work with PyTorch "
                f"{torch.__version__}. Use reverse mode, such as torch.func.jacrev."
            )
        with switch(True):
            values = [
                forward_ad.unpack_dual(value).primal if isinstance(value, torch.Tensor) else value
                for value in _saved_values(ctx)
            ]
            return tuple(output_tangents(_run, ctx.traced_function, values, results, tangents))

    @staticmethod
    def vmap(_: Any, in_dims: Sequence[int | None], kernel: GraphKernel, *values: Any) -> Any:
        """The rule for `torch.vmap`. Each batch axis goes in front of all the others."""
        axes, traced_function = in_dims[1:], traced_function_for(kernel, values)
        if traced_function.axis_ops:
            return _run_batch(traced_function, values, axes)
        ranks = [
            getattr(value, "ndim", 0) if axis is None else value.ndim - 1
            for value, axis in zip(values, axes, strict=True)
        ]
        aligned = [
            value if axis is None else value.movedim(axis, 0)[:, *(None,) * (max(ranks) - rank)]
            for value, axis, rank in zip(values, axes, ranks, strict=True)
        ]
        results, result_axes = [], []
        for output, result in enumerate(_run(kernel, aligned)):
            sources = traced_function.shaping_inputs(output)
            is_batched = any(axes[place] is not None for place in sources)
            padding = max(ranks) - max(ranks[place] for place in sources)
            results.append(result.flatten(0, padding) if is_batched else result)
            result_axes.append(0 if is_batched else None)
        return tuple(results), tuple(result_axes)


def _run_batch(
    traced_function: TracedFunction, values: Sequence[Any], axes: Sequence[int | None]
) -> Any:
    """vmap with ops along axes. A tensor that has no batch axis gets one, with no copy."""
    moved = [
        value if axis is None else value.movedim(axis, 0)
        for value, axis in zip(values, axes, strict=True)
    ]
    model = next(value for value, axis in zip(moved, axes, strict=True) if axis is not None)
    for place, value in enumerate(values):
        if axes[place] is None and isinstance(value, torch.Tensor):
            near = value if value.ndim else value.to(model.device)
            moved[place] = near.expand(model.shape[0], *value.shape)
    ranks = tuple(value.ndim - 1 if isinstance(value, torch.Tensor) else None for value in moved)
    results = _run(_batch_kernel(traced_function, ranks), moved)
    sources = map(traced_function.shaping_inputs, range(len(results)))
    return tuple(results), tuple(
        0 if any(ranks[place] is not None for place in own) else None for own in sources
    )


@lru_cache(maxsize=256)
def _batch_kernel(traced_function: TracedFunction, ranks: tuple[int | None, ...]) -> GraphKernel:
    return kernel_of(
        TracedFunction(
            traced_function.operands,
            batch(traced_function.graph, ranks),
            True,
            traced_function.precision,
        )
    )


# Or torch.compile would turn our NumPy arrays into tensors.
for _entry in (
    Kernel.__call__,
    GraphKernel.__call__,
    _Call.backward,
    _TransformedCall.jvp,
    _TransformedCall.vmap,
):
    compat.skip_when_compiling(_entry)
