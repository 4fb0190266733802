"""How much work a node is, wherever it runs."""

import math

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import subgraphs
from tilewise.npu.deploy.dataflow import Dataflow
from tilewise.npu.graph.constants import constant_scalar, is_standard
from tilewise.npu.graph.values import operands
from tilewise.npu.simulation.cost import multiply_accumulates
from tilewise.npu.simulation.shapes import Shapes

# Each row of the first operand meets every weight of these once.
_BY_ROWS = ("LSTM", "GRU", "RNN", "MatMulInteger", "QLinearMatMul")
_BY_PIXELS = ("ConvInteger", "QLinearConv", "DeformConv")


class Work:
    """For the largest shapes seen."""

    def __init__(self, flow: Dataflow, shapes: Shapes) -> None:
        self._flow, self._shapes = flow, shapes
        self.macs = {node: self._macs(node) for node in flow.nodes}

    def elements(self, value: ir.Value) -> int:
        return math.prod(self._shapes.get(value.name, ()))

    def touched(self, node: ir.Node) -> int:
        """The elements of its largest tensor."""
        return max(map(self.elements, [*self._flow.reads[node], *node.outputs]), default=0)

    def _macs(self, node: ir.Node) -> int:
        if bodies := list(subgraphs(node)):
            return self._rounds(node) * max(sum(map(self._macs, body)) for body in bodies)
        shapes = [self._shapes.get(value.name, ()) for value in operands(node)]
        if self._flow.folding.folds(node) or not (shapes and shapes[0]):
            return 0
        if is_standard(node, "Einsum"):
            return _einsum_macs(node.attributes.get_string("equation", ""), shapes)
        if is_standard(node, "Attention"):
            return 2 * math.prod(shapes[0]) * shapes[1][-2] if shapes[1][1:] else 0
        weights = sum(math.prod(shape) for shape in shapes[1:] if shape[1:] and shape != shapes[0])
        if is_standard(node, *_BY_PIXELS) or (node.domain and "Conv" in node.op_type):
            result = self._shapes.get(node.outputs[0].name, shapes[0])
            return weights * result[0] * math.prod(result[2:])
        if is_standard(node, *_BY_ROWS) or node.domain:
            return weights * math.prod(shapes[0][:-1])
        return multiply_accumulates(node, self._shapes)[0]

    def _rounds(self, node: ir.Node) -> int:
        """How often a body runs, or 1 if the data decides that."""
        if is_standard(node, "Scan"):
            axis = node.attributes.get_ints("scan_input_axes", [0])[-1]
            shape = self._shapes.get(operands(node)[-1].name)
            return shape[axis] if shape else 1
        count = constant_scalar(node.inputs[0]) if is_standard(node, "Loop") else None
        return int(count) if count is not None and 0 < count < 2**31 - 1 else 1


def _einsum_macs(equation: str, shapes: list[tuple[int, ...]]) -> int:
    sizes: dict[object, int] = {}
    for term, shape in zip(
        equation.replace(" ", "").split("->")[0].split(","), shapes, strict=False
    ):
        first, _, last = term.partition("...")
        axes = [*first, *range(len(shape) - len(first) - len(last)), *last]
        sizes |= {
            axis: max(size, sizes.get(axis, 1)) for axis, size in zip(axes, shape, strict=False)
        }
    return math.prod(sizes.values()) if shapes[1:] else 0
