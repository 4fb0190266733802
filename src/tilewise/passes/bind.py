"""Binding: given the shapes, ops along axes become reductions, views, concats and other ops."""

from collections.abc import Callable, Mapping, Sequence

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import FLOATS, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ops.along.registry import AXIS_OPS, Form
from tilewise.ops.along.sizes import node_shapes, rows_of
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, promote


def bind(graph: Graph, shapes: Sequence[Shape], precision: Precision) -> Graph:
    bound = bind_nodes(graph, shapes, precision, {})
    return Graph(graph.inputs, tuple(bound[node] for node in graph.outputs))


def bind_nodes(
    graph: Graph,
    shapes: Sequence[Shape],
    precision: Precision,
    compositions: Mapping[str, Callable[..., Traced]],
) -> dict[Node, Node]:
    """What each node becomes. An op that `compositions` names is written that way instead."""
    known = node_shapes(graph, shapes)

    def compose(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op not in AXIS_OPS:
            return node.with_args(args)
        op, own = AXIS_OPS[node.op], node.attribute.precision or precision
        if own == "exact" and op.approximates and node.dtype in FLOATS:
            raise UnsupportedError(
                f'{op.title} has no precision="exact". Use "high" for it: tw.{op.title}(..., '
                'precision="high") works inside an exact kernel too.'
            )
        rows = rows_of(node, known)._replace(precision=own)
        write = compositions.get(op.name, op.compose)
        result = Traced(promote(write(rows, *map(Traced, args[: op.arrays])), node.dtype))
        drops_axes = op.form is Form.REDUCED and not node.attribute.keepdims
        return (rows.squeezed(result) if drops_axes else result).node

    bound: dict[Node, Node] = {}
    for node in graph.nodes:
        bound[node] = compose(node, tuple(bound[arg] for arg in node.args))
    return bound
