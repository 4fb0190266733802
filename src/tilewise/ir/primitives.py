"""The primitives: all that a back end must know.

Each is exactly specified by IEEE 754 or by integer arithmetic, which is why every back end gives
the same bits.
"""

from enum import StrEnum
from typing import NamedTuple

from tilewise.ir.graph import Graph


class Primitive(StrEnum):
    ADD = "ADD"
    SUBTRACT = "SUBTRACT"
    MULTIPLY = "MULTIPLY"
    DIVIDE = "DIVIDE"  # Integers truncate; the divisor must be safe.
    FMA = "FMA"
    SQRT = "SQRT"
    NEGATE = "NEGATE"
    ABS = "ABS"
    FLOOR = "FLOOR"
    CEIL = "CEIL"
    TRUNC = "TRUNC"
    RINT = "RINT"

    LESS = "LESS"
    LESS_EQUAL = "LESS_EQUAL"
    EQUAL = "EQUAL"
    # With the attribute MASK, a back end may skip the work on a side that no lane takes.
    SELECT = "SELECT"

    AND = "AND"
    OR = "OR"
    XOR = "XOR"
    SHIFT_LEFT = "SHIFT_LEFT"  # The distance must be below the width.
    SHIFT_RIGHT = "SHIFT_RIGHT"

    BITCAST = "BITCAST"
    # To nearest even into a float; truncating, and only within range, from float to integer.
    CONVERT = "CONVERT"
    # (table, byte): the table is an input of 256 entries, indexed by the byte's bits.
    LOOKUP = "LOOKUP"
    # (index): the attribute holds the bits of a power of two of constants, each as wide as the
    # index, 32 or 64 bits. The index's low bits pick one.
    PICK = "PICK"
    # (address, offset): the element in memory at their sum. The attribute is how many bytes
    # apart neighbouring elements often are, which is 0 or one element's, or else None.
    FETCH = "FETCH"

    # Shorthands. Each is its last operand, which gives the same by other primitives. A back end
    # that has an instruction for it uses that instead.
    # (y, n, _): y * 2**n, rounded once.
    SCALE = "SCALE"
    # (x, _): e and m in x = 2**e * m, for a positive, finite x. The attribute is the least m, in
    # hexadecimal. For another x, back ends differ, so the result must not be used.
    EXPONENT = "EXPONENT"
    MANTISSA = "MANTISSA"
    # (y, x, _): y where x is positive and finite, else log(x).
    LOG_EDGES = "LOG_EDGES"

    # (ordinary, common, *arguments): SELECT between `common` and the attribute, a graph, applied
    # to the arguments. A back end runs that graph only when some lane is not ordinary.
    RARE = "RARE"
    # The attribute, a graph, applied to the arguments. Keeps the code of huge kernels small.
    CALL = "CALL"
    # The identity. No pass looks through it.
    HUB = "HUB"


# The selections inside an op's expansion lack it: their lanes mostly go both ways.
MASK = "mask"
SHORTHANDS = (Primitive.SCALE, Primitive.EXPONENT, Primitive.MANTISSA, Primitive.LOG_EDGES)


class Column(NamedTuple):
    """PICK's attribute, where several tables are read at one index."""

    tables: tuple[tuple[int, ...], ...]
    place: int


TABLE_LENGTH = 256


class Table(NamedTuple):
    """What LOOKUP reads: `function(codes, *scalars)`, so new scalars need no new code."""

    function: Graph
    scalar_inputs: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return TABLE_LENGTH * self.function.outputs[0].dtype.itemsize
