"""What element-wise nodes compute, in float64, from the references of our ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.npu.check.constants import constant_value, is_standard, opset_of
from tilewise.npu.fitting.curve import Function
from tilewise.onnx.node_rules import apply_step, is_elementwise
from tilewise.onnx.steps import QUANTIZATION_OPS, read_step
from tilewise.onnx.tensors import Array, TensorSpec, is_float
from tilewise.ops.promotion import Operand
from tilewise.passes.reference import evaluate_reference
from tilewise.tracing.trace import trace


def has_reference(node: ir.Node) -> bool:
    """Whether the node is element-wise, with one result and operands of known types."""
    return (
        is_standard(node)
        and is_elementwise(node.op_type)
        and node.op_type not in (*QUANTIZATION_OPS, "BitCast")
        and len(node.outputs) == 1
        and all(value.dtype is not None for value in operands(node))
    )


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def holds_floats(value: ir.Value) -> bool:
    return value.dtype is not None and is_float(value.dtype.numpy())


def uniform_constant(value: ir.Value) -> Array | None:
    """The one number of a constant whose elements are all the same."""
    array = constant_value(value)
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return widened(np.asarray(array.flat[0]))


def widened(array: Array) -> Array:
    return array.astype(_wide(array.dtype))


def node_function(node: ir.Node) -> Callable[[Mapping[ir.Value, Array]], Array]:
    """The node's result from the widened values of its operands."""
    inputs = list(dict.fromkeys(operands(node)))
    names = {value: str(index) for index, value in enumerate(inputs)}
    specs = {names[value]: TensorSpec(names[value], _wide(_dtype(value)), None) for value in inputs}
    proto = ir.serde.serialize_node(node)
    proto.input[:] = [names[value] if value is not None else "" for value in node.inputs]
    step = read_step(proto, opset_of(node), specs)

    def compute(*traced: Any) -> Any:
        by_name = dict(zip(specs, traced, strict=True))
        return apply_step(step, [by_name.get(name) for name in step.inputs])

    graph, _ = trace(compute, [Operand(spec.dtype) for spec in specs.values()])
    return lambda values: evaluate_reference(graph, [values[value] for value in inputs])[0]


def chain_function(nodes: Sequence[ir.Node], source: ir.Value) -> Function:
    """The last node's result as a function of `source`. Any other operand is a uniform constant."""
    steps = [(node.outputs[0], node_function(node)) for node in nodes]
    computed = {source, *(output for output, _ in steps)}
    constants = {
        value: constant
        for node in nodes
        for value in operands(node)
        if value not in computed and (constant := uniform_constant(value)) is not None
    }

    def function(x: Array) -> Array:
        values = {**constants, source: x}
        for output, compute in steps:
            values[output] = compute(values)
        return np.broadcast_to(values[nodes[-1].outputs[0]], x.shape).astype(np.float64)

    return function


def _dtype(value: ir.Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if is_float(dtype) else dtype
