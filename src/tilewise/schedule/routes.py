"""A value that is read through several views is computed once for each, unless it is stored."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

from tilewise.ir.axes import CONCAT, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import broadcast
from tilewise.ir.node import Node
from tilewise.passes.split import cost

# In primitives: about what it costs to write an array to memory and read it back.
_MOST_REPEATED_WORK = 128
# Each copy of a concat may cut the loop into more regions.
_CONCAT_COST = 32


def worth_one_copy(
    graph: Graph, shapes: Mapping[Node, Shape], stored: Container[Node]
) -> set[Node]:
    """What to store, or the steps of a simulation would make a body that grows without bound."""
    found: set[Node] = set()
    # For each node, the chains of views by which it is reached.
    routes: dict[Node, set[Hashable]] = defaultdict(set, {it: {None} for it in graph.outputs})
    for node in reversed(graph.nodes):
        own = routes.pop(node, set())
        if node in stored:
            own = {None}
        elif len(own) > 1 and _is_more_work(node, _MOST_REPEATED_WORK // (len(own) - 1), stored):
            found.add(node)
            own = {None}
        moved = _moved_operands(node, shapes)
        for place, arg in enumerate(node.args):
            routes[arg] |= {hash((route, node, place)) for route in own} if place in moved else own
    return found


def _moved_operands(node: Node, shapes: Mapping[Node, Shape]) -> set[int]:
    """Those whose elements get other indices, axes of size 1 aside."""
    if node.op == CONCAT:
        return {part.operand for part in node.attribute.parts if part.source != part.target}
    if node.op != VIEW:
        return set()
    shape = shapes[node.args[0]]
    steps = [step for index in broadcast(node.attribute.source, shape) for step in index.steps]
    is_in_order = all(step == 1 for _, step in steps) and steps == sorted(steps)
    is_whole = is_in_order and math.prod(node.attribute.least_shape(shape)) == math.prod(shape)
    return set() if is_whole else {0}


def _is_more_work(root: Node, most: int, stored: Container[Node]) -> bool:
    waiting, seen = [root], {root}
    while waiting and most >= 0:
        node = waiting.pop()
        if node not in stored:
            most -= {VIEW: 0, CONCAT: _CONCAT_COST}.get(node.op, cost(node))
            waiting += [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(node.args)
    return most < 0
