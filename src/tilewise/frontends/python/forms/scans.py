"""NumPy's cumulative functions, and `accumulate` of the ufuncs that have one here."""

from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.frontends.python.forms.conversions import astype
from tilewise.frontends.python.forms.functions import into
from tilewise.frontends.python.forms.registry import composition, to
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ir.dtypes import BOOL, FLOATS, DType, as_dtype
from tilewise.ops.along.registry import along, as_axes
from tilewise.ops.definitions import where
from tilewise.ops.reductions.statistics import total_dtype
from tilewise.ops.traced import NUMPY_FORMS, Traced, as_traced

_NEUTRAL = {"cumsum": 0, "cumprod": 1}
# On bool, a sum is an `or` and a product an `and`.
_ON_BOOL = {"cumsum": "maximum.accumulate", "cumprod": "minimum.accumulate"}


@composition
def _scanned(name: str, a: Any, axis: int, dtype: DType | None, skips_nan: bool) -> Traced:
    x = Traced(as_traced(a).node)
    if skips_nan and x.dtype in FLOATS:
        x = where(x == x, x, _NEUTRAL[name])
    x = astype(x, dtype) if dtype else to(x, total_dtype(x.dtype)) if name in _NEUTRAL else x
    return along(_ON_BOOL.get(name, name) if x.dtype == BOOL else name, x, axes=(axis,))


def _cumulative(
    name: str, skips_nan: bool, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Traced:
    x = np.ravel(a) if axis is None else np.atleast_1d(a)
    [own] = as_axes(name, axis) or (0,)
    wanted = None if dtype is None else as_dtype(dtype)
    result = _scanned(name, x, own, wanted, skips_nan)
    return into(out[0] if isinstance(out, tuple) else out, result)


def _by_standard(
    name: str,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Traced:
    if axis is None and rank_of(x) > 1:
        raise BadValueError("A cumulative function needs axis= for an array with several axes.")
    result: Any = _cumulative(name, False, x, axis, dtype)
    if include_initial:
        first = np.sum(result, axis or 0, keepdims=True)
        result = np.concatenate(
            [np.full_like(first, _NEUTRAL[name], result.dtype), result], axis or 0
        )
    return into(out, result)


def _accumulate(
    name: str, own: DType | None, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Traced:
    return _cumulative(name, False, array, axis, own if dtype is None else dtype, out)


for _name, _ufunc, _standard in (("cumsum", "add", "sum"), ("cumprod", "multiply", "prod")):
    NUMPY_FORMS[_name] = NUMPY_FORMS[f".{_name}"] = partial(_cumulative, _name, False)
    NUMPY_FORMS[f"nan{_name}"] = partial(_cumulative, _name, True)
    NUMPY_FORMS[f"cumulative_{_standard}"] = partial(_by_standard, _name)
    NUMPY_FORMS[f"{_ufunc}.accumulate"] = partial(_accumulate, _name, None)
for _ufunc, _logical in (("maximum", "logical_or"), ("minimum", "logical_and")):
    NUMPY_FORMS[f"{_ufunc}.accumulate"] = partial(_accumulate, f"{_ufunc}.accumulate", None)
    NUMPY_FORMS[f"{_logical}.accumulate"] = partial(_accumulate, f"{_ufunc}.accumulate", BOOL)
