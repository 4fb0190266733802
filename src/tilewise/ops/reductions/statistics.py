"""Sums, products, moments and extremes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    UINT8,
    UINT64,
    DType,
    carrier,
    signed_like,
)
from tilewise.ir.node import constant
from tilewise.ops.along.registry import AxisOp, Over, register
from tilewise.ops.along.rows import Rows, to
from tilewise.ops.conversions import reinterpret
from tilewise.ops.definitions import where
from tilewise.ops.traced import Traced, apply


def total_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else UINT64 if dtype.kind == "u" else INT64


def real_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT64


def one_nan(x: Traced) -> Traced:
    """Which of two NaNs an addition passes on depends on the processor, and on the code."""
    return where(x == x, x, math.nan)


def _total(combine: Combine, rows: Rows, x: Traced) -> Traced:
    if x.dtype not in FLOATS:
        return rows.reduce(combine, to(x, total_dtype(x.dtype)))
    total = rows.reduce(combine, to(x, rows.accumulator(x.dtype)))
    # A row of one element is not reduced, but as in NumPy the sum of -0 is +0.
    return one_nan(total + 0.0 if combine is Combine.ADD else total)


def _mean(rows: Rows, x: Traced) -> Traced:
    total = _total(Combine.ADD, rows, to(x, real_dtype(x.dtype)))
    return one_nan(to(total, FLOAT64) / rows.length)


def squared_deviations(rows: Rows, x: Traced) -> tuple[Traced, Traced]:
    """The mean, and their sum, in float64."""
    wide = to(x, FLOAT64)
    if x.dtype in FLOATS and x.dtype != FLOAT64 and 0 not in rows.shape:
        # One pass. About a value of the row, at most log2(length) of the 53 bits can cancel.
        first = rows.first(wide)
        shifted = wide - first
        total = rows.sum(shifted)
        offset = total / rows.length
        return first + offset, rows.sum(shifted * shifted) - total * offset
    mean = rows.mean(wide)
    deviation = wide - mean
    return mean, rows.sum(deviation * deviation)


def _variance(rows: Rows, x: Traced, ddof: Traced) -> Traced:
    return one_nan(squared_deviations(rows, x)[1] / apply("relu", rows.length - ddof))


def _product_gradient(over: Over, g: Traced, y: Traced, x: Traced) -> Traced:
    """The product of the others. Zeros stay factors, so that the next derivative is right too."""
    is_zero, wide = x == 0, to(x, FLOAT64)
    nonzero = where(is_zero, 1, wide)
    other_zeros = over("sum", is_zero) - is_zero
    the_other_zero = over("sum", where(is_zero, wide, 0)) - where(is_zero, wide, 0)
    factor = where(other_zeros == 0, 1, where(other_zeros == 1, the_other_zero, 0))
    return g * (over("prod", nonzero) / nonzero * factor)


def _half_variance_gradient(over: Over, x: Traced, ddof: Traced) -> Traced:
    wide = to(x, FLOAT64)
    return (wide - over("mean", wide)) * (1 / (over("length", x) - ddof))


def _deviation_gradient(over: Over, g: Traced, y: Traced, x: Traced, ddof: Traced) -> Traced:
    # As in PyTorch, a constant row has no gradient.
    return _half_variance_gradient(over, x, ddof) * where(y == 0, 0, g / where(y == 0, 1, y))


def extreme(
    combine: Combine,
    rows: Rows,
    x: Traced,
    combining: Callable[[Rows, Combine, Traced], Traced] = Rows.reduce,
) -> Traced:
    """Floats are compared as integers, which is quicker than to look out for NaN and -0."""
    if x.dtype not in FLOATS:
        return combining(rows, combine, to(x, UINT8) if x.dtype == BOOL else x)
    dtype, integers = carrier(x.dtype), signed_like(carrier(x.dtype))
    infinity, sign = constant(math.inf, dtype).attribute, int(np.iinfo(integers).min)

    def in_order(bits: Traced) -> Traced:
        """Its own inverse. -inf is the least integer, so the NaNs past it wrap to the top."""
        return where(bits < 0, infinity - bits, bits)

    def mirrored(bits: Traced) -> Traced:
        return bits ^ sign if combine is Combine.MIN else bits

    top = combining(rows, Combine.MAX, in_order(mirrored(reinterpret(to(x, dtype), integers))))
    return one_nan(reinterpret(mirrored(in_order(top)), dtype))


def reaches(x: Traced, top: Traced) -> Any:
    return (x == top) | (x != x) if x.dtype in FLOATS else x == top


def _place_of_extreme(combine: Combine, rows: Rows, x: Traced, last: bool = False) -> Traced:
    is_extreme = reaches(x, to(extreme(combine, rows, x), x.dtype))
    among = Combine.MAX if last else Combine.MIN
    # Narrow positions fill half as many registers.
    dtype = INT32 if math.prod(rows.shape[axis] for axis in rows.axes) < 2**31 else INT64
    places = where(is_extreme, to(rows.position, dtype), Traced(among.identity(dtype)))
    return to(rows.reduce(among, places), INT64)


def _extreme_gradient(over: Over, g: Traced, y: Traced, x: Traced) -> Traced:
    """As in PyTorch's amax, ties share it."""
    is_extreme = reaches(x, y)
    return where(is_extreme, g / to(over("sum", is_extreme), g.dtype), 0)


register(
    AxisOp(
        "sum",
        lambda rows, x: _total(Combine.ADD, rows, x),
        rule=total_dtype,
        derivative=lambda over, g, y, x: g,
    )
)
register(
    AxisOp(
        "prod",
        lambda rows, x: _total(Combine.MULTIPLY, rows, x),
        rule=total_dtype,
        derivative=_product_gradient,
    )
)
register(
    AxisOp("mean", _mean, rule=real_dtype, derivative=lambda over, g, y, x: g / over("length", x))
)
register(
    AxisOp(
        "var",
        _variance,
        rule=real_dtype,
        setting="ddof",
        derivative=lambda over, g, y, x, ddof: _half_variance_gradient(over, x, ddof) * (2 * g),
    )
)
# For PyTorch's ops that give both. They share their sums with each other, and with layer_norm.
register(AxisOp("var:wide", _variance, rule=lambda _: FLOAT64, setting="ddof"))
register(
    AxisOp(
        "mean:wide", lambda rows, x: one_nan(squared_deviations(rows, x)[0]), rule=lambda _: FLOAT64
    )
)
register(
    AxisOp(
        "std",
        lambda rows, x, ddof: one_nan(apply("sqrt", _variance(rows, x, ddof))),
        rule=real_dtype,
        setting="ddof",
        derivative=_deviation_gradient,
    )
)


def _register_extremes(combine: Combine, logical: str) -> None:
    """ONNX asks for the last place too, and for an extreme of nothing."""
    of_any = AxisOp(
        f"{combine}:empty",
        partial(extreme, combine),
        derivative=_extreme_gradient,
        approximates=False,
    )
    register(of_any)
    register(replace(of_any, name=combine.value, needs_elements=True))
    for name, last in ((f"arg{combine}", False), (f"arg{combine}:last", True)):
        place = partial(_place_of_extreme, combine, last=last)
        register(AxisOp(name, place, rule=lambda _: INT64, needs_elements=True))
    register(
        AxisOp(logical, lambda rows, x: extreme(combine, rows, to(x, BOOL)), rule=lambda _: BOOL)
    )


_register_extremes(Combine.MAX, "any")
_register_extremes(Combine.MIN, "all")
