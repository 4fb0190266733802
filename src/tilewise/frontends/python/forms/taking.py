"""`take`, `take_along_axis` and `searchsorted`."""

import operator
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.frontends.python.forms.functions import into
from tilewise.frontends.python.forms.gathers import as_array, gathered
from tilewise.frontends.python.forms.registry import composition, form, to
from tilewise.frontends.python.forms.sizes import size_of
from tilewise.ir.dtypes import BOOL, INT64, INTEGERS
from tilewise.ops.along.registry import along, describe
from tilewise.ops.movement.gathers import BESIDE, CHECKED, TRUSTED
from tilewise.ops.traced import Traced, apply, clip


def entries_at(name: str, table: Traced, indices: Traced) -> Traced:
    """For indices that are known to be in range, or are to be clamped."""
    return gathered(name, TRUSTED, None, table, 0, indices)


@form("take", ".take")
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Traced:
    x: Any
    x, own = (np.ravel(a), 0) if axis is None else (a, operator.index(axis))
    index, op = as_array(indices), TRUSTED
    if mode == "wrap":
        index = apply("remainder", _as_index(index), size_of(x, own))
    elif mode == "clip":
        index = clip(_as_index(index), 0, size_of(x, own) - 1)
    elif mode == "raise":
        index, op = _as_index(index), CHECKED
    else:
        raise BadValueError(f'np.take has the modes "raise", "wrap" and "clip", not {mode!r}.')
    return into(out, gathered("take", op, None, x, own, index))


@composition
def _as_index(index: Traced) -> Traced:
    return to(index, INT64) if index.dtype == BOOL or index.dtype in INTEGERS else index


@form("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Traced:
    x, own = (np.ravel(arr), 0) if axis is None else (arr, operator.index(axis))
    return gathered("take_along_axis", CHECKED, BESIDE, x, own, as_array(indices))


@composition
def searched(name: str, side: str, table: Any, values: Any, *columns: Any) -> Traced:
    """`columns` must have an entry for each of the table's."""
    return along("searchsorted", table, values, *columns, axes=(), how=describe(name, side)[0])


@form("searchsorted", ".searchsorted")
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Traced:
    if side not in ("left", "right"):
        raise BadValueError(f'np.searchsorted takes "left" or "right" as side, not {side!r}.')
    table = as_array(a)
    return searched(
        "searchsorted", side, table if sorter is None else _take(table, sorter), as_array(v)
    )
