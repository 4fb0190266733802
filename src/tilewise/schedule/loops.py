"""Cutting a bound graph at its folds, into loops whose bodies are element-wise.

Besides what is folded, and the joins that a loop can't be cut at, three kinds of value are stored
if that is cheaper than computing them again: those that a loop would repeat along an axis, those
that several loops need, and those that are read through many views.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import BLOCK, CONCAT, IOTA, REDUCE, VIEW, Combine, Iota
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import IndexMap, broadcast, composed, whole
from tilewise.ir.node import INPUT, Node
from tilewise.passes.flatten import Read, StraddleError, flatten_regions
from tilewise.passes.split import WORTH_STORING, cost
from tilewise.schedule.copies import worth_one_copy


class Use(NamedTuple):
    # An array's number, or an index, which is in no memory.
    source: int | Iota
    axes: IndexMap


class Write(NamedTuple):
    source: int
    axes: IndexMap
    # Of the whole array, which other loops may write other parts of.
    dtype: DType
    shape: Shape

    def shape_in(self, tile: Mapping[int, int]) -> Shape:
        """The array's, within a tile that has these lengths along some of the loop's axes."""
        return tuple(
            tile.get(steps[0][0], size) if len(steps) == 1 else size
            for (_, steps), size in zip(self.axes, self.shape, strict=True)
        )


class Loop(NamedTuple):
    """Each output is stored for every element of `shape`, or else folded along `axis`."""

    # Of primitives, with an input for each of `reads` and an output for each of `writes`.
    graph: Graph
    shape: Shape
    reads: tuple[Use, ...]
    writes: tuple[Write, ...]
    # For each output. None: it is stored.
    combines: tuple[Combine | None, ...]
    axis: int | None
    # 1 where each element is the result of a run of blocks.
    block: int = BLOCK


class _Job(NamedTuple):
    """What can share a loop. Sorted, each comes after those whose results it can't do without."""

    # The most folds and kept values on any way to it.
    depth: int
    size: int
    shape: Shape


class _Output(NamedTuple):
    read: Read
    write: Write
    combine: Combine | None = None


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
        slow_inputs: Container[Node],
    ) -> None:
        self._graph, self._shapes, self._never_stored = graph, shapes, never_stored
        self._result_shapes, self._slow_inputs = result_shapes, slow_inputs
        operands = {arg for node in graph.nodes for arg in node.args if arg.op == CONCAT}
        joins = {node for node in operands if not all(it.is_box for it in node.attribute.parts)}
        while True:
            try:
                self._cut(joins | worth_one_copy(graph, shapes, joins))
                return
            except StraddleError as error:
                joins.add(error.join)

    def _cut(self, kept: set[Node]) -> None:
        graph = self._graph
        self._kept = kept | {node for node in graph.nodes if node.op == REDUCE}
        self._depths: dict[Node, int] = {}
        for node in graph.nodes:
            self._depths[node] = max((self._depths[it] for it in node.args), default=0)
            self._depths[node] += node in self._kept
        self._results = [
            _job(self._depths[node], shape)
            for node, shape in zip(graph.outputs, self._result_shapes, strict=True)
        ]
        repeated, work = self._repeated()
        stored = self._homes(repeated, work)
        numbers = {node: n for n, node in enumerate(stored, len(graph.inputs + graph.outputs))}
        # The values that need not be stored, by their arrays' numbers, and those of them that are
        # of no use unless they stay in cache.
        self.optional = {numbers[node]: node for node in stored if node not in self._kept}
        self.shared = {n for n, node in self.optional.items() if node not in repeated}
        self.loops = self._loops(stored, numbers)

    def _space(self, node: Node) -> Shape:
        """The shape that a node's arguments are needed in."""
        return node.attribute.shape if node.op == REDUCE else self._shapes[node]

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
            size = 0 if node.op == CONCAT else math.prod(self._space(node))
            below = sum(work_within(arg, size) for arg in set(node.args))
            own = 0 if node.op in (VIEW, CONCAT) else cost(node)
            own += (WORTH_STORING - 1) * (node in self._slow_inputs)
            work[node] = 0 if node in self._kept else min(own + below, WORTH_STORING)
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
            if node in self._kept or node in repeated:
                homes[node] = _job(self._depths[node] - (node in self._kept), self._space(node))
            elif len(jobs) > 1 and work[node] >= WORTH_STORING and node not in self._never_stored:
                first = min(jobs)
                if first.shape == shape and first.size > 1:
                    homes[node] = first
            for arg in node.args:
                users[arg] |= {homes[node]} if node in homes else jobs
        return dict(reversed(homes.items()))

    def _outputs(
        self, node: Node, number: int, job: _Job, in_parts: bool
    ) -> Iterator[tuple[_Job, _Output]]:
        """A join is stored part by part, so that it needs no regions."""
        axes = whole(job.shape)
        write = Write(number, axes, node.dtype, job.shape)
        if in_parts and node.op == CONCAT and node.attribute.shape == job.shape:
            for operand, shape, source, target in node.attribute.parts:
                read = Read(node.args[operand], source)
                yield _job(job.depth, shape), _Output(read, write._replace(axes=target))
        else:
            yield job, _Output(Read(node, axes), write)

    def _loops(self, homes: Mapping[Node, _Job], numbers: Mapping[Node, int]) -> list[Loop]:
        # A job has a loop for each axis that it folds. The first of them also stores.
        jobs: dict[_Job, dict[int | None, list[_Output]]] = defaultdict(lambda: defaultdict(list))
        stores: list[tuple[_Job, _Output]] = []
        for node, job in homes.items():
            if node.op == REDUCE:
                combine, shape, axis = node.attribute
                own = self._shapes[node]
                write = Write(numbers[node], broadcast(whole(shape), own), node.dtype, own)
                read = Read(node.args[0], whole(shape))
                jobs[job][axis + len(shape)].append(_Output(read, write, combine))
            else:
                stores += self._outputs(node, numbers[node], job, node in self._kept)
        for number, node in enumerate(self._graph.outputs):
            array, job = len(self._graph.inputs) + number, self._results[number]
            stores += self._outputs(node, array, job, node not in homes)
        for job, output in stores:
            jobs[job][None].append(output)

        loops: list[Loop] = []
        ready: set[Node] = set()
        nodes = {number: node for node, number in numbers.items()}
        for job, by_axis in sorted(jobs.items(), key=lambda pair: pair[0]):
            if None in by_axis and len(by_axis) > 1:
                stored = by_axis.pop(None)
                by_axis[max(it for it in by_axis if it is not None)] += stored
            for along, outputs in by_axis.items() if job.size else ():
                roots, writes, combines = zip(*outputs, strict=True)
                regions = flatten_regions(roots, job.shape, self._shapes, ready, along)
                for shape, places, graph, reads in regions:
                    uses = tuple(Use(_source(it.node, numbers), it.axes) for it in reads)
                    parts = tuple(
                        it._replace(axes=composed(it.axes, at)) for at in places for it in writes
                    )
                    loops.append(Loop(graph, shape, uses, parts, combines * len(places), along))
                ready.update(nodes[it.source] for it in writes if it.source in nodes)
        return loops


def _source(node: Node, numbers: Mapping[Node, int]) -> int | Iota:
    source: int | Iota = node.attribute if node.op in (INPUT, IOTA) else numbers[node]
    return source
