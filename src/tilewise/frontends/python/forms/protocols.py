"""NumPy's override protocols and Python's syntax on a traced value, each sent to its form."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python import forms
from tilewise.frontends.python.forms.conversions import astype
from tilewise.frontends.python.forms.creation import STAND_INS as STAND_INS
from tilewise.frontends.python.forms.creation import is_spelled_out, literal
from tilewise.frontends.python.forms.gathers import by_arrays, has_indices
from tilewise.frontends.python.forms.grids import GRID_STAND_INS as GRID_STAND_INS
from tilewise.frontends.python.forms.masks import assign_masked, masked, refuse_parts, store
from tilewise.frontends.python.forms.neighbours import outer
from tilewise.frontends.python.forms.products import matmul
from tilewise.frontends.python.forms.rearranging import SHARING
from tilewise.frontends.python.forms.refusals import (
    INDEX_MESSAGE,
    refuse,
    refuse_attribute,
    refuse_operand,
)
from tilewise.frontends.python.forms.registry import sharing
from tilewise.frontends.python.forms.scipy_special import is_scipys, scipy_form
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ir.dtypes import BOOL, DType, as_dtype
from tilewise.ops import promotion
from tilewise.ops.registry import OPS
from tilewise.ops.traced import NUMPY_ATTRIBUTES, NUMPY_FORMS, Traced, apply

for _module in pkgutil.iter_modules(forms.__path__):
    importlib.import_module(f"{forms.__name__}.{_module.name}")

_MEASURES = ("shape", "size", "ndim", "len", "iter", "nbytes")
# Keywords of every ufunc that change no value.
_HARMLESS = ("casting", "order", "subok")


@cache
def _ops_by_ufunc() -> dict[str, str]:
    return {op.ufunc: op.name for op in OPS.values() if op.ufunc}


def _ufunc_form(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "outer":
        return partial(outer, ufunc)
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
    return [*(astype(operand, dtype) for operand in operands[:count]), *operands[count:]]


def call_ufunc(_: Traced, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    function = _ufunc_form(ufunc, method)
    if method != "__call__":
        return function(*operands, **options)
    if ufunc.signature and "where" in options:
        raise BadTypeError(f"np.{ufunc.__name__} takes no where=.")
    if ufunc.__name__ == "vecdot":
        function = partial(function, axis=options.pop("axis", -1))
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


def _call(name: str, function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
    first = next(iter((*operands, *options.values())), None)
    if name in _MEASURES:
        refuse_parts(first)
    result = function(*operands, **options)
    return sharing(result, first, SHARING[name]) if name in SHARING else result


def call_function(_: Traced, function: Any, __: object, operands: Any, options: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return _call(name, NUMPY_FORMS.get(name) or refuse(f"np.{name}"), *operands, **options)


def attribute(value: Traced, name: str) -> Any:
    if value.weak and not name.startswith("_") and (hasattr(int, name) or hasattr(float, name)):
        value.guard_value()
    if method := NUMPY_FORMS.get(f".{name}"):
        return partial(_call, name, method, value)
    return _call(name, NUMPY_ATTRIBUTES.get(name) or refuse_attribute(name), value)


def length(x: Traced) -> Any:
    return _call("len", NUMPY_FORMS["len"], x)


def iterate(x: Traced) -> Any:
    return iter(_call("iter", lambda value: list(NUMPY_FORMS["iter"](value)), x))


def copy(x: Traced, *_: object) -> Any:
    return x if x.weak else x.copy()


def matrix_product(left: Any, right: Any) -> Any:
    return matmul("@", left, right)


def reflected_matrix_product(right: Any, left: Any) -> Any:
    return matmul("@", left, right)


def matrix_product_in_place(*_: object) -> None:
    raise UnsupportedError("@= can't be used inside a kernel. Write a[...] = a @ b.")


def other_operand(value: Any) -> Traced:
    if is_spelled_out(value):
        return literal(np.array(value))  # type: ignore[no-any-return]
    refuse_operand(value)


def _is_whole(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is ... or (type(part) is slice and part.start is part.stop is part.step is None)
        for part in parts
    )


def _names_all_of(x: Traced, index: Any) -> bool:
    """Whether the index names the whole of x.

    An index that NumPy would refuse takes the long way, to its error. x[:] needs no rank.
    """
    parts = index if isinstance(index, tuple) else (index,)
    ellipses = sum(part is ... for part in parts)
    slices = len(parts) - ellipses
    return _is_whole(parts) and ellipses < 2 and (slices < 2 or slices <= rank_of(x))


def _mask_in(index: Any) -> tuple[Traced, int | None] | None:
    """The one array in an index of whole axes, and the axis where it starts. None: at the end."""
    parts = index if isinstance(index, tuple) else (index,)
    for place, part in enumerate(parts):
        if isinstance(part, Traced) and part.is_pythons:
            if not part.weak:
                part.guard_value()  # A tuple of indices.
        elif isinstance(part, Traced):
            before, after = parts[:place], parts[place + 1 :]
            is_at_end = any(part is ... for part in before)
            is_alone = _is_whole(before + after) and not (is_at_end and after)
            if is_alone and (part.recorder or part.dtype == BOOL):
                return part, None if is_at_end else place
            part.guard_value(INDEX_MESSAGE)  # Or it is one of NumPy's integers.
    return None


def subscript(x: Traced, index: Any) -> Any:
    if x.weak:
        raise BadTypeError("A Python number can't be indexed. Pass an array in its place.")
    if _names_all_of(x, index):
        return x
    parts = index if isinstance(index, tuple) else (index,)
    if has_indices(parts):
        return by_arrays(x, parts)
    mask = _mask_in(index)
    if mask is not None:
        return masked(x, *mask)
    # With an ellipsis, even one element is a view.
    has_ellipsis = isinstance(index, tuple) and any(part is ... for part in index)
    return sharing(NUMPY_FORMS["[]"](x, index), x, "always" if has_ellipsis else "unless scalar")


def assign(x: Traced, index: Any, value: Any) -> None:
    if _names_all_of(x, index):
        store(x, value, "item")
    elif mask := _mask_in(index):
        assign_masked(x, *mask, value)
    else:
        store(sharing(NUMPY_FORMS["[]"](x, index), x, "always"), value, "item")
