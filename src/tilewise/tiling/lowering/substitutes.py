"""What stands in for an op that a chip lacks: a graph of other ops."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from tilewise.ir.dtypes import BOOL, FLOATS, INTEGERS, DType
from tilewise.ir.graph import Graph, substitute
from tilewise.ir.node import CONSTANT, INPUT, Node, input_node
from tilewise.ir.primitives import Primitive
from tilewise.ops.registry import Precision
from tilewise.ops.traced import CAST, REINTERPRET, Traced
from tilewise.passes.expand import expand
from tilewise.tiling.lowering.compositions import COMPOSITIONS

# A constant operand, which may pick a shorter formula, or else the operand's dtype.
Operands: TypeAlias = tuple[Node | DType, ...]

_OP_OF_PRIMITIVE: dict[str, str] = {
    Primitive.NEGATE: "negative",
    Primitive.RINT: "round",
    Primitive.SELECT: "where",
    Primitive.AND: "bitwise_and",
    Primitive.OR: "bitwise_or",
    Primitive.XOR: "bitwise_xor",
    Primitive.SHIFT_LEFT: "bitwise_left_shift",
    Primitive.SHIFT_RIGHT: "bitwise_right_shift",
    Primitive.BITCAST: REINTERPRET,
}


def _function(operands: Operands, body: Callable[[tuple[Node, ...]], Node]) -> Graph:
    args = tuple(
        operand if isinstance(operand, Node) else input_node(place, operand)
        for place, operand in enumerate(operands)
    )
    return Graph(args, (body(args),))


@lru_cache(maxsize=256)
def composition(name: str, operands: Operands) -> Graph:
    return _function(operands, lambda args: COMPOSITIONS[name](*map(Traced, args)).node)


@lru_cache(maxsize=256)
def expansion(name: str, dtype: DType, operands: Operands, precision: Precision) -> Graph:
    """The op's own expansion, each primitive spelled as the op that it is: the CPU's bits."""
    return _as_ops(expand(_function(operands, lambda args: Node(name, dtype, args)), precision))


def _as_ops(primitives: Graph) -> Graph:
    return primitives.rewrite(_as_op)


def _as_op(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op in (INPUT, CONSTANT):
        return node
    if node.op == Primitive.CONVERT:
        truncates = args[0].dtype in FLOATS and node.dtype in INTEGERS
        return Node(CAST, node.dtype, args, "trunc" if truncates else "rint")
    if node.op == Primitive.RARE:
        # A tile has no branches: both sides are computed.
        ordinary, common, *operands = args
        general = _as_ops(node.attribute)
        [rare] = substitute(general.outputs, dict(zip(general.inputs, operands, strict=True)))
        return Node("where", node.dtype, (ordinary, common, rare))
    is_not = node.op == Primitive.XOR and node.dtype == BOOL and args[1].op == CONSTANT
    if is_not and args[1].attribute:
        return Node("bitwise_invert", BOOL, args[:1])
    return Node(_OP_OF_PRIMITIVE.get(node.op, node.op.lower()), node.dtype, args)
