"""A gather becomes arithmetic on addresses, and fetches."""

import math
from collections.abc import Sequence

from tilewise.ir.axes import ADDRESS, CONCAT, GATHER, IOTA, VIEW, Iota
from tilewise.ir.dtypes import INT64, Shape
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.index_map import Affine, View, composed, indexing_axes, loop_strides, whole
from tilewise.ir.layout import Layout, dense_layout
from tilewise.ir.node import INPUT, Node, constant
from tilewise.ir.primitives import Primitive
from tilewise.ir.symbols import guessing, hint, symbols_of
from tilewise.ops.along.sizes import shapes_of
from tilewise.ops.numerics.value import Value
from tilewise.passes.flatten import Read, flatten

# A source that has more than these is stored, however few of its elements are wanted.
_MOST_NODES, _MOST_FETCHES = 400, 4


def gathers_as_fetches(graph: Graph, layouts: Sequence[Layout]) -> Graph:
    """An argument is read where it lies. Any other source is stored, in row-major order."""
    if not any(node.op == GATHER for node in graph.nodes):
        return graph
    return graph.rewrite(_Fetching(graph, layouts).replace)


class _Fetching:
    def __init__(self, graph: Graph, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self._shapes = {node: one.shape for node, one in zip(graph.inputs, layouts, strict=False)}

    def replace(self, node: Node, args: tuple[Node, ...]) -> Node:
        made = self._gathered(node, *args) if node.op == GATHER else node.with_args(args)
        known = self._shapes
        new = topological_order([made], arguments=lambda one: () if one in known else one.args)
        shapes_of(new, known)
        return made

    def _gathered(self, node: Node, source: Node, *indices: Node) -> Node:
        """Each index counts as one more axis of the loop."""
        (shape, direct), axes, are_alike = node.attribute
        index_map = list(direct)
        for number, axis in enumerate(axes, len(shape)):
            index_map[axis] = Affine(0, ((number, 1),))
        root, count = Read(source, tuple(index_map)), len(shape)
        with guessing(symbols_of((*shape, *self._shapes[source]))):
            takes_few = not are_alike and math.prod(shape) <= math.prod(self._shapes[source])
        body, reads = (takes_few and self._through_ops(root, count)) or flatten(
            [root], shape, self._shapes, lambda one: one.op != VIEW
        )
        return body.applied_to([self._read(read, shape, indices, are_alike) for read in reads])[0]

    def _through_ops(self, root: Read, count: int) -> tuple[Graph, list[Read]] | None:
        """Only the elements that are taken get computed, as in a label's log-probability."""
        budget = iter(range(_MOST_NODES))
        body, reads = flatten(
            [root],
            (),
            self._shapes,
            lambda node: next(budget, None) is None or node.op in (CONCAT, Primitive.FETCH),
        )
        fetches = sum(_is_indexed(read, count) for read in reads)
        return None if next(budget, None) is None or fetches > _MOST_FETCHES else (body, reads)

    def _read(self, read: Read, shape: Shape, indices: Sequence[Node], are_alike: bool) -> Node:
        source, count = read.node, len(shape)
        first = View(shape, composed(read.axes, (*whole(shape), *[Affine()] * len(indices))))
        if not _is_indexed(read, count):
            return Node(VIEW, source.dtype, (source,), first)
        layout = dense_layout(source.dtype, self._shapes[source])
        if source.op == INPUT and self._layouts[source.attribute].dtype.isnative:
            layout = self._layouts[source.attribute]
        elif source.op == INPUT:
            source = Node(Primitive.HUB, source.dtype, (source,))
        strides = loop_strides(layout.strides, read.axes, count + len(indices))
        size = source.dtype.itemsize
        usual_step = 0 if are_alike else size if size in map(hint, strides[:count]) else None
        offsets = [
            Value(index) * _bytes(step)
            for index, step in zip(indices, strides[count:], strict=True)
        ]
        operands = Node(ADDRESS, INT64, (source,), first), sum(offsets[1:], offsets[0]).node
        return Node(Primitive.FETCH, source.dtype, operands, usual_step)


def _is_indexed(read: Read, count: int) -> bool:
    return any(axis >= count for axis in indexing_axes(read.axes))


def _bytes(stride: int) -> Value:
    is_known = isinstance(stride, int) and abs(stride) <= INT64.itemsize
    return Value(constant(stride, INT64) if is_known else Node(IOTA, INT64, attribute=Iota(stride)))
