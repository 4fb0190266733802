"""ONNX's reductions, in the forms of every opset."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import operands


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
