"""A kernel with ops along axes on Dask arrays.

The graph is cut where it rearranges, which Dask does in its own way. What lies between is lowered
to loops as for any device, and each loop becomes one task for each block. A reduction goes on with
Dask's own tree over the blocks' results, in its wide dtype.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tilewise._errors import BadValueError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.interop.dask_rearranging import LOOKUPS, ON_DASK, placed
from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import BOOL, INT64, Shape, carrier
from tilewise.ir.graph import Graph, positions, substitute, topological_order
from tilewise.ir.index_map import IndexMap, indexing_axes, whole
from tilewise.ir.loops import Buffer, Compute, Program, Space
from tilewise.ir.node import INPUT, Node, input_node
from tilewise.ir.shapes import broadcast_shape
from tilewise.ir.symbols import Symbols
from tilewise.ops.along.registry import AXIS_OPS, along
from tilewise.ops.along.sizes import node_shapes, rows_of
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, promote
from tilewise.passes.bind import bind
from tilewise.runtime.arguments import operand_of
from tilewise.runtime.cpu.threads import one_thread
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of
from tilewise.runtime.reductions import call_along
from tilewise.schedule.lowering import lower
from tilewise.schedule.storing import Hoisting, Stores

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
        ends = [node for node in topological_order(roots, arguments=arguments) if node in lazy]
        inputs = [input_node(n, operand_of(lazy[end]).dtype) for n, end in enumerate(ends)]
        own = {
            end: promote(Traced(own_input), end.dtype)
            for end, own_input in zip(ends, inputs, strict=True)
        }
        graph = Graph(tuple(inputs), substitute(roots, own))
        return _rendered(graph, [lazy[end] for end in ends], shapes, precision, map_blocks)

    def arguments(node: Node) -> Sequence[Node]:
        return () if node in lazy else node.args

    for node in whole_graph.nodes:
        if node.op in ON_DASK:
            # What is computed stays wide, as it does in memory.
            operands = node.args[: AXIS_OPS[node.op].arrays]
            dtype = node.dtype if set(whole_graph.inputs) >= {*operands} else carrier(node.dtype)
            wide = [arg if node.op in LOOKUPS else promote(Traced(arg), dtype) for arg in operands]
            arrays = computed(wide, [known[arg] for arg in operands])
            if 0 in known[node]:
                lazy[node] = da.empty(known[node], dtype=dtype)
            else:
                lazy[node] = ON_DASK[node.op](rows_of(node, known), known[node], *arrays)
    return computed(whole_graph.outputs, traced_function.result_shapes(given))


def _rendered(
    graph: Graph,
    values: Sequence[Any],
    result_shapes: Sequence[Shape],
    precision: Precision,
    map_blocks: MapBlocks,
) -> list[Any]:
    """The loops keep their ops, which a worker expands: only those can be pickled."""
    given = [getattr(value, "shape", ()) for value in values]
    graph = bind(graph, given, precision)
    shapes = node_shapes(graph, given)
    buffers = [Buffer(Space.ARGUMENT, node.dtype, shapes[node]) for node in graph.inputs]
    pairs = zip(graph.outputs, result_shapes, strict=True)
    buffers += [Buffer(Space.RESULT, node.dtype, shape) for node, shape in pairs]
    # A stored value's blocks would all stay in memory until its last use, so few are stored.
    stores = Stores(graph, shapes, result_shapes, Hoisting(0), allowed=(), spare_elements=0)
    program, _ = lower(Program(Symbols(), (), buffers), graph, shapes, stores)
    renderer = _Renderer(program, values, precision, map_blocks)
    for loop in program.body:
        assert isinstance(loop, Compute)
        renderer.add(loop)
    return [
        renderer.arrays[number]
        if 0 not in result.shape
        else da.empty(result.shape, dtype=result.dtype)
        for number, result in enumerate(program.buffers_in(Space.RESULT), len(values))
    ]


class _Renderer:
    def __init__(
        self, program: Program, values: Sequence[Any], precision: Precision, map_blocks: MapBlocks
    ) -> None:
        self._buffers, self._precision, self._map_blocks = program.buffers, precision, map_blocks
        # For each buffer that is an argument, or has been stored.
        self.arrays = dict(enumerate(values))

    def add(self, loop: Compute) -> None:
        stored, reduced = [], []
        for place, (node, sink) in enumerate(zip(loop.graph.outputs, loop.sinks, strict=True)):
            if sink.combine:
                reduced.append(place)
            elif (array := self._unchanged(loop, node)) is not None:
                self.arrays[sink.buffer] = array
            else:
                stored.append(place)
        # The blocks of a task's results must have one shape.
        for places in filter(None, (stored, reduced)):
            for place, blocks in zip(places, self._blocks(loop, places), strict=True):
                sink = loop.sinks[place]
                if sink.combine and blocks.numblocks[loop.reduced_axis] > 1:
                    step, axis = partial(_reduce_block, sink.combine), loop.reduced_axis
                    options = {"name": "tilewise", "meta": blocks._meta}
                    blocks = da.reduction(blocks, step, step, axis, True, blocks.dtype, **options)
                self.arrays[sink.buffer] = blocks

    def _unchanged(self, loop: Compute, output: Node) -> Any:
        """The array that an output merely copies, if there is one."""
        if output.op == INPUT and (load := loop.loads[output.attribute]).index == whole(
            loop.extents
        ):
            array = self.arrays.get(load.buffer)
            if isinstance(array, da.Array) and (array.shape, array.dtype) == (
                loop.extents,
                output.dtype,
            ):
                return array
        return None

    def _blocks(self, loop: Compute, places: Sequence[int]) -> list[Any]:
        shape, needed = loop.extents, positions(loop.graph.needs(places))
        graph, loads = loop.graph.part(needed, places), [loop.loads[place] for place in needed]
        found = {
            number: placed(self.arrays[load.buffer], load.index, shape)
            for number, load in enumerate(loads)
            if load.buffer in self.arrays
        }
        chunks = _common_chunks(list(found.values()), shape)
        arguments = [
            found[number]
            if number in found
            else _iota(self._buffers[load.buffer], load.index, chunks)
            for number, load in enumerate(loads)
        ]
        inputs = [input_node(n, operand_of(argument).dtype) for n, argument in enumerate(arguments)]
        narrow = [
            promote(Traced(wide), node.dtype)
            for wide, node in zip(inputs, graph.inputs, strict=True)
        ]
        results, spread = [], None
        for output, place, own in zip(graph.applied_to(narrow), places, graph.outputs, strict=True):
            sink, result = loop.sinks[place], Traced(output)
            sources = [np.shape(arguments[number]) for number in positions(graph.sources[own])]
            if not sources or broadcast_shape(sources) != shape:
                spread = input_node(len(inputs), BOOL)
                result = broadcast_like(result, Traced(spread))
            if sink.combine and loop.reduced_axis is not None:
                result = along(
                    f"fold_{sink.combine}",
                    result,
                    axes=(loop.reduced_axis - len(shape),),
                    keepdims=True,
                )
            elif self._buffers[sink.buffer].space is Space.HEAP:
                # What is computed stays wide, as it does in memory.
                result = Traced(promote(result, carrier(result.dtype)))
            results.append(result.node)
        if spread:
            inputs.append(spread)
            arguments.append(da.zeros(shape, dtype=bool, chunks=chunks))
        operands, body = tuple(map(operand_of, arguments)), Graph(tuple(inputs), tuple(results))
        kernel = kernel_of(TracedFunction(operands, body, True, self._precision))
        axis = loop.reduced_axis if loop.sinks[places[0]].combine else None
        return self._map_blocks(kernel, arguments, None if axis is None else axis - len(shape))


def _reduce_block(combine: Combine, block: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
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


def _iota(iota: Buffer, axes: IndexMap, chunks: Sequence[tuple[int, ...]]) -> Any:
    own = [sizes if axis in indexing_axes(axes) else (1,) for axis, sizes in enumerate(chunks)]
    total = da.full(tuple(map(sum, own)), iota.address, dtype=INT64, chunks=own)
    for affine, size, step in zip(axes, iota.shape, iota.layout.strides, strict=True):
        for axis, _ in affine.steps:
            counted = da.arange(size, dtype=INT64, chunks=(chunks[axis],))
            total = total + placed(counted * step, (affine,), total.shape)
    return total
