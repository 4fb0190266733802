"""Whether the arrays of `out=` share memory with the inputs, or with each other."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Array
from tilewise.ir.layout import Layout
from tilewise.schedule.stages import Schedule


class Hazard(NamedTuple):
    """Two arrays, and the distances between their addresses at which their spans touch."""

    source: int
    target: int
    start: int
    stop: int
    # Whether each element is read before it is written, so that the two may be the very same.
    may_coincide: bool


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
        self._first_out = first_out
        self.hazards = []
        for source, target in itertools.combinations(in_memory, 2):
            if target >= first_out:
                read, written = self._layouts[source], self._layouts[target]
                (first, stop), (written_first, written_stop) = _span(read), _span(written)
                reads_first = source < first_out and schedule.writes_at_once
                may_coincide = reads_first and _footprint(read) == _footprint(written)
                touching = written_first - stop + 1, written_stop - first
                self.hazards.append(Hazard(source, target, *touching, may_coincide))

    def endangered_inputs(self, addresses: Sequence[Any]) -> set[int]:
        """The inputs that writing `out` could change before they are read."""
        endangered = set()
        for source, target, start, stop, may_coincide in self.hazards:
            distance = addresses[source] - addresses[target]
            if not start <= distance < stop or (may_coincide and not distance):
                continue
            if source < self._first_out:
                endangered.add(source)
                continue
            first, second = (ghost(self._layouts[it], addresses[it]) for it in (source, target))
            if np.shares_memory(first, second):
                raise BadValueError("Two arrays of out= overlap. Give each result its own memory.")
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
    item = f"|V{layout.dtype.itemsize}"
    interface = {
        "version": 3,
        "typestr": item,
        "descr": [("", item)],  # NumPy 2.1.0 crashes without it.
        "shape": layout.shape,
        "strides": layout.strides,
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
