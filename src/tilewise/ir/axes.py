"""The nodes that are not element-wise.

A traced graph has ops along axes, whose attribute is an `Along`, and which know no shape. Once the
shapes are known, each becomes element-wise ops and the kinds of node here. `ir/index_map.py` has
the attributes of views and concats. A reduction's axis is negative: counted from the right.

The order of a reduction is part of its meaning, so that every device gives the same bits:

1. The axis is cut into blocks of BLOCK elements.
2. Element j of a block goes to lane j mod LANES. Each lane starts at the identity, and takes its
   elements in order.
3. The lanes are halved until one is left: lane i takes lane i + 8, then i + 4, i + 2 and i + 1.
4. Neighbouring blocks are paired, then those pairs, and so on. One with no partner moves up.

So any aligned run of 2**k blocks can be reduced apart, by another thread or on a GPU.

A scan takes its elements one after another, from the first.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tilewise.ir.dtypes import FLOATS, DType, Shape
from tilewise.ir.index_map import View
from tilewise.ir.node import Node, constant

# Four float64 vectors of AVX2, which hide the adder's latency. More would spill.
LANES = 16
# A lane then adds 16 elements in a row, as one of NumPy's pairwise sum does.
BLOCK = 256

REDUCE = "REDUCE"
VIEW = "VIEW"
CONCAT = "CONCAT"
IOTA = "IOTA"
# Its attribute is a `Reduce`, whose axis keeps its size.
SCAN = "SCAN"
GATHER = "GATHER"
# Where in memory the elements of a view lie. `schedule/addresses.py` makes these of gathers.
ADDRESS = "ADDRESS"
SHAPED = (REDUCE, VIEW, CONCAT, IOTA, SCAN, GATHER)
# Their operands are needed in their attribute's shape, and their results are always stored.
COMBINING = (REDUCE, SCAN)


class Along(NamedTuple):
    # As the user wrote them. None: all.
    axes: tuple[int, ...] | None
    keepdims: bool
    # None: the kernel's.
    precision: str | None
    # For an op that rearranges: its NumPy function and arguments, as text.
    how: str = ""


class Combine(StrEnum):
    ADD = "add"
    MULTIPLY = "multiply"
    # On floats, these two pass over NaN, and may give either zero.
    MAX = "max"
    MIN = "min"

    def identity(self, dtype: DType) -> Node:
        if self in (Combine.ADD, Combine.MULTIPLY):
            return constant(self is Combine.MULTIPLY, dtype)
        if dtype in FLOATS:
            return constant(-np.inf if self is Combine.MAX else np.inf, dtype)
        return constant(np.iinfo(dtype).min if self is Combine.MAX else np.iinfo(dtype).max, dtype)

    def rounds(self, dtype: DType) -> bool:
        """Whether the order matters."""
        return dtype in FLOATS and self in (Combine.ADD, Combine.MULTIPLY)


class Reduce(NamedTuple):
    """The operand, broadcast to `shape`, is combined along one axis, which stays with size 1."""

    combine: Combine
    shape: Shape
    axis: int


class Gather(NamedTuple):
    """A view of the first operand, moved along `axes` by the others, which are within range."""

    view: View
    axes: tuple[int, ...]
    # Whether neighbouring elements often have one index, as in a search for sorted values.
    are_alike: bool


class Iota(NamedTuple):
    """The int64 array `first + sum(index * step)`. Code gets these numbers only when it runs."""

    first: int
    shape: Shape = ()
    steps: Shape = ()
