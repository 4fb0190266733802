"""A value that is read through several views is computed once for each, unless it is stored."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

from tilewise.ir.axes import CONCAT, REDUCE, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import broadcast
from tilewise.ir.node import Node
from tilewise.passes.split import cost

# In primitives: about what it costs to write an array to memory and read it back.
_MOST_REPEATED_WORK = 128
# Each copy of a join may cut the loop into more regions.
_JOIN_COST = 32


def worth_one_copy(
    graph: Graph, shapes: Mapping[Node, Shape], stored: Container[Node]
) -> set[Node]:
    """What to store, or the steps of a simulation would make a body that grows without bound."""
    found: set[Node] = set()
    # For each node, the chains of views by which it is reached.
    routes: dict[Node, set[Hashable]] = defaultdict(set, {it: {None} for it in graph.outputs})
    for node in reversed(graph.nodes):
        own = routes.pop(node, set())
        if node.op == REDUCE or node in stored:
            own = {None}
        elif len(own) > 1 and _is_more_work(node, _MOST_REPEATED_WORK // (len(own) - 1), stored):
            found.add(node)
            own = {None}
        for place, arg in enumerate(node.args):
            moves = _moves(node, place, shapes[arg])
            routes[arg] |= {hash((route, node, place)) for route in own} if moves else own
    return found


def _moves(node: Node, place: int, shape: Shape) -> bool:
    """Whether an operand's elements get other indices, axes of size 1 aside."""
    if node.op == CONCAT:
        return any(it.source != it.target for it in node.attribute.parts if it.operand == place)
    if node.op != VIEW:
        return False
    steps = [step for affine in broadcast(node.attribute.source, shape) for step in affine.steps]
    is_in_order = steps == sorted(steps) and all(step == 1 for _, step in steps)
    return not is_in_order or math.prod(node.attribute.least_shape(shape)) != math.prod(shape)


def _is_more_work(root: Node, most: int, stored: Container[Node]) -> bool:
    waiting, seen = [root], {root}
    while waiting and most >= 0:
        node = waiting.pop()
        if node.op != REDUCE and node not in stored:
            most -= {VIEW: 0, CONCAT: _JOIN_COST}.get(node.op, cost(node))
            waiting += [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(node.args)
    return most < 0
