"""How a model's weights will be stored."""

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.npu.graph.constants import has_unsigned_scale

_WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def has_weights(model: ir.Model) -> bool:
    return any(node.op_type in _WEIGHTED_OPS for node in model.graph.all_nodes())


def is_quantized(model: ir.Model) -> bool:
    """Whether it brings its own scales, in QuantizeLinear and DequantizeLinear nodes."""
    return any(node.op_type in QUANTIZATION_OPS for node in model.graph.all_nodes())


def is_norms_weight(node: ir.Node, constant: ir.Value) -> bool:
    """Whether a constant is a norm's scale that is stored in signed 8 bits, as weights are.

    A model with no real weights has no need of that type, so there it is stored like activations.
    """
    if not node.op_type.endswith("Normalization") or constant not in node.inputs[1:2]:
        return False
    if has_unsigned_scale(node):
        return False
    source = constant.producer()
    if source is not None and source.op_type == "DequantizeLinear":
        return source.inputs[0] is not None and source.inputs[0].dtype == ir.DataType.INT8
    return any(other.op_type in _WEIGHTED_OPS for other in node.graph or ())
