"""The ops along axes for a chip that has no float64, and whose maximum may pass over NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, carrier
from tilewise.ops.along.registry import AXIS_OPS
from tilewise.ops.along.rows import Rows, to
from tilewise.ops.definitions import where
from tilewise.ops.reductions.contraction import PRODUCT_SUMS, term_count
from tilewise.ops.reductions.softmax import float_dtype
from tilewise.ops.reductions.statistics import reaches, real_dtype, total_dtype
from tilewise.ops.traced import Traced, apply


def _real(x: Traced) -> Traced:
    return to(x, carrier(real_dtype(x.dtype)))


def _total(combine: Combine, rows: Rows, x: Traced) -> Traced:
    if x.dtype in FLOATS:
        total = rows.reduce(combine, _real(x))
        # A row of one element is not reduced, but as in NumPy the sum of -0 is +0.
        return total + 0.0 if combine is Combine.ADD and term_count(rows) == 1 else total
    largest = 1 if x.dtype == BOOL else 256**x.dtype.itemsize
    fits = largest == 1 or (combine is Combine.ADD and largest * term_count(rows) <= 2**31)
    return rows.reduce(combine, to(x, INT32 if fits else total_dtype(x.dtype)))


def _mean(rows: Rows, x: Traced) -> Any:
    x = _real(x)
    return rows.sum(x) / to(rows.length, x.dtype)


def _deviations(rows: Rows, x: Traced) -> tuple[Traced, Traced]:
    """The distances from the mean, and the sum of their squares.

    The mean is rounded, and the mean of the distances from it says by how much.
    """
    rough = _real(x) - _mean(rows, x)
    offset = _mean(rows, rough)
    squares = rows.sum(rough * rough) - rows.sum(rough) * offset
    return rough - offset, where(squares < 0, 0, squares)


def _variance(rows: Rows, x: Traced, ddof: Traced) -> Traced:
    _, squares = _deviations(rows, x)
    return squares / to(apply("relu", rows.length - ddof), squares.dtype)


def _layer_norm(rows: Rows, x: Traced, eps: Traced) -> Traced:
    centred, squares = _deviations(rows, x)
    return centred / apply(
        "sqrt", squares / to(rows.length, squares.dtype) + to(eps, squares.dtype)
    )


def _rms_norm(rows: Rows, x: Traced, eps: Traced) -> Traced:
    x = _real(x)
    return x / apply("sqrt", _mean(rows, x * x) + to(eps, x.dtype))


def _extreme(combine: Combine, rows: Rows, x: Traced) -> Traced:
    if x.dtype == BOOL:
        return rows.reduce(combine, to(x, FLOAT32)) > 0
    if x.dtype not in FLOATS:
        return rows.reduce(combine, to(x, INT32) if x.dtype.itemsize < INT32.itemsize else x)
    x = _real(x)
    # A sum of magnitudes is NaN only if one of them is.
    witness = rows.sum(x if x.node.op == "abs" else abs(x))
    return where(witness == witness, rows.reduce(combine, x), math.nan)


def _place_of_extreme(combine: Combine, among: Combine, rows: Rows, x: Traced) -> Traced:
    # Float32 holds these exactly, and a chip compares floats more readily than integers.
    x = to(x, FLOAT32) if x.dtype.itemsize <= 2 else x
    is_extreme = reaches(x, _extreme(combine, rows, x))
    elsewhere = Traced(among.identity(INT32))
    return rows.reduce(among, where(is_extreme, to(rows.position, INT32), elsewhere))


def _shifted(rows: Rows, x: Traced) -> Traced:
    x = to(x, carrier(float_dtype(x.dtype)))
    return x - rows.reduce(Combine.MAX, x)


def _softmax(rows: Rows, x: Traced) -> Traced:
    weights = apply("exp", _shifted(rows, x), precision=rows.precision)
    return weights / rows.sum(weights)


def _log_of_weights(rows: Rows, shifted: Traced) -> Traced:
    weights = apply("exp", shifted, precision=rows.precision)
    return apply("log", rows.sum(weights), precision=rows.precision)


def _log_softmax(rows: Rows, x: Traced) -> Traced:
    shifted = _shifted(rows, x)
    return shifted - _log_of_weights(rows, shifted)


def _logsumexp(rows: Rows, x: Traced) -> Traced:
    x = _real(x)
    top = rows.reduce(Combine.MAX, x)
    shift = where(abs(top) < math.inf, top, 0)
    return _log_of_weights(rows, x - shift) + shift


def _with_narrow_sums(name: str, rows: Rows, *operands: Traced) -> Traced:
    return AXIS_OPS[name].compose(rows._replace(precision="fast"), *operands)


# By the op's name. Any other op's own composition needs no float64.
COMPOSITIONS: dict[str, Callable[..., Traced]] = {
    "sum": partial(_total, Combine.ADD),
    "prod": partial(_total, Combine.MULTIPLY),
    "mean": _mean,
    "var": _variance,
    "std": lambda rows, x, ddof: apply("sqrt", _variance(rows, x, ddof)),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "any": lambda rows, x: _extreme(Combine.MAX, rows, to(x, BOOL)),
    "all": lambda rows, x: _extreme(Combine.MIN, rows, to(x, BOOL)),
    "logsumexp": _logsumexp,
    **dict.fromkeys(("softmax", "softmax:empty"), _softmax),
    **dict.fromkeys(("log_softmax", "log_softmax:empty"), _log_softmax),
    **{name: partial(_with_narrow_sums, name) for name in (*PRODUCT_SUMS, "sum_like")},
}
for _combine in (Combine.MAX, Combine.MIN):
    COMPOSITIONS |= dict.fromkeys((_combine, f"{_combine}:empty"), partial(_extreme, _combine))
    COMPOSITIONS[f"arg{_combine}"] = partial(_place_of_extreme, _combine, Combine.MIN)
    COMPOSITIONS[f"arg{_combine}:last"] = partial(_place_of_extreme, _combine, Combine.MAX)
