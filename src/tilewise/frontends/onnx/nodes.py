"""What ONNX's schemas say about a node."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array

QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
SOFTMAX_OPS = ("Softmax", "LogSoftmax")
NORM_OPS = ("LayerNormalization", "RMSNormalization")
ARG_OPS = ("ArgMax", "ArgMin")
_REDUCED = ("Sum", "Prod", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
OPS_ALONG_AXES = (*SOFTMAX_OPS, *NORM_OPS, *ARG_OPS, *(f"Reduce{name}" for name in _REDUCED))


def node_label(node: ir.Node) -> str:
    """How a message names the node. The loader has put the op before a nameless one's output."""
    return f"{str(node.name).removeprefix(f'{node.op_type}:')} ({node.op_type})"


def opset_of(node: ir.Node) -> int:
    """The version of the operator set that the node is written in."""
    imports = {} if node.graph is None else node.graph.opset_imports
    return node.version or imports.get("") or onnx.defs.onnx_opset_version()


def is_microsoft_quantization(node: ir.Node) -> bool:
    """Whether the node is a quantization op in onnxruntime's own domain.

    Its quantizer puts 16-bit nodes there, with the same meaning as ONNX's.
    """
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


def default_attributes(node: ir.Node) -> list[ir.Attr]:
    """The defaults of the attributes that the node leaves out."""
    schema = schema_of(node)
    formals = schema.attributes.items() if schema else ()
    defaults = (formal.default_value for name, formal in formals if name not in node.attributes)
    return [ir.serde.deserialize_attribute(default) for default in defaults if default.type]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The node's attributes, with the defaults of those that it leaves out."""
    attributes = (*default_attributes(node), *node.attributes.values())
    return {attribute.name: attribute.value for attribute in attributes}


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def infer_outputs(
    node: ir.Node, shapes: Mapping[ir.Value, ir.Shape | None], settings: Mapping[ir.Value, Array]
) -> dict[ir.Value, tuple[ir.DataType, ir.Shape | None]]:
    """The dtypes and shapes that follow from the operands' `shapes`, and the values of some."""
    schema, types = schema_of(node), {}
    if schema is None or list(subgraphs(node)):
        return {}
    for value in filter(None, node.inputs):
        if not isinstance(value.type, ir.TensorType):
            return {}
        proto = types[str(value.name)] = onnx.helper.make_tensor_type_proto(value.type.dtype, None)
        if (shape := shapes[value]) is not None:
            ir.serde.serialize_shape_into(proto, shape)
    data = {str(value.name): onnx.numpy_helper.from_array(settings[value]) for value in settings}
    opsets = [onnx.helper.make_opsetid("", opset_of(node))]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    results = {value: found.get(str(value.name), onnx.TypeProto()) for value in node.outputs}
    return {
        value: (ir.DataType(dtype), ir.serde.deserialize_type_proto_for_shape(result))
        for value, result in results.items()
        if (dtype := result.tensor_type.elem_type)
    }
