"""What each element-wise ONNX op computes, and the identities of those that only ONNX has.

An op whose record names its ONNX twin needs no entry here. A meaning works on traced values and on
arrays alike, and where an NPU is well served by the same formula, it is the identity too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.nodes import attributes_of, schema_of
from tilewise.frontends.onnx.steps import Step, require_supported
from tilewise.frontends.onnx.tensors import is_float, numpy_dtype
from tilewise.ops.conversions import cast, reinterpret
from tilewise.ops.definitions import require
from tilewise.ops.registry import OPS, Definition, Op, identity
from tilewise.ops.traced import recordable
from tilewise.runtime import functions as tw
from tilewise.runtime.functions import op_kernel
from tilewise.runtime.graph_kernel import GraphKernel

# A traced value, an array or a NumPy scalar.
TensorLike: TypeAlias = Any
_Formula: TypeAlias = Callable[..., TensorLike]

_TWINS = {op.onnx: op for op in OPS.values() if op.onnx}


class _Node(NamedTuple):
    """What a formula may ask of its node."""

    attributes: Mapping[str, Any]
    result_dtypes: Sequence[Any] = ()

    @property
    def dtype(self) -> Any:
        return self.result_dtypes[0]


class _Operator(NamedTuple):
    meaning: _Formula
    # What `legalize` calls its identity, if it has one.
    strategy: str | None = None
    # The identity, where it differs from the meaning: NPUs are short of Where, Div and Expm1.
    identity: _Formula | None = None
    integers: bool = False


def is_elementwise(op: str) -> bool:
    return op in _OPERATORS or op in _TWINS


def apply_step(step: Step, operands: Sequence[TensorLike]) -> tuple[TensorLike, ...]:
    """The values of a step's outputs."""
    node = _Node(step.attributes, [spec.dtype for spec in step.outputs])
    result = _compute(step.op, node, *operands)
    return result if isinstance(result, tuple) else (result,)


def identities_of(node: ir.Node) -> list[Definition]:
    """The identities that hold for the node's op and dtype, as formulas of its inputs."""
    # In the newest opset, Clip has no bounds by default. Other defaults have not changed.
    newest = ir.node(node.op_type, [], node.attributes)
    schema, first = schema_of(newest), next(iter(node.inputs), None)
    if schema is None or first is None or first.dtype is None:
        return []
    has_gaps = None in node.inputs and node.op_type != "Clip"
    if has_gaps or not schema.min_input <= len(node.inputs) <= schema.max_input:
        return []
    twin, own = _TWINS.get(node.op_type), _OPERATORS.get(node.op_type)
    settings, found = _Node(attributes_of(newest)), []
    if twin and twin.arity == len(node.inputs):
        found = _chosen(twin, settings).identities
    elif own and own.strategy:
        formula = partial(own.identity or own.meaning, settings)
        found = [identity(own.strategy, formula, integers=own.integers)]
    if first.dtype == ir.DataType.BOOL or (first.dtype.is_integer() and first.dtype.is_signed()):
        return [identity for identity in found if identity.integers]
    return found if first.dtype.is_floating_point() else []


def convert(x: TensorLike, dtype: Any) -> TensorLike:
    """Cast only if the dtype differs, since a cast to a 16-bit float always rounds."""
    return x if x.dtype == dtype else tw.cast(x, dtype)


def _compute(op: str, node: _Node, *operands: TensorLike) -> TensorLike:
    if op in _OPERATORS:
        return _OPERATORS[op].meaning(node, *operands)
    return op_kernel(_chosen(_TWINS[op], node).name)(*operands)


def _chosen(op: Op, node: _Node) -> Op:
    """The record that the node picks for an op with an option, by the attribute of that name."""
    if op.option is None:
        return op
    return OPS[op.option.ops[_choice(node, op.option.keyword, *op.option.ops)]]


@recordable
def _onnx(op: str, *operands: TensorLike, **attributes: Any) -> TensorLike:
    """Another ONNX op. In an identity it stays one node, if the target runs it."""
    return _compute(op, _Node(attributes), *operands)


def _choice(node: _Node, attribute: str, *allowed: str) -> str:
    value: str = node.attributes[attribute]
    if value not in allowed:
        raise BadValueError(f"{attribute} is '{value}'. It must be {' or '.join(allowed)}.")
    return value


def _dropout(
    node: _Node, x: TensorLike, ratio: TensorLike = None, training: TensorLike = None
) -> TensorLike:
    """Dropout at inference, where the mask is all true."""
    if len(node.result_dtypes) == 1:
        return x
    mask = tw.logical_or(tw.isnan(x), tw.equal(x, x))
    return x, convert(mask, node.result_dtypes[1])


def _cast(node: _Node, x: TensorLike, like: TensorLike = None) -> TensorLike:
    return tw.not_equal(x, 0) if node.dtype == np.bool_ else tw.cast(x, node.dtype)


@cache
def _reinterpretation(dtype: np.dtype[Any]) -> GraphKernel:
    return GraphKernel(lambda x: reinterpret(x, dtype))


def _quantize(
    node: _Node, x: TensorLike, scale: TensorLike, zero_point: TensorLike = None
) -> TensorLike:
    """QuantizeLinear, whose division is rounded to `precision`, by default the scale's type."""
    zero_point = 0 if zero_point is None else zero_point
    named = node.attributes.get("precision")
    dtype = (
        require_supported(numpy_dtype(named, "precision"), "precision") if named else scale.dtype
    )
    if dtype == np.float32:
        return tw.quantize(convert(x, dtype), convert(scale, dtype), zero_point, node.dtype)
    if not is_float(dtype):
        dtype = np.dtype(np.float64)  # It holds every int32, and the quotient's fraction.
    quotient = tw.cast(tw.divide(tw.cast(x, dtype), tw.cast(scale, dtype)), dtype)
    steps = tw.round(quotient) if dtype == np.float64 else quotient
    return tw.quantize(convert(steps, np.float32), np.float32(1), zero_point, node.dtype)


def _dequantize(
    node: _Node, q: TensorLike, scale: TensorLike, zero_point: TensorLike = None
) -> TensorLike:
    zero_point = 0 if zero_point is None else zero_point
    return convert(tw.dequantize(q, convert(scale, np.float32), zero_point), node.dtype)


def _div(node: _Node, a: TensorLike, b: TensorLike) -> TensorLike:
    if is_float(node.dtype):
        return tw.divide(a, b)
    # Integers round toward zero: without the remainder, the division is exact.
    return tw.floor_divide(tw.subtract(a, tw.fmod(a, b)), b)


def _mod(node: _Node, a: TensorLike, b: TensorLike) -> TensorLike:
    return tw.fmod(a, b) if node.attributes["fmod"] else tw.remainder(a, b)


def _pow(node: _Node, base: TensorLike, exponent: TensorLike) -> TensorLike:
    """Pow, whose result has the base's type, whatever the exponent's."""
    if base.dtype == exponent.dtype or not (is_float(base.dtype) or is_float(exponent.dtype)):
        return tw.pow(base, convert(exponent, base.dtype))
    fits_float32 = all(is_float(x.dtype) and x.dtype.itemsize <= 4 for x in (base, exponent))
    wide = np.float32 if fits_float32 else np.float64
    return convert(tw.pow(convert(base, wide), convert(exponent, wide)), node.dtype)


def _sum(node: _Node, *terms: TensorLike) -> TensorLike:
    return reduce(tw.add, terms)


def _clip(
    node: _Node, x: TensorLike, low: TensorLike = None, high: TensorLike = None
) -> TensorLike:
    """Clip, whose bounds are attributes before opset 11. Where they cross, the upper one wins."""
    low = node.attributes.get("min", low)
    high = node.attributes.get("max", high)
    x = x if low is None else tw.maximum(x, low)
    return x if high is None else tw.minimum(x, high)


def _bit_shift(node: _Node, x: TensorLike, count: TensorLike) -> TensorLike:
    if _choice(node, "direction", "LEFT", "RIGHT") == "LEFT":
        return tw.bitwise_left_shift(x, count)
    return tw.bitwise_right_shift(x, count)


def _is_inf(node: _Node, x: TensorLike) -> TensorLike:
    # Nothing equals NaN.
    positive = math.inf if node.attributes["detect_positive"] else math.nan
    negative = -math.inf if node.attributes["detect_negative"] else math.nan
    return tw.logical_or(tw.equal(x, positive), tw.equal(x, negative))


def _prelu(node: _Node, x: TensorLike, slope: TensorLike = None) -> TensorLike:
    return tw.where(tw.less(x, 0), tw.multiply(node.attributes.get("alpha", slope), x), x)


def _elu(node: _Node, x: TensorLike) -> TensorLike:
    return tw.where(tw.less(x, 0), tw.multiply(node.attributes["alpha"], tw.expm1(x)), x)


def _selu(node: _Node, x: TensorLike) -> TensorLike:
    return tw.multiply(node.attributes["gamma"], _onnx("Elu", x, alpha=node.attributes["alpha"]))


def _celu(node: _Node, x: TensorLike) -> TensorLike:
    alpha = node.attributes["alpha"]
    return tw.where(tw.less(x, 0), tw.multiply(alpha, tw.expm1(tw.divide(x, alpha))), x)


def _hard_sigmoid(node: _Node, x: TensorLike) -> TensorLike:
    line = tw.add(tw.multiply(x, node.attributes["alpha"]), node.attributes["beta"])
    return _onnx("Clip", line, 0, 1)


def _shrink(node: _Node, x: TensorLike) -> TensorLike:
    bound, bias = node.attributes["lambd"], node.attributes["bias"]
    above = tw.where(tw.greater(x, bound), tw.subtract(x, bias), 0)
    return convert(tw.where(tw.less(x, -bound), tw.add(x, bias), above), node.dtype)


def _swish(node: _Node, x: TensorLike) -> TensorLike:
    alpha = node.attributes["alpha"]
    return tw.silu(x) if alpha == 1 else tw.multiply(x, tw.sigmoid(tw.multiply(alpha, x)))


def _mod_by_multiples(node: _Node, a: TensorLike, b: TensorLike) -> TensorLike:
    if is_float(a.dtype):
        return _mod(node, a, b)
    rest = a - _onnx("Div", a, b) * b  # ONNX's integer division truncates.
    if node.attributes["fmod"]:
        return rest
    shifted = rest + b
    return shifted - _onnx("Div", shifted, b) * b


def _two_relus(node: _Node, x: TensorLike, slope: TensorLike = None) -> TensorLike:
    return tw.relu(x) - tw.relu(-x) * node.attributes.get("alpha", slope)


def _elu_by_exp(node: _Node, x: TensorLike) -> TensorLike:
    below = tw.exp(_onnx("Clip", x, None, 0)) - 1
    return tw.relu(x) + below * node.attributes["alpha"]


def _celu_by_elu(node: _Node, x: TensorLike) -> TensorLike:
    alpha = node.attributes["alpha"]
    require(alpha > 0)
    return _onnx("Elu", x) if alpha == 1 else _onnx("Elu", x * (1 / alpha)) * alpha


_OPERATORS = {
    "Identity": _Operator(lambda node, x: x),
    "Dropout": _Operator(_dropout),
    "Cast": _Operator(_cast),
    "CastLike": _Operator(_cast),
    "BitCast": _Operator(lambda node, x: _reinterpretation(node.dtype)(x)),
    "QuantizeLinear": _Operator(_quantize),
    "DequantizeLinear": _Operator(_dequantize),
    "Div": _Operator(_div),
    "Mod": _Operator(_mod, "subtract the whole multiples", _mod_by_multiples, integers=True),
    "Pow": _Operator(_pow),
    "Sum": _Operator(_sum, "add in pairs"),
    "Mean": _Operator(
        lambda node, *terms: tw.divide(_sum(node, *terms), len(terms)),
        "add, then scale",
        lambda node, *terms: _sum(node, *terms) * (1 / len(terms)),
    ),
    "Min": _Operator(lambda node, *xs: reduce(tw.minimum, xs), "in pairs", integers=True),
    "Max": _Operator(lambda node, *xs: reduce(tw.maximum, xs), "in pairs", integers=True),
    "Clip": _Operator(_clip, "Max, then Min", integers=True),
    "BitShift": _Operator(_bit_shift),
    "IsInf": _Operator(_is_inf),
    "LeakyRelu": _Operator(_prelu, "a Relu for each side", _two_relus),
    "PRelu": _Operator(_prelu, "a Relu for each side", _two_relus),
    "ThresholdedRelu": _Operator(
        lambda node, x: tw.where(tw.greater(x, node.attributes["alpha"]), x, 0),
        "x times a comparison",
        lambda node, x: x * cast(x > node.attributes["alpha"], x.dtype),
    ),
    "Elu": _Operator(_elu, "Relu and Exp", _elu_by_exp),
    "Selu": _Operator(_selu, "a scaled Elu"),
    "Celu": _Operator(_celu, "a stretched Elu", _celu_by_elu),
    "HardSigmoid": _Operator(_hard_sigmoid, "a clipped line"),
    "HardSwish": _Operator(
        lambda node, x: tw.multiply(x, _onnx("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
        "x times HardSigmoid",
    ),
    "Softsign": _Operator(lambda node, x: tw.divide(x, tw.add(tw.abs(x), 1)), "x over 1 + |x|"),
    "Mish": _Operator(
        lambda node, x: tw.multiply(x, tw.tanh(tw.softplus(x))), "x times Tanh of Softplus"
    ),
    "Shrink": _Operator(_shrink),
    "Swish": _Operator(_swish, "x times Sigmoid"),
    "GeGLU": _Operator(lambda node, gate, x: tw.multiply(_compute("Gelu", node, gate), x)),
    "SwiGLU": _Operator(lambda node, gate, x: tw.multiply(_swish(node, gate), x)),
}
