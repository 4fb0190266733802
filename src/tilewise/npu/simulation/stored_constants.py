"""Which of a node's constants a toolchain rounds, in which type, and along which axis."""

from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.graph.constants import has_unsigned_scale
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.targets.target import Scheme

# Their constants are data. Those of other ops, such as Clip's bounds, are settings.
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "PRelu", "Concat"),
    *("MatMul", "Gemm", "LayerNormalization", "InstanceNormalization", "RMSNormalization"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
)


def storage_of(
    node: ir.Node, index: int, scheme: Scheme, has_weights: bool
) -> tuple[Scheme, int | None] | None:
    """For a constant input that is rounded: a scheme with its type as weights, and its axis."""
    op, rules, axis = node.op_type, op_rules(scheme), _channel_axis(node, index)
    if op in rules.per_tensor_weights:
        return scheme, None
    if op in rules.weighted_norms and index > 0:
        # With no real weights, the quantizer is told to store them unsigned too.
        if (has_unsigned_scale(node) or not has_weights) and scheme.activations.startswith("u"):
            scheme = replace(scheme, weights="uint8", weights_symmetric=False)
        return (scheme, None) if index == 1 else None
    if axis is not None and op not in rules.without_weights:
        return scheme, axis
    has_bits = scheme.folds_scales and scheme.activations != "float16"
    if axis is None and (op not in _ARITHMETIC or has_bits):
        return None
    return replace(scheme, weights=scheme.activations, weights_symmetric=scheme.symmetric), None


def _channel_axis(node: ir.Node, index: int) -> int | None:
    """For a node's weights, the axis of its output channels."""
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return 1 if index in (1, 2) else None
    axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1, "Gemm": 1}
    is_transposed = node.op_type == "Gemm" and bool(node.attributes.get_int("transB"))
    return None if index != 1 else 0 if is_transposed else axes.get(node.op_type)
