"""A graph run over the columns of one row: whole steps on the common paths, the rest by vectors."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tilewise.codegen.cpu.rows import Row
from tilewise.codegen.cpu.step import emit_step, emit_vector
from tilewise.codegen.cpu.width import Width
from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.phis import Block, fork, go
from tilewise.codegen.llvm.sizes import smaller
from tilewise.codegen.operands import Pattern
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node

# Aligning the stores costs up to two vectors done alone, which fewer than these don't win back.
_LEAST_VECTORS_TO_ALIGN = 64
# A shorter body would feel the tests for the end of the row that each lone vector makes.
_LEAST_NODES_WITHOUT_STEPS = 100


class Sink(Protocol):
    """Takes the outputs that are reduced. It may carry a state from column to column."""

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
        invariants: Emitter,
        sink: Sink | None = None,
    ) -> None:
        self._function, self._graph, self._width = function, graph, width
        self._invariants, self._sink = invariants, sink
        pairs = zip(graph.inputs, rows, strict=False)
        self._loads = {node: row for node, row in pairs if row and not invariants.knows(node)}
        outputs = list(zip(graph.outputs, rows[len(graph.inputs) :], strict=False))
        self._ahead = [row for row in rows[len(graph.inputs) + len(outputs) :] if row]
        self._stores = [(node, row) for node, row in outputs if row]
        self._reduced = [node for node, row in outputs if row is None]

    def run(self, start: str, stop: str, state: Sequence[str] = ()) -> list[str]:
        """Over one column or more. Returns the sink's last state."""
        function, value = self._function, self._function.value
        types = self._sink.types if self._sink else ()
        lanes, unroll = self._width
        again, steps, after_steps = (Block(function, ["i64", *types]) for _ in range(3))
        vectors, done = Block(function, ["i64", "i64", *types]), Block(function, types)
        has_steps = unroll > 1 or len(self._graph.nodes) < _LEAST_NODES_WITHOUT_STEPS
        if not has_steps:
            go(function, vectors, [start, stop, *state])
        else:
            last_step = value(f"sub i64 {stop}, {lanes * unroll}")
            if head := self._head(start, stop):
                has_head = value(f"icmp ne i64 {head}, {start}")
                fork(function, has_head, (vectors, [start, head, *state]), (again, [start, *state]))
            else:
                go(function, again, [start, *state])
            column, *state = again.enter()
            fits = value(f"icmp sle i64 {column}, {last_step}")
            fork(function, fits, (steps, [column, *state]), (after_steps, [column, *state]))

            column, *state = steps.enter()
            following = value(f"add nsw i64 {column}, {lanes * unroll}")
            state = self._step(column, state, (vectors, [column, following, *state]))
            fits = value(f"icmp sle i64 {following}, {last_step}")
            fork(function, fits, (steps, [following, *state]), (after_steps, [following, *state]))
            steps.close()

            column, *state = after_steps.finish()
            is_left = value(f"icmp slt i64 {column}, {stop}")
            fork(function, is_left, (vectors, [column, stop, *state]), (done, state))

        column, limit, *state = vectors.enter()
        state = self._vector(column, limit, state, may_branch=True)
        following = smaller(function, value(f"add nsw i64 {column}, {lanes}"), limit)
        more = value(f"icmp slt i64 {following}, {limit}")
        leave = (again, [following, *state]) if has_steps else (done, state)
        fork(function, more, (vectors, [following, limit, *state]), leave)
        vectors.close()
        if has_steps:
            again.close()
        return done.finish()

    def run_one_vector(self, start: str, stop: str, state: Sequence[str] = ()) -> list[str]:
        """As `run`, under a mask. Across a branch, a long body would spill all that it loads."""
        return self._vector(start, stop, list(state), may_branch=False)

    def _head(self, start: str, stop: str) -> str | None:
        """The column from which the first result's vectors are aligned.

        A store that spans two cache lines costs two. Large arrays mostly share one misalignment,
        so this aligns the loads too. A reduction's lanes are fixed, so it can't have a head.
        """
        if self._sink or self._stores[0][1].operand.pattern is not Pattern.DENSE_ROWS:
            return None
        value, lanes, first = self._function.value, self._width.lanes, self._stores[0][1]
        behind = value(f"sub i64 0, {value(f'ptrtoint ptr {first.address} to i64')}")
        head = value(
            f"urem i64 {value(f'udiv i64 {behind}, {first.operand.dtype.itemsize}')}, {lanes}"
        )
        is_long = value(f"icmp sge i64 {stop}, {_LEAST_VECTORS_TO_ALIGN * lanes}")
        return value(f"select i1 {is_long}, i64 {head}, i64 {start}")

    def _step(self, first: str, state: list[str], redo: tuple[Block, list[str]]) -> list[str]:
        """A step with a rare lane is dropped before it stores or reduces anything."""
        function, (lanes, unroll) = self._function, self._width
        emitter = self._invariants.fork(unroll)
        columns = [function.value(f"add nsw i64 {first}, {n * lanes}") for n in range(unroll)]
        for row in self._ahead:
            row.prefetch(first, lanes * unroll)

        def load(node: Node, copy: int) -> str:
            return emitter.from_memory(node.dtype, self._loads[node].load(columns[copy]))

        if conditions := emit_step(emitter, self._graph, self._loads, load):
            is_rare, common = conditions[0], Block(function, ())
            for condition in conditions[1:]:
                is_rare = function.value(f"or i1 {is_rare}, {condition}")
            fork(function, is_rare, redo, (common, ()), rarely=True)
            common.finish()

        for copy, column in enumerate(columns):
            for node, row in self._stores:
                row.store(emitter.to_memory(node.dtype, emitter.values[node][copy]), column)
            if self._sink:
                reduced = [emitter.values[node][copy] for node in self._reduced]
                state = self._sink.take(state, reduced, column, None)
        return state

    def _vector(self, column: str, stop: str, state: list[str], *, may_branch: bool) -> list[str]:
        """One vector, which the row's end may cut short."""
        function, value, emitter = self._function, self._function.value, self._invariants.fork(1)
        last = value(f"sub i64 {value(f'sub i64 {stop}, {column}')}, 1")
        is_whole = value(f"icmp sge i64 {last}, {self._width.lanes - 1}")

        def either_way(
            types: Sequence[str], access: Callable[[str | None], list[str]]
        ) -> list[str]:
            if not may_branch:
                return access(last)
            whole, cut, after = Block(function, ()), Block(function, ()), Block(function, types)
            fork(function, is_whole, (whole, ()), (cut, ()))
            for way, end in ((whole, None), (cut, last)):
                way.finish()
                go(function, after, access(end))
            return after.finish()

        def finish(end: str | None) -> list[str]:
            for node, row in self._stores:
                row.store(emitter.to_memory(node.dtype, emitter.values[node][0]), column, end)
            reduced = [emitter.values[node][0] for node in self._reduced]
            return self._sink.take(state, reduced, column, end) if self._sink else []

        rows = self._loads.values()
        loaded = either_way(
            [it.vector for it in rows], lambda end: [it.load(column, end) for it in rows]
        )
        for node, vector in zip(self._loads, loaded, strict=True):
            emitter.values[node] = [emitter.from_memory(node.dtype, vector)]
        emit_vector(emitter, self._graph)
        return either_way(self._sink.types if self._sink else (), finish)


def invariants_of(
    graph: Graph, rows: Sequence[Row], patterns: Sequence[Pattern], known: Emitter
) -> Emitter:
    """Emit all that depends only on the inputs that have one of these patterns."""
    emitter = known.fork(1)
    varying = sum(1 << n for n, row in enumerate(rows) if row.operand.pattern not in patterns)
    for node in graph.nodes:
        if not emitter.knows(node) and not graph.sources[node] & varying:
            if node.op == INPUT and (row := rows[node.attribute]).operand.pattern is Pattern.TABLE:
                emitter.bind_table(node, row.address)
            elif node.op == INPUT:
                emitter.values[node] = [emitter.from_memory(node.dtype, row.spread())]
            emitter.emit([node])
    return emitter
