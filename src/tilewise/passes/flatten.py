"""Cutting an element-wise graph out of a bound one. Views move down to what it reads."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewise.ir.axes import FOLD, INDEX, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import INPUT, Node, input_node

# For each axis of a value, the axis of the loop that walks it, or None if it has size 1.
Placement: TypeAlias = tuple[int | None, ...]


class Read(NamedTuple):
    node: Node
    axes: Placement


def flatten(
    roots: Sequence[Node], rank: int, shapes: Mapping[Node, Shape], stored: Container[Node] = ()
) -> tuple[Graph, list[Read]]:
    """The body of a loop over `rank` axes, and what each of its inputs stands for.

    It reads inputs, indexes, the results of folds, and the nodes that are `stored`.
    """

    def is_leaf(node: Node) -> bool:
        return node.op in (INPUT, INDEX, FOLD) or node in stored

    def placed(node: Node, axes: Placement) -> Placement:
        shape = shapes[node]
        return tuple(axes[n] if size != 1 else None for n, size in enumerate(shape, -len(shape)))

    def operands(node: Node, axes: Placement) -> list[Read]:
        if is_leaf(node):
            return []
        if node.op == VIEW:
            moved = node.attribute.axes
            axes = tuple(None if it is None or it < -len(axes) else axes[it] for it in moved)
        return [Read(arg, placed(arg, axes)) for arg in node.args]

    order = topological_order(roots)
    outputs = [Read(root, placed(root, tuple(range(rank)))) for root in roots]
    uses: dict[Node, dict[Placement, None]] = defaultdict(dict)
    for root, axes in outputs:
        uses[root][axes] = None
    for node in reversed(order):
        for axes in uses[node]:
            for arg, its_axes in operands(node, axes):
                uses[arg][its_axes] = None

    new: dict[Read, Node] = {}
    reads: list[Read] = []
    for node in order:
        for axes in uses[node]:
            read, args = Read(node, axes), tuple(new[it] for it in operands(node, axes))
            if is_leaf(node):
                new[read] = input_node(len(reads), node.dtype)
                reads.append(read)
            else:
                new[read] = args[0] if node.op == VIEW else node.with_args(args)
    return Graph(tuple(new[it] for it in reads), tuple(new[it] for it in outputs)), reads
