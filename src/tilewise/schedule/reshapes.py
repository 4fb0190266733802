"""A reshape that merges axes is a concat, and is stored. Where strides allow, it is a view."""

from collections.abc import Sequence

from tilewise.ir.axes import ADDRESS, COMBINING, CONCAT, IOTA, VIEW
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.index_map import Affine, Part, View, composed, indexing_axes, loop_strides
from tilewise.ir.layout import Layout
from tilewise.ir.node import INPUT, Node
from tilewise.ops.along.sizes import shapes_of
from tilewise.passes.flatten import Read, flatten


def merges_as_views(graph: Graph, layouts: Sequence[Layout]) -> Graph:
    """The innermost of the merged axes is then walked past its end, on into the others."""
    if not any(map(_is_merge, graph.nodes)):
        return graph
    shapes = {node: layout.shape for node, layout in zip(graph.inputs, layouts, strict=False)}
    # Looking through these could multiply a body's size.
    ends: set[Node] = set()

    def measured(node: Node) -> Node:
        new = topological_order([node], arguments=lambda it: () if it in shapes else it.args)
        shapes_of(new, shapes)
        ends.update(
            it for it in new if it.op == CONCAT or (it.op == VIEW and not _is_in_memory(it))
        )
        return node

    # Fetches count on the strides that these will be stored with.
    gathered = {node.args[0] for node in graph.nodes if node.op == ADDRESS}

    def replace(node: Node, args: tuple[Node, ...]) -> Node:
        if not _is_merge(node) or node in gathered:
            return measured(node.with_args(args))
        shape, [part] = node.attribute
        body, reads = flatten([Read(args[0], part.source)], part.shape, shapes, ends.__contains__)
        if not all(_runs_on(read, part, layouts) for read in reads):
            return measured(node.with_args(args))
        inner = {
            affine.steps[-1][0]: axis for axis, affine in enumerate(part.target) if affine.steps
        }
        affines = tuple(
            Affine(0, ((inner[axis], 1),) if axis in inner else ())
            for axis in range(len(part.shape))
        )
        views = [
            Node(VIEW, it.dtype, (it,), View(shape, composed(at, affines))) for it, at in reads
        ]
        return measured(body.applied_to(views)[0])

    return graph.rewrite(replace)


def _is_merge(node: Node) -> bool:
    return (
        node.op == CONCAT and len(node.attribute.parts) == 1 and not node.attribute.parts[0].is_box
    )


def _is_in_memory(node: Node) -> bool:
    while node.op == VIEW:
        node = node.args[0]
    return node.op in (INPUT, IOTA, *COMBINING)


def _runs_on(read: Read, part: Part, layouts: Sequence[Layout]) -> bool:
    """Whether what is read lies along each set of merged axes as along one."""
    merged = [affine.steps for affine in part.target if len(affine.steps) > 1]
    if read.node.op != INPUT:
        return {axis for steps in merged for axis, _ in steps}.isdisjoint(indexing_axes(read.axes))
    strides = loop_strides(layouts[read.node.attribute].strides, read.axes, len(part.shape))
    return all(
        strides[axis] == step * strides[steps[-1][0]] for steps in merged for axis, step in steps
    )
