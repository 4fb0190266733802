"""NumPy's index tricks: `np.mgrid`, `np.ogrid`, `np.indices`, `np.r_` and `np.c_`.

Like the functions in `creation`, they follow no override protocol, and get stand-ins.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.forms.creation import STAND_INS
from tilewise.frontends.python.forms.registry import result_type, to
from tilewise.ops.traced import as_traced

_array, _arange, _linspace = (
    STAND_INS[function] for function in (np.asarray, np.arange, np.linspace)
)


class _Indexed:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


def _line(part: slice) -> Any:
    """The values that a slice stands for in a grid.

    An imaginary step is a count, and the stop is then included.
    """
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return _linspace(start, part.stop, int(abs(part.step)))
    return _arange(start, part.stop, 1 if part.step is None else part.step)


def _spread(lines: Sequence[Any], sparse: bool) -> Any:
    grids = np.meshgrid(*lines, indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


def _grid(sparse: bool, key: Any) -> Any:
    if isinstance(key, slice):
        return _line(key)
    lines = list(map(_line, key))
    return _spread([to(line, result_type(*lines)) for line in lines], sparse)


def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    return _spread([_arange(size).astype(dtype) for size in dimensions], sparse)


def _concatenated(name: str, concatenate: Callable[[Any], Any], key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if isinstance(parts[0], str):
        raise UnsupportedError(
            f"Inside a kernel, np.{name} takes no directive, such as {parts[0]!r}. "
            "Write np.concatenate or np.stack."
        )
    values = [_line(part) if isinstance(part, slice) else part for part in parts]
    values = [
        _array(value) if isinstance(value, list | tuple) else as_traced(value) for value in values
    ]
    # Unlike in np.concatenate, a Python number takes the dtype of the arrays beside it.
    return concatenate([to(value, result_type(*values)) for value in values])


def _along_first(values: Sequence[Any]) -> Any:
    return np.concatenate([np.atleast_1d(value) for value in values])


def _along_last(values: Sequence[Any]) -> Any:
    return np.concatenate(
        [value if value.ndim > 1 else value.reshape(-1, 1) for value in values], -1
    )


GRID_STAND_INS: dict[Any, Any] = {
    np.mgrid: _Indexed(partial(_grid, False)),
    np.ogrid: _Indexed(partial(_grid, True)),
    np.indices: _indices,
    np.r_: _Indexed(partial(_concatenated, "r_", _along_first)),
    np.c_: _Indexed(partial(_concatenated, "c_", _along_last)),
}
