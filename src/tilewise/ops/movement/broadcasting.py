"""Ops along axes that users never write: gradients, vmap and Dask's tasks are made of them."""

from functools import partial

from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import FLOAT64, INT64
from tilewise.ops.along.registry import AXIS_OPS, AxisOp, Form, along, register
from tilewise.ops.along.rows import Rows, expanded_shape, kept_shape, with_unit_axes
from tilewise.ops.traced import Traced


def sum_like(x: Traced, model: Traced) -> Traced:
    """x, summed over the axes along which the model would be broadcast to it."""
    return along("sum_like", x, model, axes=())


def broadcast_like(x: Traced, model: Traced) -> Traced:
    return along("broadcast_like", x, model, axes=())


def _sum_like(rows: Rows, x: Traced, _: Traced) -> Traced:
    shape, wanted = rows.shapes
    padded = (1,) * len(shape) + tuple(wanted)
    axes = tuple(axis for axis in range(-len(shape), 0) if shape[axis] != padded[axis])
    total = AXIS_OPS["sum"].compose(rows._replace(axes=axes), x) if axes else x
    return with_unit_axes(total, kept_shape(shape, axes), wanted)


def _expand_dims(rows: Rows, x: Traced) -> Traced:
    return with_unit_axes(x, rows.shape, expanded_shape(rows.shape, rows.axes))


register(AxisOp("length", lambda rows, _: rows.length, rule=lambda _: FLOAT64, approximates=False))
register(
    AxisOp(
        "position",
        lambda rows, _: rows.position,
        form=Form.SAME,
        rule=lambda _: INT64,
        approximates=False,
    )
)
register(AxisOp("sum_like", _sum_like, form=Form.LIKE, derivative=lambda over, g, y, x, _: g))
register(
    AxisOp(
        "broadcast_like",
        lambda rows, x, _: x,
        form=Form.LIKE,
        derivative=lambda over, g, y, x, _: sum_like(g, x),
        approximates=False,
    )
)
register(
    AxisOp(
        "expand_dims",
        _expand_dims,
        form=Form.EXPANDED,
        derivative=lambda over, g, y, x: along("sum", g, axes=over.axes),
        approximates=False,
    )
)


def _reduce(combine: Combine, rows: Rows, x: Traced) -> Traced:
    return rows.reduce(combine, x)


# Pickles hold these names.
for _combine in Combine:
    register(AxisOp(f"fold_{_combine}", partial(_reduce, _combine), approximates=False))
