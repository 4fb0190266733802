"""`np.convolve` and `np.correlate`: each window of a signal, times the taps, is summed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewise._errors import BadValueError
from tilewise.frontends.python.forms.conversions import full_like
from tilewise.frontends.python.forms.products import as_factor, multiplied
from tilewise.frontends.python.forms.registry import form
from tilewise.frontends.python.forms.sizes import at_least, rank_of
from tilewise.ir.dtypes import BOOL
from tilewise.ops.along.sizes import size
from tilewise.ops.definitions import where
from tilewise.ops.reductions.contraction import contraction, convolution
from tilewise.ops.traced import Traced, apply


def _margins(name: str, mode: Any, length: Traced, taps: Traced) -> tuple[Any, Any]:
    """How far the windows reach past each end of the signal, which may be the shorter array."""
    shorter = apply("minimum", length, taps)
    if mode == "full":
        return taps - 1, taps - 1
    if mode == "valid":
        return taps - shorter, taps - shorter
    if mode != "same":
        raise BadValueError(f'{name} takes mode="full", "same" or "valid", not {mode!r}.')
    # Where NumPy's correlate swaps its arrays, it also rounds the middle the other way.
    swaps = apply("minimum", taps - shorter, 1) if name == "np.correlate" else 0
    skipped = (shorter - 1 + swaps) // 2
    return taps - 1 - skipped, taps - shorter + skipped


def _padded_sums(name: str, signal: Any, taps: Traced, margins: Sequence[Any]) -> Any:
    def windows(array: Any) -> Any:
        return sliding_window_view(np.pad(array, margins), size(taps))

    terms = multiplied(windows(signal), taps)
    # NumPy leaves out the terms past the ends, where an infinite tap would make NaN of a zero.
    inside = where(windows(full_like(signal, True, BOOL)), terms, False)
    return contraction(name, inside, 1, [inside], [])


def _filtered(name: str, signal: Any, taps: Any, mode: Any) -> Any:
    """The windows within the signal read it in place. Only its two ends are padded."""
    if rank_of(signal) != 1 or rank_of(taps) != 1:
        raise BadValueError(f"{name} takes arrays of one axis.")
    length, count = size(signal), size(taps)
    before, after = (at_least(own, 0) for own in _margins(name, mode, length, count))

    def whole_windows(array: Traced) -> Any:
        return at_least(size(array) - count + 1, 0)

    long_enough = np.pad(signal, (0, at_least(count - length, 0)))
    windows = sliding_window_view(long_enough, count)[: whole_windows(signal)]
    middle = convolution(name, multiplied(windows, taps), signal, taps)

    ends: Any = np.concatenate([signal[:count], signal[at_least(length - count, count) :]])
    sums = _padded_sums(name, ends, taps, (before, after))
    return np.concatenate([sums[:before], middle, sums[before + whole_windows(ends) :]])


@form("correlate")
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    return _filtered("np.correlate", as_factor(a), as_factor(v), mode)


@form("convolve")
def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    signal, taps = (np.atleast_1d(as_factor(array)) for array in (a, v))
    return _filtered("np.convolve", signal, taps[::-1], mode)
