"""Gathers: elements at the indices that arrays hold, and the search of a sorted table.

A gather clamps its indices, so it never reads outside its array. One that is to raise an error is
preceded by a check: see `runtime/indices.py`, which also runs the scatter that is its gradient.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewise._errors import BadValueError
from tilewise.ir.axes import GATHER, IOTA, VIEW, Combine, Gather, Iota
from tilewise.ir.dtypes import FLOATS, INT64, Shape, common_dtype
from tilewise.ir.index_map import Affine, IndexMap, View, broadcast, whole
from tilewise.ir.node import Node, constant
from tilewise.ir.shapes import broadcast_shape
from tilewise.ops.along.registry import Over, Rearranging, along, describe, register
from tilewise.ops.along.rows import Rows, nothing, to
from tilewise.ops.definitions import where
from tilewise.ops.movement.views import BadIndexError
from tilewise.ops.traced import Traced, apply

CHECKED, TRUSTED, SCATTER = "gather", "gather:trusted", "gather:scatter"
# For each index array: one that is out of range, or else 0.
WORST_INDEX, OFFSETS = "gather:worst", "gather:offsets"
# In place of the axis at which the indices' axes go: they stand beside the array's own.
BESIDE = -1


def gather(
    name: str,
    x: Any,
    indices: Sequence[Any],
    axes: Sequence[int],
    place: int | None,
    op: str = CHECKED,
) -> Traced:
    """Each of `axes` takes one of the indices, whose own axes go to `place` in the result.

    `name` is what the user wrote. Negative indices count from the end.
    """
    return along(op, x, *indices, axes=(), how=describe(name, tuple(axes), place)[0])


def out_of_bounds(index: int, axis: int, size: int) -> BadIndexError:
    return BadIndexError(f"index {index} is out of bounds for axis {axis} with size {size}")


class _Plan(NamedTuple):
    shape: Shape
    # Of the array, with the first index along the axes that are gathered.
    source: IndexMap
    axes: tuple[int, ...]
    index_maps: list[IndexMap]


def _plan(rows: Rows, first: int = 0) -> _Plan:
    """Under vmap, `rows.axes` are the batch's. They stay in front, as they are."""
    (name, given, place, *_), count = rows.arguments, len(rows.axes)
    array, *indices = (tuple(shape) for shape in rows.shapes[first:])
    rank = len(array) - count
    if not all(-rank <= axis < rank for axis in given):
        raise BadIndexError(f"{name} has too many indices for an array of the shape {array}.")
    axes = tuple(count + axis % rank for axis in given)
    try:
        common = broadcast_shape([shape[count:] for shape in indices])
        if place == BESIDE:
            if len(common) != rank:
                raise BadValueError(f"{name} takes indices with as many axes as the array has.")
            others = tuple(1 if axis in axes else size for axis, size in enumerate(array))
            shape = broadcast_shape([others, common])
            places, end = list(range(len(array))), len(array)
        else:
            kept = [axis for axis in range(len(array)) if axis not in axes]
            start = count + (axes[0] - count if place is None else place)
            end = start + len(common)
            shape = (*(array[n] for n in kept[:start]), *common, *(array[n] for n in kept[start:]))
            moved = {axis: n + len(common) * (n >= start) for n, axis in enumerate(kept)}
            places = [moved.get(axis, 0) for axis in range(len(array))]
    except BadValueError as error:
        if "axes" in str(error):
            raise
        raise BadIndexError(f"{name} can't broadcast its indices: {error}") from None
    own = whole(shape)
    source = tuple(
        Affine() if axis in axes or size == 1 else own[places[axis]]
        for axis, size in enumerate(array)
    )
    maps = [(*own[:count], *broadcast(own[:end], one[count:])) for one in indices]
    return _Plan(shape, source, axes, maps)


def _shape(rows: Rows, first: int = 0) -> Shape:
    plan = _plan(rows, first)
    if any(rows.shapes[first][axis] == 0 for axis in plan.axes) and 0 not in plan.shape:
        raise BadIndexError(f"{rows.arguments[0]} can't take elements from an axis of size 0.")
    return plan.shape


def _rank(ranks: Sequence[int], count: int, _: str, axes: Sequence[int], place: int) -> int:
    return ranks[0] if place == BESIDE else ranks[0] - len(axes) + max(ranks[1:]) - count


def _number(size: int) -> Traced:
    return Traced(Node(IOTA, INT64, attribute=Iota(size)))


def _placed(rows: Rows, plan: _Plan, indices: Sequence[Traced], first: int = 0) -> list[Traced]:
    """Each index array in the result's shape, and within its axis."""
    placed = []
    for index, index_map, axis in zip(indices, plan.index_maps, plan.axes, strict=True):
        size, wide = rows.shapes[first][axis], to(index, INT64)
        if index.dtype.kind == "i" or index.dtype.itemsize == 8:
            if rows.arguments[0] != "interp":
                wide = where(wide < 0, wide + _number(size), wide)
            wide = apply("maximum", wide, 0)
        safe = apply("minimum", wide, _number(size - 1))
        placed.append(Traced(Node(VIEW, INT64, (safe.node,), View(plan.shape, index_map))))
    return placed


def _fetched(x: Traced, plan: _Plan, indices: Sequence[Traced], are_alike: bool = False) -> Traced:
    rank = len(plan.source)
    attribute = Gather(View(plan.shape, plan.source), tuple(n - rank for n in plan.axes), are_alike)
    return Traced(Node(GATHER, x.dtype, (x.node, *(index.node for index in indices)), attribute))


def _gather(rows: Rows, x: Traced, *indices: Traced) -> Traced:
    plan = _plan(rows)
    if 0 in plan.shape:
        return nothing(x)
    return _fetched(x, plan, _placed(rows, plan, indices), rows.arguments[0] == "interp")


def _worst_index(rows: Rows, x: Traced, *indices: Traced) -> Traced:
    which, plan = rows.arguments[-1], _plan(rows)
    size, index = _number(rows.shape[plan.axes[which]]), to(indices[which], INT64)
    # With the sign bit flipped, 0 is the least.
    sign = Traced(Combine.MAX.identity(INT64))
    bad = where((index < -size) | (index >= size), index, 0) ^ sign
    shape = rows.shapes[1 + which]
    every = Rows([shape], tuple(range(-len(shape), 0)), rows.precision)
    return every.squeezed(every.reduce(Combine.MAX, bad) ^ sign)


def _offsets(rows: Rows, x: Traced, *indices: Traced) -> Traced:
    """Where each element of the result comes from, in row-major order."""
    plan, total = _plan(rows), Traced(constant(0, INT64))
    if 0 in plan.shape:
        return total
    strides = [math.prod(rows.shape[axis + 1 :]) for axis in range(len(rows.shape))]
    steps = [0] * len(plan.shape)
    for stride, affine in zip(strides, plan.source, strict=True):
        for axis, _ in affine.steps:
            steps[axis] = stride
    total = Traced(Node(IOTA, INT64, attribute=Iota(0, plan.shape, tuple(steps))))
    for axis, index in zip(plan.axes, _placed(rows, plan, indices), strict=True):
        total = total + index * _number(strides[axis])
    return total


def _scattered(over: Over, g: Traced, y: Traced, x: Traced, *indices: Traced) -> Traced:
    return over(SCATTER, g, x, *indices)


def _never_bound(rows: Rows, *operands: Traced) -> Traced:
    raise AssertionError("`runtime/indices.py` takes this op out of a graph.")


for _name, _compose in ((CHECKED, _never_bound), (TRUSTED, _gather)):
    register(
        Rearranging(_name, _compose, arrays=None, measure=_shape, rank=_rank, derivative=_scattered)
    )
register(Rearranging(OFFSETS, _offsets, arrays=None, measure=_shape, rule=lambda _: INT64))
register(
    Rearranging(WORST_INDEX, _worst_index, arrays=None, measure=lambda _: (), rule=lambda _: INT64)
)
# (the gradient of a gather, and that gather's operands)
register(
    Rearranging(
        SCATTER,
        _never_bound,
        arrays=None,
        measure=lambda rows: rows.shapes[1],
        rank=lambda ranks, *_: ranks[1],
        derivative=lambda over, g, y, _, x, *indices: over(TRUSTED, g, *indices),
    )
)


def _searched_shape(rows: Rows) -> Shape:
    name, (table, values, *columns) = rows.arguments[0], map(tuple, rows.shapes)
    if len(table) != len(rows.axes) + 1:
        raise BadValueError(f"{name} takes a table with one axis, not {table}.")
    for column in columns:
        if column[len(rows.axes) :] != table[-1:] or table[-1] == 0:
            raise BadValueError(
                f"{name} has points of the shape {table} and values of {column}. Give one value "
                "for each point, and at least one."
            )
    return values


def _search(rows: Rows, table: Traced, values: Traced, *columns: Traced) -> Traced:
    """Binary search with no branch. Its code depends on the number of steps alone."""
    name, side = rows.arguments
    length, first = rows.shape[-1], Traced(constant(0, INT64))
    if length == 0 or 0 in rows.shapes[1]:
        return first
    plan, dtype = (
        _plan(rows._replace(shapes=rows.shapes[:2], arguments=(name, (0,), 0))),
        common_dtype([table.dtype, values.dtype]),
    )

    def is_past(place: Traced) -> Traced:
        entry, value = to(_fetched(table, plan, [place], True), dtype), to(values, dtype)
        is_below: Traced = entry < value if side == "left" else entry <= value
        if dtype not in FLOATS or name == "interp":
            return is_below
        # NaN sorts last.
        return is_below | (
            (value != value) & (entry == entry) if side == "left" else value != value
        )

    for _ in range(int((length - 1).bit_length())):
        middle = first + _number(length // 2)
        first, length = where(is_past(middle), middle, first), length - length // 2
    return where(is_past(first), first + 1, first)


register(
    Rearranging(
        "searchsorted",
        _search,
        arrays=None,
        measure=_searched_shape,
        rank=lambda ranks, *_: ranks[1],
        rule=lambda _: INT64,
    )
)
