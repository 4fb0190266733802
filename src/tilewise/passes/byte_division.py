"""A byte over a constant, as in `image / 255`, by two products, which are much quicker."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from tilewise.ir.dtypes import INT8, UINT8, DType
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.floats import split_constant
from tilewise.ops.numerics.value import Value, fma

# Far from any underflow or overflow of the reciprocal's two words.
_LARGEST_DIVISOR = 2.0**40


def byte_quotient(dividend: Node, divisor: Node) -> Node | None:
    """None unless the products give the very bits of the division, for each of the bytes."""
    source = dividend
    while source.op == Primitive.CONVERT and source.dtype not in (INT8, UINT8):
        # Through a narrow or unsigned integer, a value may wrap around.
        if source.dtype.kind != "f" and (source.dtype.kind != "i" or source.dtype.itemsize < 2):
            return None
        [source] = source.args
    if source.dtype not in (INT8, UINT8) or divisor.op != CONSTANT:
        return None
    if words := _reciprocal(float(constant_value(divisor)), dividend.dtype):
        return fma(Value(dividend), words[0], Value(dividend) * words[1]).node
    return None


@lru_cache(maxsize=64)
def _reciprocal(divisor: float, dtype: DType) -> list[float] | None:
    # With a positive divisor, zero keeps its sign.
    if not 1 / _LARGEST_DIVISOR < divisor < _LARGEST_DIVISOR:
        return None
    head, tail = split_constant(1 / Fraction(divisor), dtype, 2)
    for byte in map(dtype.type, range(1, 256)):
        quotient = byte / dtype.type(divisor)
        unrounded = Fraction(head) * int(byte) + Fraction(float(byte * dtype.type(tail)))
        low, high = (
            Fraction(float(np.nextafter(quotient, dtype.type(it)))) for it in (0, math.inf)
        )
        if not low < 2 * unrounded - Fraction(float(quotient)) < high:
            return None
    return [head, tail]
