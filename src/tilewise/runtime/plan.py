"""`Plan`: a kernel tiled for a chip's on-chip memory, which can be printed and run."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.bindings import Literal
from tilewise.frontends.python.blame import blaming_the_function
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.axes import REDUCE, Along
from tilewise.ir.dtypes import UINT8, Array, DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.ir.shapes import format_extents
from tilewise.ops.along.registry import inspector
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION
from tilewise.runtime.arguments import (
    as_host_argument,
    frameworks,
    is_python_scalar,
    operand_of,
)
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of
from tilewise.schedule.on_chip.listing import Listing, plain
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.planner import Chip, plan_passes
from tilewise.schedule.on_chip.simulator import NOTICE, POISON, run_pass
from tilewise.schedule.on_chip.windows import Tensor
from tilewise.schedule.on_chip.workload import Workload
from tilewise.targets.target import Target

_FIGURES = (
    "tile_shape",
    "tile_count",
    "cores",
    "memory_level",
    "peak_bytes",
    "memory_bytes",
    "workspace_bytes",
)


class Request(NamedTuple):
    """A call that is to be planned or exported. Only its arrays' dtypes and shapes are read."""

    traced_function: TracedFunction
    arguments: Sequence[Any]
    target: Target
    input_names: Sequence[str]
    output_names: Sequence[str]
    # Runs the user's function on stand-ins once more. None: there is no function.
    trace_again: Callable[[], None] | None = None
    # Whether the function has read a size, so that its graph is for these shapes alone.
    has_fixed_shapes: bool = False
    literals: Sequence[Literal] = ()

    def workload(self) -> Workload:
        traced_function = self.traced_function
        traced_function.check_scalars(self.arguments)
        graph = traced_function.graph
        inputs = list(map(_tensor, self.input_names, self.arguments, graph.inputs))
        shapes = traced_function.result_shapes([tensor.shape for tensor in inputs])
        outputs = list(
            map(Tensor, self.output_names, shapes, (node.dtype for node in graph.outputs))
        )
        return Workload(graph, traced_function.precision, inputs, outputs, _evaluate, self.refusal)

    def refusal(self, node: Node, message: str) -> UnsupportedError:
        """An error about an op along axes, with the line that has it.

        A graph keeps no lines, so the function is traced again, and fails at that op.
        """

        def signature(op: Node) -> Hashable:
            return op.op, op.attribute, *(arg.dtype for arg in op.args)

        def inspect(traced: Node) -> None:
            if signature(traced) == signature(node):
                raise error

        error, token = UnsupportedError(message), inspector.set(inspect)
        try:
            with suppress(UnsupportedError), blaming_the_function():
                if self.trace_again:
                    self.trace_again()
        finally:
            inspector.reset(token)
        return UnsupportedError(str(error))


def _tensor(name: str, argument: Any, node: Node) -> Tensor:
    if is_python_scalar(argument):
        return Tensor(name, (), node.dtype, is_scalar=True)
    if any(size != size for size in argument.shape):
        raise BadValueError(f"{name!r} has sizes that aren't known yet. A plan needs them all.")
    return Tensor(name, tuple(map(int, argument.shape)), node.dtype)


def _evaluate(node: Node, operands: Sequence[Array]) -> Array:
    if node.op == REDUCE:
        combine, _, axis = node.attribute
        fold = _node_kernel(
            f"fold_{combine}", node.dtype, Along((axis,), True, None), (node.dtype,)
        )
        total: Array = fold(*operands)
        return total
    # Flat and contiguous, so that each op is compiled once, whatever the tiles' shapes.
    arrays = np.broadcast_arrays(*operands)
    flat = [np.ascontiguousarray(array).reshape(-1) for array in arrays]
    kernel = _node_kernel(node.op, node.dtype, node.attribute, tuple(one.dtype for one in flat))
    result: Array = kernel(*flat)
    return result.reshape(arrays[0].shape)


@lru_cache(maxsize=1024)
def _node_kernel(
    op: str, dtype: DType, attribute: Hashable, dtypes: tuple[DType, ...]
) -> GraphKernel:
    inputs = tuple(input_node(place, own) for place, own in enumerate(dtypes))
    graph = Graph(inputs, (Node(op, dtype, inputs, attribute),))
    operands = tuple(Operand(node.dtype) for node in inputs)
    return kernel_of(TracedFunction(operands, graph, False, DEFAULT_PRECISION))


def make_plan(
    request: Request, tile: Any = None, memory: Any = None, memory_level: Any = None
) -> "Plan":
    chip, workload = Chip.of(request.target, memory), request.workload()
    return Plan(
        request.traced_function, workload, chip, plan_passes(workload, chip, tile, memory_level)
    )


class Plan:
    """The tile, the tile program and the memory layout of a kernel. Make one with `Kernel.plan`.

    A kernel may take several passes, as for rows that are too long for the chip. The tile shape and
    the memory level are then those of the first of the largest passes.
    """

    def __init__(
        self,
        traced_function: TracedFunction,
        workload: Workload,
        chip: Chip,
        passes: Sequence[Pass],
    ) -> None:
        self._traced_function = traced_function
        self._workload = workload
        self._chip = chip
        self._passes = passes

    @property
    def _largest(self) -> Pass:
        return max(self._passes, key=lambda planned: math.prod(planned.grid.shape))

    @property
    def target(self) -> str:
        return self._chip.target.name

    @property
    def tile_shape(self) -> Shape:
        return self._largest.grid.tile

    @property
    def tile_count(self) -> int:
        return sum(planned.grid.tile_count for planned in self._passes)

    @property
    def cores(self) -> int:
        """How many cores get a tile."""
        return max(len(planned.tiles_by_core) for planned in self._passes)

    @property
    def memory_level(self) -> int:
        return self._largest.level

    @property
    def peak_bytes(self) -> int:
        """What one core needs: every buffer, the workspace, and anything set aside."""
        return max(planned.peak_bytes for planned in self._passes)

    @property
    def memory_bytes(self) -> int:
        return self._chip.memory_bytes

    @property
    def workspace_bytes(self) -> int:
        """The largest scratch area of one op."""
        areas = (area for planned in self._passes for area in planned.workspaces.values())
        return max((area.size for area in areas), default=0)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Where the chip may be less accurate than Tilewise, or the plan may not suit it."""
        found = [warning for planned in self._passes for warning in planned.program.warnings]
        real = self._chip.target.memory.bytes
        if real is not None and self.peak_bytes > real:
            found.append(f"The plan needs more than the {real:,} bytes that {self.target} has.")
        return tuple(map(plain, dict.fromkeys(found)))

    def run(self, /, *arguments: Any) -> Any:
        """The results from the tile simulator, for arguments of the planned dtypes and shapes.

        It models memory, not the chip's rounding or timing: a wrong plan gives wrong
        numbers, and a right one gives the numbers of Tilewise's own kernels.
        """
        inputs = self._checked(list(map(as_host_argument, arguments)))
        tensors = self._passes[0].tensors
        arrays = inputs + [np.empty(own.shape, own.dtype) for own in tensors[len(inputs) :]]
        for array in arrays[len(inputs) :]:
            array.reshape(-1).view(UINT8).fill(POISON)
        for planned in self._passes:
            run_pass(planned, self.memory_bytes, arrays, self._workload.evaluate)
            for output, source in planned.aliases.items():
                arrays[output] = inputs[source]
        results = arrays[len(inputs) :][: len(self._workload.outputs)]
        results = [frameworks.like(result, arguments) for result in results]
        return tuple(results) if self._traced_function.returns_tuple else results[0]

    def _checked(self, arguments: Sequence[Any]) -> list[Array]:
        tensors, operands = self._workload.inputs, self._traced_function.operands
        if len(arguments) != len(tensors):
            raise BadTypeError(
                f"The plan takes {len(tensors)} arguments, not {len(arguments)}: "
                f"{', '.join(tensor.name for tensor in tensors)}."
            )
        for value, tensor, operand in zip(arguments, tensors, operands, strict=True):
            if (operand_of(value), is_python_scalar(value)) != (operand, tensor.is_scalar):
                kind = "Python scalar" if tensor.is_scalar else "array"
                raise BadTypeError(
                    f"The plan was made for a {operand.dtype.name} {kind} as {tensor.name!r}. "
                    "Pass one, or plan again."
                )
            if np.shape(value) != tensor.shape:
                raise BadValueError(
                    f"The plan was made for {format_extents(tensor.shape)} as {tensor.name!r}, not "
                    f"{format_extents(np.shape(value))}. Plan again for this shape."
                )
        self._traced_function.check_scalars(arguments)
        return [np.asarray(it, dtype) for it, (dtype, _) in zip(arguments, operands, strict=True)]

    def __str__(self) -> str:
        return "\n".join([plan_tables(self), *(f"warning: {text}" for text in self.warnings)])

    def __repr__(self) -> str:
        figures = ", ".join(f"{key}={getattr(self, key)}" for key in _FIGURES)
        return f"<Plan for {self.target}: {figures}>"


def listings_of(plan: Plan) -> list[Listing]:
    return [Listing(planned, plan.memory_bytes) for planned in plan._passes]


def notes_of(listings: Sequence[Listing]) -> list[str]:
    return [*dict.fromkeys(note for listing in listings for note in listing.notes()), NOTICE]


def plan_json(plan: Plan) -> dict[str, Any]:
    listings = listings_of(plan)
    passes = [
        {
            "shape": listing.planned.grid.shape,
            "tile_shape": listing.planned.grid.tile,
            "program": [line._asdict() for line in listing.lines()],
            "memory": [row._asdict() for row in listing.memory()],
        }
        for listing in listings
    ]
    figures = {key: getattr(plan, key) for key in ("target", *_FIGURES, "warnings")}
    return {**figures, "notes": notes_of(listings), "passes": passes}


def plan_tables(plan: Plan) -> str:
    parts, listings = [], listings_of(plan)
    for number, listing in enumerate(listings, 1):
        which = f", pass {number} of {len(listings)}" if len(listings) > 1 else ""
        parts.append(f"Plan for {plain(plan.target)}{which}\n{listing}")
    return "\n\n".join([*parts, "\n".join(notes_of(listings))])
