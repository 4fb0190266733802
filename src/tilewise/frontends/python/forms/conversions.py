"""NumPy's ways to convert an array, to make one like it, and to ask for its type."""

from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python.forms.registry import composition, filled, form, sharing, to
from tilewise.ir.dtypes import BOOL, FLOATS, INT32, INT64, INTEGERS, UINT32, UINT64, DType, as_dtype
from tilewise.ops.conversions import cast, reinterpret
from tilewise.ops.definitions import where
from tilewise.ops.traced import NUMPY_ATTRIBUTES, NUMPY_FORMS, Traced, apply, as_traced


@composition
def astype(x: Any, dtype: DType) -> Traced:
    """NumPy's `astype`.

    C leaves a float past an integer type's range undefined. On x86, NumPy wraps it around.
    """
    value = as_traced(x)
    if value.dtype in FLOATS and dtype == UINT64:
        return where(value < 0, cast(cast(value, INT64), dtype), cast(value, dtype))
    if value.dtype in FLOATS and dtype in INTEGERS and (dtype.itemsize < 4 or dtype == UINT32):
        value = cast(value, INT64 if dtype == UINT32 else INT32)
    return cast(value, dtype)


@form(".astype", "astype")
def _astype(
    x: Traced,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: Any = None,
) -> Traced:
    wanted = as_dtype(dtype)
    if casting != "unsafe" and not np.can_cast(x.dtype, wanted, casting):
        raise BadTypeError(
            f"astype can't convert {x.dtype.name} to {wanted.name} with casting={casting!r}. "
            "Leave that out to convert anyway."
        )
    return x if not copy and x.dtype == wanted else astype(x, wanted)


@form(".view")
def _view(x: Traced, dtype: Any = None) -> Traced:
    return x if dtype is None else sharing(reinterpret(x, as_dtype(dtype)), x, "always")


@form(".copy", "copy")
def _copy(a: Traced, order: Any = "K", subok: bool = False) -> Traced:
    return apply("duplicate", a)


def assignable(value: Any, dtype: DType) -> Traced:
    """As `y[...] = value` converts it, which refuses a Python integer that doesn't fit."""
    given = as_traced(value)
    return astype(to(given, dtype) if given.weak and given.dtype in INTEGERS else given, dtype)


@composition
def _full_like(model: Any, value: Any, dtype: DType | None) -> Traced:
    like = cast(model, as_traced(model).dtype if dtype is None else dtype)
    return filled(like, assignable(value, like.dtype))


@form("full_like")
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    if shape is not None:
        raise UnsupportedError(
            "zeros_like and its like can't take shape= inside a kernel. Write "
            "np.zeros(shape, x.dtype)."
        )
    return _full_like(a, fill_value, None if dtype is None else as_dtype(dtype))


def _constant_like(value: int, a: Any, *options: Any, **named: Any) -> Traced:
    return full_like(a, value, *options, **named)


def _as_example(value: Any) -> Any:
    """A number or a dtype that NumPy promotes as it would the value."""
    if not isinstance(value, Traced):
        return value
    return value.dtype.type(0).item() if value.weak else value.dtype


NUMPY_ATTRIBUTES.update(
    real=lambda x: x,
    imag=partial(_constant_like, 0),
    itemsize=lambda x: x.dtype.itemsize,
)
NUMPY_FORMS.update(
    dict.fromkeys(("zeros_like", "empty_like", "imag"), partial(_constant_like, 0)),
    ones_like=partial(_constant_like, 1),
    real=lambda val: val,
    real_if_close=lambda a, tol=None: a,
    isreal=lambda x: full_like(x, True, BOOL),
    iscomplex=lambda x: full_like(x, False, BOOL),
    isrealobj=lambda x: True,
    iscomplexobj=lambda x: False,
    result_type=lambda *given: np.result_type(*map(_as_example, given)),
    can_cast=lambda from_, *rest, **named: np.can_cast(from_.dtype, *rest, **named),
)
NUMPY_FORMS[".conj"] = NUMPY_FORMS[".conjugate"] = lambda x: x
