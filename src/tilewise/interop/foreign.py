"""Other libraries' data on the host as a plain NumPy array, unless that would lose meaning."""

from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.interop.labels import check_labels, is_instance, labelled_axes
from tilewise.ir.dtypes import Array

_PLAIN_UFUNC_RULE = np.ndarray.__array_ufunc__
_PLAIN_ITEMS = (bool, int, float, list, tuple, np.ndarray)
_LARGEST_EXACT_INTEGER = 2**53


def as_array(value: Any) -> Array:
    """The value as a NumPy array, which shares its memory if it can."""
    if isinstance(value, list | tuple):
        _check_items(value)
    else:
        _check_is_plain(value)
    # Where an object offers both, NumPy's own protocol also carries bfloat16.
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    try:
        array = np.from_dlpack(value) if only_dlpack else np.asanyarray(value)
    except ValueError as error:
        raise BadValueError(f"An argument is not a rectangular array: {error}") from None
    except (BufferError, RuntimeError, TypeError) as error:
        raise BadTypeError(f"NumPy can't read this {type(value).__name__}: {error}") from None
    if array is not value and np.ma.is_masked(array):
        raise BadTypeError(
            f"This {type(value).__name__} has masked values, and the mask would be lost. Pass it "
            "as a masked array: np.ma.asanyarray(x)."
        )
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise BadTypeError(
            f"Tilewise can't read a {type(value).__name__} as numbers. Pass a dense array, a list "
            "of numbers or a scalar."
        )
    if array.dtype.kind == "f":
        _check_integer_columns(value)
    return np.asarray(array)


def _check_items(sequence: list[Any] | tuple[Any, ...]) -> None:
    """Refuse items with a mask, a unit or labels, which NumPy would silently drop."""
    waiting, seen = [sequence], {id(sequence)}
    others = []
    while waiting:
        items = waiting.pop()
        kinds = set(map(type, items))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            raise BadTypeError(
                "A list holds masked arrays, whose masks would be lost. Join them with np.ma.stack."
            )
        if unusual := {
            kind for kind in kinds - {*_PLAIN_ITEMS} if not issubclass(kind, np.generic)
        }:
            others += [item for item in items if type(item) in unusual]
        if any(issubclass(kind, list | tuple) for kind in kinds):
            inner = {id(item): item for item in items if isinstance(item, list | tuple)}
            waiting += [sequence for address, sequence in inner.items() if address not in seen]
            seen.update(inner)
    for item in others:
        _check_is_plain(item)
    check_labels(others)


def _check_is_plain(value: Any) -> None:
    name = type(value).__name__
    if is_instance(value, "xarray", "Dataset"):
        raise BadTypeError("A Dataset holds several arrays. Give it to a kernel, with labels=True.")
    has_graph = getattr(type(value), "__dask_graph__", None)
    if has_graph is not None and has_graph(value) is not None:
        way = "Use a kernel with labels=True, pass" if labelled_axes(value) else "Pass"
        raise BadTypeError(
            f"Reading this lazy {name} would compute all of it. {way} the Dask array that it "
            "holds, or compute it first."
        )
    if is_instance(value, "xarray", "DataArray", "Variable"):
        _check_is_plain(value.data)
    if isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not _PLAIN_UFUNC_RULE:
        raise BadTypeError(
            f"A {name} has rules of its own for arithmetic, such as units, which a kernel would "
            "ignore. Pass np.asarray of it."
        )
    for part in _columns(value) or [value]:
        check_has_no_unit(part)
        if _has_nulls(part):
            way = ", or use a kernel with labels=True" if labelled_axes(value) else ""
            raise BadTypeError(
                f"This {name} has missing values, which a NumPy array can't hold. Fill or drop "
                f"them, pass a masked array{way}."
            )


def check_has_no_unit(value: Any) -> None:
    """Refuse a value that has a unit.

    An attribute that the class doesn't declare is mere metadata, as in xarray and netCDF.
    """
    for holder in (value, getattr(value, "dtype", None)):
        for attribute in ("units", "unit"):
            is_declared = hasattr(type(holder), attribute) or hasattr(holder, f"_{attribute}")
            unit = getattr(holder, attribute, None) if is_declared else None
            if unit is not None and str(unit) not in ("", "dimensionless", "1.0 dimensionless"):
                raise BadTypeError(
                    f"This {type(value).__name__} has the unit {unit}, which a kernel would "
                    "ignore. Convert the arguments to the units that the formula expects, and "
                    "pass their magnitudes."
                )


def has_one_dtype(frame: Any) -> bool:
    """Whether a pandas DataFrame is in effect one NumPy array."""
    return all(isinstance(dtype, np.dtype) for dtype in frame.dtypes) and frame.dtypes.nunique() < 2


def _columns(value: Any) -> list[Any]:
    """The columns of a table whose columns each have a type of their own."""
    if is_instance(value, "pandas", "DataFrame"):
        return [] if has_one_dtype(value) else [column for _, column in value.items()]
    if is_instance(value, "polars", "DataFrame"):
        return list(value.get_columns())
    is_arrow = is_instance(value, "pyarrow", "Table", "RecordBatch")
    return list(value.columns) if is_arrow else []


def _has_nulls(value: Any) -> bool:
    """Whether the value holds nulls. NaN in an array of floats is a number, and no null."""
    if hasattr(type(value), "null_count"):  # Arrow and Polars.
        return bool(value.null_count() if callable(value.null_count) else value.null_count)
    dtype = getattr(value, "dtype", None)
    if not is_instance(dtype, "pandas.api.extensions", "ExtensionDtype"):
        return False
    is_nan = dtype.kind == "f" and isinstance(dtype.na_value, float)  # type: ignore[union-attr]
    return not is_nan and bool(value.isna().any())


def _check_integer_columns(value: Any) -> None:
    for column in map(np.asarray, _columns(value)):
        is_integer = column.dtype.kind in "iu" and column.size
        if is_integer and max(int(column.max()), -int(column.min())) > _LARGEST_EXACT_INTEGER:
            raise BadTypeError(
                f"This {type(value).__name__} mixes floats with integers that a float can't hold. "
                "Pass its columns one by one."
            )
