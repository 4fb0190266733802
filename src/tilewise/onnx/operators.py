"""What each element-wise ONNX op computes, in terms of our ops.

An op whose record names its ONNX twin needs no entry here. The rules work on traced values and on
arrays alike.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewise._errors import BadValueError
from tilewise.onnx.steps import Step
from tilewise.onnx.tensors import is_float
from tilewise.ops.conversions import reinterpret
from tilewise.ops.registry import OPS
from tilewise.runtime import functions as tw
from tilewise.runtime.kernel import Kernel

# A traced value, an array or a NumPy scalar.
TensorLike: TypeAlias = Any
Rule: TypeAlias = Callable[..., TensorLike]

_RULES: dict[str, Rule] = {}
_TWINS = {op.onnx: name for name, op in OPS.items() if op.onnx}


def is_elementwise(op: str) -> bool:
    return op in _RULES or op in _TWINS


def apply_step(step: Step, operands: Sequence[TensorLike | None]) -> tuple[TensorLike, ...]:
    """The values of a step's outputs."""
    if step.op in _RULES:
        result = _RULES[step.op](step, *operands)
    else:
        result = getattr(tw, _TWINS[step.op])(*operands)
    return result if isinstance(result, tuple) else (result,)


def convert(x: TensorLike, dtype: Any) -> TensorLike:
    """Cast only if the dtype differs, since a cast to a 16-bit float always rounds."""
    return x if x.dtype == dtype else tw.cast(x, dtype)


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _choice(step: Step, attribute: str, *allowed: str) -> str:
    value: str = step.attributes[attribute]
    if value not in allowed:
        raise BadValueError(f"{attribute} is '{value}'. It must be {' or '.join(allowed)}.")
    return value


# Copies and conversions


@_rule("Identity")
def _identity(step: Step, x: TensorLike) -> TensorLike:
    return x


@_rule("Dropout")
def _dropout(
    step: Step, x: TensorLike, ratio: TensorLike = None, training: TensorLike = None
) -> TensorLike:
    """For inference only, where the mask is all true."""
    if len(step.outputs) == 1:
        return x
    mask = tw.logical_or(tw.isnan(x), tw.equal(x, x))
    return x, convert(mask, step.outputs[1].dtype)


@_rule("Cast", "CastLike")
def _cast(step: Step, x: TensorLike, like: TensorLike = None) -> TensorLike:
    return tw.not_equal(x, 0) if step.dtype == np.bool_ else tw.cast(x, step.dtype)


@_rule("BitCast")
def _bit_cast(step: Step, x: TensorLike) -> TensorLike:
    return _reinterpretation(step.dtype)(x)


@functools.cache
def _reinterpretation(dtype: np.dtype[Any]) -> Kernel:
    return Kernel(lambda x: reinterpret(x, dtype))


@_rule("QuantizeLinear")
def _quantize(
    step: Step, x: TensorLike, scale: TensorLike, zero_point: TensorLike = None
) -> TensorLike:
    zero_point = 0 if zero_point is None else zero_point
    return tw.quantize(convert(x, np.float32), convert(scale, np.float32), zero_point, step.dtype)


@_rule("DequantizeLinear")
def _dequantize(
    step: Step, q: TensorLike, scale: TensorLike, zero_point: TensorLike = None
) -> TensorLike:
    zero_point = 0 if zero_point is None else zero_point
    return convert(tw.dequantize(q, convert(scale, np.float32), zero_point), step.dtype)


# Arithmetic


@_rule("Div")
def _div(step: Step, a: TensorLike, b: TensorLike) -> TensorLike:
    if is_float(step.dtype):
        return tw.divide(a, b)
    # Integers round toward zero: without the remainder, the division is exact.
    return tw.floor_divide(tw.subtract(a, tw.fmod(a, b)), b)


@_rule("Mod")
def _mod(step: Step, a: TensorLike, b: TensorLike) -> TensorLike:
    return tw.fmod(a, b) if step.attributes["fmod"] else tw.remainder(a, b)


@_rule("Pow")
def _pow(step: Step, base: TensorLike, exponent: TensorLike) -> TensorLike:
    """The result has the base's type, whatever the exponent's."""
    if base.dtype == exponent.dtype or not (is_float(base.dtype) or is_float(exponent.dtype)):
        return tw.pow(base, convert(exponent, base.dtype))
    fits_float32 = all(is_float(x.dtype) and x.dtype.itemsize <= 4 for x in (base, exponent))
    wide = np.float32 if fits_float32 else np.float64
    return convert(tw.pow(convert(base, wide), convert(exponent, wide)), step.dtype)


@_rule("Sum")
def _sum(step: Step, *terms: TensorLike) -> TensorLike:
    return functools.reduce(tw.add, terms)


@_rule("Mean")
def _mean(step: Step, *terms: TensorLike) -> TensorLike:
    return tw.divide(_sum(step, *terms), len(terms))


@_rule("Min")
def _min(step: Step, *values: TensorLike) -> TensorLike:
    return functools.reduce(tw.minimum, values)


@_rule("Max")
def _max(step: Step, *values: TensorLike) -> TensorLike:
    return functools.reduce(tw.maximum, values)


@_rule("Clip")
def _clip(step: Step, x: TensorLike, low: TensorLike = None, high: TensorLike = None) -> TensorLike:
    """Before opset 11 the bounds are attributes. Where they cross, the upper one wins."""
    low = step.attributes.get("min", low)
    high = step.attributes.get("max", high)
    x = x if low is None else tw.maximum(x, low)
    return x if high is None else tw.minimum(x, high)


@_rule("BitShift")
def _bit_shift(step: Step, x: TensorLike, count: TensorLike) -> TensorLike:
    if _choice(step, "direction", "LEFT", "RIGHT") == "LEFT":
        return tw.bitwise_left_shift(x, count)
    return tw.bitwise_right_shift(x, count)


@_rule("IsInf")
def _is_inf(step: Step, x: TensorLike) -> TensorLike:
    # Nothing equals NaN.
    positive = math.inf if step.attributes["detect_positive"] else math.nan
    negative = -math.inf if step.attributes["detect_negative"] else math.nan
    return tw.logical_or(tw.equal(x, positive), tw.equal(x, negative))


# Activations


@_rule("LeakyRelu")
def _leaky_relu(step: Step, x: TensorLike) -> TensorLike:
    return _prelu(step, x, step.attributes["alpha"])


@_rule("PRelu")
def _prelu(step: Step, x: TensorLike, slope: TensorLike) -> TensorLike:
    return tw.where(tw.less(x, 0), tw.multiply(slope, x), x)


@_rule("ThresholdedRelu")
def _thresholded_relu(step: Step, x: TensorLike) -> TensorLike:
    return tw.where(tw.greater(x, step.attributes["alpha"]), x, 0)


@_rule("Elu")
def _elu(step: Step, x: TensorLike) -> TensorLike:
    return tw.where(tw.less(x, 0), tw.multiply(step.attributes["alpha"], tw.expm1(x)), x)


@_rule("Selu")
def _selu(step: Step, x: TensorLike) -> TensorLike:
    return tw.multiply(step.attributes["gamma"], _elu(step, x))


@_rule("Celu")
def _celu(step: Step, x: TensorLike) -> TensorLike:
    alpha = step.attributes["alpha"]
    return tw.where(tw.less(x, 0), tw.multiply(alpha, tw.expm1(tw.divide(x, alpha))), x)


@_rule("HardSigmoid")
def _hard_sigmoid(step: Step, x: TensorLike) -> TensorLike:
    return _unit_ramp(x, step.attributes["alpha"], step.attributes["beta"])


@_rule("HardSwish")
def _hard_swish(step: Step, x: TensorLike) -> TensorLike:
    return tw.multiply(x, _unit_ramp(x, 1 / 6, 0.5))


def _unit_ramp(x: TensorLike, slope: float, offset: float) -> TensorLike:
    return tw.clip(tw.add(tw.multiply(x, slope), offset), 0, 1)


@_rule("Softsign")
def _softsign(step: Step, x: TensorLike) -> TensorLike:
    return tw.divide(x, tw.add(tw.abs(x), 1))


@_rule("Mish")
def _mish(step: Step, x: TensorLike) -> TensorLike:
    return tw.multiply(x, tw.tanh(tw.softplus(x)))


@_rule("Shrink")
def _shrink(step: Step, x: TensorLike) -> TensorLike:
    bound, bias = step.attributes["lambd"], step.attributes["bias"]
    above = tw.where(tw.greater(x, bound), tw.subtract(x, bias), 0)
    return convert(tw.where(tw.less(x, -bound), tw.add(x, bias), above), step.dtype)


@_rule("Gelu")
def _gelu(step: Step, x: TensorLike) -> TensorLike:
    return tw.gelu(x, approximate=_choice(step, "approximate", "none", "tanh"))


@_rule("GeGLU")
def _geglu(step: Step, gate: TensorLike, value: TensorLike) -> TensorLike:
    return tw.multiply(_gelu(step, gate), value)


@_rule("Swish")
def _swish(step: Step, x: TensorLike) -> TensorLike:
    alpha = step.attributes["alpha"]
    return tw.silu(x) if alpha == 1 else tw.multiply(x, tw.sigmoid(tw.multiply(alpha, x)))


@_rule("SwiGLU")
def _swiglu(step: Step, gate: TensorLike, value: TensorLike) -> TensorLike:
    return tw.multiply(_swish(step, gate), value)
