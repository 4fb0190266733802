"""Put new nodes in the place of old ones."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import default_attributes
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import operands, outside_values

# Exporters share a weight through Identity, and leave a gain as 1 / alpha.
WEIGHT_OPS = ("Constant", "Identity", "Reciprocal", "Neg", "Div")


def replace_nodes(nodes: Sequence[ir.Node], added: Sequence[ir.Node]) -> None:
    """Put `added` in the graph. The last node of each gives the result, which keeps its name."""
    last = nodes[-1]
    assert last.graph is not None
    for value in outside_values(added):
        if value.graph is None:
            last.graph.register_initializer(value)
    read = [value for node in nodes for value in node.inputs if value is not None]
    ir.convenience.replace_nodes_and_values(
        last.graph, last, [], added, last.outputs[:1], added[-1].outputs[:1]
    )
    for node in reversed(nodes):
        _remove(node)
    for value in read:
        drop_unused_constant(value)


def write_out_attributes(node: ir.Node) -> None:
    """Vendors' compilers crash on some nodes that leave an attribute to its default."""
    for attribute in default_attributes(node):
        if attribute.name == "layout":  # Rockchip refuses a recurrent layer that has one, even 0.
            continue
        if (
            is_standard(node) or attribute.name == "axis"
        ):  # all that onnxruntime's own Q and DQ have
            node.attributes.add(attribute)
    weights = node.inputs[1] if is_standard(node, "Conv") else None
    if weights is not None and weights.shape is not None and weights.shape.is_static():
        kernel = weights.shape.numpy()[2:]
        ones = [1] * len(kernel)
        window = {"kernel_shape": kernel, "strides": ones, "dilations": ones}
        if node.attributes.get_string("auto_pad") == "NOTSET":  # ONNX forbids pads otherwise.
            window["pads"] = [0, 0] * len(kernel)
        for name, sizes in window.items():
            node.attributes.setdefault(name, ir.AttrInt64s(name, sizes))


def hold_as_a_tensor(node: ir.Node) -> None:
    """rknn-toolkit2 crashes on a Constant that has plain numbers, as folding a Shape leaves."""
    numbers = ("value_int", "value_ints", "value_float", "value_floats")
    for name in filter(
        node.attributes.__contains__, numbers if is_standard(node, "Constant") else ()
    ):
        array = np.array(node.attributes.pop(name).value, "i8" if "int" in name else "f4")
        node.attributes.add(ir.AttrTensor("value", ir.tensor(array)))


def detach(nodes: Sequence[ir.Node]) -> None:
    """Stop nodes that are in no graph from counting as users of their inputs."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def _remove(node: ir.Node) -> None:
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def drop_unused_constant(value: ir.Value) -> None:
    if value.uses() or value.is_graph_output() or value.is_graph_input():
        return
    producer = value.producer()
    if producer is not None and is_standard(producer, *WEIGHT_OPS):
        read = [it for it in producer.inputs if it is not None]
        _remove(producer)
        for each in read:
            drop_unused_constant(each)
    elif value.is_initializer() and value.graph is not None:
        del value.graph.initializers[str(value.name)]


def drop_unread(value: ir.Value) -> None:
    """Remove the nodes and constants that only led to this value, if nothing reads it."""
    node = value.producer()
    if node is None:
        drop_unused_constant(value)
    elif node.graph is not None and not any(
        each.uses() or each.is_graph_output() for each in node.outputs
    ):
        read = operands(node)
        _remove(node)
        for operand in dict.fromkeys(read):
            drop_unread(operand)
