"""Move a model to an opset that the toolchain reads."""

import logging

import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.loader import annotate, require_known_opset
from tilewise.npu.check.placement import place
from tilewise.npu.check.weights import is_quantized
from tilewise.npu.graph.builder import FREE_INITIALIZERS
from tilewise.npu.graph.values import all_values
from tilewise.npu.patterns.norms import find_norms
from tilewise.npu.patterns.spellings import gelu_around
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import is_integer
from tilewise.targets.deployment import Deployment

_LAYER_NORM_OPSET, _GELU_OPSET = 17, 20
# Before it, ONNX Runtime's quantizer writes a model that is not valid for one in float16.
_FLOAT16_SCALES_OPSET = 21

# A conversion that fails leaves the model as it was, and the check then reports its opset.
logging.getLogger("onnxscript").addHandler(logging.NullHandler())


def fit_opset(model: ir.Model, deployment: Deployment) -> ir.Model:
    """Convert the model if it needs that and can be. Its nodes may then be new objects.

    Call it again after the rewrites: an op that the older opset lacks, such as Gelu, must go first.
    """
    require_known_opset(model)
    wanted = _wanted_opset(model, deployment)
    if wanted != model.opset_imports[""] and _all_ops_exist(model, wanted):
        _convert(model, wanted)
    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)
    return model


def _wanted_opset(model: ir.Model, deployment: Deployment) -> int:
    toolchain = deployment.target.toolchain
    opset = max(model.opset_imports[""], toolchain.min_opset or 0)
    highest = toolchain.max_opset or max(opset, _GELU_OPSET)
    is_half = any(value.dtype == ir.DataType.FLOAT16 for value in all_values(model))
    if (
        is_half
        and deployment.scheme.quantizer == "onnxruntime-qnn"
        and is_integer(deployment.scheme)
    ):
        return max(opset, _FLOAT16_SCALES_OPSET)
    if opset < _GELU_OPSET <= highest and deployment.runs("Gelu"):
        problems = (found.node for found in place(model, deployment) if found.verdict.is_problem)
        if any(map(gelu_around, problems)):
            return _GELU_OPSET
    if opset < _LAYER_NORM_OPSET and wants_whole_norms(deployment) and not is_quantized(model):
        norms = find_norms(list(model.graph.all_nodes()), {})
        opset = _LAYER_NORM_OPSET if any(norm.is_layer_norm for norm in norms) else opset
    return min(opset, highest)


def wants_whole_norms(deployment: Deployment) -> bool:
    """Whether the quantizer rounds each tensor of a layer norm that is written out."""
    scheme = deployment.scheme
    return is_integer(scheme) and "LayerNormalization" in op_rules(scheme).weighted_norms


def _all_ops_exist(model: ir.Model, opset: int) -> bool:
    ops = {node.op_type for node in model.graph.all_nodes() if node.domain == ""}
    return all(onnx.defs.has(op, opset) for op in ops)


def _convert(model: ir.Model, opset: int) -> None:
    from onnxscript.version_converter import convert_version  # slow to import

    convert_version(model, opset, fallback=True)
    opset = model.opset_imports[""]
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = needed
    annotate(model)
