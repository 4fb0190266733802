"""From a signature and its arguments' layouts to stages: the loops that a call runs, in order.

Stages name arrays by number: first the arguments, then the results, then temporary ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.frontends.python.traced_function import TracedFunction, group_by_shape
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph, positions
from tilewise.ir.layout import Layout, collapse, dense_layout, memory_order
from tilewise.ir.primitives import Table
from tilewise.ir.shapes import broadcast_shape
from tilewise.passes.bind import bind
from tilewise.passes.expand import expand
from tilewise.passes.hoist import Hoisted, hoist
from tilewise.passes.split import cost
from tilewise.passes.tabulate import tabulate
from tilewise.schedule.grouping import CACHE_TILING, Tiling
from tilewise.schedule.nests import Nest, Nests

# Hoisted work is a loop and an array of its own, so it must be a small part of the job.
_LEAST_REPEATS = 3
_MOST_HOISTED_ELEMENTS = 2**20
_USUAL_ITEM_BYTES = 4


class Budget(NamedTuple):
    """What a device can spend on doing work ahead."""

    # In elements. A smaller job gains less than one more loop costs to start.
    least_size_to_hoist: int
    most_hoisted_bytes: int = 2**63
    # For each stage.
    most_table_bytes: int = 2**63
    tiling: Tiling = CACHE_TILING


class Stage(NamedTuple):
    """One loop over one shape."""

    # Of primitives. Its inputs are the arrays at `reads`, then the tables.
    graph: Graph
    tables: tuple[Table, ...]
    shape: Shape
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    # Of the operands: the arrays read, then those written.
    layouts: Sequence[Layout]
    # The shape in memory order and with the fewest axes, and each operand's strides over that.
    extents: Shape
    strides: Sequence[Shape]

    @property
    def cost(self) -> int:
        """Roughly, the instructions for each element."""
        return sum(map(cost, self.graph.nodes))


class Schedule:
    """Without `out`, the results are dense, and lie in memory as the arguments do.

    An element-wise kernel has stages. One with ops along axes has nests instead.
    """

    def __init__(
        self,
        traced_function: TracedFunction,
        arguments: Sequence[Layout],
        out: Sequence[Layout] | None,
        budget: Budget,
    ) -> None:
        shapes = traced_function.result_shapes([layout.shape for layout in arguments])
        if out is not None:
            traced_function.check_out(shapes, out)
            shapes = [layout.shape for layout in out]
        self._budget = budget
        self._layouts = dict(enumerate([*arguments, *(out or ())]))
        self._given = len(self._layouts)
        self.results = range(len(arguments), len(arguments) + len(shapes))
        self._array_count = self.results.stop
        self.stages: list[Stage] = []

        self.nests: list[Nest] = []
        if traced_function.axis_ops:
            self._add_nests(traced_function, shapes)
            return
        whole = traced_function.primitives
        groups = group_by_shape(enumerate(shapes))
        # Then each element of an argument is read before the same element of a result is written.
        self.writes_at_once = len(groups) == 1
        for shape, outputs in groups:
            reads = positions(traced_function.graph.needs(outputs))
            writes = tuple(self.results[output] for output in outputs)
            self._add(whole.part(reads, outputs), reads, writes, shape)

    @property
    def layouts(self) -> list[Layout]:
        return [self._layouts[number] for number in range(self._array_count)]

    @property
    def to_allocate(self) -> list[Layout]:
        """The arrays after those that the caller gives."""
        return self.layouts[self._given :]

    def _add_nests(self, traced_function: TracedFunction, shapes: Sequence[Shape]) -> None:
        given = list(self._layouts.values())
        bound = bind(
            traced_function.graph, [layout.shape for layout in given], traced_function.precision
        )
        planned = Nests(
            expand(bound, traced_function.precision), given, shapes, self._budget.tiling
        )
        self.nests, self.writes_at_once = planned.nests, False
        self._layouts, self._array_count = dict(enumerate(planned.layouts)), len(planned.layouts)

    def _add(
        self, graph: Graph, reads: tuple[int, ...], writes: tuple[int, ...], shape: Shape
    ) -> None:
        known = [self._layouts[it] for it in (*writes, *reads) if it in self._layouts]
        order = memory_order(shape, [layout.strides_over(shape) for layout in known])
        for number, node in zip(writes, graph.outputs, strict=True):
            self._layouts.setdefault(number, dense_layout(node.dtype, shape, order))

        shapes = [self._layouts[number].shape for number in reads]
        # With a single element, every input holds one value; only those of no rank are scalars.
        is_single = math.prod(shape) <= 1
        scalars = sum(
            (not it if is_single else math.prod(it) == 1) << place
            for place, it in enumerate(shapes)
        )
        if hoisted := self._hoist(graph, shapes, shape, scalars):
            first = self._array_count
            self._array_count += len(hoisted.early.outputs)
            temporaries = tuple(range(first, self._array_count))
            taken = tuple(reads[place] for place in hoisted.early_inputs)
            self._add(hoisted.early, taken, temporaries, _early_shape(hoisted, shapes))
            graph, reads = hoisted.late, (*reads, *temporaries)

        tabulated, tables = tabulate(graph, scalars)
        if sum(table.size for table in tables) > self._budget.most_table_bytes:
            tabulated, tables = graph, ()
        layouts = [self._layouts[number] for number in (*reads, *writes)]
        space = _index_space(shape, order, layouts)
        self.stages.append(Stage(tabulated, tables, shape, reads, writes, layouts, *space))

    def _hoist(
        self, graph: Graph, shapes: Sequence[Shape], shape: Shape, scalars: int
    ) -> Hoisted | None:
        size, spare = math.prod(shape), self._budget.most_hoisted_bytes
        if size < self._budget.least_size_to_hoist:
            return None
        limit = min(size // _LEAST_REPEATS, _MOST_HOISTED_ELEMENTS, spare // _USUAL_ITEM_BYTES)
        if hoisted := hoist(graph, _small_inputs(shapes, limit), scalars):
            item_bytes = sum(node.dtype.itemsize for node in hoisted.early.outputs)
            spare -= item_bytes * math.prod(_early_shape(hoisted, shapes))
        if spare < 0:
            return None
        self._budget = self._budget._replace(most_hoisted_bytes=spare)
        return hoisted


def filling_stage(stage: Stage, table: Table) -> Stage:
    """The loop that fills a table from its codes and its scalars, which `reads` names."""
    shape = table.codes.shape
    layouts = [
        dense_layout(table.codes.dtype, shape),
        *(Layout(stage.layouts[place].dtype, (), ()) for place in table.scalar_inputs),
        dense_layout(table.function.outputs[0].dtype, shape),
    ]
    reads = tuple(stage.reads[place] for place in table.scalar_inputs)
    return Stage(table.function, (), shape, reads, (), layouts, *_index_space(shape, [0], layouts))


def _index_space(
    shape: Shape, order: Sequence[int], layouts: Sequence[Layout]
) -> tuple[Shape, list[Shape]]:
    spread = [layout.strides_over(shape) for layout in layouts]
    return collapse(
        tuple(max(shape[axis], 1) for axis in order),
        [tuple(steps[axis] for axis in order) for steps in spread],
    )


def _early_shape(hoisted: Hoisted, shapes: Sequence[Shape]) -> Shape:
    return broadcast_shape([shapes[place] for place in hoisted.early_inputs])


def _small_inputs(shapes: Sequence[Shape], limit: int) -> int:
    """A mask of the smallest inputs that together broadcast to at most `limit` elements."""
    joint: Shape = ()
    mask = 0
    for place, shape in sorted(enumerate(shapes), key=lambda pair: math.prod(pair[1])):
        wider = broadcast_shape([joint, shape])
        if math.prod(wider) <= limit:
            joint = wider
            mask |= 1 << place
    return mask
