"""Mixed precision, by nodes and by tensors.

A node runs in one type, and gives its results in that type. A reader of the other type gets a
converted copy. An input of the model is wide if all of its readers are.
"""

from collections.abc import Container

import onnx_ir as ir

from tilewise.frontends.onnx.loader import true_inputs
from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.constants import Folding, constant_value, has_unsigned_scale
from tilewise.npu.graph.values import holds_floats
from tilewise.targets.deployment import Deployment


def wide_tensors_of(model: ir.Model, deployment: Deployment) -> dict[str, str]:
    """The floats that the deployment's wide nodes make wide, in the model's order."""
    wide, dtype, folding = deployment.wide_nodes, deployment.wide_dtype, Folding(model)
    if dtype is None:
        return {}
    values = [
        value
        for value in true_inputs(model)
        if (readers := [node for node in value.consumers() if not folding.folds(node)])
        if all(node.name in wide for node in readers)
    ]
    values += [
        value for node in model.graph.all_nodes() if node.name in wide for value in node.outputs
    ]
    return {str(value.name): dtype for value in values if holds_floats(value)}


def unshare_constants(model: ir.Model, wide: Container[str | None]) -> None:
    """A quantizer stores a constant in one type, so wide and narrow nodes each need their own."""
    names, folding = Names(model), Folding(model)
    for node in [node for node in model.graph.all_nodes() if node.name in wide]:
        for index, value in enumerate(node.inputs):
            if value is None or not (holds_floats(value) and folding.is_constant(value)):
                continue
            if index == 1 and has_unsigned_scale(node):  # It has 8 bits in a wide node too.
                continue
            is_shared = any(reader.name not in wide for reader in value.consumers())
            if is_shared and (array := constant_value(value)) is not None:
                build = names.builder(node.graph, str(value.name))
                node.replace_input_with(index, build.constant(array, array.dtype))
