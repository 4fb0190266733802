"""NumPy's functions that make arrays. They follow no override protocol: see `STAND_INS`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.forms.conversions import assignable, astype
from tilewise.frontends.python.forms.registry import filled, result_type, sharing, to
from tilewise.frontends.python.forms.sizes import at_least, rank_of, size_of
from tilewise.ir.dtypes import FLOAT64, FLOATS, DType, as_dtype
from tilewise.ops.along.registry import along
from tilewise.ops.definitions import where
from tilewise.ops.guards import current_run
from tilewise.ops.traced import NUMPY_FORMS, Traced, apply, as_traced, fresh

# Each entry that is spelled out costs every element a comparison.
MOST_ENTRIES = 128


def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Any:
    value = _array(fill_value) if isinstance(fill_value, list | tuple) else as_traced(fill_value)
    value = assignable(value, value.dtype if dtype is None else as_dtype(dtype))
    run = current_run.get()
    # A result that depends on no argument would take the shape of them all.
    for argument in list(run.places if run else ())[:1]:
        value = filled(to(along("length", Traced(argument)), value.dtype), value)
    return NUMPY_FORMS["broadcast_to"](value, shape).copy()


def _uniform(
    value: int, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Any:
    return _full(shape, value, FLOAT64 if dtype is None else dtype)


def _positions(shape: Any) -> Any:
    return along("position", _full(shape, False))


def _has_traced(value: Any) -> bool:
    is_list = isinstance(value, list | tuple)
    return any(map(_has_traced, value)) if is_list else isinstance(value, Traced)


def literal(array: Any) -> Any:
    if array.size > MOST_ENTRIES:
        raise UnsupportedError(
            f"An array that is spelled out inside a kernel may have {MOST_ENTRIES} elements, not "
            f"{array.size:,}. Make it outside, and pass it in."
        )
    place, result = _positions(array.shape), _full(array.shape, 0, array.dtype)
    for number, entry in enumerate(array.flat):
        result = where(place == number, entry, result)
    return result


def _array(
    given: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = None,
    subok: bool = False,
    device: Any = None,
) -> Any:
    copy = copy is np._CopyMode.ALWAYS if isinstance(copy, np._CopyMode) else copy
    if isinstance(given, Traced):
        is_same = dtype is None or as_dtype(dtype) == given.dtype
        if is_same and not copy and not given.weak:
            return given
        return astype(given, given.dtype if dtype is None else as_dtype(dtype))
    if _has_traced(given):
        return NUMPY_FORMS["stack"](given, dtype=dtype)
    made = np.array(given, dtype)
    # An array from outside could change later, and so stays refused.
    return literal(made) if isinstance(given, list | tuple) and made.ndim else made


def _contiguous(a: Any, dtype: Any = None) -> Any:
    """np.ascontiguousarray, whose result may or may not be a copy.

    That depends on the order in memory, which a trace does not have.
    """
    result = _array(a, dtype, copy=None)
    if isinstance(result, Traced) and not rank_of(result):
        result = np.atleast_1d(result)
    return sharing(fresh(result), a, "perhaps") if result is a else result


def _arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    own = result_type(np.int64(0), start, stop, step)
    if own in FLOATS:
        count = max(0, math.ceil((stop - start) / step))
    else:
        count = at_least(-((start - stop) // step), 0)
    own = own if dtype is None else as_dtype(dtype)
    # NumPy steps by the difference of its first two elements, in their own dtype.
    first, second = astype(start, own), astype(start + step, own)
    return first + astype(_positions(count), own) * (second - first)


def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    own, place, steps = result_type(start, stop, 1.0), _positions(num), num - bool(endpoint)
    first, last = to(start, own), to(stop, own)
    along_first = (..., *[None] * max(rank_of(first), rank_of(last)))
    place = to(place, own)[along_first]
    span = where(apply("isinf", first) & (first == last), 0, last - first)
    divisor = steps + (steps == 0)
    step = span / divisor
    # As in NumPy, a step that underflows is not used.
    line = where(step == 0, place / divisor * span, place * step) + first
    line = where((place == steps) & (place > 0), last, line)
    if dtype is None:
        return line
    return astype(line if as_dtype(dtype) in FLOATS else apply("floor", line), as_dtype(dtype))


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, device: Any = None) -> Any:
    return astype(_positions((N, 1)) + k == _positions(N if M is None else M), as_dtype(dtype))


def _triangle(is_lower: bool, m: Any, k: Any = 0) -> Traced:
    offset = _positions(size_of(m, -1)) - _positions((size_of(m, -2) if m.ndim > 1 else m.size, 1))
    return where(offset <= k if is_lower else offset >= k, m, False)


NUMPY_FORMS.update(tril=partial(_triangle, True), triu=partial(_triangle, False))


def is_spelled_out(value: Any) -> bool:
    """Whether it is a list or a tuple of Python's numbers, or of more such."""
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(
        type(item) in (bool, int, float) or is_spelled_out(item) for item in value
    )


def _length(value: Any) -> Any:
    is_array = isinstance(value, Traced) and not value.is_pythons
    return size_of(value, 0) if is_array else len(value)


class _ScalarType:
    """As `np.float32`: it converts, and wherever a dtype is wanted it is one."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __call__(self, value: Any = 0) -> Any:
        is_ours = isinstance(value, list | tuple | Traced)
        return _array(value, self.dtype) if is_ours else self.dtype.type(value)


# What stands in for each, inside a kernel.
STAND_INS: dict[Any, Callable[..., Any]] = {
    len: _length,
    np.array: _array,
    **dict.fromkeys((np.asarray, np.asanyarray), partial(_array, copy=None)),
    np.ascontiguousarray: _contiguous,
    **dict.fromkeys((np.zeros, np.empty), partial(_uniform, 0)),
    np.ones: partial(_uniform, 1),
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.eye: _eye,
    **{np.dtype(code).type: _ScalarType(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
}
