"""ONNX's reductions, in the forms of every opset."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.npu.check.constants import constant_value, is_standard
from tilewise.npu.legalize.building import replace_nodes
from tilewise.npu.legalize.chains import operands
from tilewise.npu.legalize.state import Legalization

_NODES_BACK = 16


def reduced_axes(node: ir.Node) -> tuple[int, ...] | None:
    """Counted from 0 and in order, if they are known and the node keeps them."""
    data, *given = operands(node)
    if data.shape is None or not len(data.shape) or node.attributes.get_int("keepdims") == 0:
        return None
    axes = constant_value(given[0]) if given else node.attributes.get_ints("axes", ())
    if axes is None or (not len(axes) and node.attributes.get_int("noop_with_empty_axes")):
        return None
    rank = len(data.shape)
    return tuple(sorted({int(axis) % rank for axis in axes} or range(rank)))


def reduced_size(value: ir.Value, axes: Sequence[int]) -> int | None:
    """How many elements one result takes in, if that is fixed."""
    sizes = [None if value.shape is None else value.shape[axis] for axis in axes]
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(sizes) else None


def is_closed(nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes are in one graph, and only the last one's result is read from outside."""
    inner = [value for node in nodes[:-1] for value in node.outputs]
    stays = all(not it.is_graph_output() and set(it.consumers()) <= set(nodes) for it in inner)
    return stays and all(node.graph is nodes[-1].graph for node in nodes)


def spare_the_batch_axis(value: ir.Value, job: Legalization) -> None:
    """Respell a mean or a sum over all axes that leads to the value, with the same result.

    rknn-toolkit2 makes a scalar of it in spite of `keepdims`, and then fails on a Conv after it.
    """
    values = [value]
    for _ in range(_NODES_BACK):
        node = values.pop(0).producer() if values else None
        if node is not None and (is_elementwise(node.op_type) or node.op_type == "Reshape"):
            values += operands(node)
        elif node is not None and is_standard(node, "ReduceMean", "ReduceSum"):
            data, axes = operands(node)[0], reduced_axes(node)
            is_total = axes and data.shape is not None and 1 < len(axes) == len(data.shape)
            if axes and data.shape and is_total and node.name not in job.options.keep:
                build = job.names.builder(None, str(node.name))
                if data.shape[0] != 1:
                    data = build.reshape(data, [1, -1] + [0] * (len(axes) - 2))
                build.along(node.op_type, data, axes[1:])
                replace_nodes([node], build.nodes)
