"""Cutting a bound graph at its folds, into loops whose bodies are element-wise.

Besides what is folded, two kinds of value are stored, if that is cheaper than computing them again:
those that a loop would repeat along an axis, and those that several loops need.
"""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import BLOCK, FOLD, INDEX, VIEW, Combine, Index
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node
from tilewise.passes.flatten import Placement, flatten
from tilewise.passes.split import WORTH_STORING, cost


class Use(NamedTuple):
    # An array's number, or an index, which is in no memory.
    source: int | Index
    axes: Placement


class Loop(NamedTuple):
    """Each output is stored for every element of `shape`, or else folded along `axis`."""

    # Of primitives, with an input for each of `reads`.
    graph: Graph
    shape: Shape
    reads: tuple[Use, ...]
    writes: tuple[int, ...]
    # For each output. None: it is stored.
    combines: tuple[Combine | None, ...]
    axis: int | None
    # 1 where each element is the result of a run of blocks.
    block: int = BLOCK

    @property
    def outputs(self) -> list[tuple[int, Node, Combine | None]]:
        return list(zip(self.writes, self.graph.outputs, self.combines, strict=True))

    def written(self, shape: Shape, combine: Combine | None, parts: int = 1) -> Shape:
        """An output's shape, given the loop's or a tile's."""
        return tuple(parts if combine and n == self.axis else it for n, it in enumerate(shape))


class _Job(NamedTuple):
    """What can share a loop. Sorted, each comes after those whose results it needs."""

    # The most folds on any way to it.
    depth: int
    size: int
    shape: Shape


def _job(depth: int, shape: Shape) -> _Job:
    return _Job(depth, math.prod(shape), shape)


class Cut:
    """Arrays are numbered: the graph's inputs, its outputs, then the values that are stored."""

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[Node, Shape],
        result_shapes: Sequence[Shape],
        never_stored: Container[Node],
    ) -> None:
        self._graph, self._shapes, self._never_stored = graph, shapes, never_stored
        self._depths: dict[Node, int] = {}
        for node in graph.nodes:
            self._depths[node] = max((self._depths[it] for it in node.args), default=0)
            self._depths[node] += node.op == FOLD
        self._results = [
            _job(self._depths[node], shape)
            for node, shape in zip(graph.outputs, result_shapes, strict=True)
        ]
        repeated, work = self._repeated()
        stored = self._homes(repeated, work)
        numbers = {node: n for n, node in enumerate(stored, len(graph.inputs + graph.outputs))}
        # The values that need not be stored, by their arrays' numbers, and those of them that are
        # of no use unless they stay in cache.
        self.optional = {numbers[node]: node for node in stored if node.op != FOLD}
        self.shared = {n for n, node in self.optional.items() if node not in repeated}
        self.loops = self._loops(stored, numbers)

    def _space(self, node: Node) -> Shape:
        """The shape that a node's arguments are needed in."""
        return node.attribute.shape if node.op == FOLD else self._shapes[node]

    def _repeated(self) -> tuple[set[Node], dict[Node, int]]:
        """The values to store because they are broadcast, and the work that each value takes."""
        repeated: set[Node] = set()
        work: dict[Node, int] = {}

        def work_within(node: Node, size: int) -> int:
            own = math.prod(self._shapes[node])
            if own >= size:
                return work[node]
            # What follows a fold is stored in cache, which costs next to nothing.
            least = 1 if self._depths[node] else WORTH_STORING
            if own > 1 and work[node] >= least and node not in self._never_stored:
                repeated.add(node)
            return 0

        for node in self._graph.nodes:
            size = math.prod(self._space(node))
            below = sum(work_within(arg, size) for arg in set(node.args))
            own = 0 if node.op == VIEW else cost(node)
            work[node] = 0 if node.op == FOLD else min(own + below, WORTH_STORING)
        for node, job in zip(self._graph.outputs, self._results, strict=True):
            work_within(node, job.size)
        return repeated, work

    def _homes(self, repeated: set[Node], work: Mapping[Node, int]) -> dict[Node, _Job]:
        """Each value that is stored, and the job that computes it."""
        homes: dict[Node, _Job] = {}
        users: dict[Node, set[_Job]] = defaultdict(set)
        for node, job in zip(self._graph.outputs, self._results, strict=True):
            users[node].add(job)
        for node in reversed(self._graph.nodes):
            jobs, shape = users[node], self._shapes[node]
            if node.op == FOLD or node in repeated:
                homes[node] = _job(self._depths[node] - (node.op == FOLD), self._space(node))
            elif len(jobs) > 1 and work[node] >= WORTH_STORING and node not in self._never_stored:
                first = min(jobs)
                if first.shape == shape and first.size > 1:
                    homes[node] = first
            for arg in node.args:
                users[arg] |= {homes[node]} if node in homes else jobs
        return dict(reversed(homes.items()))

    def _loops(self, homes: Mapping[Node, _Job], numbers: Mapping[Node, int]) -> list[Loop]:
        # A job has a loop for each axis that it folds. The first of them also stores.
        writes: dict[_Job, dict[int | None, list[tuple[Node, int, Combine | None]]]]
        writes = defaultdict(lambda: defaultdict(list))
        for node, job in homes.items():
            if node.op == FOLD:
                combine, shape, axis = node.attribute
                writes[job][axis + len(shape)].append((node.args[0], numbers[node], combine))
            else:
                writes[job][None].append((node, numbers[node], None))
        for number, job in enumerate(self._results):
            result = (self._graph.outputs[number], len(self._graph.inputs) + number, None)
            writes[job][None].append(result)

        loops: list[Loop] = []
        ready: set[Node] = set()
        for job, by_axis in sorted(writes.items(), key=lambda pair: pair[0]):
            if None in by_axis and len(by_axis) > 1:
                stores = by_axis.pop(None)
                by_axis[max(it for it in by_axis if it is not None)] += stores
            for along, outputs in by_axis.items():
                roots, arrays, combines = zip(*outputs, strict=True)
                graph, reads = flatten(roots, len(job.shape), self._shapes, ready)
                uses = tuple(Use(_source(it.node, numbers), it.axes) for it in reads)
                loops.append(Loop(graph, job.shape, uses, arrays, combines, along))
                ready.update(self.optional[it] for it in arrays if it in self.optional)
        return loops


def _source(node: Node, numbers: Mapping[Node, int]) -> int | Index:
    source: int | Index = node.attribute if node.op in (INPUT, INDEX) else numbers[node]
    return source
