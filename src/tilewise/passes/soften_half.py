"""float16 conversions in integer arithmetic, for processors that have no instruction for them."""

from tilewise.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT16
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.floats import flip_sign, is_nan
from tilewise.ops.numerics.value import Value, select

_DROPPED_BITS = 23 - 10
_BIAS_DIFFERENCE = 127 - 15
_INFINITY = 0x7C00


def soften_half(graph: Graph) -> Graph:
    def soften(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == Primitive.CONVERT and node.dtype == FLOAT16:
            return _narrow(Value(*args)).node
        if node.op == Primitive.CONVERT and args[0].dtype == FLOAT16:
            return _widen(Value(*args)).node
        if isinstance(node.attribute, Graph):
            return Node(node.op, node.dtype, args, soften_half(node.attribute))
        return node.with_args(args)

    return graph.rewrite(soften)


def _widen(x: Value) -> Value:
    bits = x.view(UINT16).to(INT32)
    magnitude = bits & 0x7FFF
    moved = magnitude << _DROPPED_BITS
    finite = moved.view(FLOAT32) * 2.0**_BIAS_DIFFERENCE
    special = (moved | 0x7F800000).view(FLOAT32)
    return flip_sign(select(magnitude < _INFINITY, finite, special), (bits ^ magnitude) << 16)


def _narrow(x: Value) -> Value:
    size = abs(x)
    rebiased = size.bits - (_BIAS_DIFFERENCE << 23)
    normal = (rebiased + 0xFFF + ((rebiased >> _DROPPED_BITS) & 1)) >> _DROPPED_BITS
    # Floats next to 0.5 are spaced as float16's subnormals are.
    subnormal = (size + 0.5).bits - size.like(0.5).bits
    magnitude = select(size < 2.0**-14, subnormal, select(size < 2.0**16, normal, _INFINITY))
    magnitude = select(is_nan(x), 0x7E00, magnitude)
    return (magnitude | ((x.bits >> 16) & 0x8000)).to(UINT16).view(FLOAT16)
