"""A mix of 8 and 16 bits, as each vendor's tool is told of it."""

from collections.abc import Container
from typing import Any

import onnx_ir as ir

from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.mix import wide_tensors_of
from tilewise.npu.graph.values import all_values, holds_floats
from tilewise.npu.pulsar2 import layers_entry
from tilewise.targets.deployment import Deployment

_QUANT_TYPES = {"uint8": "QUInt8", "int8": "QInt8", "uint16": "QUInt16", "int16": "QInt16"}
# ONNX Runtime stores the constants of these like activations, unless it is told their type.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "Concat", "Gather")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")


def mix_settings(model: ir.Model, deployment: Deployment) -> dict[str, Any]:
    """Under the key that the tool has for them. It is empty with no mix, or for an unknown tool."""
    toolchain, tensors = deployment.target.toolchain, wide_tensors_of(model, deployment)
    if not tensors:
        return {}
    if toolchain.config == "pulsar2":
        nodes = [
            str(node.name) for node in model.graph.all_nodes() if node.name in deployment.wide_nodes
        ]
        return {"layer_configs": [layers_entry(nodes, str(deployment.wide_dtype))]}
    if toolchain.name.lower() == "onnxruntime-qnn":
        return {"init_overrides": _init_overrides(model, deployment, tensors)}
    return {"custom_quantize_layers": tensors} if toolchain.name.lower() == "rknn-toolkit2" else {}


def _init_overrides(
    model: ir.Model, deployment: Deployment, tensors: Container[str]
) -> dict[str, Any]:
    """With each conversion written out, since the quantizer would also widen a tensor's readers."""
    folding, wide = Folding(model), deployment.wide_nodes
    names = {False: _QUANT_TYPES[deployment.dtype], True: _QUANT_TYPES[str(deployment.wide_dtype)]}
    overrides: dict[str, Any] = {}
    for value in filter(holds_floats, all_values(model)):
        readers = [node for node in value.consumers() if not folding.folds(node)]
        if folding.is_constant(value):
            if any(
                node.name in wide and is_standard(node, *_ARITHMETIC, *_COMPARISONS)
                for node in readers
            ):
                overrides[str(value.name)] = [{"quant_type": names[True]}]
            continue
        is_wide = value.name in tensors
        others = [str(node.name) for node in readers if (node.name in wide) != is_wide]
        entry: dict[str, Any] = {"quant_type": names[is_wide]}
        if others:
            entry["convert"] = {"quant_type": names[not is_wide], "recv_nodes": others}
        if others or is_wide:
            overrides[str(value.name)] = [entry]
    return overrides
