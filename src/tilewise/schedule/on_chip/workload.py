"""What is planned, and its loop IR. The loops keep their ops, since a chip has its own."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewise._errors import UnsupportedError
from tilewise.ir.axes import GATHER, REDUCE, SCAN
from tilewise.ir.dtypes import FLOAT32, FLOAT64, carrier
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.index_map import whole
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Access, Buffer, Compute, Program, Space
from tilewise.ir.node import Node, constant
from tilewise.ir.symbols import Symbols
from tilewise.ops.along.registry import AXIS_OPS, title_of
from tilewise.ops.along.sizes import node_shapes
from tilewise.ops.movement.gathers import CHECKED, SCATTER
from tilewise.ops.reductions.without_float64 import COMPOSITIONS
from tilewise.ops.registry import Precision
from tilewise.passes.bind import bind_nodes
from tilewise.schedule.lowering import lower
from tilewise.schedule.on_chip.program import REDUCTION_NAMES, Evaluate
from tilewise.schedule.on_chip.windows import Tensor
from tilewise.schedule.reshapes import merges_as_views
from tilewise.schedule.storing import Hoisting, Stores
from tilewise.targets.target import Target

_BY_INDEX = "takes elements by index, which a tile plan can't express."
_WAY_OUT = "Do that step outside the kernel, and plan the parts around it."


@dataclass(frozen=True)
class Workload:
    graph: Graph
    precision: Precision
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    evaluate: Evaluate
    # The error for an op of the graph that can't be planned, with this message and the op's line.
    refusal: Callable[[Node, str], UnsupportedError]

    @property
    def aliases(self) -> dict[int, int]:
        """The outputs that are an input, through hub: each one's tensor, and that input's."""
        found = {}
        for number, output in enumerate(self.graph.outputs, len(self.inputs)):
            source = output
            while source.op == "hub":
                source = source.args[0]
            is_input = source is not output and source in self.graph.inputs
            if is_input and not self.inputs[source.attribute].is_scalar:
                found[number] = source.attribute
        return found

    @cached_property
    def bound(self) -> Mapping[Node, Node]:
        """Each node in element-wise ops, reductions, views and concats."""
        shapes = [tensor.shape for tensor in self.inputs]
        return bind_nodes(self.graph, shapes, self.precision, COMPOSITIONS)

    def parts(self) -> Iterator[tuple[Node, Node]]:
        """Each op along axes, with each node that it is bound to and that a result needs."""
        left = set(topological_order(self.bound[node] for node in self.graph.outputs))
        for node in self.graph.nodes:
            below = topological_order(
                [self.bound[node]], arguments=lambda part: part.args if part in left else ()
            )
            if node.op in AXIS_OPS:
                yield from ((node, part) for part in below if part in left)
            left.difference_update(below)

    def tensors(self, program: Program, stored: Container[int]) -> list[Tensor]:
        """One for each buffer of its program. A temporary that never leaves the chip is empty."""
        given = [*self.inputs, *self.outputs]
        temporaries = enumerate(program.buffers[len(given) :], 1)
        return given + [
            Tensor(
                f"%g{n}",
                own.shape if n + len(given) - 1 in stored else (0,),
                own.dtype,
                is_temporary=True,
            )
            for n, own in temporaries
        ]


def loops_of(workload: Workload, target: Target) -> Program:
    """Only what must be is stored: loops that share a tile compute a common value once anyway."""
    layouts = [dense_layout(tensor.dtype, tensor.shape) for tensor in workload.inputs]
    graph = merges_as_views(_bound(workload, target), layouts)
    shapes = node_shapes(graph, [tensor.shape for tensor in workload.inputs])
    buffers = [Buffer(Space.ARGUMENT, own.dtype, own.shape) for own in workload.inputs]
    buffers += [Buffer(Space.RESULT, own.dtype, own.shape) for own in workload.outputs]
    results = [tensor.shape for tensor in workload.outputs]
    stores = Stores(graph, shapes, results, Hoisting(0), allowed=(), spare_elements=0)
    program, _ = lower(Program(Symbols(), (), buffers), graph, shapes, stores)

    assert target.tiles is not None
    for number, buffer in enumerate(buffers):
        if buffer.space is Space.HEAP:
            # What is computed stays wide, as it does in a tile.
            is_demoted = buffer.dtype == FLOAT64 and not target.tiles.has_float64
            buffers[number] = buffer._replace(
                dtype=FLOAT32 if is_demoted else carrier(buffer.dtype)
            )
    # An empty result gets a loop too, so that every plan has a pass.
    empty = (
        Compute(own.shape, Graph((), (constant(0, own.dtype),)), (), (Access(n, whole(own.shape)),))
        for n, own in enumerate(workload.outputs, len(workload.inputs))
        if not math.prod(own.shape)
    )
    return program._replace(body=(*program.body, *empty))


def _bound(workload: Workload, target: Target) -> Graph:
    graph = workload.graph
    for node in graph.nodes:
        if node.op in (CHECKED, SCATTER):
            raise _refusal(workload, node, _BY_INDEX)
    for node, part in workload.parts():
        if reason := _obstacle(part, target):
            raise _refusal(workload, node, reason)
    return Graph(graph.inputs, tuple(workload.bound[node] for node in graph.outputs))


def _refusal(workload: Workload, node: Node, reason: str) -> UnsupportedError:
    return workload.refusal(node, f"{title_of(node)} {reason} {_WAY_OUT}")


def _obstacle(part: Node, target: Target) -> str | None:
    """Why the chip can't run this part of an op along axes."""
    rules = target.tiles
    assert rules is not None
    if part.op == GATHER:
        return _BY_INDEX
    if part.op == SCAN:
        return "is a scan, which a tile plan can't express."
    if part.op != REDUCE:
        return None
    name = REDUCTION_NAMES[part.attribute.combine]
    dtype = FLOAT32 if part.dtype == FLOAT64 and not rules.has_float64 else carrier(part.dtype)
    if rules.codes is None and rules.find(name, dtype):
        return None
    return f"works along an axis, and {target.name} has no {name} of {dtype.name} for that."
