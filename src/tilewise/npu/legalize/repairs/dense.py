"""Write a MatMul by weights as a Gemm, whose bias is no layer and whose channels get own scales."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.constants import constant_reader, constant_value, is_standard
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import holds_floats, operands, sizes_of, sole_reader
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.clips import lift_clip_after
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy, is_stored
from tilewise.npu.quantize.quantizers import op_rules

# With one scale for all weights, the usual channel then has under a third of the codes.
_UNEVEN = 3
_OPTIONAL_BIAS_OPSET = 11


def write_gemms(job: Legalization) -> Iterator[Repair]:
    """A search for a mix or for the cheapest model takes them untried: 8 bits hide their gain."""
    deployment = job.deployment
    if not (deployment.runs("Gemm") and deployment.runs("Reshape")):
        return
    for node in job.model.graph.all_nodes():
        if not _is_dense(node) or node.name in deployment.on_host or node in job.lacking:
            continue
        nodes, rules = _with_its_bias(node), op_rules(job.scheme(node))
        is_finer = "MatMul" in rules.per_tensor_weights
        is_cheaper = job.options.auto and deployment.target.rates.prefers_gemm and len(nodes) > 1
        is_sure = job.seeks_the_cheapest
        if is_cheaper or (is_finer and (is_sure or _has_small_channels(operands(node)[1]))):
            yield Repair(
                nodes,
                " and ".join(each.op_type for each in nodes) + " as Gemm",
                True,
                partial(_as_gemm, node, len(nodes), job),
                replaces=True,
                is_sure=is_sure,
            )


def _is_dense(node: ir.Node) -> bool:
    if not is_standard(node, "MatMul"):
        return False
    x, weights = operands(node)
    is_matrix = is_stored(weights) and len(sizes := sizes_of(weights)) == 2 and all(sizes)
    has_rows = bool(x.shape) and sizes_of(x)[:-1].count(None) <= 1 and 0 not in sizes_of(x)
    return is_matrix and has_rows and holds_floats(x) and not is_stored(x)


def _has_small_channels(weights: ir.Value) -> bool:
    peaks = np.abs(constant_reader(weights)()).max(0)
    return bool(peaks.max() > _UNEVEN * np.median(peaks))


def _with_its_bias(product: ir.Node) -> list[ir.Node]:
    add = sole_reader(product.outputs[0])
    if add is None or not is_standard(add, "Add") or add.graph is not product.graph:
        return [product]
    offsets = constant_value(_bias(product, add))
    is_bias = offsets is not None and list(offsets.shape) == sizes_of(product.inputs[1])[1:]
    return [product, add] if is_bias else [product]


def _bias(product: ir.Node, add: ir.Node) -> ir.Value:
    return operands(add)[add.inputs[0] is product.outputs[0]]


def _as_gemm(original: ir.Node, count: int, job: Legalization, copy: WorkingCopy) -> None:
    nodes = _with_its_bias(product := copy.node(original))[:count]
    x, weights = operands(product)
    rows, (depth, width) = sizes_of(original.inputs[0])[:-1], sizes_of(original.inputs[1])
    assert depth and width and weights.dtype is not None
    # A quantizer would take computed weights for an activation, and stores shared ones one way.
    if weights.producer() or len(weights.uses()) > 1:
        read = constant_reader(weights)
        weights = copy.initializer(f"{product.name}/weights", weights.dtype, (depth, width), read)
    build = copy.names.builder(None, str(product.name), x.dtype)
    flat = x if len(rows) == 1 else build.reshape(x, [-1, depth])
    zeros = [np.zeros(width)] * (build.opset < _OPTIONAL_BIAS_OPSET)
    y = build.op("Gemm", flat, weights, *([_bias(*nodes)] if nodes[1:] else zeros))
    if len(rows) != 1:
        y = build.reshape(y, [*(size or -1 for size in rows), width])
    replace_nodes(nodes, build.nodes)
    lift_clip_after(y, job.scheme(original), copy)
