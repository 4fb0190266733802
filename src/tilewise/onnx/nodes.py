"""What ONNX's schemas say about a node."""

import functools
from typing import Any

import onnx
import onnx_ir as ir

QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
SOFTMAX_OPS = ("Softmax", "LogSoftmax")
NORM_OPS = ("LayerNormalization", "RMSNormalization")
ARG_OPS = ("ArgMax", "ArgMin")
_REDUCED = ("Sum", "Prod", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
OPS_ALONG_AXES = (*SOFTMAX_OPS, *NORM_OPS, *ARG_OPS, *(f"Reduce{it}" for it in _REDUCED))


def node_label(node: ir.Node) -> str:
    """How a message names the node. The loader has put the op before a nameless one's output."""
    return f"{str(node.name).removeprefix(f'{node.op_type}:')} ({node.op_type})"


def opset_of(node: ir.Node) -> int:
    """The version of the operator set that the node is written in."""
    imports = {} if node.graph is None else node.graph.opset_imports
    return node.version or imports.get("") or onnx.defs.onnx_opset_version()


def is_microsoft_quantization(node: ir.Node) -> bool:
    """onnxruntime's quantizer puts its 16-bit nodes in its own domain, with the same meaning."""
    return node.domain == "com.microsoft" and node.op_type in QUANTIZATION_OPS


def schema_of(node: ir.Node) -> onnx.defs.OpSchema | None:
    if is_microsoft_quantization(node):
        return onnx.defs.get_schema(node.op_type)
    return _schema(node.op_type, opset_of(node), node.domain)


@functools.cache
def _schema(op: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # The second is for an opset past 32 bits.
        return None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The node's attributes, with the defaults of those that it leaves out."""
    schema = schema_of(node)
    defaults = (formal.default_value for formal in schema.attributes.values()) if schema else ()
    values = {it.name: ir.serde.deserialize_attribute(it).value for it in defaults if it.type}
    return values | {name: attribute.value for name, attribute in node.attributes.items()}
