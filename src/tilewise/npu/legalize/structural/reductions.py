"""ReduceL2 and its kin, from a plain sum or mean."""

import math

import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.values import holds_floats
from tilewise.npu.legalize.structural.recipes import Results, known, ranked_sizes, require, setting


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


def _reduced(node: ir.Node, build: NodeBuilder, op: str) -> ir.Value:
    x = known(node.inputs[0])
    require(holds_floats(x))
    terms = build.op("Abs", x) if node.op_type == "ReduceL1" else build.op("Mul", x, x)
    return build.along(op, terms, axes_of(node), keepdims=node.attributes.get_int("keepdims", 1))


def _finished(node: ir.Node, build: NodeBuilder, total: ir.Value) -> Results:
    return [build.op("Sqrt", total) if node.op_type == "ReduceL2" else total]
