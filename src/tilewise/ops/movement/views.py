"""Views: indexing, transposes and their kin, and writing through them.

NumPy itself says what is wrong with a bad view, and where a transpose puts each axis: its function
is applied to arrays that have strides and no memory.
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
    IndexMap,
    Part,
    View,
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
from tilewise.ir.symbols import Size, hint, is_long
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
from tilewise.ops.movement import index_maps
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.traced import Traced

# Beyond this, an update refers to the one before, or a loop of them would take quadratic time.
_MOST_PARTS_TAKEN_OVER = 8


class BadIndexError(TilewiseError, IndexError):
    """An index that the array does not have."""


class Viewer(NamedTuple):
    # (an array, *arguments) to a view of it.
    function: Callable[..., Array]
    # (the array's rank, *arguments) to the view's. Sizes among the arguments are not known.
    rank: Callable[..., int] = lambda rank, *_: rank
    is_writable: bool = True
    # (the array's shape, *arguments) to the view. None: it only reorders or reverses whole axes.
    index_map: Callable[..., View] | None = None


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
    "indexing": Viewer(_index, _indexed_rank, True, index_maps.indexing),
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
    "split": Viewer(_section("split"), index_map=index_maps.split),
    "array_split": Viewer(_section("array_split"), index_map=index_maps.array_split),
    "broadcast_to": Viewer(
        np.broadcast_to, lambda rank, shape: len(shape), False, index_maps.broadcast_to
    ),
    "diagonal": Viewer(
        np.diagonal,
        lambda rank, *_: rank - 1,
        False,
        lambda shape, *arguments: _probed("diagonal", arguments, shape),
    ),
    "sliding_window_view": Viewer(
        sliding_window_view,
        lambda rank, window, _: rank + len(window),
        False,
        index_maps.sliding_window_view,
    ),
    "pad": Viewer(_margin, is_writable=False, index_map=index_maps.margin),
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


def _plain(item: Any, convert: Callable[[Any], int]) -> Any:
    """With a number for each symbol."""
    if isinstance(item, slice):
        return slice(*_plain((item.start, item.stop, item.step), convert))
    if isinstance(item, tuple):
        return tuple(_plain(part, convert) for part in item)
    return convert(item) if isinstance(item, Size) else item


def _probed(name: str, arguments: tuple[Any, ...], shape: Shape) -> View:
    """For these very sizes."""
    arguments, shape, source = _plain(arguments, int), _plain(shape, int), []
    for axis in range(max(1, len(shape))):
        view, start = _probe(name, arguments, shape, axis)
        axes = enumerate(zip(view.shape, view.strides, strict=True))
        source.append(
            Affine(start, tuple((n, step) for n, (size, step) in axes if step and size > 1))
        )
    return View(view.shape, tuple(source[: len(shape)]))


def _reordered(name: str, arguments: tuple[Any, ...], shape: Shape) -> View:
    if 0 in shape:
        return _probed(name, arguments, shape)
    small = _probed(name, arguments, tuple(2 if is_long(size) else min(size, 2) for size in shape))
    pairs = list(zip(shape, small.source, strict=True))
    lengths = {axis: size for size, index in pairs for axis, _ in index.steps}
    source = tuple(index._replace(start=index.start * (size - 1)) for size, index in pairs)
    return View(tuple(lengths.get(axis, 1) for axis in range(len(small.shape))), source)


def view_of(rows: Rows, operand: int = 0) -> View:
    """Under vmap, `rows.axes` are the batch's. They stay in front, as they are."""
    name, arguments, count = rows.arguments[0], rows.arguments[1:], len(rows.axes)
    sizes = tuple(size if isinstance(size, Size) else int(size) for size in rows.shapes[operand])
    batch, shape = sizes[:count], sizes[count:]
    _probe(name, _plain(arguments, hint), _plain(shape, hint), 0)
    rule = VIEWERS[name].index_map
    view = rule(shape, *arguments) if rule else _reordered(name, arguments, shape)
    if not count:
        return view
    after_batch = tuple(Affine(0, ((count + axis, 1),)) for axis in range(len(view.shape)))
    return View((*batch, *view.shape), (*whole(batch), *composed(view.source, after_batch)))


def _view_rank(ranks: list[int], count: int, name: str, *arguments: Any) -> int:
    return count + VIEWERS[name].rank(ranks[0] - count, *arguments)


def _view(rows: Rows, x: Traced) -> Traced:
    """A view within one part of a concat is a view of that part's operand."""
    (shape, source), node = view_of(rows), x.node
    if 0 in shape:
        return nothing(x)
    while node.op == CONCAT:
        within = broadcast(source, node.attribute.shape)
        pieces = node.attribute.pieces(within, shape) or []
        if len(pieces) != 1:
            break
        [(_, part)] = pieces
        node, source = node.args[part.operand], part.source_for(within)
    # Even a view of a whole part stays one, since the part may be only the start of its operand.
    return Traced(Node(VIEW, x.dtype, (node,), View(shape, source)))


def _replaced(base: Traced, shape: Shape, view: View, value: Traced) -> Traced:
    """A base that is a concat already gives up its parts, so that several writes make one."""
    if 0 in view.shape:
        return base
    box = tuple(index.span(view.shape).ascending() for index in view.source)
    operands, parts = [value.node], [Part(0, view.shape, whole(view.shape), view.source)]

    def add(node: Node, own: Shape, source: IndexMap, target: IndexMap) -> None:
        if node not in operands:
            operands.append(node)
        parts.append(Part(operands.index(node), own, source, target))

    inner = base.node.attribute if base.node.op == CONCAT else None
    for rest, target in outside(box, shape):
        pieces = inner.pieces(target, rest) if inner and inner.shape == shape else None
        if pieces is None or len(pieces) > _MOST_PARTS_TAKEN_OVER:
            add(base.node, rest, target, target)
            continue
        for own, part in pieces:
            within = composed(target, box_map(own))
            add(base.node.args[part.operand], box_shape(own), part.source_for(within), within)
    return Traced(Node(CONCAT, base.dtype, tuple(operands), Concat(shape, tuple(parts))))


def _overlaps_added(rows: Rows, g: Traced, view: View, axis: int) -> tuple[Traced, View]:
    """The gradient of windows that slide along a source axis, with one of their axes summed."""
    shape, (start, ((slide, _), (within, _), *others)) = view.shape, view.source[axis]
    reach = shape[within] - 1

    def with_entry(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
        return (*items[:place], item, *items[place + 1 :])

    # Element p gets g[p - j, j] for each j, which is 0 outside the windows.
    padded, skewed = (with_entry(shape, slide, shape[slide] + n * reach) for n in (2, 1))
    inside = with_entry(whole(shape), slide, Affine(reach, whole(shape)[slide].steps))
    spread = _replaced(nothing(g), padded, View(shape, inside), g)
    back = with_entry(whole(skewed), slide, Affine(reach, ((slide, 1), (within, -1))))
    terms = Traced(Node(VIEW, g.dtype, (spread.node,), View(skewed, back)))
    total = AXIS_OPS["sum"].compose(Rows([skewed], (within - len(shape),), rows.precision), terms)
    source = with_entry(view.source, axis, Affine(start, ((slide, 1), *others)))
    return to(total, g.dtype), View(with_entry(skewed, within, 1), source)


def _scattered(rows: Rows, g: Traced) -> tuple[Traced, View]:
    """A view's gradient, summed wherever the view repeats an element, and where that belongs."""
    view = view_of(rows, 1)
    if 0 in view.shape:
        return g, view
    for axis in range(len(view.source)):
        while len(view.source[axis].steps) > 1:
            g, view = _overlaps_added(rows, g, view, axis)
    walked = indexing_axes(view.source)
    if len(set(walked)) < len(walked):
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
