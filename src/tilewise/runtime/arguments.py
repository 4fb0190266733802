"""What an argument's type is, and how host data of any kind becomes a plain NumPy array."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.dtypes import Array, as_dtype
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, scalar_operand
from tilewise.schedule.layout import Layout

_PLAIN_UFUNC_RULE = np.ndarray.__array_ufunc__


class Placed(NamedTuple):
    """An argument as a GPU would get it."""

    layout: Layout
    # Its address modulo the size of a vector. None: a scalar, which is passed by value.
    misalignment: int | None = 0


class _Frameworks:
    """All that the runtime asks about other libraries' arrays. `tilewise.frameworks` answers."""

    # (kernel, arguments, out), for a call that is not all NumPy arrays and Python scalars.
    call: Callable[[Any, Sequence[Any], tuple[Any, ...] | None], Any]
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
    if isinstance(value, list | tuple):
        _check_items(value)
    elif not isinstance(value, np.ndarray | np.generic):
        _check_is_not_lazy(value)
    elif isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not _PLAIN_UFUNC_RULE:
        raise BadTypeError(
            f"A {type(value).__name__} has rules of its own for arithmetic, such as units, which "
            "a kernel would ignore. Pass np.asarray of it."
        )
    array = _as_array(value)
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise BadTypeError(
            f"Tilewise can't read a {type(value).__name__} as numbers. Pass a dense array, a list "
            "of numbers or a scalar."
        )
    return array


def _as_array(value: Any) -> Array:
    # Where an object offers both, NumPy's own protocol also carries bfloat16.
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    try:
        return np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except ValueError as error:
        raise BadValueError(f"An argument is not a rectangular array: {error}") from None
    except (BufferError, RuntimeError, TypeError) as error:
        raise BadTypeError(f"NumPy can't read this {type(value).__name__}: {error}") from None


def _check_items(sequence: list[Any] | tuple[Any, ...]) -> None:
    """NumPy would drop the mask of an array inside a list without a word."""
    waiting, seen = [sequence], {id(sequence)}
    while waiting:
        items = waiting.pop()
        kinds = set(map(type, items))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            raise BadTypeError(
                "A list holds masked arrays, whose masks would be lost. Join them with np.ma.stack."
            )
        if any(issubclass(kind, list | tuple) for kind in kinds):
            inner = {id(it): it for it in items if isinstance(it, list | tuple)}
            waiting += [it for address, it in inner.items() if address not in seen]
            seen.update(inner)


def _check_is_not_lazy(value: Any) -> None:
    has_graph = getattr(value, "__dask_graph__", None)
    if has_graph is not None and has_graph() is not None:
        raise BadTypeError(
            f"Reading this lazy {type(value).__name__} would compute all of it. Pass the Dask "
            "array that it holds, or compute it first."
        )
