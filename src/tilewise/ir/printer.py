"""Graphs and programs as text, for reading and for fingerprints."""

from collections.abc import Iterator, Sequence

from tilewise.ir.graph import Graph
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import Access, Compute, For, Program, Statement, accesses, leaves
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.size_text import spelled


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


def format_program(program: Program) -> str:
    """Its buffers, its loops, and the numbers k0, k1... that those use. Axes are a, b, c..."""
    printer = _Printer(program)
    used = {access.buffer for leaf in leaves(program.body) for access in accesses(leaf)}
    lines = [*map(printer.buffer, sorted(used)), *printer.lines(program.body, "")]
    return "\n".join([*lines, *(f"where {text}" for text in printer.names.values())])


def _axis(number: int) -> str:
    return chr(ord("a") + number) if number < 26 else f"axis{number}"


class _Printer:
    def __init__(self, program: Program) -> None:
        self._buffers = program.buffers
        self.names: dict[int, str] = {}

    def _size(self, size: int) -> str:
        return spelled(size, self.names)

    def _name(self, number: int) -> str:
        return f"{self._buffers[number].space}{number}"

    def buffer(self, number: int) -> str:
        _, dtype, shape, strides, *_ = self._buffers[number]
        text = f"{self._name(number)}: {dtype.name}[{', '.join(map(self._size, shape))}]"
        return (
            text if strides is None else f"{text} strides [{', '.join(map(self._size, strides))}]"
        )

    def _index(self, index: Affine) -> str:
        terms = []
        for axis, step in index.steps:
            factor = f"({self._size(step)})" if " " in self._size(step) else self._size(step)
            terms.append(_axis(axis) if factor == "1" else f"{factor}*{_axis(axis)}")
        start = self._size(index.start)
        return " + ".join([*terms, start] if start != "0" or not terms else terms).replace(
            "+ -", "- "
        )

    def _access(self, access: Access) -> str:
        element = f"{self._name(access.buffer)}[{', '.join(map(self._index, access.index))}]"
        if access.is_address:
            return f"address of {element}"
        return f"{access.combine} into {element}" if access.combine else element

    def lines(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, For):
                kind = "parallel for" if statement.is_parallel else "for"
                variable, extent = self._size(statement.variable), self._size(statement.extent)
                yield f"{indent}{kind} {variable} < {extent}:"
                yield from self.lines(statement.body, f"{indent}  ")
                continue
            axes = ", ".join(
                f"{_axis(n)} < {self._size(end)}" for n, end in enumerate(statement.extents)
            )
            sinks, loads = (
                ", ".join(map(self._access, some)) for some in (statement.sinks, statement.loads)
            )
            if isinstance(statement, Compute):
                count = sum(bool(node.args) for node in statement.graph.nodes)
                tables = f" with {len(statement.tables)} tables" if statement.tables else ""
                kind = "pipeline" if statement.is_pipelined else "compute"
                yield f"{indent}{'scan' if statement.scans else kind} {axes or 'once'}:"
                yield f"{indent}  {sinks} <- graph of {count}{tables} ({loads})"
            else:
                yield f"{indent}copy {axes or 'once'}:"
                yield f"{indent}  {sinks} <- {loads}"
