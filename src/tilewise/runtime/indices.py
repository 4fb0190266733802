"""Calls of a graph with steps that run between kernels: a check of indices, or a scatter."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import INT64, carrier
from tilewise.ir.graph import Graph, substitute
from tilewise.ir.node import Node, input_node
from tilewise.ops.along.registry import arguments_of, describe
from tilewise.ops.along.sizes import node_shapes
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.movement.gathers import CHECKED, OFFSETS, WORST_INDEX, out_of_bounds
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, promote
from tilewise.passes.trust import trusting

# (a traced function, its arguments, `out`) to its results.
Run: TypeAlias = Callable[[TracedFunction, Sequence[Any], tuple[Any, ...] | None], Any]


class _Split(NamedTuple):
    node: Node
    # What the step needs, and the graph after it.
    before: TracedFunction
    after: TracedFunction


@lru_cache(maxsize=256)
def _split(whole: TracedFunction) -> _Split:
    graph, node = whole.graph, whole.steps_between[0]
    operands, inputs = whole.operands, graph.inputs
    if node.op == CHECKED:
        name, axes, place = arguments_of(node.attribute.how, iter(()))
        hows = (describe(name, axes, place, number)[0] for number in range(len(axes)))
        needed = [
            Node(WORST_INDEX, INT64, node.args, node.attribute._replace(how=how)) for how in hows
        ]
        [replacement] = trusting(Graph((), (node,))).outputs
    else:
        offsets = Traced(Node(OFFSETS, INT64, node.args[1:], node.attribute))
        values = broadcast_like(Traced(promote(Traced(node.args[0]), carrier(node.dtype))), offsets)
        needed = [values.node, offsets.node]
        inputs, operands = (
            (*inputs, input_node(len(inputs), values.dtype)),
            (*operands, Operand(values.dtype)),
        )
        replacement = promote(Traced(inputs[-1]), node.dtype)
    rest = Graph(inputs, substitute(graph.outputs, {node: replacement}))
    return _Split(
        node,
        TracedFunction(whole.operands, Graph(graph.inputs, tuple(needed)), True, whole.precision),
        TracedFunction(operands, rest, whole.returns_tuple, whole.precision),
    )


def call_in_steps(
    run: Run, whole: TracedFunction, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """Nothing is written until every index has proved to be in range."""
    while whole.steps_between:
        graph = whole.graph
        node, before, whole = _split(whole)
        found = run(before, arguments, None)
        shapes = [tuple(getattr(argument, "shape", ())) for argument in arguments]
        if node.op == CHECKED:
            for number, index in enumerate(int(one.item()) for one in found):
                if index:
                    shape = node_shapes(graph, shapes)[node.args[0]]
                    axis = arguments_of(node.attribute.how, iter(()))[1][number]
                    axis = (axis + len(node.attribute.axes) * (axis >= 0)) % len(shape)
                    raise out_of_bounds(index, axis, shape[axis])
        else:
            arguments = (*arguments, _scatter(found[0], found[1], node_shapes(graph, shapes)[node]))
    return run(whole, arguments, out)


def _scatter(values: Any, offsets: Any, shape: Sequence[int]) -> Any:
    """Values that meet are added in row-major order. On a GPU, in PyTorch's own fixed order."""
    if not isinstance(values, np.ndarray | np.generic):
        zeros = values.new_zeros(math.prod(shape))
        return zeros.index_put_((offsets.ravel(),), values.ravel(), accumulate=True).reshape(shape)
    total = np.zeros(math.prod(shape), values.dtype)
    np.add.at(total, np.ravel(offsets), np.ravel(values))
    return total.reshape(shape)
