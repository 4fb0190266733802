"""What a loop's code knows of each operand."""

from enum import Enum
from typing import NamedTuple

from tilewise.ir.dtypes import DType


class Pattern(Enum):
    """Where an operand keeps a vector of neighbouring columns."""

    VALUE = "one value for the whole loop, passed in place of an address"
    UNIFORM = "one value for the whole loop"
    PER_ROW = "one value for each row"
    DENSE = "side by side through the whole loop"
    DENSE_ROWS = "side by side within each row"
    STRIDED = "any number of bytes apart"
    TABLE = "nowhere: it is a table to look values up in"


class Operand(NamedTuple):
    pattern: Pattern
    # In the array's own byte order.
    dtype: DType
    # Whether the address is itself the value.
    is_iota: bool = False
