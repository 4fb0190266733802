"""The table of compositions, and the dtypes that NumPy gives their operands."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._forking import imported
from tilewise.ir.dtypes import BOOL, FLOAT16, FLOAT64, DType, as_dtype, is_bfloat16
from tilewise.ops.promotion import Operand, promoted
from tilewise.ops.registry import Precision
from tilewise.ops.traced import (
    NUMPY_FORMS,
    Sharing,
    Traced,
    apply,
    as_traced,
    at_precision_of,
    current_updater,
    promote,
    recordable,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Pickles hold these names, and call the functions with the arguments that they take today.
_COMPOSITIONS: dict[str, Callable[..., Traced]] = {}


def form(*names: str) -> Callable[[_Function], _Function]:
    """Makes a function the meaning of these names of `NUMPY_FORMS`."""

    def register(function: _Function) -> _Function:
        NUMPY_FORMS.update(dict.fromkeys(names, function))
        return function

    return register


def composition(function: Callable[..., Traced]) -> Callable[..., Traced]:
    """A function that reads dtypes. A recording has one step for it, which serves every dtype.

    Pickles hold its name. Its arguments are positional: traced values, scalars, dtypes, strings
    and None.
    """
    name = function.__name__.strip("_")
    assert name not in _COMPOSITIONS, name
    _COMPOSITIONS[name] = function
    return partial(compose, name)


@recordable
def compose(name: str, *operands: Any, precision: Precision | None = None) -> Traced:
    imported("tilewise.frontends.python.forms.protocols")  # A pickle may be the first to need them.
    with at_precision_of(precision):
        return Traced(_COMPOSITIONS[name](*operands).node)


def sharing(rearranged: Any, base: Any, when: Sharing) -> Any:
    """A value, or a sequence of them, as views of the base."""
    updater = current_updater.get()
    if updater is None or rearranged is base or not isinstance(base, Traced):
        return rearranged
    if isinstance(rearranged, Traced):
        return updater.view(rearranged, base, when)
    return type(rearranged)(updater.view(view, base, when) for view in rearranged)


def to(value: Any, dtype: DType) -> Traced:
    return Traced(promote(as_traced(value), dtype))


def result_type(*values: Any) -> DType:
    return promoted([Operand(value.dtype, value.weak) for value in map(as_traced, values)])


def filled(model: Any, value: Any) -> Traced:
    """`value`, broadcast with the model, in the model's dtype."""
    return apply("where", True, to(value, as_traced(model).dtype), model)


def loop_operands(ufunc: np.ufunc, operands: Sequence[Any]) -> list[Traced]:
    """The operands in the dtypes of the loop that the ufunc would pick."""
    values = list(map(as_traced, operands))
    # bfloat16 promotes as float16 does, but no ufunc of NumPy's own has a loop for it.
    half = promoted([Operand(value.dtype, value.weak) for value in values])
    half = half if is_bfloat16(half) else FLOAT16
    kinds: list[Any] = []
    for value in values:
        if value.weak and value.dtype != BOOL and not all(value.weak for value in values):
            kinds.append(float if value.dtype == FLOAT64 else int)
        elif is_bfloat16(value.dtype):
            kinds.append(FLOAT16 if half == value.dtype else np.dtype(np.float32))
        else:
            kinds.append(value.dtype)
    try:
        dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    except TypeError:
        given = " and ".join(value.dtype.name for value in values)
        raise BadTypeError(
            f"{ufunc.__name__} does not take {given}. Convert with .astype first."
        ) from None
    return [
        to(value, half if dtype == FLOAT16 else as_dtype(dtype))
        for value, dtype in zip(values, dtypes, strict=False)
    ]
