"""What a vendor's compiler works out before the model runs.

onnxscript's folding won't do: it rewrites the graph, whose nodes reports must name, and it leaves
the arithmetic on dynamic shapes. Values come from ONNX's reference evaluator, and only on demand.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.loader import true_inputs
from tilewise.frontends.onnx.nodes import is_microsoft_quantization, opset_of
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.values import has_fixed_shape, operands

_MAX_EVALUATED_ELEMENTS = 1 << 16
_MAX_EVALUATED_NODES = 64

RANDOM_OPS = frozenset(
    (
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "Bernoulli",
        "Multinomial",
    )
)
# Ops whose output shape depends on the values of these inputs.
_SHAPE_INPUTS = {
    "Compress": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "NonMaxSuppression": (0, 1),
    "NonZero": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unique": (0,),
    "Upsample": (1,),
}
_SHAPE_READERS = ("Shape", "Size", "EyeLike")


def is_standard(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of these ONNX ops, or with none named, any."""
    return node.domain == "" and (not op_types or node.op_type in op_types)


def has_unsigned_scale(node: ir.Node) -> bool:
    """Whether it is a layer norm whose scale is in a Constant node, and so is no weight."""
    source = operands(node)[1].producer() if is_standard(node, "LayerNormalization") else None
    return source is not None and is_standard(source, "Constant")


def inner_graphs(node: ir.Node) -> Iterator[ir.Graph]:
    """The node's subgraphs that can run: of an If with a known condition, only one."""
    if is_standard(node, "If") and (condition := constant_scalar(node.inputs[0])) is not None:
        yield node.attributes["then_branch" if condition else "else_branch"].as_graph()
        return
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


class Folding:
    """Which values are constant once the inputs' shapes are fixed, as an NPU needs them to be.

    Nothing is computed, so this is quick on any model.
    """

    def __init__(self, model: ir.Model) -> None:
        self._varying = set(true_inputs(model))
        self._varying_shape: set[ir.Value] = set()
        self._after_varying_shape: set[ir.Value] = set()
        # The nodes at which a shape comes to depend on the data, with no such node before them.
        self.first_dynamic_shapes: list[ir.Node] = []
        self._visit(model.graph)

    def is_constant(self, value: ir.Value) -> bool:
        return value not in self._varying

    def folds(self, node: ir.Node) -> bool:
        return all(map(self.is_constant, node.outputs))

    def has_varying_shape(self, value: ir.Value) -> bool:
        return value in self._varying_shape

    def follows_dynamic_shape(self, node: ir.Node) -> bool:
        """Whether it is one of `first_dynamic_shapes`, or needs the result of one."""
        return not self._after_varying_shape.isdisjoint(node.outputs)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            varies = self._reads_data(node)
            shape_varies = self._shape_depends_on_data(node)
            follows = not self._after_varying_shape.isdisjoint(node.inputs)
            for inner in inner_graphs(node):
                # A body is taken to see data even in a loop over constants: it is not unrolled.
                self._varying.update(inner.inputs)
                self._visit(inner)
                varies |= bool(inner.inputs) or not self._varying.isdisjoint(inner.outputs)
                shape_varies |= not self._varying_shape.isdisjoint(inner.outputs)
                follows |= not self._after_varying_shape.isdisjoint(inner.outputs)
            if varies:
                self._varying.update(node.outputs)
            if varies and shape_varies:
                self._varying_shape.update(v for v in node.outputs if not has_fixed_shape(v))
            if not follows and not self._varying_shape.isdisjoint(node.outputs):
                self.first_dynamic_shapes.append(node)
                follows = True
            if follows:
                self._after_varying_shape.update(node.outputs)

    def _reads_data(self, node: ir.Node) -> bool:
        if not (is_standard(node) or is_microsoft_quantization(node)) or node.op_type in RANDOM_OPS:
            return True
        if node.op_type in _SHAPE_READERS:
            return not self._varying_shape.isdisjoint(node.inputs)
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        return not self._varying.isdisjoint(read)

    def _shape_depends_on_data(self, node: ir.Node) -> bool:
        deciding = (0, 1) if node.op_type == "Loop" else _SHAPE_INPUTS.get(node.op_type, ())
        return any(
            value in (self._varying if index in deciding else self._varying_shape)
            for index, value in enumerate(node.inputs)
        )


def constant_scalar(value: ir.Value | None) -> float | None:
    """The number, if `value` is a known constant with one element."""
    if value is None or (has_fixed_shape(value) and _size(value) != 1):
        return None
    array = constant_value(value)
    if array is None or array.size != 1 or array.dtype.kind in "OSUc":
        return None
    return float(array.item())


def constant_value(value: ir.Value | None) -> Array | None:
    """The array, if `value` is stored, or is a short computation on small stored values."""
    return None if value is None else _evaluate(value, [_MAX_EVALUATED_NODES])


def _size(value: ir.Value) -> int:
    assert value.shape is not None
    return math.prod(value.shape.numpy())


def _evaluate(value: ir.Value, budget: list[int]) -> Array | None:
    node = value.producer()
    if node is None or is_standard(node, "Constant"):
        return _stored(value)
    budget[0] -= 1
    small = has_fixed_shape(value) and _size(value) <= _MAX_EVALUATED_ELEMENTS
    if budget[0] < 0 or not small or not is_standard(node) or node.op_type in RANDOM_OPS:
        return None
    if is_standard(node, "If", "Loop", "Scan"):
        return None
    feeds = {}
    for index, operand in enumerate(node.inputs):
        if operand is None:
            continue
        unread = node.op_type in _SHAPE_READERS or (node.op_type, index) == ("CastLike", 1)
        array = _stand_in(operand, node) if unread else _evaluate(operand, budget)
        if array is None:
            return None
        feeds[str(operand.name)] = array
    return _run(node, feeds, str(value.name))


def _stored(value: ir.Value) -> Array | None:
    try:
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None or not _has_data(tensor) else tensor.numpy()
    except ValueError:  # a sparse constant, or data of the wrong length
        return None


def _has_data(tensor: ir.TensorProtocol) -> bool:
    """onnx-ir reads a tensor whose values were stripped as zeros."""
    if isinstance(tensor, ir.serde.TensorProtoTensor) and not tensor.raw.HasField("raw_data"):
        fields = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
        return tensor.size == 0 or any(getattr(tensor.raw, name) for name in fields)
    return not isinstance(tensor, ir.ExternalTensor)


def _stand_in(value: ir.Value, reader: ir.Node) -> Array | None:
    """An array that takes no memory, with the value's type and shape."""
    if value.dtype is None:
        return None
    zero = np.zeros((), value.dtype.numpy())
    if reader.op_type == "CastLike":
        return zero
    if value.shape is None or not value.shape.is_static():
        return None
    return np.broadcast_to(zero, value.shape.numpy())


def _run(node: ir.Node, feeds: dict[str, Array], output: str) -> Array | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    proto: onnx.NodeProto = ir.serde.serialize_node(node)
    opsets = {"": opset_of(node)}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets=opsets).run([output], feeds)
    except Exception:  # It raises anything for a node that is not valid; the value is unknown.
        return None
    return np.asarray(results[0])  # type: ignore[index]


def uniform_constant(value: ir.Value) -> Array | None:
    """The one number of a constant whose elements are all the same."""
    array = constant_value(value)
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return np.asarray(array.flat[0])


def constant_reader(value: ir.Value) -> Callable[[], Any]:
    """Gives a constant's array, or None, even once the value has left its graph.

    Exporters leave a Transpose on weights that are too large for `constant_value`.
    """
    node = value.producer()
    if node is None and value.const_value is not None:
        return value.const_value.numpy
    if node is None or not is_standard(node, "Transpose", "Identity"):
        array = constant_value(value)
        return lambda: array
    read, order = constant_reader(operands(node)[0]), node.attributes.get_ints("perm")
    return read if node.op_type == "Identity" or read() is None else lambda: read().transpose(order)
