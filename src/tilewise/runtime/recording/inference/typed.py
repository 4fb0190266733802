"""What is known of a value before it is computed: its kind, dtype, shape and strides."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewise.ir.dtypes import BOOL, FLOAT64, INT64, Array, DType, Shape
from tilewise.ir.layout import dense_layout, memory_order
from tilewise.ir.symbols import Size, hint

# NumPy is asked about arrays whose sizes are cut to this, so its answers hold from here on.
SMALLEST_SYMBOL = 3


class Typed(NamedTuple):
    """Its strides are those that NumPy would give. They and its sizes may be symbols."""

    # np.ndarray for any library's array, else the type of a NumPy scalar or of a Python number.
    # `Size` for an index or a length that varies, which is then the one size of the shape.
    kind: type
    dtype: DType
    shape: Shape
    strides: Shape


NUMBER_TYPES = {
    kind: Typed(kind, dtype, (), ())
    for kind, dtype in ((bool, BOOL), (int, INT64), (float, FLOAT64))
}
# Equal tuples that are one object compare at once.
_typed: Callable[..., Typed] = lru_cache(maxsize=1024)(Typed)


def typed_of(array: Any) -> Typed:
    if isinstance(array, np.ndarray):
        return _typed(np.ndarray, array.dtype, array.shape, array.strides)
    if type(array) in NUMBER_TYPES:  # As `np.count_nonzero` may give.
        return NUMBER_TYPES[type(array)]
    return _typed(type(array), array.dtype, (), ())


def has_symbols(typed: Typed) -> bool:
    return Size in map(type, typed.shape + typed.strides)


def _mapped(typed: Typed, convert: Callable[[int], int]) -> Typed:
    kind, dtype, shape, strides = typed
    return Typed(kind, dtype, tuple(map(convert, shape)), tuple(map(convert, strides)))


def hinted(typed: Typed) -> Typed:
    """With the numbers of the call at hand, and no guard for them."""
    return _mapped(typed, hint) if has_symbols(typed) else typed


def fixed(typed: Typed) -> Typed:
    """With the numbers of the call at hand, which a replay must then have too."""
    return _mapped(typed, operator.index)


def fitted(expected: Typed, actual: Typed) -> Typed:
    """The type of a real array, in the symbols of the type that it was expected to have."""
    if not has_symbols(expected):
        return actual
    if hinted(expected).shape == actual.shape:
        order = memory_order(actual.shape, [actual.strides])
        for strides in (
            expected.strides,
            dense_layout(actual.dtype, expected.shape, order).strides,
        ):
            if lies_as(actual, tuple(map(hint, strides))):
                return actual._replace(shape=expected.shape, strides=strides)
    fixed(expected)
    return actual


def size_of(typed: Typed) -> int:
    return math.prod(typed.shape)


def lies_as(typed: Typed, strides: Shape) -> bool:
    axes = zip(typed.shape, typed.strides, strides, strict=True)
    return 0 in typed.shape or all(size == 1 or own == step for size, own, step in axes)


def is_contiguous(typed: Typed) -> bool:
    return lies_as(typed, dense_layout(typed.dtype, typed.shape).strides)


def is_dense(typed: Typed) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return lies_as(typed, dense_like(typed).strides)


def dense_like(typed: Typed) -> Typed:
    """The same, with no gaps and no repeated elements."""
    order = memory_order(typed.shape, [typed.strides])
    # Entries tell dtypes by their identity, and this method makes a new one.
    dtype = typed.dtype if typed.dtype.isnative else typed.dtype.newbyteorder("=")
    return Typed(typed.kind, *dense_layout(dtype, typed.shape, order))


def ghost(typed: Typed) -> Array:
    """An array with no memory behind it. To read one of its elements would crash."""
    return as_strided(np.empty(1, typed.dtype), typed.shape, typed.strides)


def whole_of(array: Any) -> Any:
    """The array whose memory a view shows, or else the array itself."""
    return array.base if isinstance(array.base, np.ndarray) else array
