"""A kernel with ops along axes on Dask arrays.

The graph is cut at its folds. Each fold is one task for each block, which computes what feeds it
too, and then Dask's own tree over the blocks' results, in the fold's wide dtype.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.axes import FOLD, INDEX, Combine, Index
from tilewise.ir.dtypes import INT64, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.ir.shapes import broadcast_shape
from tilewise.ops.along.registry import along
from tilewise.ops.along.shaping import broadcast_like
from tilewise.ops.traced import Traced
from tilewise.passes.bind import bind, node_shapes
from tilewise.passes.flatten import Placement, flatten
from tilewise.runtime.arguments import operand_of
from tilewise.runtime.cpu.threads import one_thread
from tilewise.runtime.kernel import Kernel, kernel_of
from tilewise.runtime.reductions import call_along
from tilewise.schedule.signature import Signature

# (a kernel, its arguments, the axis that it leaves with size 1 in each block) to its results.
MapBlocks = Callable[[Kernel, Sequence[Any], int | None], list[Any]]


def fold_lazily(signature: Signature, values: Sequence[Any], map_blocks: MapBlocks) -> list[Any]:
    """`values` are Dask arrays and Python scalars."""
    given = [getattr(value, "shape", ()) for value in values]
    if any(math.isnan(size) for shape in given for size in shape):
        raise BadValueError(
            f"{signature.axis_ops[0]} needs the sizes of its arrays, which Dask does not know "
            "yet. Call .compute_chunk_sizes() first."
        )
    result_shapes = signature.result_shapes(given)
    graph = bind(signature.graph, given, signature.precision)
    shapes = node_shapes(graph, given)
    arrays = dict(zip(graph.inputs, values, strict=True))

    def compute(root: Node, shape: Shape, fold: tuple[Combine, int] | None = None) -> Any:
        body, reads = flatten([root], len(shape), shapes)
        placed = {
            number: _placed(arrays[node], axes, len(shape))
            for number, (node, axes) in enumerate(reads)
            if node.op != INDEX
        }
        chunks = _common_chunks(list(placed.values()), shape)
        arguments = [
            placed[number] if number in placed else _index(node.attribute, axes, chunks)
            for number, (node, axes) in enumerate(reads)
        ]
        inputs, result = body.inputs, Traced(body.outputs[0])
        if not arguments or broadcast_shape([np.shape(it) for it in arguments]) != shape:
            arguments.append(da.zeros(shape, dtype=bool, chunks=chunks))
            inputs = (*inputs, input_node(len(inputs), arguments[-1].dtype))
            result = broadcast_like(result, Traced(inputs[-1]))
        if fold:
            result = along(f"fold_{fold[0]}", result, axes=(fold[1],), keepdims=True)
        operands = tuple(map(operand_of, arguments))
        piece = Signature(operands, Graph(inputs, (result.node,)), True, signature.precision)
        return map_blocks(kernel_of(piece), arguments, fold[1] if fold else None)[0]

    for node in graph.nodes:
        if node.op == FOLD:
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


def _placed(array: Any, axes: Placement, rank: int) -> Any:
    """With its axes where a loop of this rank walks them."""
    if all(it is None or it == own for own, it in enumerate(axes, rank - len(axes))):
        return array if len(axes) <= rank else array[(0,) * (len(axes) - rank)]
    walked = [axis for axis in axes if axis is not None]
    array = array[tuple(0 if axis is None else slice(None) for axis in axes)]
    array = array.transpose([walked.index(axis) for axis in sorted(walked)])
    return array[tuple(slice(None) if axis in walked else None for axis in range(rank))]


def _common_chunks(arrays: Sequence[Any], shape: Shape) -> list[tuple[int, ...]]:
    """For each axis, the finest chunks that any array has along it."""
    chunks: list[tuple[int, ...]] = [(size,) for size in shape]
    for array in arrays:
        for axis, own in enumerate(getattr(array, "chunks", ()), -np.ndim(array)):
            if sum(own) == shape[axis] and len(own) > len(chunks[axis]):
                chunks[axis] = own
    return chunks


def _index(index: Index, axes: Placement, chunks: Sequence[tuple[int, ...]]) -> Any:
    own = [sizes if axis in axes else (1,) for axis, sizes in enumerate(chunks)]
    total = da.full(tuple(map(sum, own)), index.first, dtype=INT64, chunks=own)
    for axis, size, step in zip(axes, index.shape, index.steps, strict=True):
        if axis is not None:
            counted = da.arange(size, dtype=INT64, chunks=(chunks[axis],))
            total = total + _placed(counted * step, (axis,), len(chunks))
    return total
