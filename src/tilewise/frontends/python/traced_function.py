"""A kernel at one set of argument types: its graph, and what that asks of the arguments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.integer_scalars import check_integer_steps, integer_steps
from tilewise.frontends.python.updates import Updates
from tilewise.ir.dtypes import Shape, as_dtype
from tilewise.ir.graph import Graph, positions
from tilewise.ir.layout import Layout
from tilewise.ir.lazy import lazy
from tilewise.ir.node import Node
from tilewise.ir.shapes import broadcast_shape, broadcasts_to
from tilewise.ops.along.registry import AXIS_OPS, title_of
from tilewise.ops.along.sizes import node_shapes
from tilewise.ops.movement.gathers import CHECKED, SCATTER
from tilewise.ops.promotion import Operand
from tilewise.ops.reductions.contraction import PRODUCT_SUMS
from tilewise.ops.registry import Precision
from tilewise.passes.expand import expand
from tilewise.passes.trust import trusting


@dataclass(frozen=True, eq=False)
class TracedFunction:
    operands: tuple[Operand, ...]
    # Of ops, on an input for each operand.
    graph: Graph
    returns_tuple: bool
    precision: Precision
    # Only where the kernel writes to its arguments.
    updates: Updates | None = None

    @lazy
    def axis_ops(self) -> list[str]:
        """The names of the ops that are not element-wise. Products lead the views in them."""
        nodes = [node for node in self.graph.nodes if node.op in AXIS_OPS]
        return list(map(title_of, sorted(nodes, key=lambda node: node.op not in PRODUCT_SUMS)))

    @lazy
    def steps_between(self) -> list[Node]:
        """Those that no kernel does: see `runtime/indices.py`."""
        return [node for node in self.graph.nodes if node.op in (CHECKED, SCATTER)]

    @lazy
    def unchecked(self) -> "TracedFunction":
        """With its indices clamped, for code that can't raise an error."""
        return replace(self, graph=trusting(self.graph))

    def require_elementwise(self, what: str, way_out: str) -> None:
        if self.axis_ops:
            raise UnsupportedError(
                f"{self.axis_ops[0]} works along an axis, and {what} takes element-wise ops "
                f"only. {way_out}"
            )

    @lazy
    def primitives(self) -> Graph:
        return self.expanded(self.graph)

    def expanded(self, graph: Graph, titles: dict[Graph, str] | None = None) -> Graph:
        """Its graph, or that after binding, in primitives."""
        pairs = zip(graph.inputs, self.operands, strict=False)
        scalars = (node for node, operand in pairs if operand.weak)
        return expand(graph, self.precision, scalars, titles)

    @lazy
    def narrowed(self) -> list[Node]:
        """The steps at which a Python integer must fit a dtype."""
        return integer_steps(self.graph, self.operands)

    def check_scalars(self, arguments: Sequence[Any]) -> None:
        if self.narrowed:
            check_integer_steps(self.narrowed, arguments)

    def shaping_inputs(self, output: int) -> tuple[int, ...]:
        """The arguments that a result depends on, or for a constant all of them."""
        needed = positions(self.graph.sources[self.graph.outputs[output]])
        return needed or tuple(range(len(self.operands)))

    def result_shapes(
        self, shapes: Sequence[Any], broadcast: Callable[[Sequence[Any]], Any] = broadcast_shape
    ) -> list[Shape]:
        """A framework whose sizes may be symbols brings its own `broadcast`."""
        known = node_shapes(self.graph, shapes, broadcast) if self.axis_ops else {}
        return [
            known[node]
            if known and (self.graph.sources[node] or known[node])
            else broadcast([shapes[place] for place in self.shaping_inputs(output)])
            for output, node in enumerate(self.graph.outputs)
        ]

    def check_out(self, shapes: Sequence[Shape], out: Sequence[Layout]) -> None:
        """Results of these shapes must fit the arrays given as `out`, to which they broadcast."""
        if len(out) != len(shapes):
            raise BadValueError(
                f"out= has {len(out)} arrays, but there are {len(shapes)} results. Give one each."
            )
        for node, shape, given in zip(self.graph.outputs, shapes, out, strict=True):
            if as_dtype(given.dtype) != node.dtype:
                raise BadTypeError(
                    f"out= is {given.dtype.name}, but the result is {node.dtype.name}. Pass an "
                    "array of that dtype, or end the kernel with tw.cast."
                )
            if not broadcasts_to(shape, given.shape):
                raise BadValueError(
                    f"out= has shape {given.shape}, but the result has {shape}. Pass an array of "
                    "that shape."
                )
            if given.repeats_elements:
                raise BadValueError(
                    "out= is a broadcast view, whose elements overlap. Pass a copy."
                )


def group_by_shape(shapes: Iterable[tuple[int, Any]]) -> list[tuple[Any, tuple[int, ...]]]:
    """Each distinct shape of (output, shape) pairs, with its outputs, which share one pass."""
    # No dictionary: the symbolic sizes of torch.compile can be compared, but not hashed.
    distinct: list[Any] = []
    groups: list[list[int]] = []
    for output, shape in shapes:
        if shape not in distinct:
            distinct.append(shape)
            groups.append([])
        groups[distinct.index(shape)].append(output)
    return list(zip(distinct, map(tuple, groups), strict=True))


@lru_cache(maxsize=256)
def restrict(
    traced_function: TracedFunction, outputs: tuple[int, ...]
) -> tuple[TracedFunction, list[int]]:
    """A traced function that returns a tuple of these outputs, and the arguments that it takes."""
    inputs = sorted(
        {place for output in outputs for place in traced_function.shaping_inputs(output)}
    )
    operands = tuple(traced_function.operands[place] for place in inputs)
    graph = traced_function.graph.part(inputs, outputs)
    return TracedFunction(operands, graph, True, traced_function.precision), inputs
