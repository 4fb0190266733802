"""Decide where each node of a model lands."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from tilewise.npu.check.constants import (
    Folding,
    constant_scalar,
    constant_value,
    inner_graphs,
    is_standard,
)
from tilewise.npu.check.patterns import match_at
from tilewise.onnx.nodes import attributes_of, schema_of
from tilewise.targets.deployment import Deployment, Verdict
from tilewise.targets.limits import Argument, Scalar
from tilewise.targets.target import PATTERNS, Version

_MAX_LISTED_VALUES = 64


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
    arguments = _NodeArguments(node, is_constant or _has_known_value)
    return deployment.judge(op_name(node), arguments)


def place(model: ir.Model, deployment: Deployment) -> list[Placement]:
    """Every node, in order, that is a problem or unknown, unless it folds away or is fused."""
    folding = Folding(model)
    nodes = _running_nodes(model, folding)
    grouped = _pattern_verdicts(nodes, deployment)
    placements = []
    for node in nodes:
        arguments = _NodeArguments(node, folding.is_constant)
        verdict = deployment.judge(op_name(node), arguments)
        group = grouped.get(node)
        if group is not None and (group.status == "npu" or not verdict.is_problem):
            verdict = group
        if verdict.status != "npu":
            upgrade = None if verdict is group else deployment.upgrade_for(op_name(node), arguments)
            placements.append(Placement(node, verdict, upgrade))
    return placements


def _running_nodes(model: ir.Model, folding: Folding) -> list[ir.Node]:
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


class _NodeArguments(Mapping[str, Argument]):
    """Attributes and inputs by their names in the schema, worked out as a target's limits ask."""

    def __init__(self, node: ir.Node, is_constant: Callable[[ir.Value], bool]) -> None:
        self._node = node
        self._is_constant = is_constant

    def __iter__(self) -> Iterator[str]:
        return iter([*self._attributes, *self._inputs])

    def __len__(self) -> int:
        return len(self._attributes) + len(self._inputs)

    def __getitem__(self, name: str) -> Argument:
        if name in self._attributes:
            return self._attribute(name)
        value = self._inputs[name]
        shape = None
        if value.shape is not None:
            shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        argument = Argument(shape=shape, constant=self._is_constant(value))
        array = constant_value(value) if argument.constant else None
        if array is None:
            return argument
        if array.size > _MAX_LISTED_VALUES:
            return replace(argument, shape=array.shape)
        return Argument(tuple(map(_scalar, array.ravel().tolist())), array.shape)

    @cached_property
    def _inputs(self) -> dict[str, ir.Value]:
        schema = schema_of(self._node)
        names = [formal.name for formal in schema.inputs] if schema else []
        if names and len(self._node.inputs) > len(names):
            # Max's inputs are data_0, data_1 and so on.
            stem = names[-1].removesuffix("_0")
            names += [f"{stem}_{i}" for i in range(1, len(self._node.inputs) - len(names) + 1)]
        pairs = zip(names, self._node.inputs, strict=False)
        return {name: value for name, value in pairs if value is not None}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        values = attributes_of(self._node)
        for name in _without_effect(self._node, values):
            values.pop(name, None)
        return values

    def _attribute(self, name: str) -> Argument:
        value = self._attributes[name]
        if name == "to" and value in list(ir.DataType)[1:]:
            value = ir.DataType(value).numpy().name
        if name == "axis" and isinstance(value, int) and value >= 0:
            # Counted from the end, so that -1 means the last axis however it was written.
            data = self._node.inputs[0] if self._node.inputs else None
            if data is None or data.shape is None:
                return Argument()
            value -= len(data.shape)
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, int | float | str | bytes) for item in items):
            return Argument()  # tensors or graphs
        return Argument(tuple(map(_scalar, items)))


def _scalar(item: Scalar | bytes) -> Scalar:
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _without_effect(node: ir.Node, attributes: Mapping[str, Any]) -> Iterator[str]:
    """Attributes that change nothing on this node, so that no limit should hold them against it."""
    if node.op_type == "AveragePool" and not any(attributes.get("pads") or ()):
        yield "count_include_pad"
    if node.op_type == "Resize" and attributes.get("mode") != "nearest":
        yield "nearest_mode"
    if node.op_type == "Gemm" and (len(node.inputs) < 3 or node.inputs[2] is None):
        yield "beta"
