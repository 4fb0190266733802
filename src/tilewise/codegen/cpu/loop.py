"""The code of a loop over rows and columns, which may reduce or scan along either.

Its arguments are the columns, the rows, a reduction's block and its memory to work in, and then for
each operand its address and its strides from column to column and from row to row. Vectors run
along the columns.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from tilewise.codegen.cpu.accumulators import WIDEST_STATE, WIDEST_VECTOR, InMemory, InRegisters
from tilewise.codegen.cpu.columns import Columns, Sink, invariants_of
from tilewise.codegen.cpu.part_vector import has_masks
from tilewise.codegen.cpu.routines import Routine
from tilewise.codegen.cpu.rows import Row
from tilewise.codegen.cpu.scans import AlongColumns, AlongRows
from tilewise.codegen.cpu.width import Width, choose_width
from tilewise.codegen.llvm.builder import NO_LIFTING, Module, scalar_type
from tilewise.codegen.llvm.combining import Combiner, paired_blocks
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.sizes import larger, smaller
from tilewise.codegen.operands import Operand, Pattern
from tilewise.ir.axes import LANES, Combine
from tilewise.ir.graph import Graph, side_by_side
from tilewise.ir.node import input_node
from tilewise.ir.size_arithmetic import ceiling, minimum

# A body this short is mostly one chain, whose latency only more unrolling hides.
_MOST_NODES_IN_ONE_CHAIN = 70
# LLVM takes quadratic time to lift constants out of a loop.
_MOST_NODES_TO_LIFT_FROM = 2000
# A longer body hides the loads and stores of a reduction's states.
_MOST_NODES_FOR_SEVERAL_ROWS, _ROWS_AT_ONCE = 8, 4
# One for each bit of a count of blocks.
_STACK_DEPTH = 64


class LoopCode(NamedTuple):
    """All that the code depends on."""

    graph: Graph
    # The graph's inputs, then its outputs.
    operands: tuple[Operand, ...]
    combines: tuple[Combine | None, ...]
    has_rows: bool
    # Whether the end of a row is a good part of its time.
    has_short_rows: bool
    reduces_rows: bool
    # The item sizes of further operands, which are only fetched into the cache.
    prefetches: tuple[int, ...] = ()
    scans: bool = False
    # Whether a reduced row has at most one element for each lane, and so is one block.
    has_tiny_rows: bool = False
    # For each operand, the first that has the same stride from row to row. Empty: none is known.
    stride_owners: tuple[int, ...] = ()

    @property
    def title(self) -> str:
        return "loop"

    def work_bytes(self, columns: int, rows: int) -> int:
        if self.scans or not self.reduces_rows:
            return 0
        slots = minimum(rows, LANES) + rows.bit_length()
        count = sum(combine is not None for combine in self.combines)
        return slots * ceiling(columns, WIDEST_VECTOR) * (count * WIDEST_VECTOR * WIDEST_STATE)

    def add_to(self, module: Module, name: str, linkage: str = "") -> None:
        if len(self.graph.nodes) > _MOST_NODES_TO_LIFT_FROM:
            module.note = NO_LIFTING
        writer = _Writer(Routine(module, name, linkage), self)
        if self.scans:
            writer.scan(self.reduces_rows)
        elif self.reduces_rows:
            writer.reduce_rows()
        elif writer.combiners:
            writer.reduce_columns()
        else:
            writer.store(self.has_rows)
        writer.function.do("ret void")


class _Writer:
    def __init__(self, routine: Routine, loop: LoopCode) -> None:
        function = self.function = routine.function
        inputs = loop.graph.inputs
        outputs = dict(enumerate(loop.graph.outputs, len(inputs)))
        combines = {place: how for place, how in enumerate(loop.combines, len(inputs)) if how}
        self.combiners = [Combiner(function, how, outputs[n].dtype) for n, how in combines.items()]
        self._reduced = list(combines)
        # Only a pipeline has outputs that are stored once in each row.
        self._once = {
            place: outputs.pop(place)
            for place in list(outputs)
            if place not in combines and loop.operands[place].pattern is Pattern.PER_ROW
        }
        self._graph = Graph(inputs, tuple(outputs.values()))
        lanes, unroll = choose_width(self._graph, function.module.machine)
        self._is_ordered = any(combiner.rounds for combiner in self.combiners)
        if loop.has_short_rows:
            if len(self._graph.nodes) <= _MOST_NODES_IN_ONE_CHAIN:
                unroll = max(unroll, function.module.machine.tuning.max_copies)
            # A power of two, so that rows of the usual lengths have no tail.
            unroll = 1 << unroll.bit_length() - 1
        unroll = 1 if loop.has_tiny_rows else unroll
        self._has_blocks = self._is_ordered and not loop.has_tiny_rows
        self._width = Width(min(lanes, LANES) if self._is_ordered else lanes, unroll)

        self._has_one_vector = (
            loop.has_tiny_rows
            and self._width.lanes >= LANES
            and all(has_masks(function, operand.dtype) for operand in loop.operands)
        )

        self._columns, self._rows, self._block = (routine.next_argument() for _ in range(3))
        self._work = routine.next_argument("ptr")
        ahead = [Operand(Pattern.DENSE_ROWS, np.dtype(f"u{size}")) for size in loop.prefetches]
        self._first_row: list[Row] = []
        self._row_strides: list[str] = []
        for operand in (*loop.operands, *ahead):
            address, stride = routine.next_argument("ptr"), routine.next_argument()
            self._first_row.append(Row(function, operand, address, stride, self._width.lanes))
            self._row_strides.append(routine.next_argument())
        # A long body over views of a few arrays would spend most of a short row on addresses.
        for place, owner in enumerate(loop.stride_owners):
            self._row_strides[place] = self._row_strides[owner]
        patterns, nothing = [Pattern.UNIFORM, Pattern.TABLE], Emitter(function, self._width.lanes)
        self._fixed = invariants_of(self._graph, self._first_row, patterns, nothing)

    def store(self, has_rows: bool) -> None:
        with self.function.loop(0, self._rows) if has_rows else nullcontext("0") as row:
            self.columns(row, None).run("0", self._columns)

    def _row(self, place: int, row: str) -> Row:
        first = self._first_row[place]
        offset = self.function.value(f"mul i64 {row}, {self._row_strides[place]}")
        return first._replace(address=self.function.element("i8", first.address, offset))

    def columns(self, row: str, sink: Sink | None) -> Columns:
        rows = [self._row(place, row) for place in range(len(self._first_row))]
        invariants = invariants_of(
            self._graph, rows, [Pattern.UNIFORM, Pattern.PER_ROW], self._fixed
        )
        if self._once:
            self._store_once(rows)
        stored = [
            None if place in self._reduced else own
            for place, own in enumerate(rows)
            if place not in self._once
        ]
        return Columns(self.function, self._graph, self._width, stored, invariants, sink)

    def _store_once(self, rows: Sequence[Row]) -> None:
        graph = Graph(self._graph.inputs, tuple(self._once.values()))
        single = [row._replace(lanes=1) for row in rows]
        known = invariants_of(graph, single, list(Pattern), Emitter(self.function, 1))
        for place, node in self._once.items():
            known.store(node.dtype, known.values[node][0], rows[place].address)

    def scan(self, along_rows: bool) -> None:
        function = self.function
        with function.loop(0, self._rows) as row:
            own = [self._row(place, row) for place in self._reduced]
            if along_rows:
                earlier = larger(function, function.value(f"sub i64 {row}, 1"), 0)
                before = [self._row(place, earlier) for place in self._reduced]
                sink = AlongRows(
                    self.combiners, own, before, function.value(f"icmp eq i64 {row}, 0")
                )
                self.columns(row, sink).run("0", self._columns)
            else:
                chain = AlongColumns(function, self.combiners, own)
                self.columns(row, chain).run("0", self._columns, chain.first_state())

    def _blocks(
        self, count: str, merge: Callable[[str, str], None]
    ) -> AbstractContextManager[tuple[str, str, str]]:
        if self._has_blocks:
            return paired_blocks(self.function, count, self._block, merge)
        return nullcontext(("0", count, "0"))

    def reduce_columns(self) -> None:
        function, lanes = self.function, self._width.lanes
        sink = InRegisters(
            function,
            self.combiners,
            lanes,
            LANES // lanes if self._is_ordered else self._width.unroll,
        )
        stacks = [
            (it, function.reserve(f"{scalar_type(it.dtype)}, i64 {_STACK_DEPTH}"))
            for it in self.combiners
            if self._has_blocks
        ]

        def merge(lower: str, upper: str) -> None:
            for combine, stack in stacks:
                pair = (function.load(combine.vector(), stack, slot) for slot in (lower, upper))
                function.store(combine.vector(), combine(next(pair), next(pair)), stack, lower)

        with function.loop(0, self._rows) as row:
            columns = self.columns(row, sink)
            run = columns.run_one_vector if self._has_one_vector else columns.run
            with self._blocks(self._columns, merge) as (start, stop, slot):
                totals = sink.totals(run(start, stop, sink.first_state()))
                for (combine, stack), total in zip(stacks, totals, strict=False):
                    function.store(combine.vector(), total, stack, slot)
            if self._has_blocks:
                totals = [function.load(combine.vector(), stack) for combine, stack in stacks]
            for combine, total, place in zip(self.combiners, totals, self._reduced, strict=True):
                function.store(combine.vector(), total, self._row(place, row).address)

    def _several_rows(self, start: str, stop: str, step: int, work: InMemory) -> str:
        """They share one load and store of their states. Returns the first row that is left."""
        graph, value = self._graph, self.function.value
        if len(graph.nodes) > _MOST_NODES_FOR_SEVERAL_ROWS:
            return start
        count, span = len(graph.inputs), step * _ROWS_AT_ONCE
        reach = value(f"add i64 {value(f'sub i64 {stop}, {start}')}, {step - 1}")
        end = value(f"add i64 {start}, {value(f'and i64 {reach}, {-span}')}")
        stacked = side_by_side([graph] * _ROWS_AT_ONCE)
        with self.function.loop(start, end, span) as first:
            numbers = [value(f"add i64 {first}, {n * step}") for n in range(_ROWS_AT_ONCE)]
            loads = [self._row(place, row) for row in numbers for place in range(count)]
            sinks = [
                None if place in self._reduced else self._row(place, row)
                for row in numbers
                for place in range(count, count + len(graph.outputs))
            ]
            nothing = Emitter(self.function, self._width.lanes)
            fixed = invariants_of(stacked, loads, [Pattern.UNIFORM, Pattern.PER_ROW], nothing)
            width = self._width._replace(unroll=1)
            Columns(self.function, stacked, width, [*loads, *sinks], fixed, work).run(
                "0", self._columns
            )
        return end

    def reduce_rows(self) -> None:
        """Each lane of the order is a row of states in `work`, and is finished before the next."""
        function, value = self.function, self.function.value
        work = InMemory(function, self.combiners, self._width.lanes, self._columns, self._work)
        lanes = LANES if self._is_ordered else 1
        with self._blocks(self._rows, work.merge) as (start, stop, slot):
            used = smaller(function, value(f"sub i64 {stop}, {start}"), lanes)
            with function.loop(0, used) as lane:
                work.start(value(f"add i64 {slot}, {lane}"))
                first = self._several_rows(value(f"add i64 {start}, {lane}"), stop, lanes, work)
                with function.loop(first, stop, lanes) as row:
                    self.columns(row, work).run("0", self._columns)
            with function.loop(1, lanes.bit_length()) as level:
                half = value(f"lshr i64 {lanes}, {level}")
                with function.loop(
                    0, smaller(function, value(f"sub i64 {used}, {half}"), half)
                ) as lane:
                    lower = value(f"add i64 {slot}, {lane}")
                    work.merge(lower, value(f"add i64 {lower}, {half}"))

        inputs = tuple(input_node(place, it.dtype) for place, it in enumerate(self.combiners))
        rows = [*work.rows("0"), *(self._first_row[place] for place in self._reduced)]
        copy = Columns(
            function,
            Graph(inputs, inputs),
            Width(self._width.lanes, 1),
            rows,
            Emitter(function, self._width.lanes),
        )
        copy.run("0", self._columns)
