"""Estimate what a model costs on a target."""

import math
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.npu.check.placement import place
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.quantize.schemes import element_bytes
from tilewise.npu.simulation.layers import WEIGHTED_OPS, Layers
from tilewise.npu.simulation.shapes import Shapes
from tilewise.targets.deployment import Deployment

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TRANSPARENT = ("Identity", *QUANTIZATION_OPS)


class Cost(TypedDict):
    """`bytes` are those that the layers read. Only a vendor's compiler gives `cycles`."""

    cpu_nodes: int
    handovers: int
    macs: int
    bytes: int
    cycles: NotRequired[int]


@dataclass
class Estimate:
    """`totals` are for the report. `cycles`, by node name, weigh them all on one scale."""

    totals: Cost
    cycles: dict[str | None, float] = field(default_factory=dict)


def estimate_cost(model: ir.Model, shapes: Shapes, deployment: Deployment) -> Estimate:
    """For the largest shapes seen. A loop's body counts once."""
    layers = Layers(model, shapes, deployment, deployment.scheme)
    sizes, rates = _Sizes(shapes, deployment, layers), deployment.target.rates
    problems = (found.node for found in place(model, deployment) if found.verdict.is_problem)
    on_cpu = {node for node in problems if node.op_type not in _TRANSPARENT}
    estimate = Estimate(Cost(cpu_nodes=len(on_cpu), handovers=0, macs=0, bytes=0))
    wide = deployment.wide_nodes
    in_attention = {node for nodes in layers.attentions for node in nodes}
    converted = {
        value: giver
        for node in layers.nodes
        for value in filter(holds_floats, sizes.varying(node))
        if (giver := value.producer()) and (giver.name in wide) != (node.name in wide)
    }
    for node in layers.nodes:
        is_view = node.op_type in _VIEWS and rates.channel_block == 1
        is_free = node in layers.free and not any(map(converted.__contains__, node.inputs))
        if node not in on_cpu and (is_view or is_free or node.op_type in _TRANSPARENT):
            continue
        read = sizes.bytes_read(node)
        macs, padded = multiply_accumulates(node, shapes, rates.channel_multiple)
        padded *= node not in in_attention  # Rockchip's compiler counts only its traffic.
        estimate.totals["bytes"] += read
        estimate.totals["macs"] += macs
        if node in on_cpu:
            largest = max(map(sizes.elements, [*sizes.varying(node), *node.outputs]), default=0)
            estimate.cycles[node.name] = (largest + macs) * rates.cpu_cycles_per_element
        else:
            macs_per_cycle = rates.macs_per_cycle / element_bytes(deployment.at(node.name).scheme)
            estimate.cycles[node.name] = padded / macs_per_cycle + read / rates.bytes_per_cycle
    for value, giver in converted.items():
        estimate.totals["bytes"] += (read := sizes.bytes_of(value, giver))
        estimate.cycles[giver.name] = (
            estimate.cycles.get(giver.name, 0) + read / rates.bytes_per_cycle
        )

    handovers: dict[ir.Value, ir.Node] = {}
    for node in layers.nodes:
        for value in map(_origin, sizes.varying(node) * (node.op_type not in _TRANSPARENT)):
            producer = value.producer()
            if producer is not None and (producer in on_cpu) != (node in on_cpu):
                handovers.setdefault(value, node if node in on_cpu else producer)
    estimate.totals["handovers"] = len(handovers)
    for node in handovers.values():
        estimate.cycles[node.name] += rates.handover_cycles
    return estimate


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in _TRANSPARENT and node.inputs[0]:
        value = node.inputs[0]
    return value


class _Sizes:
    """A tensor of unknown shape counts as empty."""

    def __init__(self, shapes: Shapes, deployment: Deployment, layers: Layers) -> None:
        self._shapes, self._layers = shapes, layers
        self._inner = {node.outputs[0] for nodes in layers.attentions for node in nodes[:-1]}
        self._deployment, self._rates = deployment, deployment.target.rates

    def varying(self, node: ir.Node) -> list[ir.Value]:
        return [it for it in operands(node) if not self._layers.folding.is_constant(it)]

    def elements(self, value: ir.Value) -> int:
        return math.prod(self._shapes.get(value.name, (0,)))

    def bytes_read(self, node: ir.Node) -> int:
        read = [value for value in operands(node) if value not in self._inner]
        if is_standard(node, "Gather") and self._layers.folding.is_constant(read[0]):
            read = [*read[1:], *node.outputs]  # only the rows that it picks
        total = sum(self.bytes_of(value, node) for value in dict.fromkeys(read))
        if self._layers.is_split(node):
            total += self.bytes_of(read[0], node) + self.bytes_of(node.outputs[0], node)
        return total

    def bytes_of(self, value: ir.Value, reader: ir.Node) -> int:
        shape, count = self._shapes.get(value.name, ()), self.elements(value)
        scheme = self._deployment.at(reader.name).scheme
        if not holds_floats(value):
            return 0 if value.dtype is None else count * value.dtype.numpy().itemsize
        if self._layers.folding.is_constant(value):
            is_weight = reader.op_type in WEIGHTED_OPS
            stored = scheme.weights if is_weight else scheme.activations
            return count * np.dtype(stored).itemsize
        if len(shape) > 2 and count:
            count = count // shape[1] * _rounded_up(shape[1], self._rates.channel_block)
        return count * element_bytes(scheme)


def multiply_accumulates(node: ir.Node, shapes: Shapes, multiple: int = 1) -> tuple[int, int]:
    """Those that the model asks for, and those that the NPU does once channels are padded."""
    if not is_standard(node, *WEIGHTED_OPS):
        return 0, 0
    x, weights = (shapes.get(value.name) for value in operands(node)[:2])
    result = shapes.get(node.outputs[0].name)
    if not (x and weights and result and all(weights)):
        return 0, 0
    if node.op_type.startswith("Conv"):
        groups = node.attributes.get_int("group", 1)
        ends = (weights[0] // groups, weights[1])
        positions = math.prod(result if node.op_type == "Conv" else x) // weights[0]
        repeats = positions * math.prod(weights[2:]) * groups
        if weights[1] == 1 < groups:  # depthwise, so the channels fill the lanes
            return repeats * ends[0], repeats // groups * _rounded_up(weights[0], multiple)
    else:
        is_transposed = node.op_type == "Gemm" and bool(node.attributes.get_int("transA"))
        ends = (result[-1], x[0] if is_transposed else x[-1])
        repeats = math.prod(result[:-1])
    return repeats * math.prod(ends), repeats * math.prod(
        _rounded_up(end, multiple) for end in ends
    )


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
