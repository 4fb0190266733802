"""NumPy's override protocols and Python's syntax on a traced value, each sent to its form."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.ir.dtypes import BOOL, DType, as_dtype
from tilewise.ops import promotion
from tilewise.ops.forms.conversions import astype
from tilewise.ops.forms.masks import assign_masked, masked, store
from tilewise.ops.forms.refusals import GATHER, refuse, refuse_attribute, refuse_operand
from tilewise.ops.forms.registry import form
from tilewise.ops.forms.scipy_special import is_scipys, scipy_form
from tilewise.ops.registry import OPS
from tilewise.ops.traced import NUMPY_FORMS, Traced, apply

# Keywords of every ufunc that change no value.
_HARMLESS = ("casting", "order", "subok")


@cache
def _ops_by_ufunc() -> dict[str, str]:
    return {op.ufunc: op.name for op in OPS.values() if op.ufunc}


def _ufunc_form(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if getattr(np, ufunc.__name__, None) is ufunc:
        op = _ops_by_ufunc().get(name)
        return NUMPY_FORMS.get(name) or (partial(apply, op) if op else refuse(f"np.{name}"))
    if is_scipys(ufunc):
        return scipy_form(name) or refuse(f"scipy.special.{name}")
    refuse(f"The ufunc {name}")


def _in_dtype(ufunc: np.ufunc, dtype: DType, operands: tuple[Any, ...]) -> list[Any]:
    """The operands of a call with `dtype=`, which is the result's."""
    op = OPS.get(_ops_by_ufunc().get(ufunc.__name__, ""))
    tests = (promotion.comparison, promotion.predicate, promotion.logical)
    if dtype == BOOL and (ufunc is np.signbit or (op and op.rule in tests)):
        return list(operands)
    count = 1 if ufunc is np.ldexp else len(operands)
    return [*(astype(it, dtype) for it in operands[:count]), *operands[count:]]


@form("any ufunc")
def _call_ufunc(_: Traced, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    function = _ufunc_form(ufunc, method)
    if method != "__call__":
        return function(*operands, **options)
    targets, mask = options.pop("out", (None,) * ufunc.nout), options.pop("where", True)
    dtype = options.pop("dtype", None)
    if unknown := [name for name in options if name not in _HARMLESS]:
        raise UnsupportedError(
            f"np.{ufunc.__name__} with {unknown[0]}= can't be used inside a kernel. Convert the "
            "operands with .astype."
        )
    results = function(
        *(operands if dtype is None else _in_dtype(ufunc, as_dtype(dtype), operands))
    )
    how = "item" if options.get("casting") == "unsafe" else "out"
    # Without `out`, NumPy leaves the elements outside the mask undefined, so any value will do.
    stored = tuple(
        result if target is None else store(target, result, how, mask)
        for target, result in zip(targets, results if ufunc.nout > 1 else [results], strict=True)
    )
    return stored if ufunc.nout > 1 else stored[0]


@form("any function")
def _call_function(_: Traced, function: Any, __: object, operands: Any, options: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return (NUMPY_FORMS.get(name) or refuse(f"np.{name}"))(*operands, **options)


@form("unknown attribute")
def _unknown_attribute(value: Traced, name: str) -> None:
    is_numbers = not name.startswith("_") and (hasattr(int, name) or hasattr(float, name))
    if is_numbers and value.weak:
        value.need_value()
    refuse_attribute(name)


def _is_whole(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        it is ... or (type(it) is slice and it.start is it.stop is it.step is None) for it in parts
    )


def _mask_in(index: Any) -> Traced | None:
    """The index, if it is an array. Whole axes may follow it."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_array = isinstance(first, Traced) and not first.weak
    if is_array and _is_whole(tuple(rest)) and (first.recorder or first.dtype == BOOL):
        return first  # type: ignore[no-any-return]
    for part in (first, *rest):
        if isinstance(part, Traced) and not part.weak:
            part.need_value(f"Indexing by an array {GATHER}")  # Or it is one of NumPy's integers.
    return None


@form("subscript")
def _subscript(x: Traced, index: Any) -> Any:
    if x.weak:
        raise BadTypeError("A Python number can't be indexed. Pass an array in its place.")
    if _is_whole(index):
        return x
    mask = _mask_in(index)
    return NUMPY_FORMS["[]"](x, index) if mask is None else masked(x, mask)


@form("assignment")
def _assign(x: Traced, index: Any, value: Any) -> None:
    if _is_whole(index):
        if value is not x:  # As at the end of `p[...] -= g`.
            store(x, value, "item")
    elif (mask := _mask_in(index)) is not None:
        assign_masked(x, mask, value)
    else:
        NUMPY_FORMS["[]="](x, index, value)


def _refuse_indexing(*_: object) -> None:
    raise BadTypeError(
        "A kernel sees one element at a time, so it can't index, slice or measure an argument. "
        "Do that outside, and pass the pieces in."
    )


NUMPY_FORMS["any operand"] = refuse_operand
NUMPY_FORMS["@"] = lambda *_: refuse("@")
for _name in ("[]", "[]=", "len", "iter"):
    NUMPY_FORMS.setdefault(_name, _refuse_indexing)
