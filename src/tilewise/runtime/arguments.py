"""What an argument's type is, and how host data of any kind becomes a plain NumPy array."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.ir.dtypes import Array, as_dtype
from tilewise.ir.layout import Layout
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, scalar_operand


class Placed(NamedTuple):
    """An argument as a GPU would get it."""

    layout: Layout
    # None: a scalar, which is passed by value.
    address: int | None = 0


class _Frameworks:
    """All that the runtime asks about other libraries' arrays. `tilewise.interop` answers."""

    # (kernel, arguments, out), for a call that is not all NumPy arrays and Python scalars.
    call: Callable[[Any, Sequence[Any], tuple[Any, ...] | None], Any]
    # The same for a kernel that has `inplace` or `labels`.
    call_with_options: Callable[[Any, Sequence[Any], tuple[Any, ...] | None], Any]
    as_array: Callable[[Any], Array]
    place: Callable[[Any], Placed]
    # (a result as a NumPy array, the arguments) to that result as the arguments' kind.
    like: Callable[[Array, Sequence[Any]], Any]


frameworks = _Frameworks()


def is_python_scalar(value: object) -> bool:
    # NumPy's float64 is a subclass of float, yet it is not weak.
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def operand_of(value: Any) -> Operand:
    """The type of a Python scalar, a traced value, or an array of any kind."""
    if is_python_scalar(value):
        return scalar_operand(value)
    if isinstance(value, Traced):
        return Operand(value.dtype, value.weak)
    return Operand(as_dtype(value.dtype))


def host_layout(value: Any) -> Layout:
    """Of a NumPy array. A Python scalar has that of an array of no rank."""
    if is_python_scalar(value):
        return Layout(operand_of(value).dtype, (), ())
    return Layout(value.dtype, value.shape, value.strides)


def as_host_argument(value: Any) -> Any:
    """A plain Python scalar, or a plain NumPy array that shares the value's memory if it can."""
    if is_python_scalar(value):
        if isinstance(value, bool):
            return value
        return int(value) if isinstance(value, int) else float(value)
    return value if type(value) is np.ndarray else frameworks.as_array(value)


def as_example(value: Any) -> Any:
    """A Python scalar, or something with a shape and a dtype. No such array is read or copied."""
    is_typed = hasattr(value, "shape") and hasattr(value, "dtype")
    return value if is_typed else as_host_argument(value)
