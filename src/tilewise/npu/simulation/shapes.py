"""The largest shape of each tensor of a rewritten model, without running it."""

from typing import TypeAlias

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import infer_outputs
from tilewise.npu.graph.values import all_values
from tilewise.npu.simulation.ranges import Seen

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
    """Nothing is learnt where the largest shapes of two operands don't fit together."""
    operands = list(filter(None, node.inputs))
    if not operands:
        return
    given = {
        value: ir.Shape(shapes[value.name]) if value.name in shapes else None for value in operands
    }
    settings = {
        value: tensor.numpy()
        for value in operands
        if (tensor := value.const_value) is not None
        if tensor.dtype.is_integer() and tensor.size <= _LONGEST_SETTING
    }
    for value, (dtype, shape) in infer_outputs(node, given, settings).items():
        if value.dtype is None:
            value.dtype = dtype
        if shape is not None and shape.is_static():
            shapes.setdefault(value.name, shape.numpy())
        elif node.op_type == "Reshape" and operands[0].name in shapes:
            shapes.setdefault(value.name, shapes[operands[0].name])  # at least its size is right
