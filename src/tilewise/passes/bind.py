"""Binding: once shapes are known, ops along axes become element-wise ops, folds and views."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.ir.axes import FOLD, INDEX, VIEW
from tilewise.ir.dtypes import FLOATS, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node
from tilewise.ir.shapes import broadcast_shape
from tilewise.ops.along.registry import AXIS_OPS, Form
from tilewise.ops.along.rows import Rows, kept_shape
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, promote


def node_shapes(
    graph: Graph, shapes: Sequence[Any], broadcast: Callable[[Sequence[Any]], Any] = broadcast_shape
) -> dict[Node, Shape]:
    """Of a graph before or after binding, given its inputs' shapes.

    After binding, a node may be smaller than the op that it stands for, to which it broadcasts.
    """
    found: dict[Node, Shape] = {}
    for node in graph.nodes:
        given = [found[arg] for arg in node.args]
        if node.op == INPUT:
            found[node] = shapes[node.attribute]
        elif node.op in AXIS_OPS:
            found[node] = AXIS_OPS[node.op].shape(node.attribute, given)
        elif node.op == FOLD:
            found[node] = kept_shape(node.attribute.shape, [node.attribute.axis])
        elif node.op == VIEW:
            found[node] = _viewed(given[0], node.attribute.axes)
        elif node.op == INDEX:
            found[node] = node.attribute.shape
        else:
            ranked = [shape for shape in given if len(shape)]
            found[node] = broadcast(ranked) if len(ranked) > 1 else next(iter(ranked), ())
    return found


def _viewed(shape: Shape, axes: Sequence[int | None]) -> Shape:
    pairs = zip(reversed(axes), reversed(shape), strict=False)
    sizes = {axis: size for axis, size in pairs if axis is not None and size != 1}
    return tuple(sizes.get(axis, 1) for axis in range(min(sizes, default=0), 0))


def bind(graph: Graph, shapes: Sequence[Shape], precision: Precision) -> Graph:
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
        given = [known[arg] for arg in node.args]
        rows = Rows(given, op.axes(node.attribute, len(given[0])), own)
        result = Traced(promote(op.compose(rows, *map(Traced, args)), node.dtype))
        drops_axes = op.form is Form.REDUCED and not node.attribute.keepdims
        return (rows.squeezed(result) if drops_axes else result).node

    return graph.rewrite(compose)
