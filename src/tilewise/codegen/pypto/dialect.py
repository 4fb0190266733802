"""A tile program within what PyPTO's functions take, which is less than the chip can do.

Scalars come second, bool has only `and` and `not`, comparisons are on floats, and casts go
between certain pairs of dtypes.
"""

from collections.abc import Mapping

from tilewise.codegen.pypto.limits import BYTES, CASTS, NUMBERS
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Shape,
)
from tilewise.ir.node import CONSTANT, Node, constant, constant_value
from tilewise.ops.traced import CAST
from tilewise.schedule.on_chip.program import ACCUMULATE, COUNT, FILL, TileProgram, count_behind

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


class Dialect:
    def __init__(self, program: TileProgram, extents: Shape, scalars: Mapping[Node, Array]) -> None:
        self._program, self._extents = program, extents
        self._new = {node: constant(value, node.dtype) for node, value in scalars.items()}
        self._new |= {node: node for node in program.loads}

    def translate(self, node: Node) -> Node:
        """Call it on each node of the program, arguments first. Scalars become constants."""
        args = tuple(self._new[arg] for arg in node.args)
        if node.op in (COUNT, ACCUMULATE):
            # PyPTO combines a reduction's tiles by itself.
            new = args[0] if args else node
        elif node.op == CAST:
            new = _cast(args[0], node.dtype, node.attribute)
        else:
            new = self._op(node.with_args(args), self._program.footprints[node].axes)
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
        if (
            name in _MIRRORED
            and dtype != FLOAT16
            and (dtype.itemsize <= 2 or any(map(self._is_small_count, args)))
        ):
            args = tuple(_cast(count_behind(arg) or arg, FLOAT32) for arg in args)
        if args[0].op == CONSTANT:
            if name in _MIRRORED or name in _COMMUTING:
                name, args = _MIRRORED.get(name, name), args[::-1]
            else:
                args = (Node(FILL, args[0].dtype, args[:1], axes), *args[1:])
        return Node(name, node.dtype, args, node.attribute)

    def _is_small_count(self, node: Node) -> bool:
        """Float32 holds it exactly, and no integer rounds onto it or past it."""
        count = count_behind(node)
        return count is not None and count.attribute.reach(self._extents) < 2**24


def _are_tiles(args: tuple[Node, ...]) -> bool:
    return all(arg.op != CONSTANT for arg in args)


def _cast(value: Node, dtype: DType, rounding: str = "rint") -> Node:
    source = value.dtype
    if source == dtype:
        return value
    if value.op == CONSTANT:
        return constant(constant_value(value), dtype)
    if source == BOOL:
        held = dtype if dtype in NUMBERS else FLOAT16
        return _cast(Node("where", held, (value, constant(1, held), constant(0, held))), dtype)
    if dtype == BOOL:
        number = value if source == FLOAT16 else _cast(value, FLOAT32)
        return Node("not_equal", BOOL, (number, constant(0, number.dtype)))
    if dtype in BYTES and source not in FLOATS:
        return _cast(_cast(_low_byte(value, dtype), FLOAT16), dtype, "trunc")
    if dtype in BYTES and source != FLOAT16:
        return _cast(_cast(_whole(value, rounding), FLOAT16), dtype, "trunc")
    if source in CASTS and dtype in CASTS and dtype not in CASTS[source]:
        between = FLOAT16 if source in BYTES else FLOAT32
        between = INT32 if (source, dtype) == (INT64, INT16) else between
        if between not in (source, dtype):
            return _cast(_cast(value, between), dtype, rounding)
    return Node(CAST, dtype, (value,), rounding)


def _whole(value: Node, rounding: str) -> Node:
    """In float32. A whole number passes through float16 to the right byte, or saturates."""
    wide = _cast(value, FLOAT32)
    if rounding in _WHOLE:
        return Node(_WHOLE[rounding], FLOAT32, (wide,))
    return _cast(_cast(wide, INT32, rounding), FLOAT32)


def _low_byte(value: Node, dtype: DType) -> Node:
    """What an integer wraps to, in int16: the widest type with bitwise ops on every chip."""
    byte = Node("bitwise_and", INT16, (_cast(value, INT16), constant(255, INT16)))
    if dtype == UINT8:
        return byte
    sign = constant(128, INT16)
    return Node("subtract", INT16, (Node("bitwise_xor", INT16, (byte, sign)), sign))
