"""The reductions as NumPy spells them: `np.sum(x)`, `x.sum()` and `np.add.reduce(x)`."""

import inspect
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.ir.dtypes import as_dtype
from tilewise.ops.along.registry import AXIS_OPS, along, as_axes
from tilewise.ops.conversions import cast
from tilewise.ops.traced import NUMPY_FORMS, Traced

# NumPy's parameters after the array, in order.
_PARAMETERS = {
    **dict.fromkeys(("sum", "prod", "mean"), ("axis", "dtype", "out", "keepdims")),
    **dict.fromkeys(("var", "std"), ("axis", "dtype", "out", "ddof", "keepdims")),
    **dict.fromkeys(("max", "min", "argmax", "argmin", "any", "all"), ("axis", "out", "keepdims")),
}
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


def _reduce(name: str, a: Any, *positional: Any, **named: Any) -> Traced:
    parameters = _PARAMETERS.get(name, ())
    if len(positional) > len(parameters) or named.keys() & parameters[: len(positional)]:
        raise BadTypeError(f"{name} is called as {name}({', '.join(parameters)}) inside a kernel.")
    given = dict(zip(parameters, positional, strict=False)) | named
    given = {key: it for key, it in given.items() if it is not None and it is not _UNSET}
    axes, dtype = as_axes(name, given.pop("axis", None)), given.pop("dtype", None)
    keepdims = bool(given.pop("keepdims", False))
    settings = []
    if AXIS_OPS[name].setting:
        settings = [given.pop("correction", given.pop("ddof", 0))]
    if given:
        raise UnsupportedError(
            f"{name} with {', '.join(given)}= can't be used inside a kernel. Choose elements "
            "with np.where first, and use the returned value."
        )
    if dtype is None:
        return along(name, a, *settings, axes=axes, keepdims=keepdims)
    dtype = as_dtype(dtype)
    return cast(along(name, cast(a, dtype), *settings, axes=axes, keepdims=keepdims), dtype)


for _name in _PARAMETERS:
    NUMPY_FORMS[_name] = NUMPY_FORMS[f".{_name}"] = partial(_reduce, _name)
NUMPY_FORMS["amax"], NUMPY_FORMS["amin"] = NUMPY_FORMS["max"], NUMPY_FORMS["min"]
for _ufunc, _name in _BY_UFUNC.items():
    NUMPY_FORMS[f"{_ufunc}.reduce"] = partial(_reduce, _name, axis=0)
