"""Compute ahead of time what does not depend on the data."""

import onnx_ir as ir
from onnx_ir.passes import common

from tilewise.frontends.onnx.branches import fold_branches
from tilewise.frontends.onnx.loader import annotate
from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.npu.graph.builder import FREE_INITIALIZERS, Names
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import operands

# A larger constant is folded only if that does not make the model grow.
_MOST_FOLDED_ELEMENTS = 1 << 22


def fold_constants(model: ir.Model) -> None:
    """Replace the nodes that follow from constants and fixed shapes by their results, in place."""
    from onnxscript import optimizer  # Slow to import, and seldom needed.

    def should_fold(node: ir.Node) -> bool:
        is_on_disk = (isinstance(value.const_value, ir.ExternalTensor) for value in operands(node))
        return node.op_type not in QUANTIZATION_OPS and not any(is_on_disk)

    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)
    common.RemoveInitializersFromInputsPass()(model)
    fold_branches(model, constant_value)
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=_MOST_FOLDED_ELEMENTS,
        should_fold=should_fold,
    )
    common.RemoveUnusedNodesPass()(model)
    _compute_constant_outputs(model)
    annotate(model)


def _compute_constant_outputs(model: ir.Model) -> None:
    """Compilers want a node behind each output."""
    graph = model.graph
    for output in dict.fromkeys(value for value in graph.outputs if value.is_initializer()):
        build = Names(model).builder(graph, str(output.name))
        result = build.op("Identity", output)
        output.name, result.name = result.name, output.name
        result.type, result.shape = output.type, output.shape
        graph.extend(build.nodes)
        graph.outputs[:] = [result if value is output else value for value in graph.outputs]
