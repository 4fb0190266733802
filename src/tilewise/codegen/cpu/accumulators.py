"""Where a loop keeps the states of its reductions. `ir/axes.py` has their order."""

from collections.abc import Iterator, Sequence

from tilewise.codegen.cpu.part_vector import lane_numbers
from tilewise.codegen.cpu.rows import Row
from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.combining import Combiner
from tilewise.codegen.llvm.sizes import smaller
from tilewise.codegen.operands import Operand, Pattern

# In memory, a row of states is padded to this many, each of this many bytes.
WIDEST_VECTOR = 64
WIDEST_STATE = 8


class InRegisters:
    """The lanes of the order, as `count` vectors for each reduction.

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

    def _by_reduction(self, state: Sequence[str]) -> Iterator[tuple[Combiner, list[str]]]:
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
        for (combine, (first, *others)), new in zip(
            self._by_reduction(state), vectors, strict=True
        ):
            if last is not None:
                type_, nothing = combine.vector(lanes), combine.identity(lanes)
                new = value(f"select <{lanes} x i1> {is_real}, {type_} {new}, {type_} {nothing}")
            rotated += [*others, combine(first, new, lanes)]
        return rotated

    def totals(self, state: Sequence[str]) -> list[str]:
        totals = []
        for combine, vectors in self._by_reduction(state):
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


class InMemory:
    """Rows of states in memory, one for each reduction in each slot, padded to whole vectors."""

    types: Sequence[str] = ()

    def __init__(
        self, function: Function, combiners: Sequence[Combiner], lanes: int, columns: str, work: str
    ) -> None:
        self._function, self._combiners, self._lanes = function, combiners, lanes
        self._columns, self._work = columns, work
        padded = function.value(f"add i64 {columns}, {WIDEST_VECTOR - 1}")
        self._pitch = function.value(f"and i64 {padded}, {-WIDEST_VECTOR}")
        self._current: list[Row] = []

    def rows(self, slot: str) -> list[Row]:
        function, value = self._function, self._function.value
        first, rows = value(f"mul i64 {slot}, {len(self._combiners)}"), []
        for place, combine in enumerate(self._combiners):
            offset = value(f"mul i64 {value(f'add i64 {first}, {place}')}, {self._pitch}")
            address = function.element(f"i{8 * WIDEST_STATE}", self._work, offset)
            rows.append(
                Row(function, Operand(Pattern.DENSE_ROWS, combine.dtype), address, "", self._lanes)
            )
        return rows

    def start(self, slot: str) -> None:
        self._current = self.rows(slot)
        with self._function.loop(0, self._columns, self._lanes) as column:
            for combine, row in zip(self._combiners, self._current, strict=True):
                row.store(combine.identity(self._lanes), column)

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]:
        self._add(self._current, vectors, column)
        return []

    def merge(self, lower: str, upper: str) -> None:
        into, others = self.rows(lower), self.rows(upper)
        with self._function.loop(0, self._columns, self._lanes) as column:
            self._add(into, [row.load(column) for row in others], column)

    def _add(self, rows: Sequence[Row], vectors: Sequence[str], column: str) -> None:
        """`vectors` has one for each reduction, for one row after another."""
        for place, (combine, row) in enumerate(zip(self._combiners, rows, strict=True)):
            state = row.load(column)
            for new in vectors[place :: len(rows)]:
                state = combine(state, new, self._lanes)
            row.store(state, column)
