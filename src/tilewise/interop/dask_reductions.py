"""A kernel with ops along axes on Dask arrays.

The graph is cut where it rearranges, which Dask does in its own way, and at its folds. Each fold is
one task for each block, which computes what feeds it too, and then Dask's own tree over the blocks'
results, in the fold's wide dtype.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tilewise._errors import BadValueError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.dask_rearranging import ON_DASK, placed
from tilewise.ir.axes import IOTA, REDUCE, Combine, Iota
from tilewise.ir.dtypes import INT64, Shape, carrier
from tilewise.ir.graph import Graph, substitute, topological_order
from tilewise.ir.index_map import IndexMap, indexing_axes, whole
from tilewise.ir.node import Node, input_node
from tilewise.ir.shapes import broadcast_shape
from tilewise.ops.along.registry import AXIS_OPS, along
from tilewise.ops.along.sizes import node_shapes, rows_of
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, promote
from tilewise.passes.bind import bind
from tilewise.passes.flatten import Read, flatten
from tilewise.runtime.arguments import operand_of
from tilewise.runtime.cpu.threads import one_thread
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of
from tilewise.runtime.reductions import call_along

# (a kernel, its arguments, the axis that it leaves with size 1 in each block) to its results.
MapBlocks = Callable[[GraphKernel, Sequence[Any], int | None], list[Any]]


def reduce_lazily(
    traced_function: TracedFunction, values: Sequence[Any], map_blocks: MapBlocks
) -> list[Any]:
    """`values` are Dask arrays and Python scalars."""
    given = [getattr(value, "shape", ()) for value in values]
    if any(math.isnan(size) for shape in given for size in shape):
        raise BadValueError(
            f"{traced_function.axis_ops[0]} needs the sizes of its arrays, which Dask does not "
            "know yet. Call .compute_chunk_sizes() first."
        )
    whole_graph, precision = traced_function.graph, traced_function.precision
    known, lazy = (
        node_shapes(whole_graph, given),
        dict(zip(whole_graph.inputs, values, strict=True)),
    )

    def computed(roots: Sequence[Node], shapes: Sequence[Shape]) -> list[Any]:
        ends = [it for it in topological_order(roots, arguments=arguments) if it in lazy]
        inputs = [input_node(n, operand_of(lazy[it]).dtype) for n, it in enumerate(ends)]
        own = {end: promote(Traced(it), end.dtype) for end, it in zip(ends, inputs, strict=True)}
        graph = Graph(tuple(inputs), substitute(roots, own))
        return _fold(graph, [lazy[it] for it in ends], shapes, precision, map_blocks)

    def arguments(node: Node) -> Sequence[Node]:
        return () if node in lazy else node.args

    for node in whole_graph.nodes:
        if node.op in ON_DASK:
            # What is computed stays wide, as it does in memory.
            operands = node.args[: AXIS_OPS[node.op].arrays]
            dtype = node.dtype if set(whole_graph.inputs) >= {*operands} else carrier(node.dtype)
            wide = [promote(Traced(it), dtype) for it in operands]
            arrays = computed(wide, [known[it] for it in operands])
            if 0 in known[node]:
                lazy[node] = da.empty(known[node], dtype=dtype)
            else:
                lazy[node] = ON_DASK[node.op](rows_of(node, known), known[node], *arrays)
    return computed(whole_graph.outputs, traced_function.result_shapes(given))


def _fold(
    graph: Graph,
    values: Sequence[Any],
    result_shapes: Sequence[Shape],
    precision: Precision,
    map_blocks: MapBlocks,
) -> list[Any]:
    given = [getattr(value, "shape", ()) for value in values]
    graph = bind(graph, given, precision)
    shapes = node_shapes(graph, given)
    arrays = dict(zip(graph.inputs, values, strict=True))

    def compute(root: Node, shape: Shape, reduce: tuple[Combine, int] | None = None) -> Any:
        if 0 in shape:
            return da.empty(shape, dtype=root.dtype)
        if not reduce and isinstance(arrays.get(root), da.Array) and shapes[root] == shape:
            return arrays[root]
        body, reads = flatten([Read(root, whole(shape))], shape, shapes)
        found = {
            number: placed(arrays[node], axes, shape)
            for number, (node, axes) in enumerate(reads)
            if node.op != IOTA
        }
        chunks = _common_chunks(list(found.values()), shape)
        arguments = [
            found[number] if number in found else _index(node.attribute, axes, chunks)
            for number, (node, axes) in enumerate(reads)
        ]
        inputs, result = body.inputs, Traced(body.outputs[0])
        if not arguments or broadcast_shape([np.shape(it) for it in arguments]) != shape:
            arguments.append(da.zeros(shape, dtype=bool, chunks=chunks))
            inputs = (*inputs, input_node(len(inputs), arguments[-1].dtype))
            result = broadcast_like(result, Traced(inputs[-1]))
        if reduce:
            result = along(f"fold_{reduce[0]}", result, axes=(reduce[1],), keepdims=True)
        operands = tuple(map(operand_of, arguments))
        piece = TracedFunction(operands, Graph(inputs, (result.node,)), True, precision)
        return map_blocks(kernel_of(piece), arguments, reduce[1] if reduce else None)[0]

    for node in graph.nodes:
        if node.op == REDUCE:
            combine, shape, axis = node.attribute
            parts = compute(node.args[0], shape, (combine, axis))
            if parts.numblocks[axis] > 1:
                step = partial(_fold_block, combine)
                parts = da.reduction(
                    parts, step, step, axis, True, node.dtype, name="tilewise", meta=parts._meta
                )
            arrays[node] = parts
    return [compute(*it) for it in zip(graph.outputs, result_shapes, strict=True)]


def _fold_block(combine: Combine, block: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    with one_thread():
        return call_along(f"fold_{combine}", [block], axis, keepdims)


def _common_chunks(arrays: Sequence[Any], shape: Shape) -> list[tuple[int, ...]]:
    """For each axis, the finest chunks that any array has along it."""
    chunks: list[tuple[int, ...]] = [(size,) for size in shape]
    for array in arrays:
        for axis, own in enumerate(getattr(array, "chunks", ()), -np.ndim(array)):
            if sum(own) == shape[axis] and len(own) > len(chunks[axis]):
                chunks[axis] = own
    return chunks


def _index(index: Iota, axes: IndexMap, chunks: Sequence[tuple[int, ...]]) -> Any:
    own = [sizes if axis in indexing_axes(axes) else (1,) for axis, sizes in enumerate(chunks)]
    total = da.full(tuple(map(sum, own)), index.first, dtype=INT64, chunks=own)
    for affine, size, step in zip(axes, index.shape, index.steps, strict=True):
        for axis, _ in affine.steps:
            counted = da.arange(size, dtype=INT64, chunks=(chunks[axis],))
            total = total + placed(counted * step, (affine,), total.shape)
    return total
