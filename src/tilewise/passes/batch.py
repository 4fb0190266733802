"""vmap for a graph with ops along axes: every array gets one more axis, in front."""

from collections.abc import Sequence

from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node
from tilewise.ops.along.registry import AXIS_OPS, Form, along, describe
from tilewise.ops.along.sizes import ranks_of
from tilewise.ops.traced import Traced, apply, promote


def batch(graph: Graph, input_ranks: Sequence[int | None]) -> Graph:
    """The ranks are those of one example. None: a Python scalar, which gets no axis."""
    graph = Graph(graph.inputs, tuple(_with_source(graph, node) for node in graph.outputs))
    given = dict(zip(graph.inputs, input_ranks, strict=True))
    ranks = ranks_of(graph.nodes, {node: rank or 0 for node, rank in given.items()})
    arrays = {node: rank for node, rank in given.items() if rank is not None}
    batched = set(arrays)
    first, first_rank = next(iter(arrays.items()))
    one_each = along("length", Traced(first), axes=tuple(range(-first_rank, 0))).node

    def with_axis(old: Node, new: Node) -> Node:
        return new if old in batched else _spread(new, _padded(one_each, ranks[old]))

    def lift(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == INPUT or batched.isdisjoint(node.args):
            return node.with_args(args)
        op, rank = AXIS_OPS.get(node.op), max(ranks[arg] for arg in node.args)
        if op and op.form in (Form.OWN, Form.JOINED):
            args = (*map(with_axis, node.args[: op.arrays], args), *args[op.arrays or len(args) :])
        else:
            # Broadcasting aligns on the right, so the new axis must be equally far from there.
            args = tuple(
                _padded(new, rank - ranks[old]) if old in batched else new
                for old, new in zip(node.args, args, strict=True)
            )
        if not op or op.form is not Form.SIZE:
            batched.add(node)
        if not op:
            return node.with_args(args)
        if op.form is Form.OWN:
            axes = tuple(range(len(node.attribute.axes) + 1))
        else:
            axes = op.axes(node.attribute, rank)
        if op.form is Form.LIKE and node.args[1] not in batched - {node}:
            args = (args[0], _padded(with_axis(node.args[1], args[1]), rank - ranks[node]))
        lifted = Node(node.op, node.dtype, args, node.attribute._replace(axes=axes))
        if op.form is Form.LIKE and ranks[node] < rank:
            how, _ = describe("squeeze", tuple(range(rank - ranks[node])))
            return along("view", Traced(lifted), axes=(0,), how=how).node
        return lifted

    lifted = graph.rewrite(lift).outputs
    array_mask = sum(1 << node.attribute for node in arrays)
    outputs = (
        with_axis(old, new) if graph.sources[old] & array_mask else new
        for old, new in zip(graph.outputs, lifted, strict=True)
    )
    return Graph(graph.inputs, tuple(outputs))


def _padded(node: Node, count: int) -> Node:
    return (
        along("expand_dims", Traced(node), axes=tuple(range(1, 1 + count))).node if count else node
    )


def _spread(node: Node, model: Node) -> Node:
    """Broadcast with the model."""
    return apply("where", True, Traced(node), Traced(promote(Traced(model), node.dtype))).node


def _with_source(graph: Graph, output: Node) -> Node:
    """A constant result has the shape that all the arguments broadcast to."""
    for source in () if graph.sources[output] else graph.inputs:
        output = _spread(output, source)
    return output
