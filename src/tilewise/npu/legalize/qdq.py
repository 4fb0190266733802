"""Models that come quantized, with a QuantizeLinear and a DequantizeLinear on each tensor."""

from collections.abc import Iterator

import onnx_ir as ir

from tilewise.frontends.onnx.loader import annotate
from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS, is_microsoft_quantization
from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.constants import Folding, constant_scalar
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import operands
from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.targets.target import QUANTIZED_TYPES


def annotate_through_quantization(model: ir.Model) -> None:
    """ONNX infers nothing past onnxruntime's own Q and DQ, which mean the same as its."""
    foreign = {n: n.domain for n in model.graph.all_nodes() if is_microsoft_quantization(n)}
    for node in foreign:
        node.domain = ""
    annotate(model)
    for node, domain in foreign.items():
        node.domain, node.version = domain, model.opset_imports.get(domain)


def given_grids(model: ir.Model) -> dict[ir.Value, IntegerGrid]:
    """Of the floats that go into a QuantizeLinear or come out of a DequantizeLinear."""
    return {
        operands(node)[0] if node.op_type == "QuantizeLinear" else node.outputs[0]: grid
        for node, grid in _activation_nodes(model)
    }


def without_rounding(model: ir.Model) -> ir.Model:
    """A copy whose activations are in float. Its weights are as they were.

    Each pair becomes a Clip, since a quantizer drops a Relu that its grid does as well.
    """
    copy = model.clone()
    names = Names(copy)
    for node, grid in list(_activation_nodes(copy)):
        before = operands(node)[0].producer()
        if node.op_type == "DequantizeLinear" and before and before.op_type == "QuantizeLinear":
            x, build = operands(before)[0], names.builder(None, str(node.name))
            if x.dtype is not None and x.dtype == node.outputs[0].dtype:
                low, high = grid.limits.tolist()
                build.clip(x, low, high, x.dtype.numpy())
                replace_nodes([node], build.nodes)
    return copy


def _activation_nodes(model: ir.Model) -> Iterator[tuple[ir.Node, IntegerGrid]]:
    nodes = [node for node in model.graph.all_nodes() if node.op_type in QUANTIZATION_OPS]
    folding = Folding(model) if nodes else None
    for node in nodes:
        x, scale, *zero = operands(node)
        codes = zero[0] if zero else node.outputs[0] if node.op_type == "QuantizeLinear" else x
        dtype = "" if codes.dtype is None else codes.dtype.name.lower()
        step, offset = constant_scalar(scale), constant_scalar(zero[0]) if zero else 0
        is_integer = dtype in QUANTIZED_TYPES and dtype != "float16"
        if folding and not folding.is_constant(x) and is_integer and step and offset is not None:
            yield node, IntegerGrid(step, int(offset), dtype)
