"""Folding a row: a loop does several pieces of it at once, to be in step with a shorter loop.

A norm and the rotary embedding after it then load the same two halves, and so load them once.
"""

from collections.abc import Sequence
from functools import reduce

from tilewise.ir.axes import Combine
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import Affine, whole
from tilewise.ir.loops import Access, Compute, reindexed
from tilewise.ir.node import Node, input_node
from tilewise.schedule.grouping import Member

# Each piece repeats the loop's body.
_MOST_PIECES = 4
_OPS = {
    Combine.MAX: "maximum",
    Combine.MIN: "minimum",
    Combine.ADD: "add",
    Combine.MULTIPLY: "multiply",
}


def folded(members: Sequence[Member]) -> list[Member] | None:
    """The group with all of its rows as long as the shortest. None: they are no multiples of it."""
    shared = set.intersection(*({*member.axes} for member in members))
    rows = {}
    for place, (loop, axes) in enumerate(members):
        paired = {axes[axis] for axis in shared}
        if own := [n for n, size in enumerate(loop.extents) if size > 1 and n not in paired]:
            rows[place] = own[-1]
    lengths = {place: members[place].loop.extents[axis] for place, axis in rows.items()}
    if len({*lengths.values()}) < 2:
        return None
    shortest = min(lengths, key=lengths.__getitem__)
    length = lengths[shortest]
    if any(own % length or own > _MOST_PIECES * length for own in lengths.values()):
        return None
    affines = (affine for load in members[shortest].loop.loads for affine in load.index)
    steps = {step for affine in affines for axis, step in affine.steps if axis == rows[shortest]}
    result = list(members)
    for place, axis in rows.items():
        if (count := lengths[place] // length) > 1:
            loop = _in_pieces(members[place].loop, axis, count, interleaved=count in steps)
            result[place] = members[place]._replace(loop=loop)
    return result


def _in_pieces(loop: Compute, axis: int, count: int, interleaved: bool) -> Compute:
    length = loop.extents[axis] // count
    extents = (*loop.extents[:axis], length, *loop.extents[axis + 1 :])
    inputs: list[Node] = []
    loads: list[Access] = []
    outputs, sinks = [], []
    terms: dict[int, list[Node]] = {}
    for piece in range(count):
        start, step = (piece, count) if interleaved else (piece * length, 1)
        axes = list(whole(extents))
        axes[axis] = Affine(start, ((axis, step),))
        part = reindexed(loop, extents, axes)
        own = [input_node(n, node.dtype) for n, node in enumerate(loop.graph.inputs, len(inputs))]
        inputs += own
        loads += part.loads
        for place, value in enumerate(loop.graph.applied_to(own)):
            if part.sinks[place].combine and loop.reduced_axis == axis:
                terms.setdefault(place, []).append(value)
            else:
                outputs.append(value)
                sinks.append(part.sinks[place])
    for place, values in terms.items():
        sink = loop.sinks[place]
        assert sink.combine is not None
        outputs.append(_combined(sink.combine, values))
        sinks.append(sink)
    graph = Graph(tuple(inputs), tuple(outputs))
    return loop._replace(extents=extents, graph=graph, loads=tuple(loads), sinks=tuple(sinks))


def _combined(combine: Combine, values: Sequence[Node]) -> Node:
    return reduce(lambda total, value: Node(_OPS[combine], total.dtype, (total, value)), values)
