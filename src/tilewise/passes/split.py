"""Cutting a graph of primitives in two: work done ahead on few elements, and the rest."""

from collections.abc import Callable

from tilewise.ir.axes import ADDRESS
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ir.primitives import SHORTHANDS, Primitive

# Reading a value back costs about as much as this many primitives.
WORTH_STORING = 8
_COSTS: dict[str, int] = {
    ADDRESS: 0,
    Primitive.BITCAST: 0,
    Primitive.HUB: 0,
    **dict.fromkeys(SHORTHANDS, 0),
    Primitive.PICK: 3,
    Primitive.DIVIDE: 6,
    Primitive.FETCH: 8,
    Primitive.SQRT: 8,
    Primitive.RARE: 8,
    Primitive.CALL: 30,
}


def cost(node: Node) -> int:
    """Roughly, the instructions that a primitive takes."""
    return _COSTS.get(node.op, 1) if node.args else 0


def graph_cost(graph: Graph) -> int:
    return sum(map(cost, graph.nodes))


def worthwhile_frontier(graph: Graph, is_early: Callable[[Node], bool]) -> list[Node]:
    """The early nodes that later work reads, where reading one beats computing it again."""
    work: dict[Node, int] = {}
    frontier = dict.fromkeys(filter(is_early, graph.outputs))
    for node in graph.nodes:
        if is_early(node):
            below = sum(work.get(arg, 0) for arg in set(node.args))
            work[node] = min(cost(node) + below, WORTH_STORING)
        else:
            frontier.update(dict.fromkeys(filter(is_early, node.args)))
    return [node for node in frontier if work[node] == WORTH_STORING]
