"""How a model's weights will be stored."""

import onnx_ir as ir

from tilewise.onnx.nodes import QUANTIZATION_OPS

_WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def has_weights(model: ir.Model) -> bool:
    return any(node.op_type in _WEIGHTED_OPS for node in model.graph.all_nodes())


def is_quantized(model: ir.Model) -> bool:
    """Whether it brings its own scales, in QuantizeLinear and DequantizeLinear nodes."""
    return any(node.op_type in QUANTIZATION_OPS for node in model.graph.all_nodes())
