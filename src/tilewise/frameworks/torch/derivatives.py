"""A kernel's derivatives on tensors. They are kernels too, so they have derivatives in turn."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from tilewise.ir.dtypes import FLOATS, carrier
from tilewise.ir.graph import Graph, positions
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, inline, promote
from tilewise.passes.gradient import gradient
from tilewise.runtime.kernel import Kernel, kernel_of
from tilewise.schedule.signature import Signature, group_by_shape, restrict

# Calls a kernel in a way that autograd records, and returns a tuple.
Run: TypeAlias = Callable[[Kernel, Sequence[Any]], Sequence[Any]]


def differentiable_inputs(signature: Signature, output: int, among: Collection[int]) -> list[int]:
    """Those of some inputs that an output's gradient can flow back to."""
    node = signature.graph.outputs[output]
    sources = positions(signature.graph.sources[node]) if node.dtype in FLOATS else ()
    return [place for place in sources if place in among]


@lru_cache(maxsize=256)
def _gradient_kernel(
    signature: Signature, outputs: tuple[int, ...], wanted: tuple[int, ...], wide: tuple[int, ...]
) -> tuple[Kernel, list[int]]:
    """A kernel from some arguments, then these outputs' gradients, to the `wanted` gradients.

    Those that are `wide` are still to be summed, so they are not rounded to 16 bits.
    """
    restricted, inputs = restrict(signature, outputs)
    # The forward values keep their precision. Derivatives may use ops that refuse "exact".
    precision = "high" if signature.precision == "exact" else signature.precision
    arguments = [Traced(node) for node in restricted.graph.inputs]
    results = inline(restricted.graph, arguments, signature.precision)
    forward = Graph(restricted.graph.inputs, tuple(result.node for result in results))
    scalars = [place for place, operand in enumerate(restricted.operands) if operand.weak]
    backward = gradient(forward, [inputs.index(place) for place in wanted], scalars)
    stored = tuple(
        promote(Traced(node), carrier(node.dtype)) if place in wide else node
        for place, node in zip(wanted, backward.outputs, strict=True)
    )
    operands = (*restricted.operands, *(Operand(node.dtype) for node in forward.outputs))
    return kernel_of(Signature(operands, Graph(backward.inputs, stored), True, precision)), inputs


def input_gradients(
    run: Run,
    signature: Signature,
    arguments: Sequence[Any],
    output_gradients: Sequence[Any],
    needed: Sequence[bool],
) -> list[Any]:
    """Reverse mode: one fused pass for each shape of output, summed over broadcast axes."""
    among = [place for place, flag in enumerate(needed) if flag]
    reached = {
        output: sources
        for output, seed in enumerate(output_gradients)
        if seed is not None and (sources := differentiable_inputs(signature, output, among))
    }
    totals: list[Any] = [None] * len(arguments)
    for shape, outputs in group_by_shape((it, output_gradients[it].shape) for it in reached):
        wanted = tuple(sorted({place for output in outputs for place in reached[output]}))
        wide = tuple(place for place in wanted if arguments[place].shape != shape)
        kernel, inputs = _gradient_kernel(signature, outputs, wanted, wide)
        seeds = [output_gradients[output] for output in outputs]
        shares = run(kernel, [*(arguments[place] for place in inputs), *seeds])
        for place, share in zip(wanted, shares, strict=True):
            if place in wide:
                argument = arguments[place]
                share = share.sum_to_size(argument.shape).to(argument.device, argument.dtype)
            totals[place] = share if totals[place] is None else totals[place] + share
    return totals


def output_tangents(
    run: Run,
    signature: Signature,
    arguments: Sequence[Any],
    results: Sequence[Any],
    input_tangents: Sequence[Any],
) -> list[Any]:
    """Forward mode. Element by element a derivative is a mere factor, the same in both modes."""
    among = [place for place, tangent in enumerate(input_tangents) if tangent is not None]
    totals: list[Any] = []
    for output, result in enumerate(results):
        total = torch.zeros_like(result) if result.is_floating_point() else None
        for place in differentiable_inputs(signature, output, among):
            kernel, inputs = _gradient_kernel(signature, (output,), (place,), (place,))
            seed = input_tangents[place].to(result.dtype)
            [share] = run(kernel, [*(arguments[it] for it in inputs), seed])
            total = total + share.to(result.dtype)
        totals.append(total)
    return totals
