"""Views: indexing, transposes and their kin, and writing through them.

NumPy itself says where a view's elements lie, and what is wrong with a bad one: its function is
applied to arrays that have strides and no memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tilewise._errors import BadTypeError, BadValueError, TilewiseError, UnsupportedError
from tilewise.ir.axes import CONCAT, VIEW
from tilewise.ir.dtypes import UINT8, Array, Shape
from tilewise.ir.index_map import (
    Affine,
    Concat,
    Part,
    View,
    ascending,
    box_map,
    box_shape,
    broadcast,
    composed,
    indexing_axes,
    outside,
    whole,
)
from tilewise.ir.node import Node
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.along.registry import (
    AXIS_OPS,
    AxisOp,
    Form,
    Over,
    Rearranging,
    along,
    name_of,
    register,
)
from tilewise.ops.along.rows import BadAxisError, Rows, nothing, to
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.traced import Traced


class BadIndexError(TilewiseError, IndexError):
    """An index that the array does not have."""


class Viewer(NamedTuple):
    # (an array, *arguments) to a view of it.
    function: Callable[..., Array]
    # (the array's rank, *arguments) to the view's. Sizes among the arguments are not known.
    rank: Callable[..., int] = lambda rank, *_: rank
    is_writable: bool = True


def _index(a: Array, *parts: Any) -> Array:
    if not all(it is None or it is ... or type(it) in (int, slice) for it in parts):
        raise IndexError("only integers, slices, None and ... are indices")
    # With an ellipsis one element is a view too, and is not read.
    return a[parts if ... in parts else (*parts, ...)]


def _indexed_rank(rank: int, *parts: Any) -> int:
    return rank + sum(1 if it is None else -isinstance(it, int) for it in parts)


def _section(name: str) -> Callable[..., Array]:
    def section(a: Array, count: int, axis: int, number: int) -> Array:
        return getattr(np, name)(a, count, axis)[number]  # type: ignore[no-any-return]

    return section


def _margin(a: Array, mode: str, axis: int, width: int, side: int) -> Array:
    """What np.pad adds before (side 0) or after (side 1). For a constant, just its shape."""
    a = np.moveaxis(a, axis, 0)[:: 1 - 2 * side]
    skipped = int(mode == "reflect")
    if width < 0 or (width and not len(a) and mode != "constant"):
        raise ValueError("a width can't be negative, and an empty axis can only take a constant")
    if mode in ("constant", "edge") or len(a) == 1:
        margin = as_strided(a, (width, *a.shape[1:]), (0, *a.strides[1:]))
    elif width and width + skipped > len(a):
        raise UnsupportedError(
            f"Inside a kernel, np.pad with mode={mode!r} adds at most {len(a) - skipped} elements "
            f"to each end of an axis of {len(a)}, not {width}. Pad outside."
        )
    else:
        margin = a[len(a) - width :] if mode == "wrap" else a[skipped : width + skipped][::-1]
    return np.moveaxis(margin[:: 1 - 2 * side], 0, axis)


# Pickles hold these names, and call the functions with the arguments that they take today.
VIEWERS = {
    "indexing": Viewer(_index, _indexed_rank),
    **{
        name: Viewer(getattr(np, name))
        for name in ("transpose", "swapaxes", "moveaxis", "flip", "fliplr", "flipud", "rot90")
    },
    "rollaxis": Viewer(np.rollaxis),
    "expand_dims": Viewer(np.expand_dims, lambda rank, axes: rank + len(axes)),
    "squeeze": Viewer(np.squeeze, lambda rank, axes: rank - len(axes)),
    "atleast_1d": Viewer(np.atleast_1d, lambda rank: max(rank, 1)),
    "atleast_2d": Viewer(np.atleast_2d, lambda rank: max(rank, 2)),
    "atleast_3d": Viewer(np.atleast_3d, lambda rank: max(rank, 3)),
    "split": Viewer(_section("split")),
    "array_split": Viewer(_section("array_split")),
    "broadcast_to": Viewer(np.broadcast_to, lambda rank, shape: len(shape), False),
    "diagonal": Viewer(np.diagonal, lambda rank, *_: rank - 1, False),
    "sliding_window_view": Viewer(
        sliding_window_view, lambda rank, window, _: rank + len(window), False
    ),
    "pad": Viewer(_margin, is_writable=False),
}

_ERRORS = {IndexError: BadIndexError, ValueError: BadValueError, TypeError: BadTypeError}


def _probe(name: str, arguments: tuple[Any, ...], shape: Shape, axis: int) -> tuple[Array, int]:
    """The view of an array whose addresses count along one axis, and the first of those."""
    ghost = as_strided(np.empty(1, UINT8), shape, [int(n == axis) for n in range(len(shape))])
    try:
        view = VIEWERS[name].function(ghost, *arguments)
    except np.exceptions.AxisError as error:
        raise BadAxisError(f"{name}: {error}") from None
    except (IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        kind = next((ours for it, ours in _ERRORS.items() if isinstance(error, it)), BadValueError)
        raise kind(f"{name} of an array of the shape {shape}: {error}") from None
    return view, view.ctypes.data - ghost.ctypes.data


def view_of(rows: Rows, operand: int = 0) -> View:
    """Under vmap, `rows.axes` are the batch's. They stay in front, as they are."""
    (name, *arguments), count = rows.arguments, len(rows.axes)
    shape = tuple(map(int, rows.shapes[operand]))
    affines = list(whole(shape[:count]))
    for axis in range(max(1, len(shape) - count)):
        view, start = _probe(name, tuple(arguments), shape[count:], axis)
        axes = enumerate(zip(view.shape, view.strides, strict=True), count)
        affines.append(
            Affine(start, tuple((n, step) for n, (size, step) in axes if step and size > 1))
        )
    return View((*shape[:count], *view.shape), tuple(affines[: len(shape)]))


def _view_rank(ranks: list[int], count: int, name: str, *arguments: Any) -> int:
    return count + VIEWERS[name].rank(ranks[0] - count, *arguments)


def _view(rows: Rows, x: Traced) -> Traced:
    view = view_of(rows)
    return nothing(x) if 0 in view.shape else Traced(Node(VIEW, x.dtype, (x.node,), view))


def _replaced(base: Traced, shape: Shape, view: View, value: Traced) -> Traced:
    """A base that is joined already gives up its parts, so that many writes make one join."""
    if 0 in view.shape:
        return base
    box = tuple(ascending(affine.indices(view.shape)) for affine in view.source)
    operands, parts = [value.node], [Part(0, view.shape, whole(view.shape), view.source)]

    def add(node: Node, part: Part) -> None:
        if node not in operands:
            operands.append(node)
        parts.append(part._replace(operand=operands.index(node)))

    inner = base.node.attribute if base.node.op == CONCAT else None
    for rest, target in outside(box, shape):
        pieces = inner.pieces(target, rest) if inner and inner.shape == shape else None
        if pieces is None:
            add(base.node, Part(0, rest, target, target))
        for own, part in pieces or ():
            within = composed(target, box_map(own))
            add(
                base.node.args[part.operand],
                Part(0, box_shape(own), part.source_for(within), within),
            )
    return Traced(Node(CONCAT, base.dtype, tuple(operands), Concat(shape, tuple(parts))))


def _scattered(rows: Rows, g: Traced) -> tuple[Traced, View]:
    """A view's gradient, summed wherever the view repeats an element, and where that belongs."""
    view = view_of(rows, 1)
    if 0 in view.shape:
        return g, view
    walked = indexing_axes(view.source)
    if len(set(walked)) < len(walked) or any(len(affine.steps) > 1 for affine in view.source):
        raise UnsupportedError(
            f"np.{rows.arguments[0]} has no gradient inside a kernel. Write it with slices, or "
            "take the view outside."
        )
    least = view.least_shape(rows.shapes[1])
    axes = tuple(n for n in range(-len(least), 0) if least[n] != view.shape[n])
    total = AXIS_OPS["sum"].compose(rows._replace(axes=axes), g) if axes else g
    return to(total, g.dtype), View(least, broadcast(view.source, rows.shapes[1]))


def _unview(rows: Rows, g: Traced, model: Traced) -> Traced:
    total, view = _scattered(rows, g)
    return _replaced(nothing(g), rows.shapes[1], view, total)


def written_through(view: Node, value: Traced) -> Traced:
    """What the operand of a view becomes when the view takes this value."""
    name = name_of(view.attribute.how)
    if not VIEWERS[name].is_writable:
        raise BadValueError(f"What np.{name} returns is read-only. Write to a .copy() of it.")
    base, *sizes = view.args
    spread = along("assignment:value", to(value, base.dtype), Traced(view), axes=())
    return Traced(Node("assignment", base.dtype, (base, spread.node, *sizes), view.attribute))


def _assignment_gradients(over: Over, g: Traced, y: Traced, *operands: Traced) -> tuple[Any, ...]:
    _, value, *sizes = operands
    cleared = over("assignment", g, broadcast_like(nothing(g), value), *sizes)
    return cleared, over("view", g, *sizes), *[None] * len(sizes)


def _assigned_shape(rows: Rows) -> Shape:
    given, wanted = rows.shapes
    if not broadcasts_to(given, (1,) * len(given) + tuple(wanted)):
        raise BadValueError(
            f"An array of the shape {tuple(given)} can't be assigned to a part of the shape "
            f"{tuple(wanted)}. Counted from the right, its sizes must be the part's, or 1."
        )
    return wanted


register(
    Rearranging(
        "view",
        _view,
        measure=lambda rows: view_of(rows).shape,
        rank=_view_rank,
        derivative=lambda over, g, y, x, *sizes: over("unview", g, x, *sizes),
    )
)
# (the gradient of a view, what it is a view of)
register(
    Rearranging(
        "unview",
        _unview,
        arrays=2,
        measure=lambda rows: rows.shapes[1],
        rank=lambda ranks, *_: ranks[1],
        derivative=lambda over, g, y, _, model, *sizes: over("view", g, *sizes),
    )
)
# (an array, what its view becomes)
register(
    Rearranging(
        "assignment",
        lambda rows, base, value: _replaced(base, rows.shape, view_of(rows), value),
        arrays=2,
        measure=lambda rows: rows.shape,
        derivative=_assignment_gradients,
    )
)
# (a value, the view that it is assigned to)
register(
    AxisOp(
        "assignment:value",
        lambda rows, value, _: value,
        form=Form.LIKE,
        measure=_assigned_shape,
        derivative=AXIS_OPS["broadcast_like"].derivative,
        approximates=False,
    )
)
