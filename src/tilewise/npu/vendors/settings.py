"""The types of a model's tensors, such as a mix, as each vendor's tool is told of them."""

from collections.abc import Container
from typing import Any

import onnx_ir as ir

from tilewise.npu.check.weights import is_quantized
from tilewise.npu.graph.constants import Folding, has_unsigned_scale, is_standard
from tilewise.npu.graph.mix import wide_tensors_of
from tilewise.npu.graph.values import all_values, holds_floats, operands
from tilewise.npu.pulsar2 import layers_entry
from tilewise.targets.deployment import Deployment

_QUANT_TYPES = {"uint8": "QUInt8", "int8": "QInt8", "uint16": "QUInt16", "int16": "QInt16"}
# ONNX Runtime stores the constants of these like activations, unless it is told their type.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "Concat", "Gather")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")


def mix_settings(model: ir.Model, deployment: Deployment) -> dict[str, Any]:
    """Under the key that the tool has for them. It is empty if the tool needs or has none."""
    toolchain, tensors = deployment.target.toolchain, wide_tensors_of(model, deployment)
    if toolchain.name.lower() == "onnxruntime-qnn":
        overrides = _init_overrides(model, deployment, tensors) if tensors else {}
        overrides |= _unsigned_scales(model, deployment)
        return {"init_overrides": overrides} if overrides else {}
    if not tensors:
        return {}
    if toolchain.config == "pulsar2":
        nodes = [
            str(node.name) for node in model.graph.all_nodes() if node.name in deployment.wide_nodes
        ]
        return {"layer_configs": [layers_entry(nodes, str(deployment.wide_dtype))]}
    return {"custom_quantize_layers": tensors} if toolchain.name.lower() == "rknn-toolkit2" else {}


def _unsigned_scales(model: ir.Model, deployment: Deployment) -> dict[str, Any]:
    """These keep their type even once constants are folded, and beside 16 bits."""
    if not deployment.dtype.startswith("u") or is_quantized(model):
        return {}
    norms = (node for node in model.graph if node.name not in deployment.on_host)
    scales = (operands(node)[1] for node in filter(has_unsigned_scale, norms))
    return {str(scale.name): [{"quant_type": _QUANT_TYPES["uint8"]}] for scale in scales}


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
