"""A loop over rows and columns, which may fold along either. `ir/axes.py` has the order.

    void loop(void **operands, int64_t *strides, int64_t columns, int64_t rows, int64_t block,
              void *work)

`strides` has each operand's from column to column, then each one's from row to row. Vectors run
along the columns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewise.codegen.cpu.columns import Columns, Sink, invariants_of
from tilewise.codegen.cpu.part_vector import lane_numbers
from tilewise.codegen.cpu.ports import Port, Row, Step
from tilewise.codegen.cpu.width import Width, choose_width
from tilewise.codegen.llvm.builder import Function, Module, scalar_type
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.combining import Combiner, paired_blocks, smaller
from tilewise.codegen.llvm.machine import Machine
from tilewise.ir.axes import LANES, Combine
from tilewise.ir.graph import Graph
from tilewise.ir.node import input_node

_PARAMETERS = "ptr %operands, ptr %strides, i64 %columns, i64 %rows, i64 %block, ptr %work"
# A body this short is mostly one chain, whose latency only more copies hide.
_MOST_NODES_IN_ONE_CHAIN = 70
# One for each bit of a count of blocks.
_STACK_DEPTH = 64
# In `work`, a row of states is padded to this many, each of this many bytes.
_WIDEST_VECTOR = 64
_WIDEST_STATE = 8


class RowLoop(NamedTuple):
    """All that the code depends on."""

    graph: Graph
    # The graph's inputs, then its outputs.
    ports: tuple[Port, ...]
    combines: tuple[Combine | None, ...]
    folds_rows: bool
    # The item sizes of further operands, which are only fetched into the cache.
    prefetches: tuple[int, ...] = ()

    def work_bytes(self, columns: int, rows: int) -> int:
        if not self.folds_rows:
            return 0
        slots = min(rows, LANES) + rows.bit_length()
        folds = sum(combine is not None for combine in self.combines)
        return slots * folds * (columns + -columns % _WIDEST_VECTOR) * _WIDEST_STATE


@lru_cache(maxsize=1024)
def compiled_row_loop(loop: RowLoop, machine: Machine) -> NativeFunction:
    module = Module(machine)
    add_row_loop(module, "tilewise_rows", loop)
    return NativeFunction(module.text(), "tilewise_rows", machine)


def add_row_loop(module: Module, name: str, loop: RowLoop) -> None:
    writer = _Writer(Function(module, f"void @{name}({_PARAMETERS}) nounwind"), loop)
    if loop.folds_rows:
        writer.fold_rows()
    elif writer.combiners:
        writer.fold_columns()
    else:
        with writer.function.loop(0, "%rows") as row:
            writer.columns(row, None).run("0", "%columns")
    writer.function.do("ret void")


class _Writer:
    def __init__(self, function: Function, loop: RowLoop) -> None:
        self.function, self._graph = function, loop.graph
        lanes, copies = choose_width(loop.graph, function.module.machine)
        outputs = list(enumerate(zip(loop.graph.outputs, loop.combines, strict=True)))
        self.combiners = [Combiner(function, it, node.dtype) for _, (node, it) in outputs if it]
        self._folded = [len(loop.graph.inputs) + place for place, (_, it) in outputs if it]
        self._is_ordered = any(it.rounds for it in self.combiners)
        if len(loop.graph.nodes) <= _MOST_NODES_IN_ONE_CHAIN:
            copies = max(copies, function.module.machine.tuning.max_copies)
        # A power of two, so that rows of the usual lengths have no tail.
        copies = 1 << copies.bit_length() - 1
        self._width = Width(min(lanes, LANES) if self._is_ordered else lanes, copies)

        ahead = [Port(Step.DENSE, np.dtype(f"u{size}")) for size in loop.prefetches]
        count = len(loop.ports) + len(ahead)
        self._first_row = [
            Row(
                function,
                port,
                function.load("ptr", "%operands", place),
                function.load("i64", "%strides", place),
                self._width.lanes,
            )
            for place, port in enumerate((*loop.ports, *ahead))
        ]
        self._row_strides = [function.load("i64", "%strides", count + it) for it in range(count)]
        self._fixed = invariants_of(loop.graph, self._first_row, [Step.FIXED], {})

    def _row(self, place: int, row: str) -> Row:
        first = self._first_row[place]
        offset = self.function.value(f"mul i64 {row}, {self._row_strides[place]}")
        return first._replace(address=self.function.element("i8", first.address, offset))

    def columns(self, row: str, sink: Sink | None) -> Columns:
        rows = [self._row(place, row) for place in range(len(self._first_row))]
        invariants = invariants_of(self._graph, rows, [Step.FIXED, Step.PER_ROW], self._fixed)
        stored = [None if place in self._folded else it for place, it in enumerate(rows)]
        return Columns(self.function, self._graph, self._width, stored, invariants, sink)

    def _blocks(
        self, count: str, merge: Callable[[str, str], None]
    ) -> AbstractContextManager[tuple[str, str, str]]:
        if self._is_ordered:
            return paired_blocks(self.function, count, "%block", merge)
        return nullcontext(("0", count, "0"))

    def fold_columns(self) -> None:
        function, lanes = self.function, self._width.lanes
        sink = _Registers(
            function,
            self.combiners,
            lanes,
            LANES // lanes if self._is_ordered else self._width.copies,
        )
        stacks = [
            (it, function.reserve(f"{scalar_type(it.dtype)}, i64 {_STACK_DEPTH}"))
            for it in self.combiners
        ]

        def merge(lower: str, upper: str) -> None:
            for combine, stack in stacks:
                pair = (function.load(combine.vector(), stack, slot) for slot in (lower, upper))
                function.store(combine.vector(), combine(next(pair), next(pair)), stack, lower)

        with function.loop(0, "%rows") as row:
            columns = self.columns(row, sink)
            with self._blocks("%columns", merge) as (start, stop, slot):
                totals = sink.totals(columns.run(start, stop, sink.first_state()))
                for (combine, stack), total in zip(stacks, totals, strict=True):
                    function.store(combine.vector(), total, stack, slot)
            for (combine, stack), place in zip(stacks, self._folded, strict=True):
                total = function.load(combine.vector(), stack)
                function.store(combine.vector(), total, self._row(place, row).address)

    def fold_rows(self) -> None:
        """Each lane of the order is a row of states in `work`, and is finished before the next."""
        function, value = self.function, self.function.value
        work = _Work(function, self.combiners, self._width.lanes)
        lanes = LANES if self._is_ordered else 1
        with self._blocks("%rows", work.merge) as (start, stop, slot):
            used = smaller(function, value(f"sub i64 {stop}, {start}"), lanes)
            with function.loop(0, used) as lane:
                work.start(value(f"add i64 {slot}, {lane}"))
                with function.loop(value(f"add i64 {start}, {lane}"), stop, lanes) as row:
                    self.columns(row, work).run("0", "%columns")
            with function.loop(1, lanes.bit_length()) as level:
                half = value(f"lshr i64 {lanes}, {level}")
                with function.loop(
                    0, smaller(function, value(f"sub i64 {used}, {half}"), half)
                ) as lane:
                    lower = value(f"add i64 {slot}, {lane}")
                    work.merge(lower, value(f"add i64 {lower}, {half}"))

        inputs = tuple(input_node(place, it.dtype) for place, it in enumerate(self.combiners))
        rows = [*work.rows("0"), *(self._first_row[place] for place in self._folded)]
        copy = Columns(function, Graph(inputs, inputs), Width(self._width.lanes, 1), rows, {})
        copy.run("0", "%columns")


class _Registers:
    """The lanes of the order, as `count` vectors for each fold.

    They take turns by rotating. The halving that ends a block gives the same for any rotation.
    """

    def __init__(
        self, function: Function, combiners: Sequence[Combiner], lanes: int, count: int
    ) -> None:
        self._function, self._combiners, self._lanes, self._count = (
            function,
            combiners,
            lanes,
            count,
        )
        self.types: Sequence[str] = [it.vector(lanes) for it in combiners for _ in range(count)]

    def first_state(self) -> list[str]:
        return [it.identity(self._lanes) for it in self._combiners for _ in range(self._count)]

    def _by_fold(self, state: Sequence[str]) -> Iterator[tuple[Combiner, list[str]]]:
        for place, combine in enumerate(self._combiners):
            yield combine, list(state[place * self._count : (place + 1) * self._count])

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]:
        function, value, lanes = self._function, self._function.value, self._lanes
        if last is not None:
            end = value(f"trunc i64 {smaller(function, last, lanes)} to i32")
            ends = function.splat("i32", end, lanes)
            is_real = value(f"icmp sge <{lanes} x i32> {ends}, {lane_numbers('i32', lanes)}")
        rotated = []
        for (combine, (first, *others)), new in zip(self._by_fold(state), vectors, strict=True):
            if last is not None:
                type_, nothing = combine.vector(lanes), combine.identity(lanes)
                new = value(f"select <{lanes} x i1> {is_real}, {type_} {new}, {type_} {nothing}")
            rotated += [*others, combine(first, new, lanes)]
        return rotated

    def totals(self, state: Sequence[str]) -> list[str]:
        totals = []
        for combine, vectors in self._by_fold(state):
            lanes = self._lanes
            while half := len(vectors) // 2:
                vectors = [combine(vectors[n], vectors[n + half], lanes) for n in range(half)]
            [total] = vectors
            while half := lanes // 2:
                low, high = (self._part(combine.vector(lanes), total, n, half) for n in (0, half))
                total, lanes = combine(low, high, half), half
            totals.append(total)
        return totals

    def _part(self, type_: str, vector: str, first: int, count: int) -> str:
        picks = ", ".join(f"i32 {lane}" for lane in range(first, first + count))
        return self._function.value(
            f"shufflevector {type_} {vector}, {type_} poison, <{count} x i32> <{picks}>"
        )


class _Work:
    """Rows of states in memory, one for each fold in each slot, padded to whole vectors."""

    types: Sequence[str] = ()

    def __init__(self, function: Function, combiners: Sequence[Combiner], lanes: int) -> None:
        self._function, self._combiners, self._lanes = function, combiners, lanes
        padded = function.value(f"add i64 %columns, {_WIDEST_VECTOR - 1}")
        self._pitch = function.value(f"and i64 {padded}, {-_WIDEST_VECTOR}")
        self._current: list[Row] = []

    def rows(self, slot: str) -> list[Row]:
        function, value = self._function, self._function.value
        first, rows = value(f"mul i64 {slot}, {len(self._combiners)}"), []
        for place, combine in enumerate(self._combiners):
            offset = value(f"mul i64 {value(f'add i64 {first}, {place}')}, {self._pitch}")
            address = function.element(f"i{8 * _WIDEST_STATE}", "%work", offset)
            rows.append(Row(function, Port(Step.DENSE, combine.dtype), address, "", self._lanes))
        return rows

    def start(self, slot: str) -> None:
        self._current = self.rows(slot)
        with self._function.loop(0, "%columns", self._lanes) as column:
            for combine, row in zip(self._combiners, self._current, strict=True):
                row.store(combine.identity(self._lanes), column)

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]:
        self._add(self._current, vectors, column)
        return []

    def merge(self, lower: str, upper: str) -> None:
        into, others = self.rows(lower), self.rows(upper)
        with self._function.loop(0, "%columns", self._lanes) as column:
            self._add(into, [row.load(column) for row in others], column)

    def _add(self, rows: Sequence[Row], vectors: Sequence[str], column: str) -> None:
        for combine, row, new in zip(self._combiners, rows, vectors, strict=True):
            row.store(combine(row.load(column), new, self._lanes), column)
