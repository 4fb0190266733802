"""Graphs and programs as text, for reading and for fingerprints."""

from collections.abc import Iterator, Sequence

from tilewise.ir.graph import Graph
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import Access, Compute, For, Program, Statement, accesses, leaves
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.symbols import spelled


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
    """Its buffers, and then its loops. The axes of a loop are a, b, c and so on."""
    used = {access.buffer for leaf in leaves(program.body) for access in accesses(leaf)}
    lines = []
    for number in sorted(used):
        _, dtype, shape, strides, *_ = program.buffers[number]
        laid_out = "" if strides is None else f" strides {_listed(strides)}"
        lines.append(f"{_name(program, number)}: {dtype.name}{_listed(shape)}{laid_out}")
    return "\n".join([*lines, *_lines(program, program.body, "")])


def _listed(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(spelled, sizes))}]"


def _name(program: Program, number: int) -> str:
    return f"{program.buffers[number].space}{number}"


def _axis(number: int) -> str:
    return chr(ord("a") + number) if number < 26 else f"axis{number}"


def _index(index: Affine) -> str:
    terms = [
        _axis(axis) if spelled(step) == "1" else f"{_grouped(step)}*{_axis(axis)}"
        for axis, step in index.steps
    ]
    start = spelled(index.start)
    return " + ".join([*terms, start] if start != "0" or not terms else terms).replace("+ -", "- ")


def _grouped(size: int) -> str:
    return f"({spelled(size)})" if " " in spelled(size) else spelled(size)


def _access(program: Program, access: Access) -> str:
    element = f"{_name(program, access.buffer)}[{', '.join(map(_index, access.index))}]"
    return f"{access.combine} into {element}" if access.combine else element


def _lines(program: Program, statements: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, For):
            kind = "parallel for" if statement.is_parallel else "for"
            yield f"{indent}{kind} {spelled(statement.variable)} < {spelled(statement.extent)}:"
            yield from _lines(program, statement.body, f"{indent}  ")
            continue
        axes = ", ".join(
            f"{_axis(n)} < {spelled(size)}" for n, size in enumerate(statement.extents)
        )
        loads, sinks = (
            ", ".join(_access(program, access) for access in some)
            for some in (statement.loads, statement.sinks)
        )
        if isinstance(statement, Compute):
            count = sum(bool(node.args) for node in statement.graph.nodes)
            tables = f" with {len(statement.tables)} tables" if statement.tables else ""
            yield f"{indent}compute {axes or 'once'}:"
            yield f"{indent}  {sinks} <- {count} primitives{tables} of {loads or 'nothing'}"
        else:
            yield f"{indent}copy {axes or 'once'}:"
            yield f"{indent}  {sinks} <- {loads}"
