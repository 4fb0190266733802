"""Decide where each node of a model lands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.check.arguments import NodeArguments
from tilewise.npu.check.constants import (
    Folding,
    constant_scalar,
    constant_value,
    inner_graphs,
    is_standard,
)
from tilewise.npu.check.patterns import match_at
from tilewise.targets.deployment import Deployment, Verdict
from tilewise.targets.target import PATTERNS, Version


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
    arguments = NodeArguments(node, is_constant or _has_known_value)
    return deployment.judge(op_name(node), arguments)


def place(model: ir.Model, deployment: Deployment) -> list[Placement]:
    """Every node, in order, that is a problem or unknown, unless it folds away or is fused."""
    folding = Folding(model)
    nodes = running_nodes(model, folding)
    grouped = _pattern_verdicts(nodes, deployment)
    placements = []
    for node in nodes:
        arguments = NodeArguments(node, folding.is_constant)
        verdict = deployment.judge(op_name(node), arguments)
        group = grouped.get(node)
        if group is not None and (group.status == "npu" or not verdict.is_problem):
            verdict = group
        if verdict.status != "npu":
            upgrade = None if verdict is group else deployment.upgrade_for(op_name(node), arguments)
            placements.append(Placement(node, verdict, upgrade))
    return placements


def running_nodes(model: ir.Model, folding: Folding) -> list[ir.Node]:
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
            if not _vanishes(node, folding):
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


def _pattern_verdicts(nodes: list[ir.Node], deployment: Deployment) -> dict[ir.Node, Verdict]:
    """A fused group runs as a whole. Any other verdict on a group goes to its last node."""
    verdicts: dict[ir.Node, Verdict] = {}
    for pattern in PATTERNS:
        if pattern.lower() not in deployment.target.patterns:
            continue
        for found in filter(None, (match_at(node, pattern) for node in nodes)):
            verdict = deployment.judge_pattern(pattern, found.form)
            if verdict is None:
                continue
            if verdict.status != "npu":
                verdicts[found.nodes[-1]] = verdict
            elif not any(deployment.avoids(node.op_type) for node in found.nodes):
                verdicts.update(dict.fromkeys(found.nodes, verdict))
    return verdicts
