"""Lowering: a bound graph of primitives becomes loops, cut where values are stored."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.axes import ADDRESS, COMBINING, CONCAT, IOTA, SCAN, VIEW
from tilewise.ir.dtypes import INT64, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import box_map, box_shape, broadcast, composed, whole
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Access, Buffer, Compute, Program, Space
from tilewise.ir.node import INPUT, Node
from tilewise.ir.symbols import GIVEN, hint, level_of
from tilewise.passes.flatten import Read, StraddleError, flatten_regions
from tilewise.passes.split import WORTH_STORING
from tilewise.schedule.storing import Phase, Stores

# How often a value is computed before it is stored. One far larger than any array gets more.
_MOST_COMPUTATIONS, _MOST_IF_HUGE = 4, 32
_HUGE = 2**20
# A loop over a sliver of a value still has its code, so it counts for this much.
_LEAST_SHARE = 1 / 8
# More parts of concats in one loop would run out of registers.
_MOST_PARTS = 16


class _Output(NamedTuple):
    read: Read
    sink: Access
    is_part: bool = False


class _Along(NamedTuple):
    axis: int
    scans: bool


class _Loop(NamedTuple):
    shape: Shape
    along: _Along | None
    outputs: Sequence[_Output]
    # The value that it stores, if it only runs because a later loop has asked for that.
    asked_for: Node | None = None


class _OverusedError(Exception):
    """A value has been computed often enough, and is to be stored."""


def lower(
    program: Program, graph: Graph, shapes: Mapping[Node, Shape], stores: Stores
) -> tuple[Program, dict[Node, int]]:
    """The program with its loops, and the buffer of each value in `stores`."""
    lowering = _Lowering(program, graph, shapes, stores)
    return program._replace(body=tuple(lowering.body)), lowering.planned


class _Lowering:
    def __init__(
        self, program: Program, graph: Graph, shapes: Mapping[Node, Shape], stores: Stores
    ) -> None:
        self._program, self._shapes, self._stores = program, shapes, stores
        results = {
            node: number
            for number, node in enumerate(graph.outputs, len(graph.inputs))
            if self._fills(node, program.buffers[number])
        }
        self.planned = {node: results.get(node) or self._new_buffer(node) for node in stores.phases}
        self._values = {buffer: node for node, buffer in self.planned.items()}
        self._ready: dict[Node, int] = {}
        self._computations: Counter[Node] = Counter()
        self.body: list[Compute] = []

        # A phase has a loop for each axis that it reduces. The last of those also stores.
        phases: dict[Phase, dict[_Along | None, list[_Output]]] = defaultdict(dict)
        for phase, axis, output in self._outputs(graph):
            phases[phase].setdefault(axis, []).append(output)
        for phase in sorted(phases, key=lambda phase: phase.rank):
            by_axis = phases[phase]
            first, *others = _in_batches(by_axis.pop(None, []))
            host = max((axis for axis in by_axis if axis is not None), default=None)
            by_axis[host] = [*by_axis.get(host, ()), *first]
            if 0 not in phase.shape:
                for axis, outputs in (*by_axis.items(), *((None, batch) for batch in others)):
                    self._add(_Loop(phase.shape, axis, outputs))

    def _new_buffer(self, node: Node) -> int:
        shape = self._shapes[node]
        strides = dense_layout(node.dtype, shape).strides if node in self._stores.gathered else None
        return self._program.add(Buffer(Space.HEAP, node.dtype, shape, strides))

    def _fills(self, node: Node, result: Buffer) -> bool:
        """A scan may have no tiles to keep it in cache, so it goes straight into a new result."""
        is_new = level_of(result.address) != GIVEN and node not in self._stores.gathered
        return node.op == SCAN and is_new and result.shape == self._shapes[node]

    def _outputs(self, graph: Graph) -> Iterator[tuple[Phase, _Along | None, _Output]]:
        stores = self._stores
        stored = []
        for node, phase in stores.phases.items():
            if node.op in COMBINING:
                combine, shape, axis = node.attribute
                sink = Access(
                    self.planned[node], broadcast(whole(shape), self._shapes[node]), combine
                )
                along = _Along(axis + len(shape), node.op == SCAN)
                yield phase, along, _Output(Read(node.args[0], whole(shape)), sink)
            else:
                stored.append((node, self.planned[node], phase, node in stores.required))
        for number, (node, phase) in enumerate(zip(graph.outputs, stores.results, strict=True)):
            if self.planned.get(node) != (buffer := len(graph.inputs) + number):
                stored.append((node, buffer, phase, node not in stores.phases))
        for node, buffer, (depth, shape), in_parts in stored:
            for own, output in self._storing(node, buffer, shape, in_parts):
                yield Phase(depth, own), None, output

    def _storing(
        self, node: Node, buffer: int, shape: Shape, in_parts: bool
    ) -> Iterator[tuple[Shape, _Output]]:
        """A concat is stored part by part, as are those inside it, so that it needs no regions."""
        if not (in_parts and node.op == CONCAT and node.attribute.shape == shape):
            yield shape, _Output(Read(node, whole(shape)), Access(buffer, whole(shape)))
            return
        waiting = [(node.args[part.operand], *part[1:]) for part in reversed(node.attribute.parts)]
        while waiting:
            operand, own, source, target = waiting.pop()
            pieces = None
            if operand.op == CONCAT and operand not in self.planned and operand not in self._ready:
                source = broadcast(source, operand.attribute.shape)
                pieces = operand.attribute.pieces(source, own)
            if pieces is None:
                yield own, _Output(Read(operand, source), Access(buffer, target), True)
            for box, part in reversed(pieces or ()):
                within = box_map(box)
                inner = part.source_for(composed(source, within))
                waiting.append(
                    (operand.args[part.operand], box_shape(box), inner, composed(target, within))
                )

    def _add(self, first: _Loop) -> None:
        """With the loops that turn out to be needed before it."""
        waiting: list[_Loop | tuple[Node, int]] = [first]
        while waiting:
            loop = waiting[-1]
            try:
                if isinstance(loop, _Loop):
                    self._emit(loop)
                else:
                    self._ready[loop[0]] = loop[1]
            except StraddleError as error:
                waiting += self._loops_for(error.concat)
            except _OverusedError as error:
                waiting += self._loops_for(error.args[0])
            else:
                waiting.pop()

    def _loops_for(self, node: Node) -> list[_Loop | tuple[Node, int]]:
        """To go on the stack: the note that a value is stored, under the loops that store it."""
        buffer = self._new_buffer(node)
        by_shape: dict[Shape, list[_Output]] = defaultdict(list)
        for shape, output in self._storing(node, buffer, self._shapes[node], True):
            by_shape[shape].append(output)
        loops = [
            _Loop(shape, None, batch, node)
            for shape, outputs in by_shape.items()
            for batch in _in_batches(outputs)
        ]
        return [(node, buffer), *reversed(loops)]

    def _emit(self, loop: _Loop) -> None:
        computed: set[Node] = set()
        # Or each step of a chain would be stored, once its last one is.
        patience = 1 if loop.asked_for is None else 2

        def is_stored(node: Node) -> bool:
            if node in self._ready:
                return True
            if self._stores.work[node] >= WORTH_STORING and node.op not in (VIEW, CONCAT):
                if node is not loop.asked_for and self._is_overused(node, patience):
                    raise _OverusedError(node)
                computed.add(node)
            return False

        roots, sinks, _ = zip(*loop.outputs, strict=True)
        axis, scans = loop.along or (None, False)
        regions = flatten_regions(roots, loop.shape, self._shapes, is_stored, axis)
        for shape, places, graph, reads in regions:
            loads = tuple(map(self._load, reads))
            parts = tuple(
                sink._replace(index=composed(sink.index, place))
                for place in places
                for sink in sinks
            )
            self.body.append(Compute(shape, graph, loads, parts, axis, scans=scans))
        size = math.prod(map(hint, loop.shape))
        for node in computed:
            share = size / max(1, math.prod(map(hint, self._shapes[node])))
            self._computations[node] += min(1, max(_LEAST_SHARE, share))  # type: ignore[assignment]
        self._ready |= {
            self._values[sink.buffer]: sink.buffer for sink in sinks if sink.buffer in self._values
        }

    def _is_overused(self, node: Node, patience: int) -> bool:
        times = self._computations[node] / patience
        if times < _MOST_COMPUTATIONS:
            return False
        size = math.prod(self._shapes[node])
        return times >= _MOST_IF_HUGE or size <= _HUGE or hint(size) <= self._stores.spare_elements

    def _load(self, read: Read) -> Access:
        node, index = read
        if node.op != ADDRESS:
            return Access(self._buffer_of(node), index)
        [source] = node.args
        index = broadcast(composed(node.attribute.source, index), self._shapes[source])
        return Access(self._buffer_of(source), index, is_address=True)

    def _buffer_of(self, node: Node) -> int:
        if node.op == IOTA and node not in self._ready:
            first, shape, steps = node.attribute
            self._ready[node] = self._program.add(Buffer(Space.IOTA, INT64, shape, steps, first))
        number: int = node.attribute if node.op == INPUT else self._ready[node]
        return number


def _in_batches(outputs: Iterable[_Output]) -> list[list[_Output]]:
    """At least one. Whole arrays all go into the first, so that they can be updated in place."""
    batches: list[list[_Output]] = [[]]
    for output in outputs:
        if output.is_part and len(batches[-1]) >= _MOST_PARTS:
            batches.append([])
        batches[-1 if output.is_part else 0].append(output)
    return batches
