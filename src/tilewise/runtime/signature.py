"""A kernel at one set of argument types: its graphs, and what they ask of the arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.graph import Graph, positions, subgraph
from tilewise.ir.lazy import lazy
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import Precision
from tilewise.passes.expand import expand
from tilewise.schedule.layout import broadcast_shape
from tilewise.tracing.integer_scalars import check_integer_steps, integer_steps


class Part(NamedTuple):
    """The outputs of one shape, as a graph of primitives on just the inputs that they need."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: Shape


class Signature:
    def __init__(
        self, operands: Sequence[Operand], graph: Graph, returns_tuple: bool, precision: Precision
    ) -> None:
        self.operands = tuple(operands)
        self.graph = graph
        self.returns_tuple = returns_tuple
        self.precision = precision
        # The steps at which a Python integer must fit a dtype.
        self.narrowed = integer_steps(graph, operands)

    @lazy
    def primitives(self) -> Graph:
        return expand(self.graph, self.precision)

    def check_scalars(self, arguments: Sequence[Any]) -> None:
        if self.narrowed:
            check_integer_steps(self.narrowed, arguments)

    def _needs(self, output: int) -> int:
        return self.graph.sources[self.graph.outputs[output]]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Each output has the broadcast shape of the arguments that it depends on.

        A constant has that of all the arguments.
        """
        needs = (positions(self._needs(output)) for output in range(len(self.graph.outputs)))
        return [broadcast_shape([shapes[place] for place in need] or shapes) for need in needs]

    def check_out(
        self, shapes: Sequence[Shape], given: Sequence[tuple[DType, Shape]]
    ) -> list[Shape]:
        """The shapes of the arrays given as `out`, to which the results broadcast."""
        if len(given) != len(shapes):
            raise BadValueError(
                f"out= has {len(given)} arrays, but there are {len(shapes)} results. Give one each."
            )
        for node, shape, (dtype, out_shape) in zip(self.graph.outputs, shapes, given, strict=True):
            if dtype != node.dtype:
                raise BadTypeError(
                    f"out= is {dtype.name}, but the result is {node.dtype.name}. Pass an array of "
                    "that dtype, or end the kernel with tw.cast."
                )
            sizes = zip(reversed(shape), reversed(out_shape), strict=False)
            if len(shape) > len(out_shape) or any(size not in (1, room) for size, room in sizes):
                raise BadValueError(
                    f"out= has shape {out_shape}, but the result has {shape}. Pass an array of "
                    "that shape."
                )
        return [shape for _, shape in given]

    def parts(self, output_shapes: Sequence[Shape]) -> list[Part]:
        by_shape: dict[Shape, list[int]] = {}
        for output, shape in enumerate(output_shapes):
            by_shape.setdefault(shape, []).append(output)
        return [self._part(shape, tuple(outputs)) for shape, outputs in by_shape.items()]

    def _part(self, shape: Shape, outputs: tuple[int, ...]) -> Part:
        needed = 0
        for output in outputs:
            needed |= self._needs(output)
        inputs, graph = positions(needed), self.primitives
        if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
            graph = subgraph(
                [graph.inputs[place] for place in inputs],
                [graph.outputs[place] for place in outputs],
            )
        return Part(graph, inputs, outputs, shape)
