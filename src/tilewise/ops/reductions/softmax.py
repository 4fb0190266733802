"""softmax, log_softmax and logsumexp."""

from collections.abc import Callable
from dataclasses import replace

from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import FLOAT32, FLOAT64, HALVES, INT32, DType, carrier
from tilewise.ops.along.registry import AXIS_OPS, AxisOp, Form, register
from tilewise.ops.along.rows import Rows, to
from tilewise.ops.conversions import reinterpret
from tilewise.ops.definitions import where
from tilewise.ops.numerics.fits import LN2, coefficients
from tilewise.ops.numerics.floats import split_constant
from tilewise.ops.numerics.tiers import FAST_BITS, HIGH_BITS
from tilewise.ops.promotion import Operand, floating
from tilewise.ops.reductions.statistics import one_nan, real_dtype
from tilewise.ops.traced import Traced, apply

# From here up, the largest minus anything that still counts (within 111 of it) is exact.
_EXACT_DIFFERENCES = 256
# The largest weight is near 2**this, so that a weight is normal if its share is above zero.
_HEADROOM = 32
_BIAS = 127
# A float32 of this size is an integer, which its last bits hold.
_ROUNDER = 1.5 * 2**23


def float_dtype(dtype: DType) -> DType:
    return floating([Operand(dtype)]).result


def times_wide(x: Traced, factor: Traced, result: DType) -> Traced:
    """A float32 times a positive float64, as good as rounded once, so that x * (1 / x) is 1."""
    if result in HALVES:
        return x * to(factor, FLOAT32)
    # Rounded down, so that the rest is positive too, and -0 keeps its sign.
    head = to(factor * (1 - 2.0**-23), FLOAT32)
    return apply("fma", x, head, x * to(factor - to(head, FLOAT64), FLOAT32))


def _needs_care(rows: Rows, x: Traced) -> bool:
    return rows.precision != "fast" and x.dtype not in HALVES


def _weigher(rows: Rows, x: Traced, top: Traced) -> Callable[[Traced], Traced]:
    """exp times some constant of the row, for values up to `top`.

    exp(x - top) would magnify the rounding of the difference up to 64 times. So a moderate top is
    taken from the result's exponent instead. There is no rare path, since masks are common.
    """
    if top.dtype == FLOAT64:
        return lambda value: apply("exp", value - top, precision=rows.precision)
    base = where(abs(top) < _EXACT_DIFFERENCES, top, 0)
    shift = top - base
    # At this power of two the exponent's bits are zero, and so is the weight.
    least = apply("round", base * float(1 / LN2)) - (_BIAS + _HEADROOM)
    floor, rounder = least * float(LN2), _ROUNDER - least
    terms = coefficients("exp/float32", HIGH_BITS if _needs_care(rows, x) else FAST_BITS)

    def weigh(value: Traced) -> Traced:
        r = value - shift
        r = where(r < floor, floor, r)
        rounded = apply("fma", r, float(1 / LN2), rounder)
        for part in split_constant(LN2, FLOAT32, 2):
            r = apply("fma", rounded - rounder, -part, r)
        highest, *lower = [float(it) for it in reversed(terms)] + [1.0]
        series: Traced | float = highest
        for coefficient in lower:
            series = apply("fma", series, r, coefficient)
        scale = reinterpret(reinterpret(rounded, INT32) << 23, FLOAT32)
        return apply("fma", scale * r, series, scale)

    return weigh


def _weights_sum(rows: Rows, x: Traced, weights: Traced) -> Traced:
    return to(rows.sum(to(weights, FLOAT64) if _needs_care(rows, x) else weights), FLOAT64)


def _softmax(rows: Rows, x: Traced) -> Traced:
    x = to(x, float_dtype(x.dtype))
    values = to(x, carrier(x.dtype))
    weights = _weigher(rows, x, rows.reduce(Combine.MAX, values))(values)
    total = _weights_sum(rows, x, weights)
    return weights / total if x.dtype == FLOAT64 else times_wide(weights, 1 / total, x.dtype)


def _top_and_excess(rows: Rows, x: Traced) -> tuple[Traced, Traced]:
    """The largest value, and logsumexp minus it.

    The largest values are counted apart, since their weight of 1 would drown a small rest.
    """
    values = to(x, carrier(x.dtype))
    top = rows.reduce(Combine.MAX, values)
    weigh, is_top = _weigher(rows, x, top), values == top
    rest = _weights_sum(rows, x, where(is_top, 0, weigh(values)))
    if top.dtype != FLOAT64:
        # Beside an infinite top the rest is 0 or NaN, and stays so.
        rest = rest / to(where(apply("isinf", top), 1, weigh(top)), FLOAT64)
    ties = to(rows.sum(to(is_top, top.dtype)), FLOAT64)
    return top, apply("log1p", to(ties - 1 + rest, top.dtype), precision=rows.precision)


def _log_softmax(rows: Rows, x: Traced) -> Traced:
    x = to(x, float_dtype(x.dtype))
    top, excess = _top_and_excess(rows, x)
    return (x - top) - excess


def _logsumexp(rows: Rows, x: Traced) -> Traced:
    top, excess = _top_and_excess(rows, to(x, real_dtype(x.dtype)))
    return one_nan(top + excess)


register(
    AxisOp(
        "softmax",
        _softmax,
        form=Form.SAME,
        rule=float_dtype,
        derivative=lambda over, g, y, x: y * (g - over("sum", g * y)),
        needs_elements=True,
    )
)
register(
    AxisOp(
        "log_softmax",
        _log_softmax,
        form=Form.SAME,
        rule=float_dtype,
        derivative=lambda over, g, y, x: g - over("softmax:empty", x) * over("sum", g),
        needs_elements=True,
    )
)
register(
    AxisOp(
        "logsumexp",
        _logsumexp,
        rule=real_dtype,
        derivative=lambda over, g, y, x: g * over("softmax:empty", x),
    )
)
# The same, but empty rows pass, as they do through logsumexp and in ONNX.
register(replace(AXIS_OPS["log_softmax"], name="log_softmax:empty", needs_elements=False))
register(replace(AXIS_OPS["softmax"], name="softmax:empty", needs_elements=False))
