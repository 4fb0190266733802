"""A kernel's derivatives on tensors. They are kernels too, so they have derivatives in turn."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from tilewise.frontends.python.traced_function import TracedFunction, group_by_shape, restrict
from tilewise.ir.dtypes import FLOATS, carrier
from tilewise.ir.graph import Graph, positions
from tilewise.ops.movement.broadcasting import sum_like
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, inline, promote
from tilewise.passes.gradient import gradient, tangent
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of

# Calls a kernel in a way that autograd records, and returns a tuple.
Run: TypeAlias = Callable[[GraphKernel, Sequence[Any]], Sequence[Any]]


def differentiable_inputs(
    traced_function: TracedFunction, output: int, among: Collection[int]
) -> list[int]:
    """The inputs in `among` that an output's gradient can flow back to."""
    node = traced_function.graph.outputs[output]
    sources = positions(traced_function.graph.sources[node]) if node.dtype in FLOATS else ()
    return [place for place in sources if place in among]


def _derived(
    traced_function: TracedFunction, derive: Callable[[Graph, list[int]], Graph]
) -> GraphKernel:
    """The kernel of `derive(the graph, the places of its Python scalars)`, which adds inputs."""
    # The forward values keep their precision. Derivatives may use ops that refuse "exact".
    precision = "high" if traced_function.precision == "exact" else traced_function.precision
    arguments = [Traced(node) for node in traced_function.graph.inputs]
    results = inline(traced_function.graph, arguments, traced_function.precision)
    forward = Graph(traced_function.graph.inputs, tuple(result.node for result in results))
    graph = derive(
        forward, [place for place, operand in enumerate(traced_function.operands) if operand.weak]
    )
    added = (Operand(node.dtype) for node in graph.inputs[len(arguments) :])
    return kernel_of(TracedFunction((*traced_function.operands, *added), graph, True, precision))


@lru_cache(maxsize=256)
def _gradient_kernel(
    traced_function: TracedFunction,
    outputs: tuple[int, ...],
    wanted: tuple[int, ...],
    summed: tuple[int, ...] = (),
    wide: bool = False,
) -> tuple[GraphKernel, list[int]]:
    """A kernel from some arguments, then these outputs' gradients, to the `wanted` gradients.

    Those at `summed` are of broadcast arguments. If they are `wide`, none is rounded to 16 bits.
    """
    restricted, inputs = restrict(traced_function, outputs)

    def derive(forward: Graph, scalars: list[int]) -> Graph:
        backward = gradient(forward, [inputs.index(place) for place in wanted], scalars)
        stored = []
        for place, node in zip(wanted, backward.outputs, strict=True):
            share, argument = Traced(node), Traced(forward.inputs[inputs.index(place)])
            share = sum_like(share, argument) if place in summed else share
            stored.append(promote(share, carrier(node.dtype) if wide else node.dtype))
        return Graph(backward.inputs, tuple(stored))

    return _derived(restricted, derive), inputs


@lru_cache(maxsize=256)
def _tangent_kernel(
    traced_function: TracedFunction, outputs: tuple[int, ...], given: tuple[int, ...]
) -> GraphKernel:
    """A kernel from the arguments, then the tangents at `given`, to these outputs' tangents."""

    def derive(forward: Graph, scalars: list[int]) -> Graph:
        chosen = Graph(forward.inputs, tuple(forward.outputs[place] for place in outputs))
        return tangent(chosen, given, scalars)

    return _derived(traced_function, derive)


def input_gradients(
    run: Run,
    traced_function: TracedFunction,
    arguments: Sequence[Any],
    output_gradients: Sequence[Any],
    needed: Sequence[bool],
) -> list[Any]:
    """Reverse mode: one fused pass for each shape of output, summed over broadcast axes."""
    among = [place for place, flag in enumerate(needed) if flag]
    reached = {
        output: sources
        for output, seed in enumerate(output_gradients)
        if seed is not None and (sources := differentiable_inputs(traced_function, output, among))
    }
    totals: list[Any] = [None] * len(arguments)
    for shape, outputs in group_by_shape(
        (place, output_gradients[place].shape) for place in reached
    ):
        wanted = tuple(sorted({place for output in outputs for place in reached[output]}))
        broadcast = tuple(place for place in wanted if arguments[place].shape != shape)
        kernel, inputs = _gradient_kernel(traced_function, outputs, wanted, broadcast)
        seeds = [output_gradients[output] for output in outputs]
        shares = run(kernel, [*(arguments[place] for place in inputs), *seeds])
        for place, share in zip(wanted, shares, strict=True):
            if place in broadcast:  # It may be a scalar on the host, beside CUDA tensors.
                share = share.to(arguments[place].device)
            totals[place] = share if totals[place] is None else totals[place] + share
    return totals


def output_tangents(
    run: Run,
    traced_function: TracedFunction,
    arguments: Sequence[Any],
    results: Sequence[Any],
    input_tangents: Sequence[Any],
) -> list[Any]:
    """Forward mode. Element by element a derivative is a mere factor, the same in both modes."""
    among = [place for place, tangent in enumerate(input_tangents) if tangent is not None]
    if traced_function.axis_ops:
        outputs = tuple(n for n, result in enumerate(results) if result.is_floating_point())
        kernel = _tangent_kernel(traced_function, outputs, tuple(among))
        given = [*arguments, *(input_tangents[place] for place in among)]
        found = dict(zip(outputs, run(kernel, given) if outputs else (), strict=True))
        return [found.get(output) for output in range(len(results))]
    totals: list[Any] = []
    for output, result in enumerate(results):
        total = torch.zeros_like(result) if result.is_floating_point() else None
        for place in differentiable_inputs(traced_function, output, among):
            kernel, inputs = _gradient_kernel(traced_function, (output,), (place,), wide=True)
            seed = input_tangents[place].to(result.dtype)
            [share] = run(kernel, [*(arguments[place] for place in inputs), seed])
            total = total + share.to(result.dtype)
        totals.append(total)
    return totals
