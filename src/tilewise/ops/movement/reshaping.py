"""Reshaping and concatenating: the rearrangements that may not be views."""

import math
from collections.abc import Iterator
from typing import Any

from tilewise._errors import BadValueError
from tilewise.ir.axes import CONCAT, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine, Concat, IndexMap, Part, Span, View, box_map, whole
from tilewise.ir.node import Node
from tilewise.ir.symbols import is_long
from tilewise.ops.along.registry import Form, Over, Rearranging, along, describe, register
from tilewise.ops.along.rows import Rows, nothing
from tilewise.ops.along.sizes import size
from tilewise.ops.traced import Traced


def _new_shape(rows: Rows) -> Shape:
    """Under vmap, `rows.axes` are the batch's. They stay in front, as they are."""
    count, (_, *wanted) = len(rows.axes), rows.arguments
    given = tuple(rows.shape[count:])
    total, known = math.prod(given), math.prod(it for it in wanted if it >= 0)
    unknown = sum(it < 0 for it in wanted)
    if unknown > 1 or (total != known if not unknown else not known or total % known):
        raise BadValueError(
            f"reshape can't give an array of the shape {given} the shape {tuple(wanted)}. Keep the "
            "number of elements, and leave at most one size open, as -1."
        )
    return (*rows.shape[:count], *(it if it >= 0 else total // known for it in wanted))


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of long axes, one of each shape, that hold the same elements."""
    olds, news = (iter([n for n, size in enumerate(it) if is_long(size)]) for it in (old, new))
    for first in olds:
        ours, theirs = [first], [next(news)]
        while excess := math.prod(old[n] for n in ours) - math.prod(new[n] for n in theirs):
            theirs.append(next(news)) if excess > 0 else ours.append(next(olds))
        yield ours, theirs


def _row_major(shape: Shape, axes: list[int]) -> Affine:
    return Affine(0, tuple((n, math.prod(shape[n + 1 : axes[-1] + 1])) for n in axes))


def _reshape(x: Traced, old: Shape, new: Shape) -> Traced:
    """Axes are merged, which is a concat, and then split, which is a view."""
    if 0 in old:
        return nothing(x)
    runs, node = list(_runs(old, new)), x.node
    splits = [_row_major(new, theirs) for _, theirs in runs]
    if all(len(ours) == 1 for ours, _ in runs):
        affines = iter(splits)
        source: IndexMap = tuple(next(affines) if size > 1 else Affine() for size in old)
        return Traced(Node(VIEW, x.dtype, (node,), View(new, source)))
    merges = [_row_major(old, ours) for ours, _ in runs]
    if all(len(theirs) == 1 for _, theirs in runs):
        affines = iter(merges)
        target = tuple(next(affines) if size > 1 else Affine() for size in new)
        return Traced(
            Node(CONCAT, x.dtype, (node,), Concat(new, (Part(0, old, whole(old), target),)))
        )
    merged = tuple(math.prod(old[n] for n in ours) for ours, _ in runs)
    return _reshape(_reshape(x, old, merged), merged, new)


def _joined_shape(rows: Rows) -> Shape:
    name = rows.arguments[0]
    if not rows.axes:
        raise BadValueError(f"{name} takes arrays with at least one axis. Use np.stack.")
    [axis] = rows.axes
    shape = list(rows.shape)
    for other in map(list, rows.shapes[1:]):
        if len(other) == len(shape):
            shape[axis] = other[axis] = shape[axis] + other[axis]
        if other != shape:
            raise BadValueError(
                f"{name} can't join the shapes {', '.join(str(tuple(it)) for it in rows.shapes)} "
                f"along axis {axis + len(shape)}. All their other sizes must be equal."
            )
    return tuple(shape)


def _concatenate(rows: Rows, *operands: Traced) -> Traced:
    shape, [axis] = _joined_shape(rows), rows.axes
    box, start = list(map(Span, shape)), 0
    nodes: list[Node] = []
    parts = []
    for operand, own in zip(operands, rows.shapes, strict=True):
        box[axis], start = Span(own[axis], start), start + own[axis]
        if 0 not in own:
            parts.append(Part(len(nodes), own, whole(own), box_map(tuple(box))))
            nodes.append(operand.node)
    if len(nodes) <= 1:
        return Traced(nodes[0]) if nodes else nothing(operands[0])
    return Traced(Node(CONCAT, nodes[0].dtype, tuple(nodes), Concat(shape, tuple(parts))))


def along_axis(axis: int, part: Any) -> tuple[Any, ...]:
    """An index for one axis, whatever the rank."""
    whole_axes = (slice(None),) * (axis if axis >= 0 else -axis - 1)
    return (*whole_axes, part) if axis >= 0 else (..., part, *whole_axes)


def _pieces(over: Over, g: Traced, y: Traced, *operands: Traced) -> tuple[Traced, ...]:
    assert over.axes
    [axis], start, pieces = over.axes, 0, []
    for operand in operands:
        stop: Any = start + size(operand, axis)
        how, sizes = describe("indexing", *along_axis(axis, slice(start, stop)))
        pieces.append(along("view", g, *sizes, axes=(), how=how))
        start = stop
    return tuple(pieces)


register(
    Rearranging(
        "reshape",
        lambda rows, x: _reshape(x, rows.shape, _new_shape(rows)),
        measure=_new_shape,
        rank=lambda ranks, count, _, *sizes: count + len(sizes),
        derivative=lambda over, g, y, x, *_: reshape_like(g, x, over.axes),
    )
)
register(
    Rearranging(
        "reshape:like",
        lambda rows, x, _: _reshape(x, *rows.shapes),
        arrays=2,
        measure=lambda rows: rows.shapes[1],
        rank=lambda ranks, *_: ranks[1],
        derivative=lambda over, g, y, x, _: reshape_like(g, x, over.axes),
    )
)
register(
    Rearranging(
        "concatenate",
        _concatenate,
        form=Form.JOINED,
        arrays=None,
        measure=_joined_shape,
        derivative=_pieces,
    )
)


def reshape_like(x: Traced, model: Traced, batch: tuple[int, ...] | None = ()) -> Traced:
    """They have equally many elements."""
    return along("reshape:like", x, model, axes=batch, how=describe("reshape")[0])
