"""float16 conversions in integer arithmetic, for processors that have no instruction for them."""

from functools import cache

from tilewise.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT16, DType
from tilewise.ir.graph import Graph
from tilewise.ops.numerics.floats import flip_sign, is_nan
from tilewise.ops.numerics.value import Value, select, subroutine

_DROPPED_BITS = 23 - 10
_BIAS_DIFFERENCE = 127 - 15
_INFINITY = 0x7C00


@cache
def half_conversion(source: DType) -> Graph:
    """CONVERT from float16 to float32, or back."""
    return subroutine(_widen if source == FLOAT16 else _narrow, source)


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
