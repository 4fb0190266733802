"""Activation functions, written with simpler ones."""

import math

import onnx_ir as ir

from tilewise.npu.check.patterns import USUAL_GELU
from tilewise.npu.legalize.exact_builder import Builder, NotApplicableError
from tilewise.npu.legalize.exact_rules import operands, rule

# The defaults of ONNX's Selu.
_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


@rule("Tanh", "a stretched Sigmoid")
def _tanh(b: Builder, node: ir.Node) -> ir.Value:
    sigmoid = b.op("Sigmoid", b.op("Mul", *operands(node, 1), 2))
    return b.op("Sub", b.op("Mul", sigmoid, 2), 1)


@rule("Sigmoid", "a squeezed Tanh")
def _sigmoid(b: Builder, node: ir.Node) -> ir.Value:
    tanh = b.op("Tanh", b.op("Mul", *operands(node, 1), 0.5))
    return b.op("Add", b.op("Mul", tanh, 0.5), 0.5)


@rule("Mish", "x times Tanh of Softplus")
def _mish(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Mul", x, b.op("Tanh", b.op("Softplus", x)))


@rule("Softplus", "Relu, Log and Exp")
def _softplus(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    decay = b.op("Exp", b.op("Neg", b.op("Abs", x)))  # never above 1, so it can't overflow
    return b.op("Add", b.op("Relu", x), b.op("Log", b.op("Add", decay, 1)))


@rule("Softsign", "x over 1 + |x|")
def _softsign(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Div", x, b.op("Add", b.op("Abs", x), 1))


@rule("Swish", "x times Sigmoid")
def _swish(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    alpha = node.attributes.get_float("alpha", 1.0)
    return b.op("Mul", x, b.op("Sigmoid", x if alpha == 1 else b.op("Mul", x, alpha)))


@rule("HardSwish", "x times HardSigmoid")
def _hard_swish(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Mul", x, b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@rule("HardSigmoid", "a clipped line")
def _hard_sigmoid(b: Builder, node: ir.Node) -> ir.Value:
    scaled = b.op("Mul", *operands(node, 1), node.attributes.get_float("alpha", 0.2))
    return b.clip(b.op("Add", scaled, node.attributes.get_float("beta", 0.5)), 0, 1)


@rule("LeakyRelu PRelu", "a Relu for each side")
def _leaky_relu(b: Builder, node: ir.Node) -> ir.Value:
    x, *slopes = operands(node, 2 if node.op_type == "PRelu" else 1)
    slope = slopes[0] if slopes else node.attributes.get_float("alpha", 0.01)
    return b.op("Sub", b.op("Relu", x), b.op("Mul", b.op("Relu", b.op("Neg", x)), slope))


@rule("ThresholdedRelu", "x times a comparison")
def _thresholded_relu(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    above = b.op("Greater", x, node.attributes.get_float("alpha", 1.0))
    return b.op("Mul", x, b.op("Cast", above, to=x.dtype))


@rule("Elu", "Relu and Exp")
def _elu(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    below = b.op("Sub", b.op("Exp", b.clip(x, None, 0)), 1)
    return b.op("Add", b.op("Relu", x), b.op("Mul", below, node.attributes.get_float("alpha", 1.0)))


@rule("Selu", "a scaled Elu")
def _selu(b: Builder, node: ir.Node) -> ir.Value:
    elu = b.op("Elu", *operands(node, 1), alpha=node.attributes.get_float("alpha", _SELU_ALPHA))
    return b.op("Mul", elu, node.attributes.get_float("gamma", _SELU_GAMMA))


@rule("Celu", "a stretched Elu")
def _celu(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha <= 0:
        raise NotApplicableError
    if alpha == 1:
        return b.op("Elu", x)
    return b.op("Mul", b.op("Elu", b.op("Mul", x, 1 / alpha)), alpha)


def fused_gelu(b: Builder, x: ir.Value) -> ir.Value:
    """GELU in the form that toolchains fuse."""
    if x.dtype != ir.DataType.FLOAT:  # They don't know √2 once it is rounded to 16 bits.
        raise NotApplicableError
    with b.fused("Gelu", USUAL_GELU, "Div", "Erf", "Add", "Mul"):
        return _gate(b, x, b.op("Erf", b.op("Div", x, math.sqrt(2))))


def _gate(b: Builder, x: ir.Value, step: ir.Value) -> ir.Value:
    return b.op("Mul", b.op("Mul", x, b.op("Add", step, 1)), 0.5)


@rule("Gelu", "the Erf pattern, which the toolchain fuses")
def _gelu_fused(b: Builder, node: ir.Node) -> ir.Value:
    if node.attributes.get_string("approximate", "none") != "none":
        raise NotApplicableError
    return fused_gelu(b, *operands(node, 1))


@rule("Gelu", "its definition")
def _gelu(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    if node.attributes.get_string("approximate", "none") == "none":
        return _gate(b, x, b.op("Erf", b.op("Div", x, math.sqrt(2))))
    cube = b.op("Mul", b.op("Mul", x, x), x)
    inner = b.op("Add", x, b.op("Mul", cube, 0.044715))
    return _gate(b, x, b.op("Tanh", b.op("Mul", inner, math.sqrt(2 / math.pi))))
