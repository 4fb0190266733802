"""Reverse-mode differentiation of a graph of ops, from the derivatives in the op records."""

from collections.abc import Sequence

from tilewise.ir.dtypes import FLOATS, carrier
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, constant, input_node
from tilewise.ops.registry import OPS
from tilewise.ops.traced import CAST, PROMOTE, Traced, promote


def gradient(graph: Graph, wanted: Sequence[int], scalars: Sequence[int] = ()) -> Graph:
    """The gradients of the inputs at `wanted`, element by element and in those inputs' dtypes.

    The new graph takes the same inputs, then the gradient of each output. It computes again what
    it needs of the original, which costs less than to store it. `scalars` are the inputs that
    are Python scalars.
    """
    count = len(graph.inputs)
    seeds = [input_node(count + place, it.dtype) for place, it in enumerate(graph.outputs)]
    wanted_mask = sum(1 << place for place in wanted)
    scalar_mask = sum(1 << place for place in scalars)
    totals: dict[Node, Traced] = {}

    def accumulate(node: Node, share: Traced | None) -> None:
        if share is not None and node.dtype in FLOATS and graph.sources[node] & wanted_mask:
            share = Traced(promote(share, node.dtype))
            totals[node] = totals[node] + share if node in totals else share

    for output, seed in zip(graph.outputs, seeds, strict=True):
        accumulate(output, Traced(seed))
    for node in reversed(graph.nodes):
        if node.args and node in totals:
            operands = [Traced(it, weak=not graph.sources[it] & ~scalar_mask) for it in node.args]
            for arg, share in zip(node.args, _shares(node, totals[node], operands), strict=True):
                accumulate(arg, share)

    def total(node: Node) -> Node:
        zero = Traced(constant(0, carrier(node.dtype)))
        return promote(totals.get(node, zero), node.dtype)

    return Graph((*graph.inputs, *seeds), tuple(total(graph.inputs[place]) for place in wanted))


def _shares(node: Node, total: Traced, operands: Sequence[Traced]) -> Sequence[Traced | None]:
    """What each argument gets of a node's gradient."""
    if node.op in (PROMOTE, CAST):
        return [total]
    derivative = OPS[node.op].derivative if node.op in OPS else None
    if derivative is None:
        return [None] * len(node.args)
    shares = derivative(total, Traced(node), *operands)
    return shares if isinstance(shares, tuple) else [shares]
