"""Gathers whose indices have been checked by other means, or are to be clamped."""

from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ops.movement.gathers import CHECKED, TRUSTED


def trusting(graph: Graph) -> Graph:
    def trust(node: Node, args: tuple[Node, ...]) -> Node:
        return Node(TRUSTED if node.op == CHECKED else node.op, node.dtype, args, node.attribute)

    return graph.rewrite(trust) if any(node.op == CHECKED for node in graph.nodes) else graph
