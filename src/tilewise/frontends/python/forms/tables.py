"""NumPy's functions of an array and a table: polyval, interp, digitize, isin and choose.

interp and digitize search a table that is an array. Any other table is unrolled, so every element
pays for each of its entries.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.python.forms.conversions import full_like
from tilewise.frontends.python.forms.creation import MOST_ENTRIES
from tilewise.frontends.python.forms.functions import into
from tilewise.frontends.python.forms.gathers import as_array
from tilewise.frontends.python.forms.registry import composition, form, result_type, to
from tilewise.frontends.python.forms.sizes import size_of
from tilewise.frontends.python.forms.taking import entries_at, searched
from tilewise.ir.dtypes import BOOL, FLOAT64, INT64, common_dtype
from tilewise.ops.conversions import cast
from tilewise.ops.definitions import where
from tilewise.ops.traced import Traced, apply, as_traced, clip


def _entries(name: str, table: Any) -> list[Any]:
    """The entries of a table that is a list, a constant array or an argument."""
    if isinstance(table, np.poly1d):
        table = table.coeffs
    count = len(table)
    if count > MOST_ENTRIES:
        raise UnsupportedError(
            f"Inside a kernel, np.{name} takes a table of at most {MOST_ENTRIES} entries, not "
            f"{count:,}. Call it outside, and pass the result in."
        )
    return [table[place] for place in range(count)]


def _as_one_array(entries: Sequence[Any]) -> list[Traced]:
    """In the dtype that np.asarray would give them, where Python's numbers have 64 bits."""
    dtype = common_dtype([as_traced(entry).dtype for entry in entries] or [FLOAT64])
    return [to(entry, dtype) for entry in entries]


@composition
def _horner(x: Any, *coefficients: Any) -> Traced:
    value = Traced(as_traced(x).node)
    result = full_like(value, 0)
    for coefficient in _as_one_array(coefficients):
        result = result * value + coefficient
    return result


@form("polyval")
def _polyval(p: Any, x: Any) -> Traced:
    return _horner(x, *_entries("polyval", p))


def _on_segment(at: Traced, x0: Traced, y0: Traced, x1: Traced, y1: Traced) -> Traced:
    """Interpolate between two points.

    As in NumPy, a NaN from the left end is tried again from the right, and then as a level.
    """
    slope = (y1 - y0) / where(x0 == x1, 1, x1 - x0)
    rise = slope * (at - x0)
    # The first is y0 with the sign of its zero, and has a gradient all the same.
    result = where(at == x0, y0 - (0.0 - rise), rise + y0)
    from_right = slope * (at - x1) + y1
    is_level = (from_right != from_right) & (y0 == y1)
    return where(result == result, result, where((at == x0) | is_level, y0, from_right))


@composition
def _interpolated(x: Any, left: Any, right: Any, *points: Any) -> Traced:
    at, *table = (cast(operand, FLOAT64) for operand in (x, *points))
    xs, ys = table[::2], table[1::2]
    result = ys[0]
    if len(xs) > 1:
        ends = table[:4]
        for segment in zip(xs[1:], ys[1:], xs[2:], ys[2:], strict=False):
            ends = [where(at >= segment[0], *pair) for pair in zip(segment, ends, strict=True)]
        result = where(at == at, _on_segment(at, *ends), at)
    result = where(at >= xs[-1], ys[-1], result)
    result = where(at < xs[0], ys[0] if left is None else cast(left, FLOAT64), result)
    return result if right is None else where(at > xs[-1], cast(right, FLOAT64), result)


def _looked_up(x: Any, xp: Any, fp: Any, left: Any, right: Any) -> Traced:
    at, xs, ys = (cast(as_array(operand), FLOAT64) for operand in (x, xp, fp))
    upper = clip(searched("interp", "right", xs, at, ys), 1, size_of(xs, 0) - 1)
    ends = (
        entries_at("interp", table, place) for place in (upper - 1, upper) for table in (xs, ys)
    )
    result = where(at == at, _on_segment(at, *ends), at)
    result = where((at >= xs[-1]) | (size_of(xs, 0) == 1), ys[-1], result)
    result = where(at < xs[0], ys[0] if left is None else cast(left, FLOAT64), result)
    return result if right is None else where(at > xs[-1], cast(right, FLOAT64), result)


@form("interp")
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Traced:
    if period is not None:
        raise UnsupportedError(
            "np.interp with period= can't be used inside a kernel. Pass x % period, and a table "
            "that covers one period."
        )
    if isinstance(xp, Traced) or isinstance(fp, Traced):
        return _looked_up(x, xp, fp, left, right)
    xs, ys = _entries("interp", xp), _entries("interp", fp)
    if len(xs) != len(ys) or not xs:
        raise BadValueError(
            f"np.interp has {len(xs)} points and {len(ys)} values. Give one value for each point, "
            "and at least one."
        )
    return _interpolated(
        x, left, right, *(point for pair in zip(xs, ys, strict=True) for point in pair)
    )


@composition
def _bin_number(x: Any, right: bool, *edges: Any) -> Traced:
    """The number of x's bin among the edges. NaN sorts last, as a value and as an edge."""
    value, bins = Traced(as_traced(x).node), _as_one_array(edges)
    count, count_of_nan = full_like(value, 0, INT64), to(0, INT64)
    if not bins:
        return count
    for edge in bins:
        count = count + (value > edge if right else value >= edge)
        count_of_nan = count_of_nan + (edge == edge if right else 1)
    count = where(value == value, count, count_of_nan)
    is_falling = ~(bins[0] <= bins[-1]) & (bins[-1] == bins[-1])
    return where(is_falling, len(bins) - count, count)


@form("digitize")
def _digitize(x: Any, bins: Any, right: Any = False) -> Traced:
    if isinstance(bins, Traced):
        first, last = bins[:1], bins[-1:]
        is_falling = (~(first <= last) & (last == last)).any()
        rising = where(is_falling, bins[::-1], bins)
        count = searched("digitize", "left" if right else "right", rising, as_array(x))
        return where(is_falling, size_of(bins, 0) - count, count)
    edges = _entries("digitize", bins)
    if not any(isinstance(edge, Traced) for edge in edges):
        np.digitize(0, edges)  # Refuses edges that are out of order.
    return _bin_number(x, bool(right), *edges)


@composition
def _is_one_of(x: Any, *entries: Any) -> Traced:
    found = full_like(x, False, BOOL)
    for entry in _as_one_array(entries):
        found = found | apply("equal", x, entry)
    return found


@form("isin")
def _isin(
    element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False, **_: Any
) -> Traced:
    is_constant = isinstance(test_elements, np.ndarray | np.generic | int | float)
    table = np.ravel(test_elements) if is_constant else test_elements
    found = _is_one_of(element, *_entries("isin", table))
    return ~found if invert else found


@composition
def _chosen(index: Any, *choices: Any) -> Traced:
    dtype = result_type(*choices)
    result = to(choices[0], dtype)
    for place, choice in enumerate(choices):
        result = where(apply("equal", index, place), to(choice, dtype), result)
    return result


@form("choose", ".choose")
def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Traced:
    entries = _entries("choose", choices)
    if mode not in ("wrap", "clip"):
        raise UnsupportedError(
            'A kernel can\'t raise an error for an element, so np.choose needs mode="clip" or '
            'mode="wrap" there.'
        )
    index = cast(a, INT64)
    index = index % len(entries) if mode == "wrap" else clip(index, 0, len(entries) - 1)
    return into(out, _chosen(index, *entries))
