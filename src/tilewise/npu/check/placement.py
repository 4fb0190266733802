"""Decide where each node of a model lands."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from tilewise.npu.check.arguments import NodeArguments
from tilewise.npu.graph.constants import (
    Folding,
    constant_scalar,
    constant_value,
    inner_graphs,
    is_standard,
)
from tilewise.npu.patterns.matcher import Match
from tilewise.npu.patterns.spellings import match_at
from tilewise.targets.deployment import Deployment, Verdict
from tilewise.targets.target import PATTERNS, Version

DATA_DEPENDENT = "the shape of its result depends on the data"

# `legalize` writes these as their op even where they would be fused, and programs count on that.
_RESPELLED = ("Softplus",)
_AVOIDED_BY_NAME = ("Softmax", "Softplus", "Mish", "Clip", "LpNormalization")


@dataclass(frozen=True)
class Placement:
    """A node that is not known to run on the NPU, and the first later toolchain that runs it."""

    node: ir.Node
    verdict: Verdict
    upgrade: Version | None = None


def op_name(node: ir.Node) -> str:
    """The name of the node's op in a target file: Sin, or com.microsoft.Gelu."""
    return node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"


def judge_node(
    node: ir.Node, deployment: Deployment, is_constant: Callable[[ir.Value], bool] | None = None
) -> Verdict:
    """The verdict on one node by itself, its attributes and inputs included."""
    return _judge(node, deployment, NodeArguments(node, is_constant or _has_known_value))


def _judge(node: ir.Node, deployment: Deployment, arguments: NodeArguments) -> Verdict:
    verdict = deployment.at(node.name).judge(op_name(node), arguments)
    newest = deployment.target.toolchain.max_opset
    if verdict.status == "unknown" and newest and _is_newer(node, newest):
        reason = f"{deployment.toolchain} reads opset {newest} at most, which has no such op"
        return Verdict("unsupported", reason)
    return verdict


def _is_newer(node: ir.Node, opset: int) -> bool:
    has = onnx.defs.has
    return is_standard(node) and has(node.op_type) and not has(node.op_type, opset)


def place(
    model: ir.Model, deployment: Deployment, unfused: Container[str] = _RESPELLED
) -> list[Placement]:
    """Every node, in order, that is a problem or unknown, unless it folds away or is fused.

    The patterns in `unfused` are judged node by node.
    """
    folding = Folding(model)
    nodes = running_nodes(model, folding, deployment.on_host)
    arguments = {node: NodeArguments(node, folding.is_constant) for node in nodes}
    own = {node: _judge(node, deployment, arguments[node]) for node in nodes}
    verdicts = dict(own)
    for _, found, verdict in _groups(nodes, deployment, unfused):
        if verdict.status == "npu":
            verdicts.update(dict.fromkeys(found.nodes, verdict))
        elif not any(own[node].is_problem for node in found.nodes if node in own):
            verdicts[found.core] = verdict
    if (stopped := _shape_verdict(deployment)) is not None:
        verdicts.update(dict.fromkeys(folding.first_dynamic_shapes, stopped))

    def upgrade(node: ir.Node) -> Version | None:
        is_own = verdicts[node] is own[node]
        return deployment.upgrade_for(op_name(node), arguments[node]) if is_own else None

    troubled = (node for node in nodes if verdicts[node].status != "npu")
    return [Placement(node, verdicts[node], upgrade(node)) for node in troubled]


def fused_groups(model: ir.Model, deployment: Deployment) -> list[tuple[str, tuple[ir.Node, ...]]]:
    """Each pattern that the toolchain builds as one layer, on the NPU or off it, and its nodes."""
    nodes = running_nodes(model, Folding(model), deployment.on_host)
    groups = _groups(nodes, deployment, _RESPELLED)
    return [(name, it.nodes) for name, it, verdict in groups if verdict.status in ("npu", "cpu")]


def running_nodes(
    model: ir.Model, folding: Folding, left_out: Container[str | None] = ()
) -> list[ir.Node]:
    """The nodes that are left after constant folding and the removal of dead code."""
    needed = set(model.graph.outputs)

    def backwards(graph: ir.Graph) -> Iterator[ir.Node]:
        for node in reversed(graph):
            if needed.isdisjoint(node.outputs) or folding.folds(node):
                continue
            for inner in reversed(list(inner_graphs(node))):
                needed.update(inner.outputs)
                yield from backwards(inner)
            needed.update(value for value in node.inputs if value is not None)
            if not (_vanishes(node, folding) or node.name in left_out):
                yield node

    return list(backwards(model.graph))[::-1]


def _has_known_value(value: ir.Value) -> bool:
    return value.is_initializer() or constant_value(value) is not None


def _vanishes(node: ir.Node, folding: Folding) -> bool:
    """Whether the node only hands a value on."""
    first = node.inputs[0] if node.inputs else None
    if first is None:
        return False
    if is_standard(node, "Cast", "CastLike"):
        return first.dtype is not None and first.dtype == node.outputs[0].dtype
    if is_standard(node, "Dropout"):
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is None or constant_scalar(training) == 0
    return is_standard(node, "If") and folding.is_constant(first)


def _groups(
    nodes: list[ir.Node], deployment: Deployment, unfused: Container[str]
) -> Iterator[tuple[str, Match, Verdict]]:
    """The groups that the toolchain takes as one op. A node is in the first that fits, at most."""
    taken: set[ir.Node] = set()
    for pattern in PATTERNS:
        if pattern in unfused or pattern.lower() not in deployment.target.patterns:
            continue
        # Written out to avoid the op, a group would come back as that op.
        if pattern in _AVOIDED_BY_NAME and deployment.avoids(pattern):
            continue
        for found in filter(None, (match_at(node, pattern) for node in nodes)):
            ops = [node.op_type for node in found.nodes]
            verdict = deployment.at(found.core.name).judge_pattern(pattern, found.form, ops)
            is_cut = any(node.name in deployment.on_host for node in found.nodes)
            if verdict is None or is_cut or not taken.isdisjoint(found.nodes):
                continue
            if verdict.status != "npu" or not any(map(deployment.avoids, ops)):
                taken.update(found.nodes)
                yield pattern, found, verdict


def _shape_verdict(deployment: Deployment) -> Verdict | None:
    """On a node that makes a shape depend on the data."""
    status = deployment.target.toolchain.dynamic_shapes
    effect = {
        "unsupported": f"which stops {deployment.toolchain}",
        "cpu": f"so {deployment.toolchain} leaves it to the CPU, with all that reads that shape",
    }
    return Verdict(status, f"{DATA_DEPENDENT}, {effect[status]}") if status in effect else None
