"""The largest shape of each tensor of a rewritten model, without running it."""

from typing import TypeAlias

import onnx
import onnx_ir as ir

from tilewise.npu.legalize.proposals import all_values
from tilewise.npu.legalize.ranges import Seen
from tilewise.onnx.nodes import opset_of, schema_of

# By name, since a model's copies share nothing else.
Shapes: TypeAlias = dict[str | None, tuple[int, ...]]

# The constants that decide a shape have a number for each axis, or two.
_LONGEST_SETTING = 16


def largest_shapes(model: ir.Model, seen: Seen) -> Shapes:
    """As calibration saw them, or else as they follow from those. New values get their dtypes."""
    shapes: Shapes = {}
    for value in all_values(model):
        if value.name in seen:
            shapes[value.name] = seen[value.name].shape
        elif value.shape is not None and value.shape.is_static():
            shapes[value.name] = value.shape.numpy()
    for node in model.graph.all_nodes():
        if any(value.name not in shapes or value.dtype is None for value in node.outputs):
            _infer(node, shapes)
    return shapes


def _infer(node: ir.Node, shapes: Shapes) -> None:
    types, settings = {}, {}
    for value in filter(None, node.inputs):
        if value.dtype is None:
            return
        name, tensor = str(value.name), value.const_value
        types[name] = onnx.helper.make_tensor_type_proto(value.dtype, shapes.get(name))
        if tensor is not None and value.dtype.is_integer() and tensor.size <= _LONGEST_SETTING:
            settings[name] = ir.serde.serialize_tensor(tensor)
    schema = schema_of(node)
    if schema is None or not types or node.op_type in ("If", "Loop", "Scan"):
        return
    opsets = [onnx.helper.make_opsetid("", opset_of(node))]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, settings, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return  # The largest shapes of two operands need not fit together.
    first = next(iter(types))
    for value in node.outputs:
        result = found.get(str(value.name), onnx.TypeProto()).tensor_type
        if value.dtype is None and result.elem_type:
            value.dtype = ir.DataType(result.elem_type)
        if result.HasField("shape") and all(it.HasField("dim_value") for it in result.shape.dim):
            shapes.setdefault(value.name, tuple(it.dim_value for it in result.shape.dim))
        elif node.op_type == "Reshape" and first in shapes:
            shapes.setdefault(value.name, shapes[first])  # at least its size is right
