"""A graph of primitives, made ready for host arrays of known layouts and one result shape."""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.backends.llvm.machine import Machine, host
from tilewise.ir.dtypes import Array, Shape
from tilewise.ir.graph import Graph
from tilewise.passes.hoist import hoist
from tilewise.passes.tabulate import Table, tabulate
from tilewise.runtime.cpu.traversal import Traversal
from tilewise.schedule.layout import Layout, broadcast_shape, dense_layout, memory_order

# Hoisted work is a call and an array of its own, so it must be a small part of a large job.
_LEAST_SIZE_TO_HOIST = 2**14
_LEAST_REPEATS = 3
_MOST_HOISTED_ELEMENTS = 2**20


class Launch:
    """Runs what can be done ahead (hoisted work, tables), then the main loop."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        shape: Shape,
        outputs: Sequence[Layout] | None = None,
        *,
        fills_table: bool = False,
    ) -> None:
        inputs = list(inputs)
        known = [*(outputs or ()), *inputs]
        order = memory_order(shape, [layout.strides_over(shape) for layout in known])
        self.outputs = outputs or [dense_layout(it.dtype, shape, order) for it in graph.outputs]
        self._is_empty = 0 in shape
        self._earlier: list[_Ahead] = []

        # With a single element, every input holds one value; only those of no rank are scalars.
        is_single = math.prod(shape) <= 1
        scalars = _mask([not it.shape if is_single else math.prod(it.shape) == 1 for it in inputs])
        if math.prod(shape) >= _LEAST_SIZE_TO_HOIST and (
            hoisted := hoist(graph, _small_inputs(inputs, shape), scalars)
        ):
            taken = [inputs[place] for place in hoisted.early_inputs]
            early = Launch(hoisted.early, taken, broadcast_shape([it.shape for it in taken]))
            self._earlier.append(_Ahead(early, hoisted.early_inputs))
            graph = hoisted.late
            inputs += early.outputs

        self.graph, tables = (graph, ()) if fills_table else tabulate(graph, scalars)
        for table in tables:
            filling = _Filling(table, inputs)
            self._earlier.append(filling)
            inputs += filling.launch.outputs

        operands = [*inputs, *self.outputs]
        walked = tuple(max(extent, 1) for extent in shape)
        self.traversal = Traversal(self.graph, operands, len(tables), walked, order)

    @property
    def is_one_traversal(self) -> bool:
        return not (self._earlier or self._is_empty)

    def in_order(self) -> list["Launch"]:
        """Every launch that a call runs. This one is the last."""
        return [*(it for ahead in self._earlier for it in ahead.launch.in_order()), self]

    def compile(self, machine: Machine | None = None) -> None:
        if not self._is_empty:
            for ahead in self._earlier:
                ahead.launch.compile(machine)
            self.traversal.compile(machine or host())

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Sequence[Array]:
        if outputs is None:
            outputs = [
                np.ndarray(shape, dtype, None, 0, strides) for dtype, shape, strides in self.outputs
            ]
        if not self._is_empty:
            for ahead in self._earlier:
                inputs = [*inputs, *ahead([inputs[place] for place in ahead.places])]
            self.traversal.run((*inputs, *outputs))
        return outputs


class _Ahead:
    """A launch on some of another's inputs, whose outputs become further inputs."""

    def __init__(self, launch: Launch, places: tuple[int, ...]) -> None:
        self.launch = launch
        self.places = places

    def __call__(self, taken: Sequence[Array]) -> Sequence[Array]:
        return self.launch(taken, None)


class _Filling(_Ahead):
    """Fills a table, and keeps it for as long as its scalars stay the same."""

    def __init__(self, table: Table, inputs: Sequence[Layout]) -> None:
        codes = self._codes = table.codes
        taken = [Layout(codes.dtype, codes.shape, codes.strides)]
        taken += [Layout(inputs[place].dtype, (), ()) for place in table.scalar_inputs]
        launch = Launch(table.function, taken, codes.shape, fills_table=True)
        super().__init__(launch, table.scalar_inputs)
        self._latest: tuple[list[bytes] | None, Sequence[Array]] = None, ()

    def __call__(self, taken: Sequence[Array]) -> Sequence[Array]:
        scalars = [scalar.tobytes() for scalar in taken]
        filled_for, table = self._latest
        if filled_for != scalars:
            table = self.launch([self._codes, *taken], None)
            self._latest = scalars, table
        return table


def _mask(flags: Sequence[bool]) -> int:
    return sum(1 << place for place, flag in enumerate(flags) if flag)


def _small_inputs(inputs: Sequence[Layout], shape: Shape) -> int:
    """A mask of the smallest inputs that together still broadcast to a small shape."""
    limit = min(math.prod(shape) // _LEAST_REPEATS, _MOST_HOISTED_ELEMENTS)
    joint: Shape = ()
    mask = 0
    for place, layout in sorted(enumerate(inputs), key=lambda pair: math.prod(pair[1].shape)):
        wider = broadcast_shape([joint, layout.shape])
        if math.prod(wider) <= limit:
            joint = wider
            mask |= 1 << place
    return mask
