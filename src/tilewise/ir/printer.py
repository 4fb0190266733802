"""Graphs as text, for reading and for fingerprints."""

from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, Node, constant_value


def format_graph(graph: Graph) -> str:
    """One line per node, then each subroutine once. Equal graphs give equal text."""
    graphs = [graph]
    lines: list[str] = []
    for number, current in enumerate(graphs):
        lines.append(f"graph{number}({', '.join(node.dtype.name for node in current.inputs)}):")
        names: dict[Node, str] = {}
        for node in current.nodes:
            names[node] = f"%{len(names)}"
            operands = [names[arg] for arg in node.args]
            if isinstance(node.attribute, Graph):
                if node.attribute not in graphs:
                    graphs.append(node.attribute)
                operands.append(f"graph{graphs.index(node.attribute)}")
            elif node.op == CONSTANT:
                operands.append(repr(constant_value(node).item()))
            elif node.attribute is not None:
                operands.append(str(node.attribute))
            lines.append(f"  {names[node]}: {node.dtype.name} = {node.op}({', '.join(operands)})")
        lines.append(f"  return {', '.join(names[output] for output in current.outputs)}")
    return "\n".join(lines)
