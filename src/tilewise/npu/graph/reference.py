"""Element-wise nodes as NumPy functions, by the references of our ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.frontends.onnx.operators import apply_step, is_elementwise
from tilewise.frontends.onnx.steps import step_of
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.frontends.python.trace import trace
from tilewise.npu.graph.constants import is_standard, uniform_constant
from tilewise.npu.graph.values import holds_floats, operands, outside_values
from tilewise.npu.quantize.simulation import Operation, evaluate
from tilewise.ops.promotion import Operand
from tilewise.passes.reference import evaluate_reference


def has_reference(node: ir.Node) -> bool:
    """Whether the node is element-wise, with one result and operands of known types."""
    return (
        is_standard(node)
        and is_elementwise(node.op_type)
        and node.op_type not in (*QUANTIZATION_OPS, "BitCast")
        and len(node.outputs) == 1
        and all(value.dtype is not None for value in operands(node))
    )


def as_operation(node: ir.Node) -> Operation[ir.Value]:
    """The node as the references of our ops compute it, with every float in float64."""
    inputs = list(dict.fromkeys(operands(node)))
    specs = {it: TensorSpec(str(index), _wide_dtype(it), None) for index, it in enumerate(inputs)}
    step = step_of(node, [None if value is None else specs[value] for value in node.inputs])
    # A new node holds its float attributes in float64 until the model is written.
    stored = {k: float(np.float32(it)) for k, it in step.attributes.items() if type(it) is float}
    step = replace(step, attributes={**step.attributes, **stored})
    dtypes = [spec.dtype for spec in specs.values()]

    def apply(*traced: Any) -> Any:
        return apply_step(step, [traced[int(name)] if name else None for name in step.inputs])

    graph, _ = trace(apply, [Operand(dtype) for dtype in dtypes])

    def compute(*arrays: Array) -> Array:
        return evaluate_reference(graph, list(map(np.asarray, arrays, dtypes)))[0]

    return Operation(node.op_type, inputs, node.outputs[0], compute)


def chain_function(
    nodes: Sequence[ir.Node], source: ir.Value, errors: Mapping[ir.Value, float] | None = None
) -> Callable[[Array], Array]:
    """The last node's result as a function of `source`. Any other operand is a uniform constant.

    `errors` are added to the tensors on the way.
    """
    operations = [as_operation(node) for node in nodes]
    read = {value: uniform_constant(value) for value in outside_values(nodes)}
    constants = {value: number for value, number in read.items() if number is not None}

    def visit(value: ir.Value, array: Array) -> Array:
        return array + errors[value] if errors and value in errors else array

    def function(x: Array) -> Array:
        result = evaluate(operations, {**constants, source: x}, visit)[nodes[-1].outputs[0]]
        return np.broadcast_to(result, x.shape).astype(np.float64)

    return function


def _wide_dtype(value: ir.Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return np.dtype(np.float64) if holds_floats(value) else value.dtype.numpy()
