"""ReduceL2 and its kin from a plain sum or mean, and extremes from a pool."""

import math

import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.values import holds_floats
from tilewise.npu.legalize.structural.recipes import (
    RANK,
    Results,
    fixed_sizes,
    known,
    ranked_sizes,
    require,
    setting,
    transposed,
)


def axes_of(node: ir.Node) -> list[int]:
    """Those that a Reduce op takes away, counted from 0 and in order."""
    rank, axes = len(ranked_sizes(node.inputs[0])), setting(node, 1, "axes")
    if axes is not None and axes.size:
        return sorted({int(axis) % rank for axis in axes.ravel()})
    require(not node.attributes.get_int("noop_with_empty_axes") and rank)
    return list(range(rank))


def norm_by_a_sum(node: ir.Node, build: NodeBuilder) -> Results:
    return _finished(node, build, _reduced(node, build, "ReduceSum"))


def norm_by_a_mean(node: ir.Node, build: NodeBuilder) -> Results:
    sizes = ranked_sizes(node.inputs[0])
    count = math.prod(known(sizes[axis]) for axis in axes_of(node))
    return _finished(node, build, build.op("Mul", _reduced(node, build, "ReduceMean"), count))


def extreme_by_a_pool(node: ir.Node, build: NodeBuilder) -> Results:
    """The axes that stay become the channels. A minimum is the maximum of the negatives."""
    x, sizes, axes = known(node.inputs[0]), fixed_sizes(node.inputs[0]), axes_of(node)
    require(holds_floats(x) and len(sizes) <= RANK)
    kept = [axis for axis in range(len(sizes)) if axis not in axes]
    is_a_map = len(sizes) == RANK and axes == [2, 3]
    if not is_a_map:
        shape = [1, math.prod(sizes[axis] for axis in kept), 1, -1]
        x = build.reshape(transposed(build, x, [*kept, *axes]), shape)
    if node.op_type == "ReduceMax":
        extreme = build.op("GlobalMaxPool", x)
    else:
        extreme = build.op("Mul", build.op("GlobalMaxPool", build.op("Mul", x, -1)), -1)
    if not node.attributes.get_int("keepdims", 1):
        return [build.reshape(extreme, [sizes[axis] for axis in kept])]
    shape = [1 if axis in axes else size for axis, size in enumerate(sizes)]
    return [extreme if is_a_map else build.reshape(extreme, shape)]


def _reduced(node: ir.Node, build: NodeBuilder, op: str) -> ir.Value:
    x = known(node.inputs[0])
    require(holds_floats(x))
    terms = build.op("Abs", x) if node.op_type == "ReduceL1" else build.op("Mul", x, x)
    return build.along(op, terms, axes_of(node), keepdims=node.attributes.get_int("keepdims", 1))


def _finished(node: ir.Node, build: NodeBuilder, total: ir.Value) -> Results:
    return [build.op("Sqrt", total) if node.op_type == "ReduceL2" else total]
