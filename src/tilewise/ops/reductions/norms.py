"""layer_norm and rms_norm. Their statistics are in float64 at every precision."""

from typing import Any

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ops.along.registry import AxisOp, Form, Over, along, register
from tilewise.ops.along.rows import Rows, to
from tilewise.ops.definitions import where
from tilewise.ops.reductions.softmax import times_wide
from tilewise.ops.reductions.statistics import real_dtype, squared_deviations
from tilewise.ops.traced import Traced, apply

# A row whose spread is past this power of two, either way, is scaled by it. Its factor and the
# factor's second word are then normal float32 numbers, and no difference overflows.
_RESCALE = 2.0**64


def _scale(spread: Traced, may_grow: Any = True) -> Traced:
    grown = where((spread < 1 / _RESCALE) & may_grow, _RESCALE, 1.0)
    return where(spread > _RESCALE, 1 / _RESCALE, grown)


def _layer_norm(rows: Rows, x: Traced, eps: Traced) -> Traced:
    mean, squares = squared_deviations(rows, x)
    spread = apply("sqrt", squares / rows.length + eps)
    if real_dtype(x.dtype) == FLOAT64:
        return (x - mean) / spread
    # A constant row has no spread, however large it is.
    scale = _scale(spread, may_grow=abs(mean) < 1)
    factor, centre = 1 / (spread * scale), mean * scale
    # The mean in two words: near the first, the difference is exact.
    head = to(centre, FLOAT32)
    offset = to((to(head, FLOAT64) - centre) * factor, FLOAT32)
    difference = apply("fma", to(x, FLOAT32), to(scale, FLOAT32), -head)
    return apply("fma", difference, to(factor, FLOAT32), offset)


def _rms_norm(rows: Rows, x: Traced, eps: Traced) -> Traced:
    wide = to(x, FLOAT64)
    spread = apply("sqrt", rows.mean(wide * wide) + eps)
    if real_dtype(x.dtype) == FLOAT64:
        return wide / spread
    scale = _scale(spread)
    return times_wide(to(x, FLOAT32) * to(scale, FLOAT32), 1 / (spread * scale), x.dtype)


def _gradients(over: Over, g: Traced, y: Traced, centred: Traced, square: Traced) -> Any:
    """Of x and of eps, where y is x over the root of `square`."""
    factor, along_y = 1 / apply("sqrt", square), over("mean", g * y)
    of_eps = along_y * over("length", y) * (-0.5 / square)
    return (centred - y * along_y) * to(factor, y.dtype), of_eps


def _layer_norm_gradients(over: Over, g: Traced, y: Traced, x: Traced, eps: Traced) -> Any:
    return _gradients(over, g, y, g - over("mean", g), over("var", to(x, FLOAT64), 0) + eps)


def _rms_norm_gradients(over: Over, g: Traced, y: Traced, x: Traced, eps: Traced) -> Any:
    wide = to(x, FLOAT64)
    return _gradients(over, g, y, g, over("mean", wide * wide) + eps)


for _name, _compose, _derivative in (
    ("layer_norm", _layer_norm, _layer_norm_gradients),
    ("rms_norm", _rms_norm, _rms_norm_gradients),
):
    register(
        AxisOp(
            _name, _compose, form=Form.SAME, rule=real_dtype, setting="eps", derivative=_derivative
        )
    )


def norm(
    name: str, x: Any, eps: Any, weight: Any, bias: Any, axes: tuple[int, ...] | None
) -> Traced:
    """The weight and the bias are plain element-wise ops, so they broadcast and promote as such."""
    y = along(name, x, eps, axes=axes)
    if weight is not None and bias is not None:
        return apply("fma", y, weight, bias)
    return y * weight if weight is not None else y if bias is None else y + bias
