"""From a traced function and its arrays' layouts to a program, pass by pass."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.layout import Layout
from tilewise.ir.loops import Buffer, Program, Space
from tilewise.ir.node import Node
from tilewise.ir.symbols import ALLOCATED, hint
from tilewise.ops.along.sizes import node_shapes
from tilewise.passes.bind import bind
from tilewise.schedule.addresses import gathers_as_fetches
from tilewise.schedule.axes import assign_layouts, is_across, merge_axes
from tilewise.schedule.classes import generalized
from tilewise.schedule.grouping import Tiling
from tilewise.schedule.lowering import lower
from tilewise.schedule.memory import SLACK_BYTES, plan_memory
from tilewise.schedule.merged_reductions import merge_reductions
from tilewise.schedule.overlap import find_sharing, protect_arguments
from tilewise.schedule.packing import pack
from tilewise.schedule.pipelining import pipeline_rows
from tilewise.schedule.reshapes import merges_as_views
from tilewise.schedule.storing import Hoisting, Stores
from tilewise.schedule.tables import fill_tables, make_tables
from tilewise.schedule.tiling import tile
from tilewise.schedule.vectors import choose_vector_axes, peel_outer_axes

Pass = Callable[[Program], Program]

# In elements. A value that is stored only to save work must not cost much memory.
_MOST_OPTIONAL = 2**20
# Each try stores fewer values than the one before.
_MOST_TRIES = 3


class Device(NamedTuple):
    hoisting: Hoisting
    # None: no loop is cut into tiles.
    tiling: Tiling | None
    # Those that follow tiling.
    passes: Sequence[Pass]


CPU = Device(
    Hoisting(least_size=2**14),
    # In float32: a tile fits a first-level cache, the largest rows a second-level one, and a run
    # is a page, within which a processor fetches ahead.
    Tiling(
        2**13,
        2**15,
        2**18,
        least_run=1024,
        most_scratch_bytes=2**22,
        cuts_plain_loops=True,
        is_for_threads=True,
        pipelined_rows=64,
    ),
    (
        merge_axes,
        partial(make_tables, most_bytes=None, in_tiles=True),
        fill_tables,
        choose_vector_axes,
        pack,
        merge_axes,
        peel_outer_axes,
        pipeline_rows,
        partial(plan_memory, slack=SLACK_BYTES),
    ),
)
GPU = Device(
    # One more launch costs a few microseconds, in which a GPU streams some million elements.
    Hoisting(least_size=2**22),
    # A tile gives each thread one lane of one block, or of four, and a run is what a warp reads.
    # With this much shared memory, an H100 still holds six blocks on each multiprocessor.
    Tiling(2**12, 2**14, 2**18, least_run=32, most_scratch_bytes=2**15, cuts_plain_loops=False),
    (merge_axes, partial(make_tables, most_bytes=48 * 1024, in_tiles=False), plan_memory),
)
# Tables and hoisted work are on the stack, and a thread on a small board may have little.
EXPORTED_C = Device(
    Hoisting(least_size=0, most_bytes=2**14),
    None,
    (
        merge_axes,
        partial(make_tables, most_bytes=2**14, in_tiles=False),
        fill_tables,
        choose_vector_axes,
        peel_outer_axes,
        plan_memory,
    ),
)


class Operands(NamedTuple):
    """One call's arrays: the arguments, and then those of `out` if it is given."""

    layouts: Sequence[Layout]
    # None for a scalar, which overlaps nothing, and which a GPU gets by value.
    addresses: Sequence[int | None]

    @property
    def by_value(self) -> set[int]:
        return {number for number, address in enumerate(self.addresses) if address is None}


def schedule(traced_function: TracedFunction, operands: Operands, device: Device) -> Program:
    """A program for every call of this one's class, which is what its guards let pass."""
    return lower_for(traced_function, declare(traced_function, operands), operands, device)


def declare(traced_function: TracedFunction, operands: Operands) -> Program:
    """A program with a buffer for each argument and result, and no loop yet."""
    count, addresses = len(traced_function.operands), [at or 0 for at in operands.addresses]
    program = generalized(operands.layouts, addresses, count)
    shapes = traced_function.result_shapes([buffer.shape for buffer in program.buffers[:count]])
    if out := program.buffers[count:]:
        traced_function.check_out(shapes, [buffer.layout for buffer in out])
        return program
    for number, (node, shape) in enumerate(zip(traced_function.graph.outputs, shapes, strict=True)):
        address = program.symbols.symbol(f"result{number}", level=ALLOCATED)
        program.add(Buffer(Space.RESULT, node.dtype, shape, None, address))
    return program


def lower_for(
    traced_function: TracedFunction, declared: Program, operands: Operands, device: Device
) -> Program:
    *_, (_, program) = passes_in_turn(traced_function, declared, operands, device)
    return program


def passes_in_turn(
    traced_function: TracedFunction, declared: Program, operands: Operands, device: Device
) -> Iterator[tuple[str, Program]]:
    """Each pass's name and result. Print one before the next, which changes its buffers."""
    arguments = [buffer.layout for buffer in declared.buffers_in(Space.ARGUMENT)]
    graph = _primitives(traced_function, arguments)
    shapes = node_shapes(graph, [layout.shape for layout in arguments])
    results = [buffer.shape for buffer in declared.buffers_in(Space.RESULT)]
    in_memory = [n for n, address in enumerate(operands.addresses) if address is not None]
    has_out = len(operands.addresses) > len(arguments)
    sharing = find_sharing(declared, in_memory if has_out else ())
    slow = (
        {graph.inputs[place] for place in _crossed(arguments)} if traced_function.axis_ops else ()
    )
    largest = max(math.prod(map(hint, buffer.shape)) for buffer in declared.buffers)
    tiling, allowed = device.tiling, None
    for _ in range(_MOST_TRIES):
        stores = Stores(graph, shapes, results, device.hoisting, allowed, largest, slow)
        program, stored = lower(
            declared._replace(buffers=[*declared.buffers]), graph, shapes, stores
        )
        yield "lower", program
        yield "assign_layouts", (program := assign_layouts(program))
        yield "protect_arguments", (program := protect_arguments(program, sharing))
        if tiling and tiling.is_for_threads:
            yield "merge_reductions", (program := merge_reductions(program))
        if tiling:
            yield "tile", (program := tile(program, tiling))
        optional = {
            node: program.buffers[n] for node, n in stored.items() if node not in stores.required
        }
        allowed = _worth_their_memory(optional, stores)
        if len(allowed) == len(optional):
            break
    for run in device.passes:
        yield getattr(run, "func", run).__name__, (program := run(program))


def _primitives(traced_function: TracedFunction, arguments: Sequence[Layout]) -> Graph:
    if not traced_function.axis_ops:
        return traced_function.primitives
    precision = traced_function.precision
    bound = bind(traced_function.graph, [layout.shape for layout in arguments], precision)
    return merges_as_views(
        gathers_as_fetches(traced_function.expanded(bound), arguments), arguments
    )


def _worth_their_memory(optional: Mapping[Node, Buffer], stores: Stores) -> set[Node]:
    """What a few loops share is of no use unless it stays in cache."""
    return {
        node
        for node, buffer in optional.items()
        if buffer.space is Space.TILE
        or node in stores.popular
        or (node in stores.hoisted and math.prod(buffer.shape) <= _MOST_OPTIONAL)
    }


def _crossed(layouts: Sequence[Layout]) -> list[int]:
    """Those that lie across the rows of another as large, and so are slow to read."""
    across = [is_across(shape, strides) for _, shape, strides in layouts]
    if not any(across):
        return []
    sizes: list[Shape] = [layout.shape for layout in layouts]
    straight = {math.prod(shape) for shape, flag in zip(sizes, across, strict=True) if not flag}
    return [
        place for place, flag in enumerate(across) if flag and math.prod(sizes[place]) in straight
    ]
