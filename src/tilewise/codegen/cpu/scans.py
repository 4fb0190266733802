"""The sinks of a loop that scans: each element is combined with the result before it."""

from collections.abc import Sequence

from tilewise.codegen.cpu.rows import Row
from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.combining import Combiner
from tilewise.codegen.llvm.sizes import smaller


class AlongColumns:
    """Lane after lane. The loop's other work overlaps with that chain."""

    def __init__(
        self, function: Function, combiners: Sequence[Combiner], rows: Sequence[Row]
    ) -> None:
        self._function, self._combiners, self._rows = function, combiners, rows
        self.types: Sequence[str] = [combine.vector() for combine in combiners]

    def first_state(self) -> list[str]:
        return [combine.neutral() for combine in self._combiners]

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]:
        each = zip(self._combiners, self._rows, state, vectors, strict=True)
        return [self._scanned(*own, column, last) for own in each]

    def _scanned(
        self, combine: Combiner, row: Row, total: str, vector: str, column: str, last: str | None
    ) -> str:
        function, value, single = self._function, self._function.value, row._replace(lanes=1)
        # Loads from memory take no shuffle, of which there would be one for each lane.
        lanes = function.reserve(f"{row.vector}, align 64")
        function.do(f"store volatile {row.vector} {vector}, ptr {lanes}")

        def step(total: str, lane: str | int) -> str:
            address = function.element(row.item, lanes, lane)
            total = combine(total, value(f"load volatile {single.vector}, ptr {address}, align 1"))
            single.store(total, value(f"add i64 {column}, {lane}"))
            return total

        if last is None:
            for lane in range(row.lanes):
                total = step(total, lane)
            return total
        cell = function.reserve(single.vector)
        function.store(single.vector, total, cell)
        with function.loop(0, smaller(function, value(f"add i64 {last}, 1"), row.lanes)) as index:
            function.store(single.vector, step(function.load(single.vector, cell), index), cell)
        return function.load(single.vector, cell)


class AlongRows:
    """A row is combined with the one that was stored before it."""

    types: Sequence[str] = ()

    def __init__(
        self,
        combiners: Sequence[Combiner],
        rows: Sequence[Row],
        before: Sequence[Row],
        is_first: str,
    ) -> None:
        self._each, self._is_first = list(zip(combiners, rows, before, strict=True)), is_first

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]:
        for (combine, row, before), new in zip(self._each, vectors, strict=True):
            total = combine(before.load(column, last), new, row.lanes)
            choice = f"select i1 {self._is_first}, {row.vector} {new}, {row.vector} {total}"
            row.store(row.function.value(choice), column, last)
        return []
