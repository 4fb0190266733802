"""Tabulation: whatever depends on one 8-bit tensor and scalars becomes a table of 256 entries."""

from tilewise.ir.dtypes import INT8, UINT8
from tilewise.ir.graph import Graph, positions, subgraph
from tilewise.ir.node import Node, input_node
from tilewise.ir.primitives import Primitive, Table
from tilewise.passes.split import worthwhile_frontier


def tabulate(graph: Graph, scalars: int) -> tuple[Graph, tuple[Table, ...]]:
    """A graph of primitives with one more input for each table, and the tables.

    `scalars` is a mask of the inputs that hold one value.
    """
    roots = _byte_roots(graph, scalars)
    sources = graph.sources
    lookups: dict[Node, Node] = {}
    tables: list[Table] = []
    for node in worthwhile_frontier(graph, lambda node: roots.get(node, node) is not node):
        scalar_inputs = positions(sources[node] & scalars)
        inputs = [roots[node], *(graph.inputs[position] for position in scalar_inputs)]
        lookups[node] = input_node(len(graph.inputs) + len(tables), node.dtype)
        tables.append(Table(subgraph(inputs, [node]), scalar_inputs))
    if not tables:
        return graph, ()

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in lookups:
            new[node] = Node(Primitive.LOOKUP, node.dtype, (lookups[node], new[roots[node]]))
        else:
            new[node] = node.with_args(tuple(new[arg] for arg in node.args))
    outputs = tuple(new[output] for output in graph.outputs)
    return Graph((*graph.inputs, *lookups.values()), outputs), tuple(tables)


def _byte_roots(graph: Graph, scalars: int) -> dict[Node, Node]:
    """For each node that is a function of a single 8-bit value, the earliest such value."""
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        if not graph.sources[node] & ~scalars:
            continue
        inherited = {roots.get(arg) for arg in node.args if graph.sources[arg] & ~scalars}
        root = inherited.pop() if len(inherited) == 1 and node.op != Primitive.HUB else None
        if root is not None:
            roots[node] = root
        elif node.dtype in (INT8, UINT8):
            roots[node] = node
    return roots
