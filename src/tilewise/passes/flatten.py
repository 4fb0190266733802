"""Cutting an element-wise graph out of a bound one. Views move down to what it reads.

A concat has one body for each part, so a loop that reads across parts is cut into regions.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import ADDRESS, COMBINING, CONCAT, IOTA, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.index_map import (
    Box,
    IndexMap,
    box_map,
    box_shape,
    broadcast,
    composed,
    whole,
)
from tilewise.ir.node import INPUT, Node, input_node

# Each is a loop, and may need code of its own. A periodic stencil has 27 in three dimensions.
_MOST_REGIONS = 64
# Regions of one shape share a loop, and what they read. More would run out of registers.
_MOST_PLACES = 4


class Read(NamedTuple):
    node: Node
    axes: IndexMap


class Region(NamedTuple):
    shape: Shape
    # Within the whole loop. For each of these places, the graph has an output for each root.
    places: list[IndexMap]
    graph: Graph
    reads: list[Read]


class StraddleError(Exception):
    """A loop reads several parts of a concat: one in each of `boxes`, if there are such."""

    def __init__(self, concat: Node, boxes: Sequence[Box]) -> None:
        self.concat, self.boxes = concat, boxes


def flatten(
    roots: Sequence[Read],
    shape: Shape,
    shapes: Mapping[Node, Shape],
    is_stored: Callable[[Node], bool] = lambda _: False,
) -> tuple[Graph, list[Read]]:
    """The body of a loop, and what each of its inputs stands for.

    It reads inputs, iotas, addresses, and the nodes that are stored.
    """
    operands: dict[Read, list[Read] | None] = {}

    def placed(node: Node, axes: IndexMap) -> Read:
        return Read(node, broadcast(axes, shapes[node]))

    def operands_of(node: Node, axes: IndexMap) -> list[Read] | None:
        if node.op in (INPUT, IOTA, ADDRESS, *COMBINING) or is_stored(node):
            return None
        if node.op == CONCAT:
            pieces = node.attribute.pieces(axes, shape) or []
            if len(pieces) != 1:
                raise StraddleError(node, [box for box, _ in pieces])
            [(_, part)] = pieces
            return [placed(node.args[part.operand], part.source_for(axes))]
        if node.op == VIEW:
            axes = composed(node.attribute.source, axes)
        return [placed(arg, axes) for arg in node.args]

    outputs = [placed(*root) for root in roots]
    order = topological_order(
        outputs, arguments=lambda read: operands.setdefault(read, operands_of(*read)) or ()
    )
    new: dict[Read, Node] = {}
    reads: list[Read] = []
    for read in order:
        node, needed = read.node, operands[read]
        if needed is None:
            new[read] = input_node(len(reads), node.dtype)
            reads.append(read)
        else:
            args = tuple(new[operand] for operand in needed)
            new[read] = args[0] if node.op in (VIEW, CONCAT) else node.with_args(args)
    return Graph(tuple(new[read] for read in reads), tuple(new[read] for read in outputs)), reads


def flatten_regions(
    roots: Sequence[Read],
    shape: Shape,
    shapes: Mapping[Node, Shape],
    is_stored: Callable[[Node], bool],
    reduced: int | None,
) -> list[Region]:
    """A reduced axis is never cut. `StraddleError` names a concat that must be stored instead."""

    def region(own: Shape, places: list[IndexMap]) -> Region:
        within = [Read(node, composed(axes, place)) for place in places for node, axes in roots]
        return Region(own, places, *flatten(within, own, shapes, is_stored))

    regions: list[Region] = []
    waiting, outermost = [(shape, whole(shape))], None
    while waiting:
        own, axes = waiting.pop()
        try:
            regions.append(region(own, [axes]))
        except StraddleError as error:
            outermost, boxes = outermost or error, error.boxes
            lengths = [box[reduced].length for box in boxes if reduced is not None]
            if not boxes or any(length != shape[reduced or 0] for length in lengths):
                raise
            if len(regions) + len(waiting) + len(boxes) > _MOST_REGIONS:
                raise outermost from None
            waiting += [(box_shape(it), composed(axes, box_map(it))) for it in boxes[::-1]]
    if reduced is not None or len(regions) == 1:
        return regions
    alike: dict[Shape, list[IndexMap]] = defaultdict(list)
    for it in regions:
        alike[it.shape] += it.places
    return [
        region(own, places[start : start + _MOST_PLACES])
        for own, places in alike.items()
        for start in range(0, len(places), _MOST_PLACES)
    ]
