"""Running sums, products and extremes. Each takes its elements in order, as NumPy's do."""

from functools import partial

from tilewise.ir.axes import SCAN, VIEW, Combine, Reduce
from tilewise.ir.dtypes import carrier
from tilewise.ir.index_map import Affine, View, whole
from tilewise.ir.node import Node
from tilewise.ops.along.registry import AxisOp, Form, Over, along, describe, register
from tilewise.ops.along.rows import Rows, to
from tilewise.ops.definitions import where
from tilewise.ops.movement.gathers import BESIDE, SCATTER
from tilewise.ops.reductions.statistics import extreme
from tilewise.ops.traced import Traced

SCANS = ("cumsum", "cumsum:backwards", "cumprod", "maximum.accumulate", "minimum.accumulate")


def _scan(rows: Rows, combine: Combine, x: Traced) -> Traced:
    shape = tuple(rows.shape)
    if not rows.axes or 0 in shape or shape[rows.axes[0]] == 1:
        return x
    return Traced(Node(SCAN, x.dtype, (x.node,), Reduce(combine, shape, rows.axes[0])))


def _running(combine: Combine, rows: Rows, x: Traced) -> Traced:
    return _scan(rows, combine, to(x, carrier(x.dtype)))


def _flipped(rows: Rows, x: Traced) -> Traced:
    shape, source = tuple(rows.shape), list(whole(tuple(rows.shape)))
    for axis in rows.axes if 0 not in shape else ():
        source[axis] = Affine(shape[axis] - 1, tuple((n, -1) for n, _ in source[axis].steps))
    return Traced(Node(VIEW, x.dtype, (x.node,), View(shape, tuple(source))))


def _product_gradient(over: Over, g: Traced, y: Traced, x: Traced) -> Traced:
    """Only a row's first zero has a gradient, and nothing after it has."""
    is_zero = x == 0
    nonzero, zeros = where(is_zero, 1, x), over("cumsum", to(is_zero, x.dtype))
    without_zero = over("cumsum:backwards", where(zeros == 1, g * over("cumprod", nonzero), 0))
    return where(is_zero, without_zero, over("cumsum:backwards", g * y) / nonzero)


def _extreme_gradient(over: Over, g: Traced, y: Traced, x: Traced) -> Traced:
    """As in PyTorch's cummax, the latest element that reaches the extreme gets it."""
    reaches = (x == y) | (x != x)
    places = over("maximum.accumulate", where(reaches, over("position", x), 0))
    [axis] = over.axes or (0,)
    how, _ = describe("accumulate", (axis,), BESIDE)
    return along(SCATTER, g, x, places, axes=(), how=how)


_Scan = partial(AxisOp, form=Form.SAME, approximates=False)

register(
    _Scan(
        "cumsum",
        partial(_running, Combine.ADD),
        derivative=lambda over, g, y, x: over("cumsum:backwards", g),
    )
)
register(
    _Scan(
        "cumsum:backwards",
        lambda rows, x: _flipped(rows, _running(Combine.ADD, rows, _flipped(rows, x))),
        derivative=lambda over, g, y, x: over("cumsum", g),
    )
)
register(_Scan("cumprod", partial(_running, Combine.MULTIPLY), derivative=_product_gradient))
for _combine, _name in ((Combine.MAX, "maximum.accumulate"), (Combine.MIN, "minimum.accumulate")):
    register(
        _Scan(
            _name,
            partial(extreme, _combine, combining=_scan),
            derivative=_extreme_gradient,
        )
    )
