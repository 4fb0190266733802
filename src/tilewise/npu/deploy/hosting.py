"""The nodes that can't run on the NPU, or should not, each with why."""

from collections.abc import Iterator

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import is_microsoft_quantization
from tilewise.npu.check.placement import op_name, place
from tilewise.npu.deploy.dataflow import Dataflow, with_bodies
from tilewise.npu.deploy.work import Work
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import has_fixed_shape, holds_floats, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.rewritable import Rewritable

Reasons = dict[ir.Node, str]

_INDICES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_LOOKUPS = ("Gather", "GatherND", "GatherElements", "OneHot")
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh")
# Tensors whose magnitudes are further apart than this lose too much on one scale.
_UNLIKE = 4


def by_nature(flow: Dataflow) -> Reasons:
    """Those that belong on the CPU whatever the target, so that no rewrite is spent on them."""
    reasons: Reasons = {}
    indices = {value for value in flow.inputs if value.dtype in _INDICES}
    for node in flow.nodes:
        read = flow.reads[node]
        used = [value for value in node.outputs if flow.readers[value] or value.is_graph_output()]
        if not read or flow.folding.folds(node):
            reasons[node] = "it reads no data"
        elif not all(map(has_fixed_shape, [*read, *used])):
            reasons[node] = "a shape depends on the data, or is not known"
        elif any(0 in value.shape.dims for value in (*read, *used) if value.shape):
            reasons[node] = "a tensor is empty"
        elif len(list(with_bodies(node))) > 1:
            reasons[node] = "it is a loop or a branch"
        elif is_standard(node, *_LOOKUPS) and (
            node.inputs[0] not in read or node.op_type == "OneHot"
        ):
            reasons[node] = "it is a lookup"
        elif is_standard(node, "TopK"):
            reasons[node] = "rounded scores would tie"
        elif indices.issuperset(read):
            reasons[node] = "it computes indices or a mask"
        if node in reasons:
            indices.update(value for value in node.outputs if value.dtype in _INDICES)
    return reasons


def by_target(job: Legalization, flow: Dataflow) -> Reasons:
    """Those that the target lacks, or is not known to have, and that no rewrite takes away."""
    deployment, rewritable, reasons = job.deployment, Rewritable(job.model), {}
    for found in place(job.model, deployment):
        node, verdict = found.node, found.verdict
        op = node.op_type if is_microsoft_quantization(node) else op_name(node)
        is_unheard_of = op.lower() not in deployment.target.ops
        if node not in flow.reads or not (verdict.is_problem or is_unheard_of):
            continue
        if node in job.kept or not (verdict.is_problem and rewritable.covers(node, deployment)):
            reasons[node] = verdict.reason
    return reasons


def saved_by_16_bits(job: Legalization, lacking: Reasons) -> set[ir.Node]:
    """In mixed precision, those that the NPU runs if they are wide."""
    if job.deployment.wide_dtype is None or job.grids:
        return set()
    wide = job.deployment.widened(node.name for node in lacking)
    return set(lacking).difference(found.node for found in place(job.model, wide))


def decoding(flow: Dataflow, work: Work) -> set[ir.Node]:
    """What comes after the last products, but for their own bias and activation."""
    products = {node for node in flow.nodes if work.macs[node]}
    layers = set(products)
    for node in flow.nodes:
        is_open = [
            giver in layers and giver.op_type not in _ACTIVATIONS for giver in flow.before(node)
        ]
        if is_open == [True] and is_standard(node, "Add", "BatchNormalization", *_ACTIVATIONS):
            layers.add(node)
    return flow.downstream(products) - flow.upstream(products) - layers


def unlike_joins(job: Legalization, nodes: set[ir.Node]) -> Iterator[ir.Node]:
    """The Concats that would put tensors of very different ranges on one scale."""
    for node in nodes:
        if is_standard(node, "Concat") and holds_floats(node.outputs[0]):
            seen = (job.seen[value.name] for value in operands(node) if value.name in job.seen)
            peaks = [peak for each in seen if (peak := max(map(abs, each.range)))]
            if peaks and max(peaks) > _UNLIKE * min(peaks):
                yield node
