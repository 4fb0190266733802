"""Indexing by arrays of integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.forms.creation import literal
from tilewise.frontends.python.forms.refusals import INDEX_MESSAGE
from tilewise.frontends.python.forms.registry import composition
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ir.dtypes import BOOL, INTEGERS
from tilewise.ops.movement.gathers import CHECKED, gather
from tilewise.ops.movement.views import BadIndexError
from tilewise.ops.traced import NUMPY_FORMS, Traced, as_traced


def as_array(given: Any) -> Traced:
    """A list or a constant array is spelled out. A Python number counts as an array."""
    if isinstance(given, Traced):
        return given
    is_several = isinstance(given, list | tuple | np.ndarray) and np.ndim(given) > 0
    return as_traced(literal(np.array(given)) if is_several else given)


@composition
def gathered(name: str, op: str, place: int | None, x: Any, *axes_and_indices: Any) -> Traced:
    indices = list(map(as_traced, axes_and_indices[1::2]))
    for index in indices:
        if index.dtype == BOOL:
            raise UnsupportedError(INDEX_MESSAGE)
        if index.dtype not in INTEGERS:
            raise BadIndexError(f"Indices must be integers, not {index.dtype.name}.")
    return gather(name, x, indices, axes_and_indices[::2], place, op)


def has_indices(parts: Sequence[Any]) -> bool:
    """Whether an index has an array or a list of integers.

    A recording for a pickle knows no dtypes, and takes a lone array for a mask until it is run.
    """
    traced = [part for part in parts if isinstance(part, Traced) and not part.is_pythons]
    others = [part for part in parts if not (part is ... or isinstance(part, slice))]
    if len(others) == 1 == len(traced) and traced[0].recorder and _takes_whole_axes(parts):
        return False
    lists = [part for part in parts if isinstance(part, list | np.ndarray) and np.ndim(part)]
    return any(np.asarray(part).dtype.kind in "iu" for part in lists) or any(
        (part.recorder or part.dtype != BOOL) and rank_of(part) for part in traced
    )


def _takes_whole_axes(parts: Sequence[Any]) -> bool:
    bounds = (
        b for part in parts if isinstance(part, slice) for b in (part.start, part.stop, part.step)
    )
    return all(bound is None for bound in bounds)


def by_arrays(x: Traced, parts: Sequence[Any]) -> Traced:
    """NumPy's advanced indexing. Beside an array, an integer counts as one too."""
    is_advanced = [not (part is None or part is ... or isinstance(part, slice)) for part in parts]
    basic = tuple(
        slice(None) if flag else part for part, flag in zip(parts, is_advanced, strict=True)
    )
    view = x if all(is_advanced) else NUMPY_FORMS["[]"](x, basic)
    ellipsis = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    places = [place for place, flag in enumerate(is_advanced) if flag]
    pairs = [(n if n < ellipsis else n - len(parts), as_array(parts[n])) for n in places]
    # Indices that stand apart put their axes first.
    are_together = places[-1] - places[0] == len(places) - 1
    given = (one for pair in pairs for one in pair)
    return gathered("indexing", CHECKED, None if are_together else 0, view, *given)
