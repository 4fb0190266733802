"""Reverse-mode differentiation of a graph of ops, from the derivatives in the op records."""

from collections.abc import Sequence

from tilewise.ir.dtypes import FLOATS, carrier
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, constant, input_node
from tilewise.ops.along.registry import AXIS_OPS, Form, Over, along
from tilewise.ops.movement.broadcasting import broadcast_like, sum_like
from tilewise.ops.registry import OPS
from tilewise.ops.traced import CAST, PROMOTE, Traced, promote


def gradient(graph: Graph, wanted: Sequence[int], scalars: Sequence[int] = ()) -> Graph:
    """The gradients of the inputs at `wanted`, in those inputs' dtypes.

    Those of an element-wise graph go element by element, and are still to be summed where an input
    is broadcast. With ops along axes, each has its input's shape.

    The new graph takes the same inputs, then the gradient of each output. It computes again what
    it needs of the original, which costs less than to store it. `scalars` are the inputs that
    are Python scalars.
    """
    count = len(graph.inputs)
    seeds = [input_node(count + place, it.dtype) for place, it in enumerate(graph.outputs)]
    wanted_mask = sum(1 << place for place in wanted)
    scalar_mask = sum(1 << place for place in scalars)
    totals: dict[Node, Traced] = {}
    has_axes = any(node.op in AXIS_OPS for node in graph.nodes)

    def accumulate(node: Node, share: Traced | None) -> None:
        if share is not None and node.dtype in FLOATS and graph.sources[node] & wanted_mask:
            share = Traced(promote(share, node.dtype))
            totals[node] = totals[node] + share if node in totals else share

    for output, seed in zip(graph.outputs, seeds, strict=True):
        accumulate(output, Traced(seed))
    for node in reversed(graph.nodes):
        if node.args and node in totals:
            operands = [Traced(it, weak=not graph.sources[it] & ~scalar_mask) for it in node.args]
            shares = _shares(node, totals[node], operands)
            for place, (arg, share) in enumerate(zip(node.args, shares, strict=True)):
                if has_axes and share is not None:
                    share = _in_shape(share, node, place)
                accumulate(arg, share)

    def total(node: Node) -> Node:
        zero = Traced(constant(0, carrier(node.dtype)))
        if has_axes:
            zero = broadcast_like(zero, Traced(node))
        return promote(totals.get(node, zero), node.dtype)

    return Graph((*graph.inputs, *seeds), tuple(total(graph.inputs[place]) for place in wanted))


def tangent(graph: Graph, given: Sequence[int], scalars: Sequence[int]) -> Graph:
    """Forward mode with ops along axes: the inputs, then the tangents of those at `given`.

    Reverse mode is linear in the outputs' gradients, so reversing it again gives forward mode.
    """
    backward = gradient(graph, given, scalars)
    forward = gradient(backward, range(len(graph.inputs), len(backward.inputs)), scalars)
    tangents = [
        input_node(len(graph.inputs) + n, graph.inputs[place].dtype)
        for n, place in enumerate(given)
    ]
    # Only the shapes of the outputs' gradients are still read.
    outputs = forward.applied_to([*graph.inputs, *graph.outputs, *tangents])
    return Graph((*graph.inputs, *tangents), outputs)


def _in_shape(share: Traced, node: Node, place: int) -> Traced:
    """A share in the shape of the argument that it is for."""
    arg = Traced(node.args[place])
    if node.op in AXIS_OPS and place == 0:
        return broadcast_like(share, arg)
    return share if len(node.args) == 1 else sum_like(share, arg)


def _axis_shares(node: Node, total: Traced, operands: Sequence[Traced]) -> Sequence[Traced | None]:
    op, over, result = AXIS_OPS[node.op], Over(node.attribute), Traced(node)
    if op.form is Form.REDUCED and not node.attribute.keepdims:
        result = over(node.op, *operands)
        total = along("expand_dims", total, axes=over.axes) if over.axes else total
    shares = op.derivative(over, total, result, *operands) if op.derivative else None
    return shares if isinstance(shares, tuple) else [shares, *[None] * (len(operands) - 1)]


def _shares(node: Node, total: Traced, operands: Sequence[Traced]) -> Sequence[Traced | None]:
    """What each argument gets of a node's gradient."""
    if node.op in (PROMOTE, CAST):
        return [total]
    if node.op in AXIS_OPS:
        return _axis_shares(node, total, operands)
    derivative = OPS[node.op].derivative if node.op in OPS else None
    if derivative is None:
        return [None] * len(node.args)
    shares = derivative(total, Traced(node), *operands)
    return shares if isinstance(shares, tuple) else [shares]
