"""Whether the arrays of `out=` share memory with the inputs, or with each other."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Array
from tilewise.schedule.layout import Layout
from tilewise.schedule.stages import Schedule


class Overlaps:
    """Prepared for the layouts, so that each call only compares addresses."""

    def __init__(self, schedule: Schedule, by_value: Sequence[int], out: Sequence[Layout]) -> None:
        self._layouts = schedule.layouts
        first_out = schedule.results.start
        in_memory = [
            number
            for number in range(first_out + len(out))
            if number not in by_value and 0 not in self._layouts[number].shape
        ]
        inputs = [number for number in in_memory if number < first_out]
        outputs = in_memory[len(inputs) :]
        self._output_pairs = list(itertools.combinations(outputs, 2))
        self._input_pairs = []
        for source, target in itertools.product(inputs, outputs):
            read, written = self._layouts[source], self._layouts[target]
            (first, stop), (written_first, written_stop) = _span(read), _span(written)
            # The distances from the output's address at which the input's span touches its span.
            touching = range(written_first - stop + 1, written_stop - first)
            reads_first = schedule.writes_at_once and _footprint(read) == _footprint(written)
            self._input_pairs.append((source, target, touching, reads_first))

    def endangered_inputs(self, addresses: Sequence[Any]) -> set[int]:
        """The inputs that writing `out` could change before they are read."""
        for pair in self._output_pairs:
            first, second = (ghost(self._layouts[place], addresses[place]) for place in pair)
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


def ghost(layout: Layout, address: int) -> Array:
    """A view for NumPy's exact overlap test. It must never be read: it may be on a GPU."""
    interface = {
        "version": 3,
        "typestr": f"|V{layout.dtype.itemsize}",
        "shape": layout.shape,
        "strides": layout.strides,
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
