"""Checks that a graph of primitives is well formed. The tests put every stage through it."""

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INTEGERS, UINT8, DType
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node
from tilewise.ir.primitives import Primitive as P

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
            return [it.itemsize for it in types] == [own.itemsize]
        case P.CONVERT:
            return len(types) == 1
        case P.LOOKUP:
            return types in ([own, INT8], [own, UINT8]) and node.args[0].op == INPUT
        case P.PICK:
            fits = len(types) == 1 and types[0] in INTEGERS and types[0].itemsize == own.itemsize
            tables = getattr(node.attribute, "tables", [node.attribute])
            return fits and own.itemsize >= 4 and all(len(it).bit_count() == 1 for it in tables)
        case P.RARE:
            return types[:2] == [BOOL, own] and _fits(node.attribute, types[2:], own)
        case P.CALL:
            return _fits(node.attribute, types, own)
        case P.HUB:
            return types == [own]
    return not types and (node.op == CONSTANT or node in graph.inputs)


def _fits(callee: Graph, arguments: list[DType], result: DType) -> bool:
    return [node.dtype for node in (*callee.inputs, *callee.outputs)] == [*arguments, result]
