"""A tile program within what PyPTO's functions take, which is less than the chip can do.

Scalars come second, bool has only `and` and `not`, comparisons are on floats, and casts go
between certain pairs of dtypes.
"""

from collections.abc import Mapping

from tilewise.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    HALVES,
    INT4,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    Array,
    DType,
)
from tilewise.ir.node import CONSTANT, Node, constant, constant_value
from tilewise.ops.traced import CAST, REINTERPRET
from tilewise.tiling.program import FILL, TileProgram

_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}
_COMMUTING = ("add", "multiply", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor")
_ON_ZERO_AND_ONE = {"bitwise_and": "minimum", "bitwise_or": "maximum", "bitwise_xor": "not_equal"}
_WHOLE = {"rint": "round", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}
_BYTES = (INT8, UINT8)

# The dtypes that PyPTO's reference lists for every chip. Ops that aren't here go unchecked.
_NUMBERS = (*HALVES, FLOAT32, INT16, INT32)
_LISTED: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "minimum", "maximum", "where"), _NUMBERS),
    **dict.fromkeys(_MIRRORED, (FLOAT16, FLOAT32)),
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift"), (INT16, UINT16)),
    REINTERPRET: (),
    CAST: (*_NUMBERS, *_BYTES, INT4, INT64),
}


def unlisted_dtype(node: Node) -> DType | None:
    """A dtype of the node's that PyPTO may refuse."""
    if node.op not in _LISTED:
        return None
    dtypes = (node.args[-1].dtype, node.dtype) if node.op == CAST else (node.args[-1].dtype,)
    return next((dtype for dtype in dtypes if dtype not in _LISTED[node.op]), None)


class Dialect:
    def __init__(self, program: TileProgram, scalars: Mapping[Node, Array]) -> None:
        self._program = program
        self._new = {node: constant(value, node.dtype) for node, value in scalars.items()}
        self._new |= {node: node for node in program.loads}

    def translate(self, node: Node) -> Node:
        """Call it on each node of the program, arguments first. Scalars become constants."""
        args = tuple(self._new[arg] for arg in node.args)
        if node.op == CAST:
            new = _cast(args[0], node.dtype, node.attribute)
        else:
            new = self._op(node.with_args(args), self._program.forms[node].axes)
        self._new[node] = new
        return new

    def _op(self, node: Node, axes: int) -> Node:
        name, args = node.op, node.args
        if name in (FILL, "duplicate", "bitwise_invert") or len(args) == 1:
            return node
        dtype = args[-1].dtype
        if dtype == BOOL and not (name == "bitwise_and" and _are_tiles(args)):
            condition = args[:1] if name == "where" else ()
            numbers = (*condition, *(_cast(arg, FLOAT16) for arg in args[len(condition) :]))
            name = _ON_ZERO_AND_ONE.get(name, name)
            result = Node(name, BOOL if name in _MIRRORED else FLOAT16, numbers)
            return _cast(self._op(result, axes), BOOL)
        if name in _MIRRORED and dtype != FLOAT16 and dtype.itemsize <= 2:
            args = tuple(_cast(arg, FLOAT32) for arg in args)
        if args[0].op == CONSTANT:
            if name in _MIRRORED or name in _COMMUTING:
                name, args = _MIRRORED.get(name, name), args[::-1]
            else:
                args = (Node(FILL, args[0].dtype, args[:1], axes), *args[1:])
        return Node(name, node.dtype, args, node.attribute)


def _are_tiles(args: tuple[Node, ...]) -> bool:
    return all(arg.op != CONSTANT for arg in args)


def _cast(value: Node, dtype: DType, rounding: str = "rint") -> Node:
    source = value.dtype
    if source == dtype:
        return value
    if value.op == CONSTANT:
        return constant(constant_value(value), dtype)
    if source == BOOL:
        held = dtype if dtype in _NUMBERS else FLOAT16
        return _cast(Node("where", held, (value, constant(1, held), constant(0, held))), dtype)
    if dtype == BOOL:
        number = value if source == FLOAT16 else _cast(value, FLOAT32)
        return Node("not_equal", BOOL, (number, constant(0, number.dtype)))
    if source in _BYTES and dtype != FLOAT16:
        return _cast(_cast(value, FLOAT16), dtype, rounding)
    if dtype in _BYTES and source != FLOAT16:
        return _cast(_cast(_byte_in_float32(value, dtype, rounding), FLOAT16), dtype, "trunc")
    no_direct_way = BFLOAT16 in (source, dtype) or (source, dtype) == (INT16, INT32)
    if no_direct_way and FLOAT32 not in (source, dtype):
        return _cast(_cast(value, FLOAT32), dtype, rounding)
    return Node(CAST, dtype, (value,), rounding)


def _byte_in_float32(value: Node, dtype: DType, rounding: str) -> Node:
    """A whole number that float16 turns into the right byte. Floats saturate; integers wrap."""
    if value.dtype in FLOATS:
        wide = _cast(value, FLOAT32)
        if rounding in _WHOLE:
            return Node(_WHOLE[rounding], FLOAT32, (wide,))
        return _cast(_cast(wide, INT32, rounding), FLOAT32)
    lowest = constant(-128 if dtype == INT8 else 0, INT32)
    shifted = Node("subtract", INT32, (_cast(value, INT32), lowest))
    wrapped = Node("bitwise_and", INT32, (shifted, constant(255, INT32)))
    return _cast(Node("add", INT32, (wrapped, lowest)), FLOAT32)
