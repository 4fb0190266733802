"""Calls whose arguments are not all NumPy arrays and Python scalars."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.dtypes import as_dtype
from tilewise.ops.promotion import Operand
from tilewise.ops.tracing import Traced, as_traced, inline, scalar_operand

if TYPE_CHECKING:
    from tilewise.runtime.kernel import Kernel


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


def as_host_argument(value: Any) -> Any:
    """A plain NumPy array, or a plain Python scalar."""
    if is_python_scalar(value):
        return (
            value if type(value) is bool else int(value) if isinstance(value, int) else float(value)
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise BadValueError(f"An argument is not a rectangular array: {error}") from None


def call_with_other_kinds(
    kernel: "Kernel", arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if any(isinstance(argument, Traced) for argument in arguments):
        return _call_inside_kernel(kernel, arguments, out)
    for target in out or ():
        if not isinstance(target, np.ndarray):
            raise BadTypeError(f"out= must be an array, not a {type(target).__name__}.")
    plain_out = None if out is None else tuple(map(np.asarray, out))
    results = kernel(*map(as_host_argument, arguments), out=plain_out)
    if out is not None:
        return out if isinstance(results, tuple) else out[0]
    if all(map(np.isscalar, arguments)):
        return tuple(it[()] for it in results) if isinstance(results, tuple) else results[()]
    return results


def _call_inside_kernel(
    kernel: "Kernel", arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    if out is not None:
        raise BadTypeError("out= can't be used inside a kernel. Return the value instead.")
    values = [as_traced(argument) for argument in arguments]
    signature = kernel._signature_for(values)
    results = inline(signature.graph, values, kernel._precision)
    return tuple(results) if signature.returns_tuple else results[0]
