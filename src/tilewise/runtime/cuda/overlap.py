"""Whether the arrays of `out=` share device memory with the inputs, or with each other."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Array
from tilewise.runtime.cuda.grid import Placed
from tilewise.schedule.layout import Layout


class Overlaps:
    """Prepared for the layouts, so that each call only compares addresses."""

    def __init__(
        self, arguments: Sequence[Placed], out: Sequence[Placed], *, is_one_launch: bool
    ) -> None:
        self._layouts = [operand.layout for operand in (*arguments, *out)]
        in_memory = [
            place
            for place, operand in enumerate((*arguments, *out))
            if operand.misalignment is not None and 0 not in operand.layout.shape
        ]
        inputs = [place for place in in_memory if place < len(arguments)]
        outputs = in_memory[len(inputs) :]
        self._output_pairs = list(itertools.combinations(outputs, 2))
        self._input_pairs = []
        for source, target in itertools.product(inputs, outputs):
            read, written = self._layouts[source], self._layouts[target]
            (first, stop), (written_first, written_stop) = _span(read), _span(written)
            # The distances from the output's address at which the input's span touches its span.
            touching = range(written_first - stop + 1, written_stop - first)
            # Within one launch, each element is read before the same element is written.
            reads_first = is_one_launch and _footprint(read) == _footprint(written)
            self._input_pairs.append((source, target, touching, reads_first))

    def endangered_inputs(self, addresses: Sequence[Any]) -> set[int]:
        """The inputs that writing `out` could change before they are read."""
        for pair in self._output_pairs:
            first, second = (_ghost(self._layouts[place], addresses[place]) for place in pair)
            if np.shares_memory(first, second):
                raise BadValueError("Two arrays of out= overlap. Give each result its own memory.")
        endangered = set()
        for source, target, touching, reads_first in self._input_pairs:
            distance = addresses[source] - addresses[target]
            if distance in touching and (distance or not reads_first):
                endangered.add(source)
        return endangered


def _footprint(layout: Layout) -> object:
    return layout.dtype.itemsize, layout.shape, layout.strides_over(layout.shape)


def _span(layout: Layout) -> tuple[int, int]:
    """The first byte and the end, counted from the array's address."""
    reaches = [(n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True)]
    return (
        sum(min(reach, 0) for reach in reaches),
        sum(max(reach, 0) for reach in reaches) + layout.dtype.itemsize,
    )


def _ghost(layout: Layout, address: int) -> Array:
    """A NumPy view of device memory, for NumPy's exact overlap test. It must never be read."""
    interface = {
        "version": 3,
        "typestr": f"|V{layout.dtype.itemsize}",
        "shape": layout.shape,
        "strides": layout.strides,
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
