"""Trace each element of an output back, through moves and joins, to the tensor that it came from.

The model is given a twin of each such node, which does to labels what the node does to values. So
this holds for any axis and size, and for indices that depend on the data.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.values import holds_floats, operands

# These only move the elements of their first input.
_MOVES = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Pad"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence"),
    *("DepthToSpace", "SpaceToDepth", "CenterCropPad"),
)
_COPIES = ("Identity", "Dropout", "Cast", "CastLike")
# With constants, these leave each element in its place, and a narrow range beside a wide one.
_RESCALES = ("Add", "Sub", "Mul", "Div", "Neg", "Relu", "Clip")
# Routes can double at each join. Past this many, a tensor counts as a source of its own.
_MOST_ROUTES = 4096
_PAD_VALUE_AS_INPUT = 11


class Joins:
    """A *route* leads from a tensor to one of its sources, and its *label* is its number."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.folding = model, Folding(model)
        # Only for the values that are made of several sources.
        self._operands: dict[ir.Value, dict[int, ir.Value]] = {}
        self._counts: dict[ir.Value, int] = {}
        for node in model.graph:
            carried = self._carried(node)
            count = sum(map(self.count_routes, carried.values()))
            if 1 < count <= _MOST_ROUTES:
                for value in filter(holds_floats, node.outputs):
                    self._operands[value], self._counts[value] = carried, count

    def count_routes(self, value: ir.Value) -> int:
        return self._counts.get(value, 1)

    def route(self, value: ir.Value, label: int) -> list[ir.Value]:
        """The tensors on the way, from the value itself to the source."""
        route = [value]
        while route[-1] in self._operands:
            for operand in self._operands[route[-1]].values():
                if label < self.count_routes(operand):
                    route.append(operand)
                    break
                label -= self.count_routes(operand)
        return route

    def origin(self, route: list[ir.Value]) -> list[ir.Value]:
        """The route, and on from its source for as long as the values are only moved."""
        route = list(route)
        while (node := route[-1].producer()) is not None and node.op_type not in _RESCALES:
            if len(carried := self._carried(node)) != 1:
                break
            route.extend(carried.values())
        return route

    def is_join(self, value: ir.Value) -> bool:
        return len(self._operands.get(value, ())) > 1

    def is_rescaled(self, value: ir.Value) -> bool:
        node = value.producer()
        return value in self._operands and node is not None and node.op_type in _RESCALES

    def add_labels(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Add to the model, for each value, a tensor of its elements' labels. Padding has -inf."""
        values, graph = list(values), self._model.graph
        needed = set(values)
        for node in reversed(graph):
            for value in needed.intersection(node.outputs):
                needed.update(self._operands.get(value, {}).values())
        build = Names(self._model).builder(graph, "tilewise/labels")
        labels: dict[ir.Value, ir.Value] = {}
        for node in graph:
            if joined := [v for v in node.outputs if v in needed and v in self._operands]:
                inputs, first = {}, 0
                for index, operand in self._operands[joined[0]].items():
                    own = labels.get(operand) or _zeros_like(build, operand)
                    inputs[index] = build.op("Add", own, build.constant(first, np.float32))
                    first += self.count_routes(operand)
                labels.update(zip(node.outputs, _twin(build, node, inputs), strict=False))
        graph.extend(build.nodes)
        for value in values:
            labels[value].dtype = ir.DataType.FLOAT
        return [labels[value] for value in values]

    def _carried(self, node: ir.Node) -> dict[int, ir.Value]:
        """By position, the inputs whose elements make up the node's result."""
        if not is_standard(node) or self.folding.folds(node):
            return {}
        inputs = {index: value for index, value in enumerate(node.inputs) if value is not None}
        op = node.op_type
        if op in _RESCALES:
            varying = {i: v for i, v in inputs.items() if not self.folding.is_constant(v)}
            is_reciprocal = op == "Div" and 1 in varying
            return varying if len(varying) == 1 and not is_reciprocal else {}
        if op == "Concat":
            return inputs
        if op in ("ScatterND", "ScatterElements", "Scatter"):
            is_store = attributes_of(node).get("reduction", "none") == "none"
            return {0: inputs[0], 2: inputs[2]} if is_store else {}
        if op == "Where":  # On a condition that varies, it is one function with two formulas.
            return {1: inputs[1], 2: inputs[2]} if self.folding.is_constant(inputs[0]) else {}
        is_move = op in _MOVES or (op == "Resize" and attributes_of(node)["mode"] == "nearest")
        return {0: inputs[0]} if is_move or op in _COPIES else {}


def _twin(build: NodeBuilder, node: ir.Node, labels: dict[int, ir.Value]) -> list[ir.Value]:
    if node.op_type in (*_COPIES, *_RESCALES):
        (label,) = labels.values()
        return [build.op("Add", label, _zeros_like(build, node.outputs[0]))]  # It may broadcast.
    inputs = [labels.get(index, value) for index, value in enumerate(node.inputs)]
    if node.op_type == "Pad" and build.opset >= _PAD_VALUE_AS_INPUT:
        inputs[2:3] = [build.constant(-np.inf, np.float32)]
    build.like(node, *inputs)
    twin = build.nodes[-1]
    if node.op_type == "Pad" and build.opset < _PAD_VALUE_AS_INPUT:
        twin.attributes.add(ir.AttrFloat32("value", -np.inf))
    twin.resize_outputs(len(node.outputs))
    for value in twin.outputs[1:]:
        value.name = build.name_result(str(twin.name))
    return list(twin.outputs)


def _zeros_like(build: NodeBuilder, value: ir.Value) -> ir.Value:
    """In ops that every opset has. Nothing is less than itself, not even NaN."""
    x = build.op("Cast", value, to=ir.DataType.FLOAT)
    return build.op("Cast", build.op("Less", x, x), to=ir.DataType.FLOAT)


def after_joins(model: ir.Model, joins: Iterable[str]) -> tuple[set[ir.Value], list[ir.Value]]:
    """The tensors that depend on these joins, and those at which to split the model before them."""
    names, folding = set(joins), Folding(model)
    later: set[ir.Value] = set()
    ends: dict[ir.Value, None] = {}
    for node in model.graph:
        if any(value.name in names for value in node.outputs) or later.intersection(node.inputs):
            later.update(node.outputs)
            read = (value for value in operands(node) if value not in later)
            ends |= dict.fromkeys(value for value in read if not folding.is_constant(value))
    return later, [value for value in ends if value.producer() is not None]
