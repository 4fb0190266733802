"""The sum of a product's terms, for `@`, `einsum` and `convolve`.

A few terms are added one after another, as element-wise ops in the terms' own precision. That is
several times as fast as a reduction along so short an axis. More terms are a `sum`.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.ir.axes import VIEW
from tilewise.ir.dtypes import FLOATS, Shape
from tilewise.ir.index_map import Affine, View, broadcast, composed, whole
from tilewise.ir.node import Node
from tilewise.ops.along.registry import AXIS_OPS, AxisOp, along, describe, register
from tilewise.ops.along.rows import Rows, kept_shape
from tilewise.ops.along.sizes import size
from tilewise.ops.traced import PROMOTE, Traced

PRODUCT_SUMS = CONTRACTION, CONVOLUTION = "contraction", "contraction:taps"
# The terms that are written out. A window's need no shuffles, so far more of those pay.
FEW_TERMS, MOST_TAPS = 4, 64
# A product that uses each element more often than this needs BLAS's blocking.
MOST_REUSE = 8


def contraction(
    name: str, terms: Traced, count: int, factors: Sequence[Traced], lengths: Sequence[Any]
) -> Traced:
    """The sum over the last `count` axes. `lengths` are pairs of sizes that must be equal."""
    how, sizes = describe(name, size(terms), list(map(size, factors)), lengths)
    return along(CONTRACTION, terms, *sizes, axes=tuple(range(-count, 0)), how=how)


def convolution(name: str, terms: Traced, signal: Traced, taps: Traced) -> Traced:
    """The sum over the last axis, which is that of the taps."""
    how, sizes = describe(name, size(signal), size(taps))
    return along(CONVOLUTION, terms, *sizes, axes=(-1,), how=how)


def term_count(rows: Rows) -> int:
    """For each element of the result."""
    return prod(rows.shape[axis] for axis in rows.axes)


def _result_shape(rows: Rows) -> Shape:
    return tuple(rows.shape[: len(rows.shape) - len(rows.axes)])


def _measure_product(rows: Rows) -> Shape:
    name, terms, factors, lengths = rows.arguments
    for first, second in lengths:
        if first != second:
            raise BadValueError(
                f"{name} can't sum over axes of the sizes {first} and {second}. They must be equal."
            )
    if term_count(rows) > MOST_REUSE and all(terms > MOST_REUSE * own for own in factors):
        raise UnsupportedError(
            f"{name} is a matrix product with no short axis, and kernels are for the math between "
            "those. Compute it outside, and pass the result in."
        )
    return _result_shape(rows)


def _measure_convolution(rows: Rows) -> Shape:
    name, signal, taps = rows.arguments
    if not (signal and taps):
        raise BadValueError(f"{name} can't take an empty array.")
    if taps > MOST_TAPS:
        raise UnsupportedError(
            f"{name} is fused if its second array has at most {MOST_TAPS} elements, and this one "
            f"has {taps}. Pass the short one second, or call it outside."
        )
    return _result_shape(rows)


def _viewed(node: Node, view: View, depth: int = 2) -> Node:
    """One term, as the product of its factors' views.

    A value that many views read may be stored. That must be a factor, and never all the terms.
    """
    if depth and node.op in ("multiply", PROMOTE):
        return node.with_args(tuple(_viewed(arg, view, depth - 1) for arg in node.args))
    shape, source = view
    while node.op == VIEW:
        source = composed(node.attribute.source, broadcast(source, node.attribute.shape))
        [node] = node.args
    return Node(VIEW, node.dtype, (node,), View(shape, source))


def _add_terms(most: int, rows: Rows, terms: Traced) -> Traced:
    if not 0 < term_count(rows) <= most:
        return AXIS_OPS["sum"].compose(rows, terms)
    shape, outer = kept_shape(rows.shape, rows.axes), whole(_result_shape(rows))
    places = itertools.product(*(range(rows.shape[axis]) for axis in rows.axes))
    views = (View(shape, (*outer, *map(Affine, place))) for place in places)
    total: Traced = reduce(operator.add, (Traced(_viewed(terms.node, view)) for view in views))
    # NumPy starts from +0, which a sum of -0 then is.
    return total + 0.0 if terms.dtype in FLOATS else total


for _name, _most, _measure in (
    (CONTRACTION, FEW_TERMS, _measure_product),
    (CONVOLUTION, MOST_TAPS, _measure_convolution),
):
    register(
        AxisOp(
            _name,
            partial(_add_terms, _most),
            arrays=1,
            measure=_measure,
            derivative=lambda over, g, *_: g,
        )
    )
