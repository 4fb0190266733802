"""A graph run over the columns of one row: whole steps on the common paths, the rest by vectors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tilewise.codegen.cpu.ports import Row, Step
from tilewise.codegen.cpu.step import emit_step
from tilewise.codegen.cpu.width import Width
from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.joins import Join, fork, go
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node


class Sink(Protocol):
    """Takes the outputs that are folded. It may carry a state from column to column."""

    types: Sequence[str]

    def take(
        self, state: Sequence[str], vectors: Sequence[str], column: str, last: str | None
    ) -> list[str]: ...


class Columns:
    """`rows` are the inputs, the outputs (None if it goes to the sink), then any to prefetch."""

    def __init__(
        self,
        function: Function,
        graph: Graph,
        width: Width,
        rows: Sequence[Row | None],
        invariants: Mapping[Node, str],
        sink: Sink | None = None,
    ) -> None:
        self._function, self._graph, self._width = function, graph, width
        self._invariants, self._sink = invariants, sink
        pairs = zip(graph.inputs, rows, strict=False)
        self._loads = {node: row for node, row in pairs if row and node not in invariants}
        outputs = list(zip(graph.outputs, rows[len(graph.inputs) :], strict=False))
        self._ahead = [row for row in rows[len(graph.inputs) + len(outputs) :] if row]
        self._stores = [(node, row) for node, row in outputs if row]
        self._folded = [node for node, row in outputs if row is None]

    def run(self, start: str, stop: str, state: Sequence[str] = ()) -> list[str]:
        """Over one column or more. Returns the sink's last state."""
        function, value = self._function, self._function.value
        types = self._sink.types if self._sink else ()
        lanes, copies = self._width
        again, steps, after_steps = (Join(function, ["i64", *types]) for _ in range(3))
        vectors, done = Join(function, ["i64", "i64", *types]), Join(function, types)
        if copies == 1:
            go(function, vectors, [start, stop, *state])
        else:
            last_step = value(f"sub i64 {stop}, {lanes * copies}")
            go(function, again, [start, *state])
            column, *state = again.enter()
            fits = value(f"icmp sle i64 {column}, {last_step}")
            fork(function, fits, (steps, [column, *state]), (after_steps, [column, *state]))

            column, *state = steps.enter()
            following = value(f"add nsw i64 {column}, {lanes * copies}")
            state = self._step(column, state, (vectors, [column, following, *state]))
            fits = value(f"icmp sle i64 {following}, {last_step}")
            fork(function, fits, (steps, [following, *state]), (after_steps, [following, *state]))
            steps.close()

            column, *state = after_steps.finish()
            is_left = value(f"icmp slt i64 {column}, {stop}")
            fork(function, is_left, (vectors, [column, stop, *state]), (done, state))

        column, limit, *state = vectors.enter()
        state = self._vector(column, stop, state)
        following = value(f"add nsw i64 {column}, {lanes}")
        more = value(f"icmp slt i64 {following}, {limit}")
        leave = (done, state) if copies == 1 else (again, [following, *state])
        fork(function, more, (vectors, [following, limit, *state]), leave)
        vectors.close()
        if copies > 1:
            again.close()
        return done.finish()

    def _emitter(self, copies: int) -> Emitter:
        emitter = Emitter(self._function, self._width.lanes, copies)
        emitter.values.update({node: [it] * copies for node, it in self._invariants.items()})
        return emitter

    def _step(self, first: str, state: list[str], redo: tuple[Join, list[str]]) -> list[str]:
        """A step with a rare lane is dropped before it stores or folds anything."""
        function, (lanes, copies) = self._function, self._width
        emitter = self._emitter(copies)
        columns = [function.value(f"add nsw i64 {first}, {n * lanes}") for n in range(copies)]
        for row in self._ahead:
            row.prefetch(first, lanes * copies)

        def load(node: Node, copy: int) -> str:
            return emitter.from_memory(node.dtype, self._loads[node].load(columns[copy]))

        for is_rare in emit_step(emitter, self._graph, self._loads, load):
            common = Join(function, ())
            fork(function, is_rare, redo, (common, ()), rarely=True)
            common.finish()

        for copy, column in enumerate(columns):
            for node, row in self._stores:
                row.store(emitter.to_memory(node.dtype, emitter.values[node][copy]), column)
            if self._sink:
                folded = [emitter.values[node][copy] for node in self._folded]
                state = self._sink.take(state, folded, column, None)
        return state

    def _vector(self, column: str, stop: str, state: list[str]) -> list[str]:
        """One vector, which the row's end may cut short."""
        function, value, emitter = self._function, self._function.value, self._emitter(1)
        last = value(f"sub i64 {value(f'sub i64 {stop}, {column}')}, 1")
        is_whole = value(f"icmp sge i64 {last}, {self._width.lanes - 1}")

        def either_way(
            types: Sequence[str], access: Callable[[str | None], list[str]]
        ) -> list[str]:
            whole, cut, after = Join(function, ()), Join(function, ()), Join(function, types)
            fork(function, is_whole, (whole, ()), (cut, ()))
            for way, end in ((whole, None), (cut, last)):
                way.finish()
                go(function, after, access(end))
            return after.finish()

        def store(end: str | None) -> list[str]:
            for node, row in self._stores:
                row.store(emitter.to_memory(node.dtype, emitter.values[node][0]), column, end)
            return []

        rows = self._loads.values()
        loaded = either_way(
            [it.vector for it in rows], lambda end: [it.load(column, end) for it in rows]
        )
        for node, vector in zip(self._loads, loaded, strict=True):
            emitter.values[node] = [emitter.from_memory(node.dtype, vector)]
        emitter.emit(self._graph.nodes)
        either_way((), store)
        if self._sink is None:
            return state
        return self._sink.take(state, [emitter.values[it][0] for it in self._folded], column, last)


def invariants_of(
    graph: Graph, rows: Sequence[Row], steps: Sequence[Step], known: Mapping[Node, str]
) -> dict[Node, str]:
    """Emit all that depends only on the inputs that step in one of these ways."""
    emitter = Emitter(rows[0].function, rows[0].lanes)
    emitter.values.update({node: [it] for node, it in known.items()})
    varying = sum(1 << place for place, row in enumerate(rows) if row.port.step not in steps)
    for node in graph.nodes:
        if node not in known and not graph.sources[node] & varying:
            if node.op == INPUT:
                spread = rows[node.attribute].spread()
                emitter.values[node] = [emitter.from_memory(node.dtype, spread)]
            emitter.emit([node])
    return {node: only for node, [only] in emitter.values.items()}
