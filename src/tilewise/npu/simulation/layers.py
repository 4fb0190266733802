"""Which nodes a toolchain joins into one layer."""

import onnx_ir as ir

from tilewise.npu.check.placement import fused_groups, running_nodes
from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.values import operands, sole_reader
from tilewise.npu.simulation.shapes import Shapes
from tilewise.targets.deployment import Deployment
from tilewise.targets.target import Scheme

WEIGHTED_OPS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_SCALES, _SHIFTS = ("Mul", "Div", "Neg", "BatchNormalization"), ("Add", "Sub")
# A scale and a mask.
_NODES_BEFORE_SOFTMAX = 2


class Layers:
    """`nodes` are those that run. The `free` ones are part of another's layer, and the `unrounded`
    values exist only inside a layer. So do those between the nodes of one of the `attentions`,
    though they are rounded.
    """

    def __init__(
        self, model: ir.Model, shapes: Shapes, deployment: Deployment, scheme: Scheme
    ) -> None:
        self.folding = Folding(model)
        self.on_host = deployment.on_host
        self.nodes = running_nodes(model, self.folding, self.on_host)
        self.free: set[ir.Node] = set()
        self.unrounded: set[ir.Value] = set()
        self._shapes, self._scheme, self._rates = shapes, scheme, deployment.target.rates
        # The results of a Conv or a MatMul, also after the scales and shifts that it took in.
        self._linear: dict[ir.Value, ir.Node] = {}
        self._scaled: set[ir.Value] = set()

        groups = {node: it for it in fused_groups(model, deployment) for node in it[1]}
        for node in self.nodes:
            if node not in groups:
                self._join(node)
            elif node is groups[node][1][-1]:
                self._join_group(*groups[node])
        softmaxes = (node for node in self.nodes if is_standard(node, "Softmax"))
        self.attentions = (
            list(filter(None, map(self._attention, softmaxes))) * self._rates.fuses_attention
        )

    def is_split(self, node: ir.Node) -> bool:
        """Whether it is a Conv that becomes a layer for each group. A depthwise one does not."""
        if not (self._rates.splits_groups and is_standard(node, "Conv")):
            return False
        weights = self._shapes.get(operands(node)[1].name)
        return node.attributes.get_int("group", 1) > 1 and weights is not None and weights[1] > 1

    def _attention(self, softmax: ir.Node) -> list[ir.Node]:
        """The nodes from the product of two activations to the next, or none."""
        after = sole_reader(softmax.outputs[0])
        before = self._scores(operands(softmax)[0], _NODES_BEFORE_SOFTMAX)
        return (
            [*before, softmax, after] if before and after and is_standard(after, "MatMul") else []
        )

    def _scores(self, value: ir.Value, most: int) -> list[ir.Node]:
        if (node := value.producer()) is None or not sole_reader(value):
            return []
        varying = self._varying(node)
        if is_standard(node, "MatMul"):
            return [node] * (len(varying) == 2)
        is_scale = is_standard(node, "Mul", "Div") and len(varying) == 1
        if not (most and (is_scale or is_standard(node, "Add"))):
            return []
        before = next(filter(None, (self._scores(each, most - 1) for each in varying)), [])
        return before and [*before, node]

    def _join(self, node: ir.Node) -> None:
        varying = self._varying(node)
        if len(varying) != 1 or not is_standard(node) or not node.outputs:
            return
        (x,), result = varying, node.outputs[0]
        producer = x.producer() if sole_reader(x) else None
        if node.op_type in WEIGHTED_OPS and x is node.inputs[0]:
            self._linear[result] = node
            if producer and x in self._scaled and self._is_scale_or_shift(producer, node):
                self._fold_forward(x)
        elif node.op_type in ("Relu", "Clip") and self._scheme.fuses_conv_clip is not False:
            if producer and producer.op_type != "DequantizeLinear" and not self.is_split(producer):
                self._take_in(node, x)
        elif self._scheme.folds_scales and self._is_scale_or_shift(node, self._linear.get(x)):
            self._fold_back(node, x, producer)
        elif producer and node.op_type in self._rates.fused_activations and self._is_open(x):
            self.free.add(node)

    def _fold_back(self, node: ir.Node, x: ir.Value, producer: ir.Node | None) -> None:
        """A shift joins whatever scale or shift is before it; a scale does not join a shift."""
        result, is_scale = node.outputs[0], node.op_type in _SCALES
        if producer and x in self._linear:
            self._take_in(node, x)
            self._linear[result] = self._linear[x]
            return
        follows_shift = producer is not None and self._is_scale_or_shift(producer, None)
        if producer and (x in self._scaled or (follows_shift and not is_scale)):
            self._take_in(node, x)
        if is_scale or (producer and x in self._scaled):
            self._scaled.add(result)

    def _fold_forward(self, x: ir.Value) -> None:
        self.unrounded.add(x)
        while x in self.unrounded and (producer := x.producer()) is not None:
            self.free.add(producer)
            x = self._varying(producer)[0]

    def _join_group(self, pattern: str, nodes: tuple[ir.Node, ...]) -> None:
        self.unrounded.update(node.outputs[0] for node in nodes[:-1])
        self.free.update(nodes[1:])
        x = self._varying(nodes[0])[0]
        is_private = not x.is_graph_output() and set(x.consumers()) <= set(nodes)
        if pattern in self._rates.fused_activations and is_private and self._is_open(x):
            self.free.add(nodes[0])

    def _take_in(self, node: ir.Node, x: ir.Value) -> None:
        self.free.add(node)
        self.unrounded.add(x)

    def _is_open(self, x: ir.Value) -> bool:
        """Whether the layer that gives `x` can take an activation."""
        return x in self._linear and not self.is_split(self._linear[x])

    def _is_scale_or_shift(self, node: ir.Node, beside: ir.Node | None) -> bool:
        """By one constant, or one for each channel, which beside a MatMul is the last axis."""
        varying = self._varying(node)
        if not is_standard(node, *_SCALES, *_SHIFTS) or len(varying) != 1:
            return False
        if node.op_type in ("Neg", "BatchNormalization"):
            return True
        if node.op_type == "Div" and varying[0] is not node.inputs[0]:
            return False
        (constant,) = [it for it in operands(node) if it is not varying[0]]
        shape, whole = (self._shapes.get(it.name) for it in (constant, varying[0]))
        if shape is None or whole is None:
            return False
        axes = {axis - len(shape) for axis, size in enumerate(shape) if size != 1}
        is_product = beside is not None and beside.op_type in ("MatMul", "Gemm")
        return axes <= {-1 if is_product else 1 - len(whole)}

    def _varying(self, node: ir.Node) -> list[ir.Value]:
        return [it for it in operands(node) if not self.folding.is_constant(it)]
