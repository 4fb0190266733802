"""Divide an output into parts of one kind and of like range, each of which is judged by itself.

Boxes that reach 640 would hide, in one SNR, that the scores beside them have all been rounded to 0.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.metrics.implied import Implied, implied_by
from tilewise.npu.metrics.joins import Joins
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.simulation.shapes import Shapes
from tilewise.npu.wording import listed

# Sources within this factor of each other lose at most two bits by sharing a scale.
_LIKE_RANGE = 4.0


@dataclass(frozen=True)
class Part:
    """The elements of an output that have these `labels`, or with none, all of it.

    `tensor` is the output itself, or the floats that its integers or its selected rows come from.

    They come from `sources`, and at `joins` they meet elements of other ranges.
    """

    output: str
    tensor: str
    implied: Implied = field(default_factory=Implied)
    labels: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()
    joins: tuple[str, ...] = ()
    # Whether the output is judged by other tensors too.
    has_siblings: bool = False

    @property
    def origin(self) -> str:
        return listed([f"'{name}'" for name in self.sources])

    @property
    def name(self) -> str | None:
        """What tells it from the output's other parts, if there are any."""
        return (
            ", ".join(self.sources) if self.labels else self.tensor if self.has_siblings else None
        )

    def __str__(self) -> str:
        if self.has_siblings and not self.labels:
            return f"'{self.output}' (its source '{self.tensor}')"
        return f"'{self.output}' (its part {self.origin})" if self.labels else f"'{self.output}'"


class Peaks:
    """The largest finite magnitude that each label of a tensor has had."""

    def __init__(self, joins: Joins, tensor: ir.Value) -> None:
        self.joins, self.tensor = joins, tensor
        self._peaks = np.full(joins.count_routes(tensor), -1.0)

    def observe(self, values: Array, labels: Array) -> None:
        sizes = np.where(np.isfinite(values), np.abs(values), 0).astype(np.float64)
        np.maximum.at(self._peaks, labels[labels >= 0], sizes[labels >= 0])

    def by_label(self) -> dict[int, float]:
        """A label that never occurred, as one that is sliced away, is left out."""
        return {label: peak for label, peak in enumerate(self._peaks.tolist()) if peak >= 0}


def find_parts(
    output: str, observed: Peaks, seen: Seen, shapes: Shapes, samples: int, *, rescaled: bool
) -> list[Part]:
    """The widest first. With `rescaled`, the ranges `seen` are those of scales, and not of data."""
    joins, tensor, peaks = observed.joins, observed.tensor, observed.by_label()
    routes = [joins.route(tensor, label) for label in range(joins.count_routes(tensor))]
    reach = {
        label: max(peak, 0.0 if rescaled else _calibrated(seen, joins, routes[label]))
        for label, peak in peaks.items()
        if peak and not _is_constant(seen, joins, routes[label][-1], samples)
    }
    kinds = {label: implied_by(joins, routes[label], shapes) for label in reach}
    groups = _alike(reach, kinds)
    if not groups:
        return [Part(output, str(tensor.name))]
    # Zeros have no SNR of their own, but any noise in them still counts.
    groups[0] += [label for label, peak in peaks.items() if not peak]

    places = {label: place for place, group in enumerate(groups) for label in group}
    passing: dict[ir.Value, set[int | None]] = defaultdict(set)
    for label, route in enumerate(routes):
        for value in route:
            passing[value].add(places.get(label))
    mixed = {value for value, groups_there in passing.items() if len(groups_there) > 1}
    parts = []
    for group in groups:
        own = [routes[label] for label in sorted(group) if peaks[label]]
        sources = tuple(dict.fromkeys(str(_source(route, mixed).name) for route in own))
        shared = (value for route in own for value in route if value in mixed)
        meetings = tuple(dict.fromkeys(str(value.name) for value in shared if joins.is_join(value)))
        labels = () if len(group) == len(peaks) else tuple(sorted(group))
        parts.append(Part(output, str(tensor.name), kinds[group[0]], labels, sources, meetings))
    return parts


def _alike(reach: dict[int, float], kinds: dict[int, Implied]) -> list[list[int]]:
    groups: list[list[int]] = []
    latest: dict[Implied, list[int]] = {}
    for label in sorted(reach, key=reach.__getitem__, reverse=True):
        group = latest.get(kinds[label])
        if group is None or reach[label] * _LIKE_RANGE < reach[group[0]]:
            group = latest[kinds[label]] = []
            groups.append(group)
        group.append(label)
    return groups


def _source(route: list[ir.Value], mixed: set[ir.Value]) -> ir.Value:
    """The tensor that holds the route's elements just before they first meet another part's."""
    pairs = itertools.pairwise(route)
    entries = [operand for result, operand in pairs if result in mixed and operand not in mixed]
    return entries[-1] if entries else route[-1]


def _is_constant(seen: Seen, joins: Joins, source: ir.Value, samples: int) -> bool:
    """A constant tells nothing of the input, so nothing is lost with it."""
    known = seen.get(source.name)
    never_varied = known is not None and known.low == known.high and known.size * samples > 1
    return never_varied or joins.folding.is_constant(source)


def _calibrated(seen: Seen, joins: Joins, route: list[ir.Value]) -> float:
    """How far the source's elements reach on all calibration data, or 0 if that is unknown.

    A part may be small on the few samples that are judged, and yet be as wide as its neighbours.
    """
    if any(map(joins.is_rescaled, route)):
        return 0.0
    ranges = (seen[value.name].range for value in route if value.name in seen)
    return min((max(map(abs, ends)) for ends in ranges), default=0.0)
