"""Checks that graphs and programs are well formed. The tests put every program through it."""

from collections.abc import Iterator, Sequence

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT64, INTEGERS, UINT8, DType
from tilewise.ir.graph import Graph
from tilewise.ir.loops import Access, Compute, For, Leaf, Program, Space, Statement, accesses
from tilewise.ir.node import CONSTANT, INPUT, Node
from tilewise.ir.primitives import Primitive as P
from tilewise.ir.size_arithmetic import substituted
from tilewise.ir.symbols import hint

_REAL = (FLOAT32, FLOAT64)
_NUMBERS = (*_REAL, *INTEGERS)
_BITS = (*INTEGERS, BOOL)
_COMPARISONS = (P.LESS, P.LESS_EQUAL, P.EQUAL)

# The number of operands, which have one dtype, and the dtypes that it may be.
_UNIFORM: dict[str, tuple[int, tuple[DType, ...]]] = {
    **dict.fromkeys((P.ADD, P.SUBTRACT, P.MULTIPLY, P.DIVIDE), (2, _NUMBERS)),
    **dict.fromkeys((P.SQRT, P.NEGATE, P.ABS, P.FLOOR, P.CEIL, P.TRUNC, P.RINT), (1, _REAL)),
    **dict.fromkeys(_COMPARISONS, (2, (*_NUMBERS, BOOL))),
    **dict.fromkeys((P.AND, P.OR, P.XOR), (2, _BITS)),
    **dict.fromkeys((P.SHIFT_LEFT, P.SHIFT_RIGHT), (2, INTEGERS)),
    **dict.fromkeys((P.FMA, P.SCALE, P.LOG_EDGES), (3, _REAL)),
    **dict.fromkeys((P.EXPONENT, P.MANTISSA), (2, _REAL)),
}


def faults(graph: Graph) -> list[str]:
    """What is wrong with a graph and its subroutines: nothing, if the list is empty."""
    found = [
        f"input {place} is {node}, numbered {node.attribute}"
        for place, node in enumerate(graph.inputs)
        if (node.op, node.attribute) != (INPUT, place)
    ]
    found += [f"{node} of {node.args}" for node in graph.nodes if not _is_sound(node, graph)]
    callees = {node.attribute for node in graph.nodes if isinstance(node.attribute, Graph)}
    return found + [fault for callee in callees for fault in faults(callee)]


def _is_sound(node: Node, graph: Graph) -> bool:
    types, own = [arg.dtype for arg in node.args], node.dtype
    if node.op in _UNIFORM:
        count, allowed = _UNIFORM[node.op]
        is_uniform = len(types) == count and len(set(types)) == 1 and types[0] in allowed
        return is_uniform and own == (BOOL if node.op in _COMPARISONS else types[0])
    match node.op:
        case P.SELECT:
            return types == [BOOL, own, own]
        case P.BITCAST:
            return [given.itemsize for given in types] == [own.itemsize]
        case P.CONVERT:
            return len(types) == 1
        case P.LOOKUP:
            return types in ([own, INT8], [own, UINT8]) and node.args[0].op == INPUT
        case P.PICK:
            fits = len(types) == 1 and types[0] in INTEGERS and types[0].itemsize == own.itemsize
            tables = getattr(node.attribute, "tables", [node.attribute])
            return (
                fits and own.itemsize >= 4 and all(len(table).bit_count() == 1 for table in tables)
            )
        case P.FETCH:
            return types == [INT64, INT64]
        case P.RARE:
            return types[:2] == [BOOL, own] and _fits(node.attribute, types[2:], own)
        case P.CALL:
            return _fits(node.attribute, types, own)
        case P.HUB:
            return types == [own]
    return not types and (node.op == CONSTANT or node in graph.inputs)


def _fits(callee: Graph, arguments: list[DType], result: DType) -> bool:
    return [node.dtype for node in (*callee.inputs, *callee.outputs)] == [*arguments, result]


def program_faults(program: Program) -> list[str]:
    """What is wrong with its loops at the sizes at hand, each in its first and last turn."""
    written: set[int] = set()
    found: list[str] = []
    for leaf, around in _nested(program.body, ()):
        if isinstance(leaf, Compute):
            found += _compute_faults(program, leaf)
        for access in accesses(leaf):
            found += _access_faults(program, leaf, access, around)
        for load in leaf.loads:
            is_temporary = program.buffers[load.buffer].space in (Space.HEAP, Space.TILE)
            if is_temporary and load.buffer not in written:
                found.append(f"buffer {load.buffer} is loaded before it is stored")
        for sink in leaf.sinks:
            if program.buffers[sink.buffer].space in (Space.ARGUMENT, Space.IOTA):
                found.append(f"buffer {sink.buffer} may not be stored to")
            written.add(sink.buffer)
        if any(loop.is_parallel for loop in around[1:]):
            found.append("a parallel loop is inside another loop")
    return found


def _nested(
    statements: Sequence[Statement], around: tuple[For, ...]
) -> Iterator[tuple[Leaf, tuple[For, ...]]]:
    for statement in statements:
        if isinstance(statement, For):
            yield from _nested(statement.body, (*around, statement))
        else:
            yield statement, around


def _compute_faults(program: Program, loop: Compute) -> Iterator[str]:
    graph = loop.graph
    nodes = (*graph.inputs[: len(graph.inputs) - len(loop.tables)], *graph.outputs)
    names = [program.dtype_of(access).name for access in accesses(loop)]
    if [node.dtype.name for node in nodes] != names or len(graph.outputs) != len(loop.sinks):
        yield f"a graph of {nodes} has buffers of {names}"
    if (loop.reduced_axis is None) == any(sink.combine for sink in loop.sinks):
        yield "a loop has a reduced axis or a sink that reduces, but not both"


def _access_faults(
    program: Program, leaf: Leaf, access: Access, around: Sequence[For]
) -> Iterator[str]:
    buffer = program.buffers[access.buffer]
    if len(access.index) != len(buffer.shape):
        yield f"buffer {access.buffer} has {len(buffer.shape)} axes, not {len(access.index)}"
        return
    if buffer.strides is None or buffer.space is Space.IOTA:
        return
    strides = [*map(hint, program.strides_of(access, len(leaf.extents)))]
    low, high = _reach([*map(hint, buffer.shape)], [*map(hint, buffer.strides)])
    for is_last in (False, True):
        numbers = [program.offset_of(access), *leaf.extents]
        turns: list[int] = []
        for loop in reversed(around):
            turn = loop.extent - 1 if is_last else 0
            numbers = [substituted(number, loop.variable, turn) for number in numbers]
            turns = [*(substituted(count, loop.variable, turn) for count in turns), loop.extent]
        if 0 in map(hint, turns):
            continue
        offset, *extents = map(hint, numbers)
        first, last = _reach(extents, strides)
        if min(extents, default=1) < 1 or offset + first < low or offset + last > high:
            yield f"a loop over {extents} leaves buffer {access.buffer}"


def _reach(extents: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(extents, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
