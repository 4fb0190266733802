"""The reductions as NumPy spells them: `np.sum(x)`, `x.sum()` and `np.add.reduce(x)`."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.forms.conversions import assignable, astype, full_like
from tilewise.frontends.python.forms.functions import into
from tilewise.frontends.python.forms.masks import may_be_part, unmasked
from tilewise.frontends.python.forms.refusals import MASKED_MESSAGE
from tilewise.frontends.python.forms.registry import composition, form, result_type, to
from tilewise.ir.dtypes import BOOL, FLOAT64, FLOATS, as_dtype
from tilewise.ops.along.registry import AXIS_OPS, along, as_axes
from tilewise.ops.conversions import cast
from tilewise.ops.definitions import where
from tilewise.ops.reductions.statistics import real_dtype
from tilewise.ops.traced import NUMPY_FORMS, Traced, apply, as_traced

_Axes = tuple[int, ...] | None

# NumPy's parameters after the array, in order.
_PARAMETERS = {
    **dict.fromkeys(("sum", "prod"), ("axis", "dtype", "out", "keepdims", "initial", "where")),
    "mean": ("axis", "dtype", "out", "keepdims"),
    **dict.fromkeys(("var", "std"), ("axis", "dtype", "out", "ddof", "keepdims")),
    **dict.fromkeys(("max", "min"), ("axis", "out", "keepdims", "initial", "where")),
    **dict.fromkeys(("argmax", "argmin", "any", "all"), ("axis", "out", "keepdims")),
}
# What an element that doesn't count is replaced by, and the op that takes in `initial`.
_NEUTRAL = {"sum": False, "prod": True, "any": False, "all": True}
_STEPS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_BY_UFUNC = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "any",
    "logical_and": "all",
    "logaddexp": "logsumexp",
}
# The default of NumPy's optional keywords, which callers may hand on.
_UNSET = inspect.signature(np.sum).parameters["keepdims"].default


def _moment(name: str, x: Traced, mask: Any, axes: _Axes, keepdims: bool, ddof: Any) -> Traced:
    def total(value: Any, keepdims: bool) -> Traced:
        return along("sum", where(mask, value, 0), axes=axes, keepdims=keepdims)

    wide, ones = to(x, FLOAT64), full_like(x, 1, FLOAT64)
    if name == "mean":
        return cast(total(wide, keepdims) / total(ones, keepdims), real_dtype(x.dtype))
    deviation = where(mask, wide, 0) - total(wide, True) / total(ones, True)
    count = total(ones, keepdims) - ddof
    variance = total(deviation * deviation, keepdims) / apply("relu", count)
    return cast(variance if name == "var" else apply("sqrt", variance), real_dtype(x.dtype))


@composition
def _reduce_where(
    name: str, a: Any, mask: Any, initial: Any, axes: _Axes, keepdims: bool, ddof: Any
) -> Traced:
    """Reduce the elements under a mask, or if the mask is "numbers", those that are not NaN."""
    x, part = unmasked(as_traced(a))
    over = partial(along, axes=axes, keepdims=keepdims)
    if part is not True and (axes is not None or keepdims or name.startswith("arg")):
        raise UnsupportedError(MASKED_MESSAGE)
    if isinstance(mask, str):
        mask = x == x if x.dtype in FLOATS else True
    if part is not True:
        mask = part if mask is True else part & mask
    if mask is True and initial is None:
        return over(name, x, *([ddof] if AXIS_OPS[name].setting else []))
    if name in ("mean", "var", "std"):
        return _moment(name, x, mask, axes, keepdims, ddof)
    if name in _NEUTRAL:
        result = over(name, where(mask, x, _NEUTRAL[name]))
    elif initial is not None:
        result = over(f"{name}:empty", where(mask, x, assignable(initial, x.dtype)))
    elif x.dtype in FLOATS:
        # With no element that counts, NumPy gives NaN or raises an error, which a kernel can't.
        extreme = over(name, where(mask, x, -math.inf if name == "max" else math.inf))
        return where(over("any", where(mask, True, full_like(x, False, BOOL))), extreme, math.nan)
    else:
        raise BadValueError(
            f"The {name} of some of an array's integers has no value if there are none. Write "
            f"np.{name}(x, where=mask, initial=...)."
        )
    if initial is None:
        return result
    return apply(_STEPS[name], result, assignable(initial, result.dtype))


def _reduce(name: str, skips_nan: bool, /, a: Any, *positional: Any, **named: Any) -> Traced:
    parameters = _PARAMETERS.get(name, ())
    if len(positional) > len(parameters) or named.keys() & parameters[: len(positional)]:
        raise BadTypeError(f"{name} is called as {name}({', '.join(parameters)}) inside a kernel.")
    given = dict(zip(parameters, positional, strict=False)) | named
    given = {
        key: option for key, option in given.items() if option is not None and option is not _UNSET
    }
    axes, dtype = as_axes(name, given.pop("axis", None)), given.pop("dtype", None)
    keepdims, out = bool(given.pop("keepdims", False)), given.pop("out", None)
    settings = [given.pop("correction", given.pop("ddof", 0))] if AXIS_OPS[name].setting else []
    mask = given.pop("where", True) if name in (*_NEUTRAL, *_STEPS, "mean", "var", "std") else True
    initial = given.pop("initial", None) if name in _STEPS else None
    if given:
        raise UnsupportedError(
            f"{name} with {', '.join(given)}= can't be used inside a kernel. Leave that out."
        )
    x = a if dtype is None else cast(a, as_dtype(dtype))
    if skips_nan:
        mask = "numbers" if mask is True else apply("logical_and", mask, x == x)
    if mask is True and initial is None and not may_be_part(x):
        result = along(name, x, *settings, axes=axes, keepdims=keepdims)
    else:
        result = _reduce_where(name, x, mask, initial, axes, keepdims, next(iter(settings), 0))
    result = result if dtype is None else cast(result, as_dtype(dtype))
    return into(out[0] if isinstance(out, tuple) else out, result)


def _reduce_by_ufunc(name: str, a: Any, axis: Any = 0, **named: Any) -> Traced:
    return _reduce(name, False, a, axis=axis, **named)


for _name in _PARAMETERS:
    NUMPY_FORMS[_name] = NUMPY_FORMS[f".{_name}"] = partial(_reduce, _name, False)
for _name in ("sum", "prod", "mean", "var", "std", "max", "min"):
    NUMPY_FORMS[f"nan{_name}"] = partial(_reduce, _name, True)
NUMPY_FORMS["amax"], NUMPY_FORMS["amin"] = NUMPY_FORMS["max"], NUMPY_FORMS["min"]
for _ufunc, _name in _BY_UFUNC.items():
    NUMPY_FORMS[f"{_ufunc}.reduce"] = partial(_reduce_by_ufunc, _name)


@form("ptp")
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Traced:
    return into(out, np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims))


@form("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(a != 0, axis, keepdims=keepdims)


@form("allclose")
def _allclose(*operands: Any, **options: Any) -> Any:
    return np.isclose(*operands, **options).all()


@composition
def _as_weight(weights: Any, a: Any) -> Traced:
    x = as_traced(a)
    return to(weights, result_type(to(x, real_dtype(x.dtype)), Traced(as_traced(weights).node)))


@form("average")
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False
) -> Any:
    if weights is None and not returned:
        return np.mean(a, axis, keepdims=keepdims)
    w: Any = _as_weight(full_like(a, 1) if weights is None else weights, a)
    axes = as_axes("average", axis)
    if axes is not None and w.ndim < a.ndim:
        # Its axes are those that are named, in that order.
        own = [axis % a.ndim for axis in axes]
        others = tuple(dimension for dimension in range(a.ndim) if dimension not in own)
        w = np.expand_dims(w.transpose(sorted(range(len(own)), key=own.__getitem__)), others)
    total = np.sum(apply("where", True, w, a), axis, keepdims=keepdims)
    average = np.sum(a * w, axis, keepdims=keepdims) / total
    return (average, total) if returned else average


@composition
def _magnitude(a: Any) -> Traced:
    return abs(astype(a, real_dtype(as_traced(a).dtype)))


@form("linalg.vector_norm")
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    size: Any = _magnitude(x)
    over: dict[str, Any] = {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        return np.sqrt(np.sum(size * size, **over))
    if abs(ord) == math.inf:
        return np.max(size, initial=0, **over) if ord > 0 else np.min(size, **over)
    if ord == 0 or ord == 1:
        return np.sum(size if ord else where(size == 0, size, 1), **over)
    return np.sum(size**ord, **over) ** (1 / ord)


@form("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    if ord is None or (isinstance(ord, str) and ord in ("fro", "f")):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    axes = as_axes("norm", axis)
    if (x.ndim if axes is None else len(axes)) != 1:
        raise UnsupportedError(
            "Of a matrix's norms, a kernel has only Frobenius's. Name one axis, or call "
            "np.linalg.norm outside."
        )
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
