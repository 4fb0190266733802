"""vmap for a graph with ops along axes: every array gets one more axis, in front."""

from collections.abc import Sequence

from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ops.along.registry import AXIS_OPS, Form, along
from tilewise.ops.traced import Traced, apply, promote
from tilewise.passes.bind import node_shapes


def batch(graph: Graph, input_ranks: Sequence[int | None]) -> Graph:
    """The ranks are those of one example. None: a Python scalar, which gets no axis."""
    batched = sum(1 << place for place, rank in enumerate(input_ranks) if rank is not None)
    shapes = [(1,) * (rank or 0) for rank in input_ranks]
    graph = Graph(graph.inputs, tuple(_with_source(graph, node) for node in graph.outputs))
    ranks = {node: len(shape) for node, shape in node_shapes(graph, shapes).items()}

    def lift(node: Node, args: tuple[Node, ...]) -> Node:
        if not args or not graph.sources[node] & batched:
            return node.with_args(args)
        rank = max(ranks[arg] for arg in node.args)
        # Broadcasting aligns on the right, so the new axis must be equally far from there.
        padded = tuple(
            along("expand_dims", Traced(new), axes=tuple(range(1, 1 + rank - ranks[old]))).node
            if graph.sources[old] & batched and ranks[old] < rank
            else new
            for old, new in zip(node.args, args, strict=True)
        )
        if node.op not in AXIS_OPS:
            return node.with_args(padded)
        axes = AXIS_OPS[node.op].axes(node.attribute, rank)
        lifted = Node(node.op, node.dtype, padded, node.attribute._replace(axes=axes))
        if AXIS_OPS[node.op].form is Form.LIKE and ranks[node] < rank:
            return along("sum", Traced(lifted), axes=tuple(range(1, 1 + rank - ranks[node]))).node
        return lifted

    return graph.rewrite(lift)


def _with_source(graph: Graph, output: Node) -> Node:
    """A constant result has the shape that all the arguments broadcast to."""
    for source in () if graph.sources[output] else graph.inputs:
        output = apply(
            "where", True, Traced(output), Traced(promote(Traced(source), output.dtype))
        ).node
    return output
